"""A flat buffer in which many gradients travel as one message."""

from collections.abc import Sequence

import torch
from torch import Tensor

from harness.optim.gradients import Grads, grad_dtype
from harness.torch_internals import references, storage_references

_ALIGNMENT = 16  # bytes; vectorised kernels fall back to scalar code on less


class Bucket:
    """Has one slot per parameter, laid out like it. After a reduction, the slots are `.grad`."""

    def __init__(self, indices: Sequence[int], parameters: Sequence[Tensor]) -> None:
        self.indices = list(indices)
        self.dtype, self.device = grad_dtype(parameters[0]), parameters[0].device
        self.is_narrow = self.dtype.itemsize < 4
        """Too much so to hold the sum of a window."""
        self._layouts = []
        self._length = 0
        grain = max(_ALIGNMENT // self.dtype.itemsize, 1)
        for parameter in parameters:
            strides = torch.empty_like(parameter, device="meta").stride()
            self._layouts.append((parameter.shape, strides, self._length))
            self._length += -(-parameter.numel() // grain) * grain
        self.slots: list[Tensor] = []
        self._tail_length = -1

    def load(self, grads: Grads, factor: float, tail_length: int) -> None:
        """Fill the slots with `grads * factor`, leaving room for a header behind them."""
        self._acquire(grads, tail_length)
        if not factor:
            self.payload.zero_()  # multiplying would keep a NaN
            return
        targets, sources, missing = [], [], []
        for slot, grad in zip(self.slots, grads, strict=True):
            if grad is None:
                missing.append(slot)
            elif grad is not slot:
                targets.append(slot)
                sources.append(grad.to_dense() if grad.is_sparse else grad)
        if missing:
            torch._foreach_zero_(missing)
        if self.is_narrow and factor != 1:  # Unscaled, a weighted sum may not fit.
            if len(targets) + len(missing) < len(self.slots):  # Some were filled already.
                self.payload.mul_(factor)
            for slot, source in zip(targets, sources, strict=True):
                torch.mul(source, factor, out=slot)
            return
        if targets:
            torch._foreach_copy_(targets, sources)
        if factor != 1:
            self.payload.mul_(factor)

    def cleared(self) -> dict[int, Tensor]:
        """The slots by parameter number, as zeros. A `load` of other gradients leaves them be."""
        self._acquire([None] * len(self.indices), max(self._tail_length, 0))
        self.payload.zero_()
        return dict(zip(self.indices, self.slots, strict=True))

    def release(self) -> None:
        """Give the memory back until the next `load`, unless a slot is still in use."""
        if (
            self.slots
            and self._storage.resizable()
            and not self._is_borrowed([None] * len(self.slots))
        ):
            self._storage.resize_(0)

    def _acquire(self, grads: Grads, tail_length: int) -> None:
        if tail_length != self._tail_length or self._is_borrowed(grads):
            self._allocate(tail_length)
        elif not self._storage.size():
            self._storage.resize_(self.whole.nbytes)  # all but the padding is about to be written
            self._addresses = self._slot_addresses()

    def _allocate(self, tail_length: int) -> None:
        self._tail_length = tail_length
        self.whole = torch.zeros(self._length + tail_length, dtype=self.dtype, device=self.device)
        self.payload, self.tail = self.whole[: self._length], self.whole[self._length :]
        # `.data` shares the memory without being a view, on which `detach_()` would raise.
        self.slots = [self.whole.as_strided(*layout).data for layout in self._layouts]
        self._storage = self.whole.untyped_storage()
        self._own_tensors = storage_references(self._storage)
        self._own_references = references(self.slots)[0]
        self._addresses = self._slot_addresses()

    def _is_borrowed(self, grads: Grads) -> bool:
        """Whether somebody kept an earlier gradient, which serial code would never overwrite."""
        if self._storage.size() and self._slot_addresses() != self._addresses:
            return True  # `p.grad.data = ...` has taken a slot elsewhere
        return storage_references(self._storage) > self._own_tensors or any(
            count > self._own_references and grad is not slot
            for count, grad, slot in zip(references(self.slots), grads, self.slots, strict=True)
        )

    def _slot_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self.slots))
