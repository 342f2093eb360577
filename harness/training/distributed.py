"""`context.distributed`: who this rank is, and collectives for the trial's own use."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harness.optim.sync import GradientSync

T = TypeVar("T")


class DistributedContext:
    """Every rank must make the same calls to the collectives, in the same order."""

    def __init__(self, sync: GradientSync) -> None:
        self._sync = sync
        self._collectives = collectives = sync.collectives
        self.rank, self.size = collectives.rank, collectives.size
        self.local_rank, self.local_size = collectives.local_rank, collectives.local_size
        self.cross_rank, self.cross_size = collectives.cross_rank, collectives.cross_size
        self._calls = 0
        self._is_idle = False

    def get_rank(self) -> int:
        return self.rank

    def get_size(self) -> int:
        return self.size

    def get_local_rank(self) -> int:
        return self.local_rank

    def get_num_agents(self) -> int:
        """The number of machines."""
        return self.cross_size

    def gather(self, stuff: T) -> list[T] | None:
        """Every rank's object on rank 0, and None elsewhere."""
        self._calls += 1
        return self._collectives.gather_object(stuff)

    def allgather(self, stuff: T) -> list[T]:
        self._calls += 1
        return self._collectives.allgather_object(stuff)

    def broadcast(self, stuff: T) -> T:
        """Rank 0's object."""
        self._calls += 1
        return self._collectives.broadcast_object(stuff)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's rows, in the global batch's order. Gradients flow back to their owners.

        A loss computed from the result is the serial one, as a contrastive loss needs.
        """
        if self.size == 1:
            return tensor
        self._calls += 1
        if tensor.requires_grad:
            # Its backward is a collective, which buckets sent at each rank's own pace would cross.
            self._sync.reducer.overlap = False
        return _AllGather.apply(tensor[:0] if self._is_idle else tensor, self._sync)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, sync: GradientSync) -> Tensor:
        parts = sync.collectives.allgather(tensor)
        context.sync = sync
        context.rows = sum(map(len, parts[: sync.collectives.rank])), len(tensor)
        return torch.cat(parts)

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Each rank's loss counts by its weight, which the reduction will apply to ours again.
        weight = context.sync.weight
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        total = (wide * weight if weight else torch.zeros_like(wide)).contiguous()
        context.sync.collectives.allreduce(total)
        return (total.narrow(0, *context.rows) / (weight or 1)).to(grad.dtype), None
