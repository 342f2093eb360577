"""`harness.evaluate`: everything that the command of that name does."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml

from harness.api.projects import Folder, project_folder
from harness.config import Config, Experiment, dump_yaml, load
from harness.config.amend import amend
from harness.determined.detection import memo_of, state_file
from harness.errors import UsageError
from harness.experiment.preflight import preflight
from harness.experiment.project import Project
from harness.job import Job
from harness.launch.ranks import Placement
from harness.launch.trial import evaluate_checkpoint, warm_up
from harness.runs.checkpoints import Checkpoint, open_checkpoint
from harness.runs.summary import project_or_here


def evaluate(
    location: str | os.PathLike[str],
    *,
    project: Folder = None,
    trial: Callable[..., Any] | None = None,
    overrides: Sequence[str] = (),
    best: bool = False,
) -> dict[str, Any]:
    """Validate a checkpoint, a run's latest (or `best`) one, or a search's best.

    The trial is imported from the folder that it was trained in, or from `project`. It runs in one
    process unless `overrides` say otherwise.
    """
    if state_file(location):
        raise UsageError(
            f"{location} is a checkpoint of Determined's. To validate it, run its project with "
            f"--set initial_weights={location} --set perform_initial_validation=true."
        )
    checkpoint = open_checkpoint(location, best=best)
    experiment = _experiment_of(checkpoint, overrides, project_folder(project))
    opened, trial = _project_of(checkpoint, experiment, trial)
    if trial is None and experiment.config.entrypoint is None:
        raise UsageError(
            f"{location} was trained from Python, and names no entrypoint. "
            "Give one, as in --set entrypoint=module:Class."
        )
    with opened.entered(), tempfile.TemporaryDirectory(prefix="harness-") as scratch:
        warm_up(experiment.config)
        preflight(experiment)
        seed = checkpoint.info["seed"]
        job = Job(experiment.config, experiment.project, Path(scratch), seed, trial=trial)
        return evaluate_checkpoint(job, checkpoint.location, Placement.from_config(job.config))


def _experiment_of(
    checkpoint: Checkpoint, overrides: Sequence[str], folder: Path | None
) -> Experiment:
    folder = folder or project_or_here(Path(checkpoint.info["project"]))
    defaults = dict.fromkeys(["resources", "distributed", "callbacks", "initial_weights"])
    trained = amend(Config.model_validate(checkpoint.info["config"]), defaults)
    fields = yaml.safe_load(dump_yaml(trained))
    return load(fields, overrides, project=folder)


def _project_of(
    checkpoint: Checkpoint, experiment: Experiment, trial: Callable[..., Any] | None
) -> tuple[Project, Callable[..., Any] | None]:
    """With what makes its `Trial` in place of the entrypoint, if anything does."""
    if (memo := memo_of(checkpoint)) is None:
        return Project(experiment), trial
    from harness.determined.project import DeterminedProject
    from harness.determined.translation import Translation

    project = DeterminedProject(experiment, Translation(memo["ignored"], memo["variables"]))
    return project, project.maker_of(trial) if trial else project.make_trial
