"""An experiment, with the way in which its trial is made and trained."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.config import Config, Experiment

if TYPE_CHECKING:
    from harness.launch.trial import Work
    from harness.training.offline import Plan


class Project:
    """A native project, whose entrypoint names a `Trial`. Other kinds are subclasses."""

    work: Work | None = None
    """What each rank does, in place of the training loop."""
    make_trial: Callable[..., Any] | None = None
    """Makes a `Trial` from a context, in place of the entrypoint."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment

    def entered(self) -> AbstractContextManager[None]:
        """Around any use of the project's code."""
        return nullcontext()

    def dry_run(self) -> tuple[Config, Plan]:
        from harness.experiment.preflight import dry_run  # Slow, so after the file's errors.

        return dry_run(self.experiment)

    def to_train(self, output: Path | None) -> Experiment:
        return self.experiment

    def to_verify(self) -> Experiment:
        return self.experiment
