"""Runs many Determined projects in one launch of real ranks."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.api.projects import open_project
from harness.collectives.heartbeat import _STOP
from harness.determined.imports import standing_in
from harness.errors import HarnessError
from harness.job import Job, Notice, Outcome
from harness.launch.ranks import Placement, launch
from harness.runs import RunFolder
from harness.runs.metrics import read_metrics
from tests.determined.cases import PROJECT, RESULTS

DETERMINED = json.loads(RESULTS.read_text())["records"]


@dataclass
class Run:
    folder: Path
    error: str | None
    notices: list[str]
    record: dict | None
    rows: list[dict]
    outcome: Outcome | None


def run_all(runs, scratch, ranks=1, backend="torch"):
    """`runs` maps names to overrides of const.yaml, after a file's name if it is to be another.

    `{scratch}` in an override is the folder that has each run's, under the run's name. A run whose
    name ends in a prime goes on in the folder of the one without.
    """
    work = partial(_on_rank, runs, scratch)
    placement = Placement(ranks=ranks, backend=backend, device="cpu", timeout=120)
    with standing_in():
        return launch(work, placement, preload=["harness.training.loop", "fastai.optimizer"])[0]


def _on_rank(runs, scratch, collectives, link):
    return {name: _run(name, words, scratch, collectives) for name, words in runs.items()}


def _run(name, words, scratch, collectives):
    file, *words = words if words and words[0].endswith(".yaml") else ["const.yaml", *words]
    folder, record = scratch / name.rstrip("'"), scratch / f"{name}.json"
    overrides = [word.replace("{scratch}", str(scratch)) for word in words]
    collectives.barrier()
    project = open_project(PROJECT / file, [f"data.record={record}", *overrides])
    experiment = project.experiment
    job = Job(experiment.config, experiment.project, folder, seed=0)
    if collectives.rank == 0:
        RunFolder(folder).create(job.config, job.project, job.seed)
    events, error, outcome = [], None, None
    collectives.heartbeat._words[_STOP] = 0  # An earlier run may have had a signal.
    collectives.barrier()
    try:
        with project.translation.surroundings():
            outcome = project.work(job, collectives, events.append)
    except HarnessError as failure:
        error = str(failure)
    if collectives.rank:
        return None
    return Run(
        folder,
        error,
        [event.text for event in events if isinstance(event, Notice)],
        json.loads(record.read_text()) if record.exists() else None,
        list(read_metrics(folder / "metrics.jsonl")),
        outcome,
    )
