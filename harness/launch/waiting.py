"""Waiting for ranks that have yet to arrive."""

import math
import sys
import time
from collections.abc import Callable, Iterable
from itertools import groupby

from harness.launch.failure import StoppedAtRendezvous
from harness.launch.signals import active_request

# Seconds:
STOP_GRACE = 2.0  # for ranks that are about to meet, which can then checkpoint as usual
SILENCE = 20.0  # before a wait is mentioned
_POLL_INTERVALS = 0.005, 0.25


def wait_until(done: Callable[[], object], waiting: Callable[[], str], timeout: float) -> None:
    """Polls, because a signal's handler cannot run while a library waits.

    `waiting` says who waits for whom, as in "Rank 0 is waiting for rank 1". Raises TimeoutError,
    or StoppedAtRendezvous soon after a request to stop.
    """
    stop, began, (shortest, longest) = active_request(), time.monotonic(), _POLL_INTERVALS
    say_at, stop_at = SILENCE, math.inf
    while not done():
        waited = time.monotonic() - began
        if stop.requested:
            stop_at = min(stop_at, waited + STOP_GRACE)
        if stop.forced:
            raise KeyboardInterrupt
        if waited > stop_at:
            raise StoppedAtRendezvous()
        if waited > timeout:
            raise TimeoutError(f"{waiting()}, and gives up after {timeout:g} seconds.")
        if waited > say_at:
            print(f"{waiting()}. It gives up after {timeout:g} seconds.", file=sys.stderr)
            say_at = math.inf
        time.sleep(min(max(waited / 20, shortest), longest))


def named(ranks: Iterable[int]) -> str:
    """As in "rank 2", or "ranks 1, 4-7"."""
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda x: x[1] - x[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return f"rank{'s' * (sum(map(len, runs)) > 1)} {', '.join(spans)}"
