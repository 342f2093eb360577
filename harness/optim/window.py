"""Accumulation windows: where they end, and the weighted sums that they collect."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.errors import HarnessError
from harness.optim.gradients import Grads, add, grad_dtype
from harness.torch_internals import set_grad, storage_references

_RESIZED = (
    "a parameter went from the shape {} to {} inside an accumulation window. Resize it in a "
    "callback's `on_optimizer_step_end`, when the window is empty."
)


class AccumulationSchedule:
    """Window lengths by starting epoch. A window keeps the length of the epoch that it opens in."""

    def __init__(self, frequency: int | dict[int, int]) -> None:
        self.frequency = frequency
        by_epoch = frequency if isinstance(frequency, dict) else {0: frequency}
        self._changes = sorted(by_epoch.items())

    def length_at(self, epoch: int) -> int:
        return next(length for start, length in reversed(self._changes) if start <= epoch)

    def windows_in(self, batches: int, batches_per_epoch: int | None, start: int = 0) -> int:
        """How many windows the first `batches` fill from `start` on, counting a short last one."""
        windows, position = 0, start
        ends = [epoch * (batches_per_epoch or batches) for epoch, _ in self._changes[1:]]
        for (_, length), end in zip(self._changes, [*ends, batches], strict=True):
            opened = max(-(-(min(end, batches) - position) // length), 0)
            windows += opened
            position += opened * length
        return windows


class WindowPosition(NamedTuple):
    """The batches of an optimizer's latest window: from `start`, up to but not including `end`."""

    start: int = 0
    end: int = 0
    length: int = 1
    """As scheduled. The run's last window may end sooner."""
    closed: int = 0
    """How many windows have ended."""
    dropped: int = 0
    """How many of those had an overflow in place of an update."""


