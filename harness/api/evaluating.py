"""`harness.evaluate`: everything that the command of that name does."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from harness.api.projects import Folder
from harness.api.trained import use_checkpoint
from harness.determined.detection import state_file
from harness.errors import UsageError
from harness.runs.checkpoints import open_checkpoint
from harness.training import offline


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
    return use_checkpoint(
        location, checkpoint, offline.evaluate, project=project, trial=trial, overrides=overrides
    )
