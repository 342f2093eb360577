"""Keeps the ranks in step: the same calls in the same batches, and decisions taken together."""

import zlib
from typing import NoReturn

from harness.collectives import Collectives
from harness.errors import HarnessError
from harness.optim.replicas import first_difference


class Vote:
    """Bits that any rank may set, and that all ranks see set after the same reduction."""

    NEEDS_GLOBAL_GRAD = 1
    TOUCHED_GRAD = 2
    SENT_TOO_EARLY = 4
    INTERRUPT = 8
    STOP = 16
    CHECKPOINT = 32
    VALIDATE = 64


class Agreement:
    """Rides on the messages that gradients need anyway, so agreeing costs none of its own."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self._alone = collectives.size == 1
        self._calls: list[tuple[int, str]] = []
        self.digest = 0
        self.votes = 0
        self.decided = 0

    def note(self, batch: int, call: str) -> None:
        if not self._alone:
            self._calls.append((batch, call))
            self.digest = zlib.crc32(f"{batch}{call}".encode(), self.digest)
            self._collectives.heartbeat.mark(batch, call)

    def vote(self, bits: int) -> None:
        if self._alone:
            self.decided |= bits
        else:
            self.votes |= bits

    def take(self, bits: int) -> int:
        """Those of `bits` that have been decided, which are then forgotten."""
        taken = self.decided & bits
        self.decided ^= taken
        return taken

    def conclude(self, same_calls: bool, votes: int) -> None:
        """Record the outcome of an exchange that carried every rank's `digest` and `votes`."""
        if not same_calls:
            self._fail()
        self._calls.clear()
        self.digest = self.votes = 0
        self.decided |= votes

    def poll(self) -> None:
        """Agree now, with a message of its own."""
        ballots = self._collectives.allgather_object((self.digest, self.votes))
        votes = 0
        for _, bits in ballots:
            votes |= bits
        self.conclude(len({digest for digest, _ in ballots}) == 1, votes)

    def _fail(self) -> NoReturn:
        calls = self._collectives.allgather_object(self._calls)
        rank, position = first_difference(calls) or (0, 0)
        batch = min(calls[r][position][0] for r in (0, rank) if position < len(calls[r]))

        def describe(r: int) -> str:
            made = [call for index, call in calls[r] if index == batch]
            return f"rank {r} called {', '.join(made) or 'neither backward nor step'}"

        raise HarnessError(
            f"the ranks disagree in batch {batch}: {describe(0)}, but {describe(rank)}. All ranks "
            "must make the same backward and step calls. To leave out one rank's samples, call "
            "`context.backward(loss, weight=0)` there."
        )
