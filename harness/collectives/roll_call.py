"""Finds out whether the other ranks make a call that this one is making, or have passed it by."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_ONCE_NEEDED = 0.005


class RollCall:
    """Goes through a key-value store, so that a call which is not answered leaves nothing open.

    `position` only grows, and is the same on all ranks at the same point of the run. A rank that
    is further on will never answer. So the outcome follows from the code, never from the timing.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, position: Callable[[], int]):
        self._store: Any = dist.PrefixStore("roll call", store)
        self._rank, self._size, self._position = rank, size, position
        self._latest = (-1, 0)
        self._used_keys: list[str] = []
        self._closing = threading.Event()
        self._poster = threading.Thread(target=self._post_when_still, daemon=True)
        self._poster.start()

    def meet(self, subject: str, note: Any = None) -> list[Any] | None:
        """Every rank's `note`, if all come with this subject. None if this one is left alone."""
        while answers := self._answers([self._rank, subject, note]):
            _, subjects, notes = zip(*sorted(answers), strict=True)
            if len(set(subjects)) == 1:
                return list(notes)
            if subject == subjects[0]:  # It is mostly rank 0 that makes a call more.
                return None
        return None

    def close(self) -> None:
        self._closing.set()
        self._poster.join(timeout=1)  # Rank 0's store may have stopped answering.

    def _answers(self, own: Any) -> list[Any] | None:
        store, position = self._store, self._position()
        self._latest = position, (self._latest[1] + 1 if self._latest[0] == position else 0)
        key, started = str(self._latest), time.monotonic()
        store.append(key, json.dumps(own) + "\n")
        while True:
            waited = time.monotonic() - started
            # Read first, since a rank that has answered may move on at once.
            is_passed = waited > _SECONDS_ONCE_NEEDED and self._furthest() > position
            if len(lines := store.get(key).splitlines()) == self._size:
                break
            if is_passed:
                store.set("needed", "")
                self._used_keys.append(key)
                return None
            time.sleep(min(max(2e-5, waited / 20), 0.01))
        if self._rank == 0:  # All ranks are here, so none reads an earlier key again.
            for used in self._used_keys:
                store.delete_key(used)
        self._used_keys = [key]
        return list(map(json.loads, lines))

    def _furthest(self) -> int:
        return int(self._store.compare_set("furthest", "", "0"))

    def _post_when_still(self) -> None:
        """A rank that has passed a call by soon waits for the caller. Training sends nothing."""
        seconds, seen, posted = _SECONDS_BETWEEN_LOOKS, -1, -1
        with suppress(RuntimeError):  # Rank 0, and the store with it, may be gone.
            while not self._closing.wait(seconds):
                if posted < (position := self._position()) == seen:
                    while (known := self._furthest()) < position:
                        self._store.compare_set("furthest", str(known), str(position))
                    if self._store.check(["needed"]):
                        seconds = _SECONDS_ONCE_NEEDED
                    posted = position
                seen = position
