"""Decides from what is known of every rank whether a launch has failed, and why."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from harness.collectives.heartbeat import HeartbeatSnapshot
from harness.launch.failure import Disagreement, Hang, RankDied, RankFailure
from harness.launch.placement import Placement

CAUSE_TIMEOUT = 3.0  # Seconds for a cause to become known, after only its effect has.
STORING_TIMEOUT = 60.0  # Seconds for rank 0 to finish a checkpoint, after another has failed.
_LONGEST_STEP = 2.0  # After a longer gap it is the judge that was suspended, and saw nothing.


@dataclass
class RankStatus:
    """The latest news of one rank."""

    snapshot: HeartbeatSnapshot = field(default_factory=HeartbeatSnapshot)
    joined: bool = False
    finished: bool = False
    stack: str | None = None
    failure: RankFailure | None = None


class Judge:
    """Is shown the ranks' statuses again and again, by the `Supervisor` or by a `Watchdog`."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._failures: dict[int, RankFailure] = {}  # By rank, in the order they became known.
        self._progress: object = None
        self._idle = 0.0
        self._checked = time.monotonic()
        self._cause_deadline = math.inf

    def verdict(self, ranks: Sequence[RankStatus]) -> RankFailure | None:
        """The first cause of failure, once there is one and it is known."""
        now = time.monotonic()
        # Progress on any rank counts, so one slow rank is not a hang.
        progress = [(each.snapshot.marks, each.snapshot.issued, each.joined) for each in ranks]
        step = min(now - self._checked, _LONGEST_STEP)
        self._idle = self._idle + step if progress == self._progress else 0.0
        self._progress, self._checked = progress, now

        for rank, each in enumerate(ranks):
            if each.failure:
                self._failures.setdefault(rank, each.failure)
        failures = self._failures.values()
        if causes := [each for each in failures if not each.secondary]:
            return causes[0]
        if (index := _first_difference(ranks)) is not None:
            return _disagreement(ranks, index)
        if failures:
            self._cause_deadline = min(self._cause_deadline, now + CAUSE_TIMEOUT)
            # A crash explains a lost connection, whichever became known first.
            likeliest = min(failures, key=lambda each: not isinstance(each, RankDied))
            return likeliest if now >= self._cause_deadline else None
        started = all(each.joined for each in ranks)
        limit = self.placement.timeout if started else self.placement.start_timeout
        if limit and self._idle > limit and not all(each.finished for each in ranks):
            return _hang(ranks, limit)
        return None


def _first_difference(ranks: Sequence[RankStatus]) -> int | None:
    """The number of the first remembered operation on which the ranks are known to differ."""
    seen: dict[int, int] = {}
    differing = [
        index
        for issued, recent in {(each.snapshot.issued, each.snapshot.recent) for each in ranks}
        for index, word in enumerate(recent, start=issued - len(recent))
        if seen.setdefault(index, word) != word
    ]
    furthest = max(each.snapshot.issued for each in ranks)
    ends = [each.snapshot.issued for each in ranks if each.finished]
    return min(differing + [end for end in ends if end < furthest], default=None)


def _disagreement(ranks: Sequence[RankStatus], index: int) -> Disagreement:
    calls = {}
    for rank, each in enumerate(ranks):
        if operation := each.snapshot.operation(index):
            calls[rank] = f"called {operation}"
        elif each.snapshot.issued > index:
            calls[rank] = "has gone past it"
        else:
            calls[rank] = "has finished" if each.finished else "has not reached it"
    tally = list(calls.values())
    # News of the others may only be late, so they are not to blame.
    known = [r for r, each in enumerate(ranks) if each.finished or each.snapshot.operation(index)]
    odd_one = min(
        reversed(known), key=lambda rank: (not ranks[rank].finished, tally.count(calls[rank]))
    )
    return Disagreement(
        f"The ranks disagree about collective operation {index + 1:,}. Every rank must make the "
        "same backward, step and collective calls, in the same order. Take a decision such as "
        "skipping a batch on `context.distributed.mean(value)`.\n" + _each(ranks, calls),
        odd_one,
    )


def _hang(ranks: Sequence[RankStatus], seconds: float) -> Hang:
    issued = {rank: each.snapshot.issued for rank, each in enumerate(ranks) if not each.finished}
    last = min(issued, key=issued.__getitem__)
    states = dict.fromkeys(range(len(ranks)), "has finished")
    for rank in issued:
        operation = ranks[rank].snapshot.operation(issued[last])
        states[rank] = f"waits for rank {last} in {operation}" if operation else "is stuck"
    return Hang(
        f"No rank has made progress for {seconds:g} seconds. If the trial is only slow, raise "
        "distributed.timeout.\n" + _each(ranks, states),
        last,
    )


def _each(ranks: Sequence[RankStatus], states: Mapping[int, str]) -> str:
    """A paragraph per rank, or per group of ranks that are in the very same state."""
    groups: dict[str, list[str]] = {}
    for rank, each in enumerate(ranks):
        paragraph = f"{each.snapshot.place}: {states[rank]}\n{each.stack or ''}".rstrip()
        groups.setdefault(paragraph, []).append(str(rank))
    return "\n".join(
        f"Rank{'s' * (len(group) > 1)} {', '.join(group)}, {paragraph}"
        for paragraph, group in groups.items()
    )
