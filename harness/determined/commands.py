"""The commands that import a trial, for any project: a native one passes straight through."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.config import Config, Experiment
from harness.determined.entrypoint import is_command
from harness.determined.origin import state_file
from harness.determined.project import Project, load_project, overridden
from harness.errors import UsageError
from harness.formatting import printable
from harness.launch.external import external_rank
from harness.runs import RunFolder

if TYPE_CHECKING:
    from harness.experiment.result import Result
    from harness.training.offline import Plan


def run(file: Path, overrides: Sequence[str] = (), **options: Any) -> Result:
    """`options` are those of `harness.run`."""
    experiment, project = load_project(file, overrides)
    from harness.api import run_experiment  # Slow, so after the file's errors.

    if project is None:
        return run_experiment(experiment, **options)
    _announce(project)
    if project.length_from == "script" and (length := _length_last_time(options.get("output"))):
        experiment = load_project(file, [*overrides, f"searcher.max_length={length}"])[0]
    with project.surroundings():
        return run_experiment(experiment, work=project.train, **options)


def check(file: Path, overrides: Sequence[str] = ()) -> tuple[Experiment, Config, Plan]:
    experiment, project = load_project(file, overrides)

    from harness.experiment.preflight import (  # Slow, so after the file's errors.
        preflight,
        rehearse,
    )

    if project is None:
        preflight(experiment)
        return experiment, *rehearse(experiment)

    from harness.determined import ranks

    _announce(project)
    with project.surroundings():
        preflight(experiment)
        return experiment, *ranks.rehearsal(project, experiment)


@contextmanager
def verifiable(
    file: Path, overrides: Sequence[str] = ()
) -> Iterator[tuple[Experiment, Callable[..., Any] | None]]:
    """The experiment and the `trial=` to verify it with, for the length of the block."""
    experiment, project = load_project(file, overrides)
    if project is None:
        yield experiment, None
        return
    from harness.determined import ranks

    _announce(project)
    weights = experiment.config.initial_weights
    is_foreign = weights and state_file(experiment.project / os.path.expanduser(weights))
    if is_foreign:
        experiment = overridden(experiment, "initial_weights=null")
    if is_foreign or project.origin.location:
        print("Verifying starts from new weights, not from the checkpoint.", file=sys.stderr)
    with project.surroundings():
        if is_command(experiment.config.entrypoint):  # Only the script knows its length.
            length = ranks.rehearsal(project, experiment)[0].searcher.max_length
            experiment = overridden(experiment, f"searcher.max_length={length.model_dump()}")
        yield experiment, project.make_trial


def evaluate(location: str, overrides: Sequence[str] = (), *, best: bool = False) -> dict[str, Any]:
    if state_file(location):
        raise UsageError(
            f"{location} is a checkpoint of Determined's. To validate it, run its project with "
            f"--set initial_weights={location} --set perform_initial_validation=true."
        )

    from harness.api import evaluate
    from harness.determined.checkpoints import remembered
    from harness.runs.checkpoints import open_checkpoint

    checkpoint = open_checkpoint(location, best=best)
    if (memo := remembered(checkpoint)) is None:
        return evaluate(checkpoint.location, overrides=overrides)
    project = Project(ignored=memo["ignored"], variables=memo["variables"])
    with project.surroundings():
        return evaluate(checkpoint.location, overrides=overrides, trial=project.make_trial)


def _length_last_time(output: Path | None) -> dict[str, int] | None:
    """What the script asked for when the run in `output` started, which the file cannot say."""
    if output is None or not RunFolder(output).exists():
        return None
    return RunFolder(output).record()["config"]["searcher"]["max_length"]


def _announce(project: Project) -> None:
    for notice in () if external_rank() else project.notices:
        print(printable(notice), file=sys.stderr)
