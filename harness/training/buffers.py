"""Keeps validation from changing the buffers that a rank trains with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from harness.optim import fingerprint
from harness.torch_internals import buffers_of, version


class _Buffer(NamedTuple):
    """A module's buffer as it was: the tensor, which may be replaced, and a copy of its values."""

    module: nn.Module
    name: str
    tensor: Tensor | None
    values: Tensor | None

    def fingerprint_now(self) -> bytes | None:
        tensor = getattr(self.module, self.name, None)
        return None if tensor is None else fingerprint(tensor)

    def put_back(self) -> None:
        tensor, values = self.tensor, self.values
        if tensor is not None and values is not None:
            if tensor.shape != values.shape or tensor.layout is not torch.strided:
                tensor.data = values.to(tensor.device)
            elif fingerprint(tensor) != fingerprint(values):  # An expanded one cannot be written.
                tensor.data.copy_(values)
        setattr(self.module, self.name, tensor)


class OwnBuffers:
    """This rank's buffers, copied to the host, to be put back after a validation."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        modules = dict.fromkeys(module for model in models for module in model.modules())
        self._buffers = [
            _Buffer(module, name, tensor, None if tensor is None else _copy(tensor))
            for module in modules
            for name, tensor in buffers_of(module).items()
            if tensor is None or not is_lazy(tensor)
        ]
        self._statistics = [
            (each.module, each.tensor, version(each.tensor))
            for each in self._buffers
            if each.name == "running_mean"
        ]
        self._meant: dict[int, bytes | None] = {}

    @contextmanager
    def on_purpose(self) -> Iterator[None]:
        """A change that is made inside, as by SWA, stays unless the buffer then changes again."""
        before = [each.fingerprint_now() for each in self._buffers]
        yield
        after = [each.fingerprint_now() for each in self._buffers]
        self._meant |= {place: now for place, now in enumerate(after) if now != before[place]}

    def put_back(self) -> None:
        # A forward pass leaves the version alone, but `update_bn` begins with a reset.
        recomputed = {module for module, mean, was in self._statistics if version(mean) != was}
        for place, each in enumerate(self._buffers):
            is_meant = place in self._meant and self._meant[place] == each.fingerprint_now()
            if not (is_meant or each.module in recomputed):
                each.put_back()
        self._buffers = []


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