class GradSum:
    """Weighted sums of gradients, by parameter number. A parameter that had none has no sum."""

    def __init__(self) -> None:
        self.sums: dict[int, Tensor] = {}
        self.slots: dict[int, Tensor] = {}
        """Zeros in the buckets, for the sums that have yet to begin."""
        self.weight = 0.0
        self.unit = 1.0
        """The weight at which a gradient is added as it is. The sums are in multiples of it."""
        self.is_local = False
        """Whether the sums differ between ranks, and so have yet to be reduced."""
        self.samples = 0.0
        self.later: dict[int, GradSum] = {}
        """By their number in the batch: backward calls after the first that were kept apart."""
        self.has_merged_calls = False

    def add(self, indices: Sequence[int], grads: Grads, weight: float, local: bool = False) -> None:
        """Count one more batch. `local` says that its gradients are this rank's own."""
        self.weight += weight
        self.is_local |= local
        self.add_terms(indices, grads, weight)

    def of_call(self, number: int, samples: float) -> "GradSum":
        """The sums for a batch's backward call `number`, which counts that batch's samples."""
        sums = self if number == 1 else self.later.setdefault(number, GradSum())
        sums.samples += samples
        return sums

    def note_merged_calls(self) -> None:
        self.has_merged_calls = True

    def add_terms(
        self, indices: Sequence[int], grads: Grads, weight: float, may_keep: bool = False
    ) -> None:
        """Add to a batch that has been counted. `may_keep` says that `grads` have left `.grad`."""
        if not weight:
            return
        self._change_unit(weight)
        if not grads:
            return
        sums, terms = [], []
        with torch.no_grad():
            for index, grad in zip(indices, grads, strict=True):
                if grad is None:
                    continue
                total = self.sums.get(index)
                if total is None and (slot := self.slots.pop(index, None)) is not None:
                    total = self.sums[index] = slot
                if grad.is_sparse or (total is not None and total.is_sparse):
                    self.sums[index] = add(total, _wide_copy(grad))
                elif total is None:
                    keeps = may_keep and _can_be_added_to(grad)
                    self.sums[index] = grad if keeps else _wide_copy(grad)
                elif total.shape != grad.shape:
                    raise HarnessError(_RESIZED.format(list(total.shape), list(grad.shape)))
                else:
                    sums.append(total)
                    terms.append(grad)
            if sums:
                torch._foreach_add_(sums, terms)

    def lend(self, parameters: dict[int, Tensor], weight: float) -> dict[int, Tensor]:
        """Make the sums `.grad`, for autograd to add a batch of this weight. Returns those lent."""
        self._change_unit(weight)
        lent: dict[int, Tensor] = {}
        for index, total in (self.slots | self.sums).items():
            if (p := parameters.get(index)) is None or total.is_sparse:
                continue
            if total.dtype is grad_dtype(p) and total.shape == p.shape:
                set_grad(p, lent.setdefault(index, total))
        return lent

    def note_written(self, index: int) -> None:
        """Autograd has added this parameter's first gradient to the slot that was lent."""
        self.sums[index] = self.slots.pop(index)

    def indices(self) -> list[int]:
        return list(self.sums)

    def take(self, indices: Sequence[int]) -> Grads:
        for index in indices if self.slots else ():
            self.slots.pop(index, None)
        return [self.sums.pop(index, None) for index in indices]

    def take_mean(self, indices: Sequence[int], parameters: Sequence[Tensor]) -> Grads:
        count, means = self.weight / self.unit, []
        if any(not total.is_sparse for total in self.sums.values()):
            torch._foreach_div_([t for t in self.sums.values() if not t.is_sparse], count)
        for index, parameter in zip(indices, parameters, strict=True):
            if (mean := self.sums.pop(index, None)) is not None:  # one at a time, to free each
                mean = (mean / count if mean.is_sparse else mean).to(grad_dtype(parameter))
            means.append(mean)
        return means

    def state_dict(self) -> dict[str, Any]:
        later = {number: sums.state_dict() for number, sums in self.later.items()}
        counts = {"weight": self.weight, "samples": self.samples, "unit": self.unit}
        return {"sums": self.sums, "is_local": self.is_local, "later": later} | counts

    def absorb(self, state: dict[str, Any], parameters: Sequence[Tensor]) -> None:
        """Add stored sums to these."""
        unit = state.get("unit", 1.0)
        self.unit = self.unit if self.sums else unit
        for index, stored in state["sums"].items():
            stored = stored.to(parameters[index].device)
            stored = stored if unit == self.unit else stored * (unit / self.unit)
            self.sums[index] = add(self.sums.get(index), stored)
        self.weight += state["weight"]
        self.is_local |= state["is_local"]
        self.samples += state.get("samples", state["weight"])
        for number, later in state.get("later", {}).items():
            self.later.setdefault(number, GradSum()).absorb(later, parameters)

    def _change_unit(self, weight: float) -> None:
        """The sums are scaled, never the term, so the bits are the same if autograd adds it."""
        if weight != self.unit and self.sums:
            torch._foreach_mul_(list(self.sums.values()), self.unit / weight)
        self.unit = weight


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
            self.position = WindowPosition(batch, batch + length, length, *self.position[3:])

    def end_with(self, batch: int) -> None:
        self.position = self.position._replace(end=batch + 1)

    def ends_with(self, batch: int) -> bool:
        return self.position.end == batch + 1

    def take_sums(self) -> GradSum:
        sums, self.sums = self.sums, GradSum()
        return sums

    def count_closed(self, dropped: bool) -> None:
        now = self.position
        self.position = WindowPosition(*now[:3], now.closed + 1, now.dropped + dropped)

    def align_with(self, other: WindowPosition) -> None:
        """For an optimizer that joins while another's window of the same length is open."""
        self.position = other._replace(closed=0, dropped=0)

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
        self.position = WindowPosition(
            **{field: state.get(key, 0) for field, key in _STORED_AS.items()}
        )


_STORED_AS = {
    "start": "window_start",
    "end": "window_end",
    "length": "length",
    "closed": "windows_closed",
    "dropped": "windows_dropped",
}


def _can_be_added_to(grad: Tensor) -> bool:
    """Autograd may give two parameters views of one tensor, and a hook may have kept another."""
    is_alone = storage_references(grad.untyped_storage()) <= 2  # itself, and that storage object
    is_lazy_view = grad.is_conj() or grad.is_neg()  # which `_foreach` cannot write to
    return is_alone and grad.itemsize >= 4 and not is_lazy_view


def _wide_copy(grad: Tensor) -> Tensor:
    """Sixteen bits would lose small terms, and overflow on weights such as token counts."""
    return grad.float() if grad.itemsize < 4 else grad.clone()
