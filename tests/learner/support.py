"""Runs a program of `programs.py` as a script's rank."""

import io
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import harness
from harness.config import load
from harness.job import Job, Notice, Progress, Started
from harness.runs import RunFolder, read_metrics
from harness.script.host import ScriptHost, hosting
from harness.system import temporary_environment
from harness.training.run_state import RunState
from tests.jobs import ROOT
from tests.learner import programs


@dataclass
class Result:
    found: Any
    printed: str
    notices: list[str]
    rows: list[dict]
    progress: list[Started | Progress]


def on_rank(script, config, folder, collectives):
    """An error of ours comes back as text."""
    # As under torchrun, where fastai would act on these itself.
    place = {"RANK": str(collectives.rank), "WORLD_SIZE": str(collectives.size)}
    with tempfile.TemporaryDirectory() as scratch, temporary_environment(place):
        folder = Path(collectives.broadcast_object(folder or scratch))
        config = load({"entrypoint": "python train.py"} | dict(config), project=ROOT).config
        if collectives.rank == 0:
            RunFolder(folder).create(config, ROOT, 0)
        events, found = [], None
        host = ScriptHost(RunState(Job(config, ROOT, folder, 0), collectives, events.append))
        try:
            with hosting(host), harness.init() as context, redirect_stdout(io.StringIO()) as out:
                found = script(context)
        except harness.HarnessError as error:
            return str(error)
        collectives.barrier()
        notices = [event.text for event in events if isinstance(event, Notice)]
        rows = [] if collectives.rank else list(read_metrics(folder / "metrics.jsonl"))
        notices = [each for each in notices if each != collectives.notice]
        progress = [event for event in events if isinstance(event, Started | Progress)]
        return Result(found, out.getvalue(), notices, rows, progress)


def wrapped(group, function, config=(), folder=None):
    def script(context):
        return programs.run(function, context.wrap_learner, context.get_run_folder())

    return group.run(partial(on_rank, script, config, folder))


def alone(function):
    with tempfile.TemporaryDirectory() as folder:
        return programs.run(function, lambda learn: learn, Path(folder))


def assert_same(results, expected, tolerance=1e-9):
    """Every rank has rank 0's bits, and those are the reference's to within `tolerance`."""
    assert not any(isinstance(result, str) for result in results), results[0]
    for result in results[1:]:
        torch.testing.assert_close(result.found, results[0].found, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(results[0].found, expected, rtol=0, atol=tolerance, equal_nan=True)
    assert not results[0].notices, results[0].notices
