"""Closes the accumulation windows that a script leaves open."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from harness.optim import BatchInfo
from harness.script import notices
from harness.script.weights import WeightsSummary, values_preserved
from harness.training.session import Session


@dataclass
class Break:
    """The generators and weights at the moment when a script left `epochs` early.

    A generator cannot tell `break` from an exception on one rank, after which a collective would
    hang. So the loop is ended only at the script's next call, which all ranks make.
    """

    generators: dict[str, Any]
    weights: WeightsSummary
    is_last_call: bool = False
    """Whether no call has followed before the end of the `with` block."""


class ScriptWindows:
    """Takes the optimizer steps that fall due outside the script's own calls of `step()`."""

    def __init__(self, session: Session) -> None:
        self._session, self._run = session, session.run
        self.last_batch: BatchInfo | None = None
        self.is_closing = False

    @contextmanager
    def closing(self) -> Iterator[None]:
        self.is_closing = True
        try:
            yield
        finally:
            self.is_closing = False

    def flush(self, left: Break | None = None) -> None:
        """Step on the gradients of open windows, now that a loop has no more batches."""
        engine, batches = self._run.engine, self._run.progress.batches
        is_open = any(
            each.position.start < batches < each.position.end for each in engine.optimizers
        )
        if not (is_open and self.last_batch):
            return
        # The step was due before the script wrote these, as when it goes back to its best weights.
        written = left.weights.written_since() if left else []
        with self.closing(), values_preserved(written):
            engine.flush(self.last_batch._replace(index=batches - 1))
        self.step_schedulers()
        if written or (left and left.is_last_call):
            notices.tell_of_late_step(self._run)

    def step_schedulers(self) -> None:
        for scheduler in self._run.schedulers:
            scheduler.catch_up(self._run.progress, self._session.extent.batches_per_epoch)
