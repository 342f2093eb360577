"""Tells from the ranks' heartbeats whether they disagree or hang."""

import time
from collections.abc import Sequence

from harness.collectives.heartbeat import Reading


def first_difference(readings: Sequence[Reading], finished: set[int]) -> int | None:
    """The number of the first remembered operation on which the ranks are known to differ."""
    seen: dict[int, int] = {}
    differing = [
        index
        for issued, recent in {(reading.issued, reading.recent) for reading in readings}
        for index, word in enumerate(recent, start=issued - len(recent))
        if seen.setdefault(index, word) != word
    ]
    furthest = max(reading.issued for reading in readings)
    differing += [readings[rank].issued for rank in finished if readings[rank].issued < furthest]
    return min(differing, default=None)


class IdleClock:
    """Counts the seconds for which no rank has moved, so one slow rank is not a hang."""

    def __init__(self, longest_tick: float) -> None:
        self._longest_tick = longest_tick
        self._progress: list[tuple[int, int]] = []
        self._checked = time.monotonic()
        self._idle = 0.0

    def tick(self, readings: Sequence[Reading]) -> float:
        now = time.monotonic()
        progress = [(reading.marks, reading.issued) for reading in readings]
        if progress == self._progress:
            # After a longer gap it is the watcher that was suspended or busy, and saw nothing.
            self._idle += min(now - self._checked, self._longest_tick)
        else:
            self._idle = 0.0
        self._progress, self._checked = progress, now
        return self._idle
