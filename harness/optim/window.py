"""Accumulation windows: where they end, and the weighted sums that they collect."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from harness.optim.gradients import Grads, add


class AccumulationSchedule:
    """Window lengths by starting epoch. A window keeps the length of the epoch that it opens in."""

    def __init__(self, frequency: int | dict[int, int]) -> None:
        self.frequency = frequency
        by_epoch = frequency if isinstance(frequency, dict) else {0: frequency}
        self._changes = sorted(by_epoch.items())

    def length_at(self, epoch: int) -> int:
        return next(length for start, length in reversed(self._changes) if start <= epoch)

    def windows_in(self, batches: int, batches_per_epoch: int | None) -> int:
        """How many windows the first `batches` fill, counting a short last one."""
        windows = position = 0
        ends = [start * (batches_per_epoch or batches) for start, _ in self._changes[1:]]
        for (_, length), end in zip(self._changes, [*ends, batches], strict=True):
            opened = max(-(-(min(end, batches) - position) // length), 0)
            windows += opened
            position += opened * length
        return windows


@dataclass(frozen=True)
class WindowPosition:
    """The batches of an optimizer's latest window: from `start`, up to but not including `end`."""

    start: int = 0
    end: int = 0
    length: int = 1
    """As scheduled. The run's last window may end sooner."""
    closed: int = 0
    """How many windows have ended."""


class GradSum:
    """Weighted sums of gradients, by parameter number. A parameter that had none has no sum."""

    def __init__(self) -> None:
        self.sums: dict[int, Tensor] = {}
        self.weight = 0.0
        self.is_local = False
        """Whether the sums differ between ranks, and so have yet to be reduced."""

    def add(self, indices: Sequence[int], grads: Grads, weight: float, local: bool = False) -> None:
        """Count one more batch. `local` says that its gradients are this rank's own."""
        self.weight += weight
        self.is_local |= local
        self.add_terms(indices, grads, weight)

    def add_terms(self, indices: Sequence[int], grads: Grads, weight: float) -> None:
        """Add to a batch that has been counted."""
        if not weight:
            return
        sums, terms, first_terms = [], [], {}
        with torch.no_grad():
            for index, grad in zip(indices, grads, strict=True):
                if grad is None:
                    continue
                total = self.sums.get(index)
                if grad.is_sparse or (total is not None and total.is_sparse):
                    self.sums[index] = add(total, _widen(grad) * weight)
                elif total is None:
                    first_terms[index] = _widen(grad)
                else:
                    sums.append(total)
                    terms.append(grad)
            if sums:
                torch._foreach_add_(sums, terms, alpha=weight)
            if first_terms:
                # A Python number would be made into a tensor again for each gradient.
                factor = torch.tensor(weight, dtype=torch.float64, device="cpu")
                weighted = torch._foreach_mul(list(first_terms.values()), factor)
                self.sums.update(zip(first_terms, weighted, strict=True))

    def with_added(self, indices: Sequence[int], grads: Grads, weight: float) -> Grads:
        """The sums that `add` would leave, to the bit, without changing them."""
        copy = GradSum()
        copy.sums = {index: self.sums[index].clone() for index in indices if index in self.sums}
        copy.add_terms(indices, grads, weight)
        return copy.take(indices)

    def indices(self) -> list[int]:
        return list(self.sums)

    def peek(self, indices: Sequence[int]) -> Grads:
        return [self.sums.get(index) for index in indices]

    def take(self, indices: Sequence[int]) -> Grads:
        return [self.sums.pop(index, None) for index in indices]

    def take_mean(self, indices: Sequence[int], parameters: Sequence[Tensor]) -> Grads:
        if dense := [total for total in self.sums.values() if not total.is_sparse]:
            torch._foreach_div_(dense, self.weight)
        return [
            None if mean is None else (mean / self.weight if mean.is_sparse else mean).to(p.dtype)
            for mean, p in zip(self.take(indices), parameters, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "weight": self.weight, "is_local": self.is_local}

    def absorb(self, state: dict[str, Any], parameters: Sequence[Tensor]) -> None:
        """Add stored sums to these."""
        for index, stored in state["sums"].items():
            stored = stored.to(parameters[index].device)
            self.sums[index] = add(self.sums.get(index), stored)
        self.weight += state["weight"]
        self.is_local |= state["is_local"]


class Window:
    """One optimizer's open window: where it lies, and what it has collected."""

    def __init__(self, schedule: AccumulationSchedule) -> None:
        self.schedule = schedule
        self.position = WindowPosition()
        self.sums = GradSum()

    def advance(self, batch: int, epoch: int) -> None:
        """Open the next window, if this batch lies beyond the last."""
        if batch >= self.position.end:
            length = self.schedule.length_at(epoch)
            self.position = WindowPosition(batch, batch + length, length, self.position.closed)

    def end_with(self, batch: int) -> None:
        self.position = replace(self.position, end=batch + 1)

    def ends_with(self, batch: int) -> bool:
        return self.position.end == batch + 1

    def take_sums(self) -> GradSum:
        sums, self.sums = self.sums, GradSum()
        return sums

    def count_closed(self) -> None:
        now = self.position
        self.position = WindowPosition(now.start, now.end, now.length, now.closed + 1)

    def seek(self, batches: int, epoch: int) -> None:
        """Stand where `batches` would have led, had all windows been as long as this epoch's."""
        length = self.schedule.length_at(epoch)
        closed, begun = divmod(batches, length)
        start = batches - begun
        self.position = WindowPosition(start, start + length if begun else start, length, closed)

    def state_dict(self) -> dict[str, int]:
        """The position, which all ranks share. The sums are stored by rank."""
        return {key: getattr(self.position, field) for field, key in _STORED_AS.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = WindowPosition(**{field: state[key] for field, key in _STORED_AS.items()})


_STORED_AS = {
    "start": "window_start",
    "end": "window_end",
    "length": "length",
    "closed": "windows_closed",
}


def _widen(grad: Tensor) -> Tensor:
    """Sixteen bits would lose small terms, and overflow on weights such as token counts."""
    return grad.float() if grad.itemsize < 4 else grad
