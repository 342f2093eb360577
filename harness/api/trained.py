"""Starts ranks on the trial of a checkpoint, for the commands that use one and train nothing."""

import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml

from harness.api.projects import Folder, project_folder
from harness.config import Config, Experiment, dump_yaml, load
from harness.config.amend import amend
from harness.determined.detection import memo_of
from harness.errors import UsageError
from harness.experiment.preflight import preflight
from harness.experiment.project import Project
from harness.job import Job, Notice
from harness.launch.ranks import Placement
from harness.launch.trial import CheckpointWork, launch_on_checkpoint, warm_up
from harness.runs.checkpoints import Checkpoint
from harness.runs.summary import project_or_here


def use_checkpoint(
    location: str | os.PathLike[str],
    checkpoint: Checkpoint,
    work: CheckpointWork,
    *,
    project: Folder,
    trial: Callable[..., Any] | None,
    overrides: Sequence[str],
    on_event: Callable[[Any], None] = lambda event: None,
) -> Any:
    """What `work` returns on rank 0. `location` is how the user named the checkpoint.

    Notices become warnings, and the other events go to `on_event`.
    """

    def observe(event: Any) -> None:
        if isinstance(event, Notice):
            warnings.warn(event.text, stacklevel=1)
        else:
            on_event(event)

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
        placement = Placement.from_config(job.config)
        return launch_on_checkpoint(job, checkpoint.location, placement, work, observe)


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
    """The project, and the callable that builds its `Trial` in place of the entrypoint, if any."""
    if (memo := memo_of(checkpoint)) is None:
        return Project(experiment), trial
    from harness.determined.project import DeterminedProject
    from harness.determined.translation import Translation

    project = DeterminedProject(experiment, Translation(memo["ignored"], memo["variables"]))
    return project, project.maker_of(trial) if trial else project.make_trial
