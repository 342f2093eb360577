"""What the commands need of a Determined project, beyond what they need of a native one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.config import Config, Experiment, load
from harness.config.fields import is_command
from harness.determined import cluster
from harness.determined.detection import state_file
from harness.determined.errors import own_loop_error
from harness.determined.translation import Translation
from harness.experiment.project import Project
from harness.formatting import printable
from harness.launch.external import external_rank
from harness.runs import RunFolder

if TYPE_CHECKING:
    from harness.training.offline import Plan


class DeterminedProject(Project):
    """Its entrypoint is a `PyTorchTrial`, or a script."""

    def __init__(self, experiment: Experiment, translation: Translation) -> None:
        super().__init__(experiment)
        self.translation = translation
        self.work = partial(_train, translation)
        self.make_trial = partial(_make_trial, translation, [])

    def maker_of(self, trial: Callable[..., Any]) -> Callable[..., Any]:
        """As `make_trial`, for a `PyTorchTrial` that is given in Python."""
        return partial(_make_trial, self.translation, [], trial=trial)

    def entered(self) -> AbstractContextManager[None]:
        for notice in () if external_rank() else self.translation.notices:
            print(printable(notice), file=sys.stderr)
        return self.translation.surroundings()

    def dry_run(self) -> tuple[Config, Plan]:
        """With the length that a script passes to `fit`. One with its own loop is not run."""
        if self.translation.has_own_loop:
            return self._plan_of_own_loop()
        from harness.experiment.preflight import dry_run

        lengths: list[dict[str, int] | None] = []
        make_trial = partial(_make_trial, self.translation, lengths)
        try:
            config, plan = dry_run(self.experiment, make_trial)
            if lengths[-1] in (None, config.searcher.max_length.model_dump()):
                return config, plan
            return dry_run(self._with(f"searcher.max_length={lengths[-1]}"), make_trial)
        finally:
            cluster.host = None

    def to_train(self, output: Path | None) -> Experiment:
        """With the length that the script asked for when the run in `output` started."""
        if self.translation.length_from != "script" or not (output and RunFolder(output).exists()):
            return self.experiment
        length = RunFolder(output).record()["config"]["searcher"]["max_length"]
        return self._with(f"searcher.max_length={length}")

    def to_verify(self) -> Experiment:
        if self.translation.has_own_loop:
            raise own_loop_error("verify it")
        weights = self.experiment.config.initial_weights
        is_foreign = weights and state_file(weights, self.experiment.project)
        if is_foreign or self.translation.origin.location:
            print("Verifying starts from new weights, not from the checkpoint.", file=sys.stderr)
        changes = ["initial_weights=null"] if is_foreign else []
        if is_command(self.experiment.config.entrypoint):  # Only the script knows its length.
            length = self.dry_run()[0].searcher.max_length
            changes.append(f"searcher.max_length={length.model_dump()}")
        return self._with(*changes) if changes else self.experiment

    def _plan_of_own_loop(self) -> tuple[Config, Plan]:
        from harness.training.offline import Plan

        config = self.experiment.resolve(next(iter(self.experiment.points_to_check())))
        notice = "The script has a loop of its own, and was not run. `harness run --test` tries it."
        return config, Plan(None, None, None, {}, [notice])

    def _with(self, *overrides: str) -> Experiment:
        return load(self.experiment.raw, overrides, project=self.experiment.project)


def _train(translation: Translation, *arguments: Any) -> Any:
    from harness.determined import ranks  # It imports torch, which only the ranks need.

    return ranks.train(translation, *arguments)


def _make_trial(
    translation: Translation, lengths: list[Any], context: Any, trial: Any = None
) -> Any:
    """Adds to `lengths` what replaces the config's length, if anything does."""
    from harness.determined import ranks

    built, length = ranks.build(translation, context, trial)
    lengths.append(length)
    return built
