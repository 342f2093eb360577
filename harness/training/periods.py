"""When validations and checkpoints are due."""

import time
from functools import cached_property

from harness.collectives.agreement import Request
from harness.config import Period
from harness.training.session import Session


class Recurring:
    """Due at multiples of a period, counted from the start of the run."""

    def __init__(self, session: Session, period: Period | None, request: Request) -> None:
        self._run, self._request = session.run, request
        self._session, self._period = session, period
        self._epochs = 0
        self._seconds = 0.0
        if period and period.unit == "minutes":
            self._seconds = period.value * 60
        elif period and period.unit == "epochs":
            self._epochs = period.value
        self._deadline: float | None = None

    @cached_property
    def _batches(self) -> int:
        """The period in batches, or 0. Worked out late, since a script gives its data late."""
        if (period := self._period) and period.unit in ("batches", "records"):
            return self._session.batches_in(period.unit, period.value) or 0
        return 0

    def is_due(self, ended_epoch: bool) -> bool:
        """Asked once after each batch."""
        progress = self._run.progress
        if self._batches:
            return progress.batches % self._batches == 0
        if self._epochs:
            return ended_epoch and progress.epoch % self._epochs == 0
        return bool(self._seconds) and self._time_is_up()

    def _time_is_up(self) -> bool:
        """Clocks differ, so rank 0's is put to the vote."""
        agreement, now = self._run.agreement, time.monotonic()
        if self._deadline is None:  # From now, so that a slow validation leaves time to train.
            self._deadline = now + self._seconds
        if now >= self._deadline and self._run.collectives.rank == 0:
            agreement.vote(self._request)
            self._deadline = float("inf")
        if is_up := bool(agreement.take(self._request)):
            self._deadline = None
        return is_up
