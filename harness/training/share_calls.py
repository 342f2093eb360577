"""Calls the trial on a rank's shares of data that it does not train on."""

from collections.abc import Callable, Iterator
from typing import Any

from harness.training.data.batches import Share
from harness.training.metrics import CallMetrics
from harness.training.micro_batches import MicroBatches
from harness.training.session import Session


class ShareCalls:
    """Calls `evaluate_batch` or `predict_batch` on one data set, whole shares or piece by piece.

    It remembers from pass to pass whether those calls use collectives.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._run = session, session.run
        self._micro_batches = MicroBatches.of(session)
        self._uses_collectives: bool | None = None

    def on(self, share: Share, index: int, call: Callable[[Any], Any]) -> Iterator[CallMetrics]:
        """The metrics that `call` returns for each piece, or for the share if it has samples."""
        if self._micro_batches:
            yield from self._micro_batches.evaluate(share, index, call)
            return
        with self._run.on_share(share.samples, share.total_samples) as means:
            if share.samples or self._might_be_awaited():
                before = self._collectives_so_far()
                returned = call(self._session.to_device(share.data))
                has_called = self._collectives_so_far() > before
                self._uses_collectives = self._uses_collectives or has_called
        if share.samples:
            yield CallMetrics.of_validation(returned, means)

    def end(self) -> None:
        """All ranks call this after each pass."""
        if self._micro_batches:
            self._micro_batches.end_validation()

    def _might_be_awaited(self) -> bool:
        """A rank with no sample sits a batch out, unless the call talks to other ranks."""
        if self._uses_collectives is None:
            return self._collectives_so_far() > 0
        return self._uses_collectives

    def _collectives_so_far(self) -> int:
        return self._run.trial_collectives + self._run.libraries.collectives
