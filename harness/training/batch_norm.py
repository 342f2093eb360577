"""BatchNorm over the global batch, on any device and back end."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor


class BatchNormCall(NamedTuple):
    """The arguments of `torch.nn.functional.batch_norm`."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


@contextmanager
def intercept_batch_norm(
    normalise: Callable[[BatchNormCall, Callable[..., Tensor]], Tensor],
) -> Iterator[None]:
    """Hand each call that would use a batch's statistics to `normalise`, with the original.

    This replaces the function, not the modules, so that subclasses with a `forward` are covered.
    """
    functional: Any = torch.nn.functional
    original = functional.batch_norm

    def batch_norm(*args: Any, **options: Any) -> Tensor:
        call = BatchNormCall(*args, **options)
        return normalise(call, original) if call.training else original(*call)

    functional.batch_norm = batch_norm
    try:
        yield
    finally:
        functional.batch_norm = original


def synchronised(all_gather: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    return intercept_batch_norm(lambda call, _: _normalise_globally(call, all_gather))


def _normalise_globally(call: BatchNormCall, all_gather: Callable[[Tensor], Tensor]) -> Tensor:
    input, running_mean, running_var, weight, bias, _, momentum, eps = call
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    count, mean, variance = _global_moments(wide, all_gather)
    with torch.no_grad():
        if running_mean is not None and running_var is not None:
            unbiased = variance * count / (count - 1).clamp(min=1)
            # As with torch's kernel, their versions stay as they are.
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_(unbiased.to(running_var.dtype), momentum)
    by_channel = (1, -1, *[1] * (input.ndim - 2))
    gain = (variance + eps).rsqrt() * (1 if weight is None else weight)
    output = (wide - mean.view(by_channel)) * gain.view(by_channel)
    return (output if bias is None else output + bias.view(by_channel)).to(input.dtype)


def _global_moments(
    input: Tensor, all_gather: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    # Merging centred moments avoids the cancellation in a sum of squares.
    variance, mean = torch.var_mean(input, [0, *range(2, input.ndim)], correction=0)
    count = torch.full_like(mean, input.numel() // len(mean))
    moments = all_gather(torch.stack([count, mean, variance])[None])
    counts, means, variances = moments.unbind(1)
    total = counts.sum(0)
    mean = (means * counts).sum(0) / total
    variance = ((variances + (means - mean) ** 2) * counts).sum(0) / total
    # A loader that is iterated by hand, as by `update_bn`, gives every rank the whole batch.
    return counts[0].where((moments == moments[0]).all(), total), mean, variance
