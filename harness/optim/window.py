"""Accumulation windows: where they end, and the weighted sums that they collect."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness.optim.gradients import Grads, add


class Cadence:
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


class Window:
    """Weighted sums of gradients, by roster index. A parameter that had none has no sum."""

    def __init__(self) -> None:
        self.sums: dict[int, Tensor] = {}
        self.weight = 0.0
        self.is_local = False
        """Whether the sums differ between ranks, and so have yet to be reduced."""

    def add(self, indices: Sequence[int], grads: Grads, weight: float) -> None:
        if not weight:
            return
        self.weight += weight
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
        trial = Window()
        trial.sums = {index: self.sums[index].clone() for index in indices if index in self.sums}
        trial.add(indices, grads, weight)
        return trial.take(indices)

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
        """Add a stored window to this one."""
        for index, stored in state["sums"].items():
            stored = stored.to(parameters[index].device)
            self.sums[index] = add(self.sums.get(index), stored)
        self.weight += state["weight"]
        self.is_local |= state["is_local"]


def _widen(grad: Tensor) -> Tensor:
    """Sixteen bits would lose small terms, and overflow on weights such as token counts."""
    return grad.float() if grad.itemsize < 4 else grad
