"""Keeps the ranks in step: the same calls in the same batches, and decisions taken together."""

import zlib
from collections.abc import Callable, Hashable, Sequence
from enum import IntFlag
from functools import reduce
from itertools import zip_longest
from operator import or_
from typing import Any, NamedTuple, NoReturn

from harness.collectives.base import Collectives
from harness.errors import HarnessError

_NOTICE = "notice"


class Request(IntFlag):
    """What any rank may ask of the training loop.

    The bits 1, 2, 4, 128 and 256 are the gradient engine's votes.
    """

    INTERRUPT = 8
    STOP = 16
    CHECKPOINT = 32
    VALIDATE = 64
    SMALLER_PIECES = 512


class Claim(NamedTuple):
    """A value that every rank should have alike, if it has one at all."""

    topic: str
    batch: int
    subject: Hashable
    value: Any
    detail: Any = None
    """Is not compared, and travels only when the values differ."""


OnMismatch = Callable[[dict[int, Claim]], None]
"""Gets the claims by rank. It is called on all ranks, so it may raise or use collectives."""


class Agreement:
    """This rank's votes, its backward and step calls, and its claims, until the next exchange.

    The gradient engine sends the votes and a digest of the rest along with gradients, so agreeing
    needs no message of its own. A bit that any rank votes for is decided on all by one exchange.
    """

    def __init__(self, collectives: Collectives, notify: Callable[[str], None] = print) -> None:
        self._collectives, self._notify = collectives, notify
        self._alone = collectives.size == 1
        self._calls: list[tuple[int, str]] = []
        self._claims: list[Claim] = []
        self._handlers: dict[str, OnMismatch] = {}
        self._told: set[Hashable] = set()
        self._votes = self._decided = 0

    def record(self, batch: int, call: str) -> None:
        if not self._alone:
            self._calls.append((batch, call))
            self._collectives.heartbeat.mark(batch, call)

    def forget(self, batch: int) -> None:
        """Take back a batch's calls, which need not be the same on all ranks."""
        self._calls = [call for call in self._calls if call[0] != batch]

    def claim(self, claim: Claim) -> None:
        if not self._alone:
            self._claims.append(claim)

    def withdraw_claims(self, topic: str) -> None:
        self._claims = [claim for claim in self._claims if claim.topic != topic]

    def on_mismatch(self, topic: str, handler: OnMismatch) -> None:
        self._handlers[topic] = handler

    def tell(self, cause: Hashable, text: str) -> None:
        """Show the user `text`, once for each cause, whichever ranks find it."""
        if cause not in self._told:
            self._told.add(cause)
            if self._collectives.rank:
                self.claim(Claim(_NOTICE, 0, cause, text))
            else:
                self._notify(text)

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

    def withdraw(self, bits: int) -> None:
        """Forget these bits, voted for or decided. All ranks call this together."""
        self.take(bits)
        self._votes &= ~int(bits)

    def ballot(self) -> tuple[int, int]:
        """The digest and the votes to send in the next exchange."""
        compared = self._calls, [claim[:-1] for claim in self._claims]
        return zlib.crc32(repr(compared).encode()), self._votes

    def conclude(self, ballots: Sequence[tuple[int, int]]) -> None:
        """Count every rank's ballot."""
        digests, votes = zip(*ballots, strict=True)
        own = self._calls, self._claims
        self._calls, self._claims, self._votes = [], [], 0
        self._decided |= reduce(or_, votes)
        if len(set(digests)) > 1:
            calls, claims = zip(*self._collectives.allgather_object(own), strict=True)
            if found := first_mismatch(calls):
                _fail(calls, *found)
            self._compare(claims)

    def poll(self, item: Any = None) -> list[Any]:
        """Agree now, with a message of its own. Returns every rank's `item`."""
        found = self._collectives.allgather_object((self.ballot(), item))
        self.conclude([ballot for ballot, _ in found])
        return [item for _, item in found]

    def _compare(self, by_rank: Sequence[Sequence[Claim]]) -> None:
        grouped: dict[Any, dict[int, Claim]] = {}
        for rank, claims in enumerate(by_rank):
            for claim in claims:
                grouped.setdefault(claim[:3], {})[rank] = claim
        for (topic, _, subject), found in grouped.items():
            first, *others = (claim.value for claim in found.values())
            if topic == _NOTICE:
                if self._collectives.rank == 0:
                    self.tell(subject, first)
            elif any(repr(value) != repr(first) for value in others):
                self._handlers[topic](found)


def first_mismatch(by_rank: Sequence[Sequence[object]]) -> tuple[int, int] | None:
    """The first rank whose list is not rank 0's, and the position at which they differ."""
    for rank, items in enumerate(by_rank):
        for position, (first, other) in enumerate(zip_longest(by_rank[0], items)):
            if first != other:
                return rank, position
    return None


def _fail(calls: Sequence[Sequence[tuple[int, str]]], rank: int, position: int) -> NoReturn:
    batch = min(calls[r][position][0] for r in (0, rank) if position < len(calls[r]))
    first, other = ([call for index, call in calls[r] if index == batch] for r in (0, rank))
    advice = (
        "Take a decision such as skipping a batch, or which optimizer to step, on "
        "`context.distributed.mean(value)`, which is the same on all ranks. To leave out one "
        "rank's samples, call `context.backward(loss, weight=0)` there."
    )
    if first and other and first.count("backward") != other.count("backward"):
        advice += " If each rank goes backward in chunks, set `optimizations.reduce: at_step`."
    made = [", ".join(each) or "neither backward nor step" for each in (first, other)]
    raise HarnessError(
        f"the ranks disagree in batch {batch}: rank 0 called {made[0]}, but rank {rank} called "
        f"{made[1]}. All ranks must make the same backward and step calls. {advice}"
    )
