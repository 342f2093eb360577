"""Keeps a batch's backward calls apart, where each is a mean over items of its own.

One large batch would give the sum of those means. So under accumulation each call has its own sum
and its own total weight, while `.grad` holds all of the calls together, as it would serially.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.callers import user_line
from harness.collectives.agreement import Agreement
from harness.optim.gradients import Grads, get_grads
from harness.optim.ledger import GradSnapshot
from harness.optim.window import GradSum

# Votes: that the trial's backward calls have weights of their own, and that a window has such sums.
SPLITS, HAS_LATER_CALLS = 128, 256

_MOST_CALLS = 8  # Each costs two copies of the gradients. Later ones count with the last of these.
_UNSPLIT = (
    "{line}: backward calls with different weights were added up before they could be kept apart, "
    "so that window is not exact. Pass `weight=` to every backward call of every batch, and make "
    f"at most {_MOST_CALLS} of them in one."
)


class _ClosedCall(NamedTuple):
    """A finished backward call: its weight, and what `.grad` held after it, by parameter."""

    number: int
    weight: float
    grads: dict[int, Tensor]


class CallSplit:
    """The calls of the current batch, but for the latest, which is what `.grad` has gained."""

    def __init__(self, parameters: list[Tensor], agreement: Agreement) -> None:
        self._parameters, self._agreement = parameters, agreement
        self._calls: list[_ClosedCall] = []
        self._seen: list[GradSnapshot] = []
        self._latest = 1
        self._has_own_weights = False

    def __len__(self) -> int:
        return len(self._calls)

    def clear(self) -> None:
        self._calls, self._seen, self._latest, self._has_own_weights = [], [], 1, False

    def begin_call(self, number: int, is_own: bool, previous: float, is_global: bool) -> None:
        """Close the call before, whose weight is `previous`. Calls left open count as one.

        Before a call that is reduced at once that is done in any case, since the other ranks' votes
        arrive only with its gradient.
        """
        self._has_own_weights |= is_own
        if number == 1:
            return
        self.forget_changed()
        if self._has_own_weights:
            self._agreement.vote(SPLITS)
        if len(self._calls) + 1 == _MOST_CALLS:
            if is_own and previous != self._calls[-1].weight:
                self._tell()
        elif self._has_own_weights or is_global or self._agreement.decided(SPLITS):
            self._close_call(previous)
            self._latest = number

    def end_call(self, is_local: bool) -> None:
        if self._calls and not (is_local or self._agreement.decided(SPLITS)):
            self._calls, self._latest = [], 1
        self.remember()

    def later_calls(self, sums: GradSum, is_local: bool) -> Iterator[tuple[int, GradSum, float]]:
        """Each later call that any rank has: its number, this rank's sums, and its share.

        A batch that lacks a call counts as zeros for it, as it would in a plain mean.
        """
        samples = {1: sums.samples} | {number: each.samples for number, each in sums.later.items()}
        is_uneven = any(each.weight != each.samples for each in sums.later.values())
        own = samples, is_uneven, sums.has_merged_calls
        by_rank, uneven, merged = zip(
            *self._agreement.poll(own) if is_local else [own], strict=True
        )
        if any(uneven) and any(merged):
            self._tell()
        for number in sorted(set().union(*by_rank) - {1}):
            share = sum(each.get(number, 0) for each in by_rank) / sum(each[1] for each in by_rank)
            yield number, sums.later.get(number) or GradSum(), share

    def remember(self) -> None:
        """After the engine has changed `.grad`."""
        self._seen = list(map(GradSnapshot.of, self._parameters)) if self._calls else []

    def forget_changed(self) -> None:
        """What the trial has zeroed or edited no longer holds the earlier calls."""
        for index, seen in enumerate(self._seen):
            if seen.has_changed():
                for call in self._calls:
                    call.grads.pop(index, None)
        self._seen = []

    def scale(self, indices: Sequence[int], factor: float) -> None:
        for call in self._calls:
            for index in call.grads.keys() & set(indices):
                call.grads[index].mul_(factor)

    def parts(self, indices: Sequence[int], weight: float) -> Iterator[tuple[int, float, Grads]]:
        """Each call's number, its weight and its part of `.grad`. `weight` is the latest's."""
        totals = [(c.number, c.weight, list(map(c.grads.get, indices))) for c in self._calls]
        totals.append((self._latest, weight, get_grads(self._parameters[i] for i in indices)))
        earlier: Grads = [None] * len(indices)
        for number, weight, grads in totals:
            pairs = zip(grads, earlier, strict=True)
            yield (
                number,
                weight,
                [a if a is None or b is None else a.detach() - b for a, b in pairs],
            )
            earlier = grads

    @torch.no_grad()
    def _close_call(self, weight: float) -> None:
        grads = {i: grad for i, grad in enumerate(get_grads(self._parameters)) if grad is not None}
        for grad in () if weight else grads.values():
            grad.nan_to_num_(0, 0, 0)  # A mean over nothing must not spoil the later calls.
        self._calls.append(
            _ClosedCall(self._latest, weight, {i: g.clone() for i, g in grads.items()})
        )

    def _tell(self) -> None:
        self._agreement.tell("unsplit", _UNSPLIT.format(line=user_line()))
