"""Reading a device's numbers without making the host wait for them."""

import torch
from torch import Tensor


class Readback:
    """A tensor on its way to the host. One that is there already is not copied."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.detach()
        self._copied = None if tensor.is_cpu else torch.Event(tensor.device)
        if self._copied:
            self._copy = self._copy.to("cpu", non_blocking=True)
            self._copied.record()

    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def get(self) -> Tensor:
        if self._copied:
            self._copied.synchronize()
        return self._copy
