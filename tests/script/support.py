"""Runs functions as scripts, many in one launch of real ranks."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import harness
from harness.config import load
from harness.errors import HarnessError
from harness.job import Interrupted, Job, Notice, Outcome
from harness.runs import RunFolder
from harness.runs.metrics import read_metrics
from harness.script.host import ScriptHost, hosting
from harness.training.run_state import RunState
from tests.jobs import ROOT, on_ranks

NO_CHECKPOINTS = {"min_checkpoint_period": {"batches": 0}, "checkpoint_policy": "none"}


class Killed(Exception):
    """Nothing is stored after an exception, so for the checkpoints this is a kill."""


@dataclass
class Ran:
    found: Any
    outcome: Outcome | None
    initial_batch: int
    notices: list[str]
    rows: list[dict]


def run_script(collectives, script, config=(), folder=None):
    """On a rank: `script(context)`, as `harness run` hosts it. Our errors come back as text."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(collectives.broadcast_object(folder or scratch))
        config = load({"entrypoint": "python train.py", **dict(config)}, project=ROOT).config
        if collectives.rank == 0:
            RunFolder(folder).create(config, ROOT, 0)
        events, found = [], None
        host = ScriptHost(RunState(Job(config, ROOT, folder, 0), collectives, events.append))
        try:
            with hosting(host), harness.init() as context:
                found = script(context)
        except HarnessError as error:
            return str(error)
        except (Killed, Interrupted):
            pass
        rows = [] if collectives.rank else read_metrics(folder / "metrics.jsonl")
        return Ran(
            found,
            host.outcome,
            host.run.initial_batch,
            [e.text for e in events if isinstance(e, Notice) and e.text != collectives.notice],
            [_timeless(row) for row in rows],
        )


def run_in_turn(collectives, *starts):
    """Each start is a script and a config. All use one folder."""
    with tempfile.TemporaryDirectory() as folder:
        return [run_script(collectives, script, config, folder) for script, config in starts]


def launch(works, ranks, backend):
    """`works` maps names to functions of the collectives. Returns each name's results, by rank."""
    by_rank = on_ranks(partial(_run_all, works), ranks, backend)
    return {name: [results[name] for results in by_rank] for name in works}


def _run_all(works, collectives, link):
    return {name: work(collectives) for name, work in works.items()}


def _timeless(row):
    metrics = {name: value for name, value in row["metrics"].items() if "second" not in name}
    return {"kind": row["kind"], "batches": row["batches"], **metrics}
