"""Runs many jobs in one launch of real ranks, since starting them costs more than most tests."""

import sys
import tempfile
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from harness.config import load
from harness.errors import HarnessError
from harness.job import Job, Notice, Outcome
from harness.launch.ranks import Placement, launch
from harness.runs import RunFolder
from harness.runs.metrics import read_metrics
from harness.torch_internals import tree_map_only
from harness.training.loop import Loop
from harness.training.session import open_session
from tests import stand_in
from tests.stand_in.meter import Meter, Usage

ROOT = Path(__file__).parent.parent
SETUPS = [(1, "torch"), (2, "torch"), (3, "torch"), (2, "horovod"), (3, "horovod")]
"""Ranks and back end. One rank uses no back end, whichever is named."""


@dataclass
class Result:
    """One rank's view of a finished job."""

    outcome: Outcome
    found: Any
    """What the trial's `found()` returned, or else its models' parameters."""
    notices: list[str]
    rows: list[dict]
    bytes_reduced: int
    usage: Usage | None = None
    """Of the stand-in device, if the job ran on it."""


def run_job(collectives, trial, config, folder=None):
    """On a rank: train `trial` under the `config` mapping. An error of ours comes back as text."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(collectives.broadcast_object(folder or scratch))
        config = load({"searcher": {"max_length": {"batches": 1}}} | config, project=ROOT).config
        job = Job(config, ROOT, folder, config.reproducibility.experiment_seed, trial=trial)
        if collectives.rank == 0:
            RunFolder(folder).create(config, ROOT, job.seed)
        events, before = [], collectives.bytes_reduced
        meter = Meter() if collectives.device.type == stand_in.DEVICE_TYPE else None
        try:
            with open_session(job, collectives, events.append) as session:
                if meter:
                    session.run.engine.add_observer(meter)
                outcome = Loop(session).run()
        except HarnessError as error:
            return str(error)
        except Exception:
            raise AssertionError(f"{trial!r}:\n{traceback.format_exc()}") from None
        usage = meter and meter.usage(session.context.models)
        parameters = [p.detach().cpu() for m in session.context.models for p in m.parameters()]
        found = getattr(session.trial, "found", lambda: parameters)()
        return Result(
            outcome,
            tree_map_only(torch.Tensor, torch.Tensor.cpu, found) if meter else found,
            [event.text for event in events if isinstance(event, Notice)],
            [] if collectives.rank else list(read_metrics(folder / "metrics.jsonl")),
            collectives.bytes_reduced - before,
            usage,
        )


def run_jobs(jobs, ranks, backend, **placement):
    """`jobs` maps names to `run_job`'s arguments. Returns each name's results, by rank."""
    by_rank = on_ranks(partial(_run_all, jobs), ranks, backend, **placement)
    return {name: [results[name] for results in by_rank] for name in jobs}


def on_ranks(work, ranks, backend, device="cpu", env=(), **placement):
    """Each rank's `work(collectives, link)`. With `device="stand-in"`, it has one of those."""
    env, path = dict(env), sys.path
    if device == "stand-in":
        device, env = "cuda", stand_in.environment() | env
        path = [*path, str(stand_in.build())]  # Ranks get this path, and not PYTHONPATH.
    placement = Placement(ranks, backend, device, **{"timeout": 120} | placement)
    with patch.object(sys, "path", path):
        return launch(
            work, placement, env=env, preload=["harness.training.loop", "fastai.optimizer"]
        )


def _run_all(jobs, collectives, link):
    return {name: run_job(collectives, *arguments) for name, arguments in jobs.items()}


def assert_same_weights(results, expected, tolerance=1e-9):
    """Every rank has rank 0's bits, and those are the reference's to within `tolerance`."""
    assert not any(isinstance(result, str) for result in results), results
    for result in results[1:]:
        torch.testing.assert_close(result.found, results[0].found, rtol=0, atol=0)
    torch.testing.assert_close(results[0].found, expected, rtol=0, atol=tolerance)
