"""Closes the accumulation windows that a script leaves open."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from harness.optim import BatchInfo
from harness.script import notices
from harness.script.weights import WeightsSeen, kept
from harness.training.session import Session


@dataclass
class Break:
    """What there was when a script left `epochs` early.

    The loop is ended only at its next call, since this may be an exception on one rank.
    """

    generators: dict[str, Any]
    weights: WeightsSeen
    is_last_call: bool = False
    """Whether no call has followed before the end of the `with` block."""


class ScriptWindows:
    """Takes the steps that are not the script's own."""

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
        """Step on what is left in them, now that a loop has no more batches."""
        engine, batches = self._run.engine, self._run.progress.batches
        is_open = any(
            each.position.start < batches < each.position.end for each in engine.optimizers
        )
        if not (is_open and self.last_batch):
            return
        # The step was due before the script wrote these, as when it goes back to its best weights.
        written = left.weights.written_since() if left else []
        with self.closing(), kept(written):
            engine.flush(self.last_batch._replace(index=batches - 1))
        self.step_schedulers()
        if written or (left and left.is_last_call):
            notices.tell_of_late_step(self._run)

    def step_schedulers(self) -> None:
        for scheduler in self._run.schedulers:
            scheduler.catch_up(self._run.progress, self._session.extent.batches_per_epoch)
