"""Keeps the ranks in step: the same calls in the same batches, and decisions taken together."""

import zlib
from collections.abc import Sequence
from enum import IntFlag
from functools import reduce
from itertools import zip_longest
from operator import or_
from typing import NoReturn

from harness.collectives.base import Collectives
from harness.errors import HarnessError


class Request(IntFlag):
    """What any rank may ask of the training loop. The lower bits are the gradient engine's."""

    INTERRUPT = 8
    STOP = 16
    CHECKPOINT = 32
    VALIDATE = 64


class Agreement:
    """This rank's votes, and a digest of its backward and step calls, until the next exchange.

    The gradient engine sends both along with gradients, so agreeing needs no message of its own.
    A bit that any rank votes for is decided on all ranks by the same exchange.
    """

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self._alone = collectives.size == 1
        self._calls: list[tuple[int, str]] = []
        self._votes = self._decided = 0

    def record(self, batch: int, call: str) -> None:
        if not self._alone:
            self._calls.append((batch, call))
            self._collectives.heartbeat.mark(batch, call)

    def forget(self, batch: int) -> None:
        """Take back the calls of a batch that is abandoned."""
        self._calls = [call for call in self._calls if call[0] != batch]

    def vote(self, bits: int) -> None:
        if self._alone:
            self._decided |= int(bits)
        else:
            self._votes |= int(bits)

    def decided(self, bits: int) -> int:
        return self._decided & int(bits)

    def take(self, bits: int) -> int:
        """Those of `bits` that have been decided, which are then forgotten."""
        taken = self.decided(bits)
        self._decided ^= taken
        return taken

    def ballot(self) -> tuple[int, int]:
        """The digest and the votes to send in the next exchange."""
        return zlib.crc32(repr(self._calls).encode()), self._votes

    def conclude(self, ballots: Sequence[tuple[int, int]]) -> None:
        """Count every rank's ballot."""
        digests, votes = zip(*ballots, strict=True)
        if len(set(digests)) > 1:
            self._fail()
        self._calls, self._votes = [], 0
        self._decided |= reduce(or_, votes)

    def poll(self) -> None:
        """Agree now, with a message of its own."""
        self.conclude(self._collectives.allgather_object(self.ballot()))

    def _fail(self) -> NoReturn:
        calls = self._collectives.allgather_object(self._calls)
        rank, position = first_mismatch(calls) or (0, 0)
        batch = min(calls[r][position][0] for r in (0, rank) if position < len(calls[r]))

        def describe(r: int) -> str:
            made = [call for index, call in calls[r] if index == batch]
            return f"rank {r} called {', '.join(made) or 'neither backward nor step'}"

        raise HarnessError(
            f"the ranks disagree in batch {batch}: {describe(0)}, but {describe(rank)}. All ranks "
            "must make the same backward and step calls. To leave out one rank's samples, call "
            "`context.backward(loss, weight=0)` there."
        )


def first_mismatch(by_rank: Sequence[Sequence[object]]) -> tuple[int, int] | None:
    """The first rank whose list is not rank 0's, and the position at which they differ."""
    for rank, items in enumerate(by_rank):
        for position, (first, other) in enumerate(zip_longest(by_rank[0], items)):
            if first != other:
                return rank, position
    return None
