"""Sees the mean cross entropies that are computed, with or without a graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_MEAN = 1


@contextmanager
def watch_cross_entropy(on_mean: Callable[[Tensor, Tensor], object]) -> Iterator[None]:
    """`on_mean` gets each value and its denominator: the weight of the labels that count.

    Every spelling of `cross_entropy` and `nll_loss` looks these kernels up as it is called.
    """
    kernels: Any = torch._C._nn
    originals = kernels.cross_entropy_loss, kernels.nll_loss_nd

    def watched(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(*args: Any, **options: Any) -> Tensor:
            value = kernel(*args, **options)
            if len(args) >= 5 and args[3] == _MEAN and _is_real(value):
                _, labels, weight, _, ignored = args[:5]
                if not labels.is_floating_point():
                    with torch._C._DisableTorchDispatch():  # These are not the trial's operations.
                        on_mean(value, _denominator(value, labels, weight, ignored))
            return value

        return call

    kernels.cross_entropy_loss, kernels.nll_loss_nd = map(watched, originals)
    try:
        yield
    finally:
        kernels.cross_entropy_loss, kernels.nll_loss_nd = originals


def _is_real(value: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(value) is not Tensor:
        return False
    return not torch._C._functorch.is_functorch_wrapped_tensor(value)


def _denominator(value: Tensor, labels: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    saved = getattr(value.grad_fn, "_saved_total_weight", None)
    if saved is not None and saved.itemsize >= 4:  # Sixteen bits cannot count far.
        return saved.detach()
    counted = labels != ignored
    return (counted if weight is None else weight[labels.long() * counted] * counted).sum()
