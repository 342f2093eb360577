"""`harness.load_trial`, for a checkpoint of any kind of project."""

import os
from collections.abc import Callable
from typing import Any

from harness.determined.detection import memo_of, state_file
from harness.runs.checkpoints import open_checkpoint
from harness.training import offline


def load_trial(
    path: str | os.PathLike[str],
    *,
    project: str | os.PathLike[str] | None = None,
    trial: Callable[..., Any] | None = None,
    device: str = "cpu",
) -> Any:
    """The trained trial of a checkpoint, or of a run's latest, with its models in eval mode.

    This imports and runs the code that the checkpoint's `entrypoint` names, so load only runs
    that you trust. Give `project` if that code has moved, or `trial` to supply the class yourself.
    """
    if state_file(path) or memo_of(open_checkpoint(path, notify=lambda _: None)):
        from harness.determined import loading

        return loading.load_trial(path, project, trial, device)
    return offline.load_trial(path, project=project, trial=trial, device=device)
