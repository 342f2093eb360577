"""Keeps a batch's backward calls apart, where each is a mean over items of its own.

One large batch would give the sum of those means. So under accumulation each call has its own sum
and its own total weight, while `.grad` holds all of the calls together, as it would serially.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.optim.gradients import Grads, get_grads
from harness.optim.ledger import GradSnapshot

MOST_CALLS = 8
"""Each costs two copies of the gradients. Later ones count with the last of these."""


class _Call(NamedTuple):
    """A finished backward call: its weight, and what `.grad` held after it, by parameter."""

    number: int
    weight: float
    grads: dict[int, Tensor]


class CallSplit:
    """The calls of the current batch, but for the latest, which is what `.grad` has gained."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._calls: list[_Call] = []
        self._latest = 1
        self._seen: list[GradSnapshot] = []

    def __len__(self) -> int:
        return len(self._calls)

    def clear(self) -> None:
        self._calls, self._seen, self._latest = [], [], 1

    @torch.no_grad()
    def close_call(self, weight: float, next_number: int) -> None:
        """Just before the next call. Calls that are not closed count as one."""
        grads = {i: grad for i, grad in enumerate(get_grads(self._parameters)) if grad is not None}
        for grad in () if weight else grads.values():
            grad.nan_to_num_(0, 0, 0)  # A mean over nothing must not spoil the later calls.
        self._calls.append(_Call(self._latest, weight, {i: g.clone() for i, g in grads.items()}))
        self._latest = next_number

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
