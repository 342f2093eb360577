"""Going over data that was trained on before a resume, which may be slow."""

import time
from collections.abc import Iterable

from harness.collectives import Collectives

_SECONDS_BETWEEN_MEETINGS = 0.2


class ReplayInterrupted(Exception):
    """A signal has stopped the run before its first batch, so its checkpoint is still current."""


def replay(steps: Iterable[object], collectives: Collectives) -> None:
    """Exhaust `steps`. All ranks call this, each with any number of them, and leave it together."""
    heartbeat, numbered = collectives.heartbeat, enumerate(steps)
    while True:
        deadline, is_done = time.monotonic() + _SECONDS_BETWEEN_MEETINGS, True
        for number, _ in numbered:
            heartbeat.mark(number, "replaying the epoch")  # so that it is not taken for a hang
            if heartbeat.stop_requested or time.monotonic() > deadline:
                is_done = False
                break
        found = collectives.allgather_object((is_done, heartbeat.stop_requested))
        if any(must_stop for _, must_stop in found):
            raise ReplayInterrupted
        if all(has_finished for has_finished, _ in found):
            return
