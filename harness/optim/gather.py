"""An all-gather through which gradients flow back to the ranks that own the rows."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harness.optim.sync import GradientSync


def all_gather(tensor: Tensor, sync: GradientSync) -> Tensor:
    if tensor.requires_grad:
        # Its backward is a collective, which buckets sent at each rank's own pace would cross.
        sync.reducer.stop_overlapping()
    return _AllGather.apply(tensor, sync)


class _AllGather(torch.autograd.Function):
    """Concatenates every rank's rows. Backward sums what all ranks found for this rank's."""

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
