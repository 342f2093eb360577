"""Sees the mean cross entropies that are computed, with or without a graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.jit._builtins import _register_builtin

from harness.torch_internals.diversion import is_in_backward
from harness.torch_internals.loss_graph import MEAN, keep_denominator, saved

_Listener = Callable[[Tensor, Tensor], object]
_listeners: list[_Listener] = []


@contextmanager
def watch_cross_entropy(on_mean: _Listener = lambda *_: None) -> Iterator[None]:
    """`on_mean` gets each value and its denominator: the weight of the labels that count.

    Every spelling of `cross_entropy` and `nll_loss` looks these kernels up as it is called.
    Inside this block, `loss_terms` also finds the denominators of checkpointed ones.
    """
    kernels = vars(torch._C._nn)
    before = {name: kernels[name] for name in _WATCHED}
    kernels.update(_WATCHED)
    _listeners.append(on_mean)
    try:
        yield
    finally:
        _listeners.pop()
        kernels.update(before)


def _watched(name: str) -> Callable[..., Tensor]:
    kernel = getattr(torch._C._nn, name)

    def call(*args: Any, **options: Any) -> Tensor:
        value = kernel(*args, **options)
        if len(args) >= 5 and args[3] == MEAN and _is_real(value):
            _, labels, weight, _, ignored = args[:5]
            if not labels.is_floating_point():
                with torch._C._DisableTorchDispatch():  # These are not the trial's operations.
                    denominator = _denominator(value, labels, weight, ignored)
                    keep_denominator(value, denominator)
                    for listener in _listeners:
                        listener(value, denominator)
        return value

    _register_builtin(call, f"aten::{name}")  # or TorchScript would try to compile it
    return call


_WATCHED = {name: _watched(name) for name in ("cross_entropy_loss", "nll_loss_nd")}


def _is_real(value: Tensor) -> bool:
    """Not traced, nor computed again for a checkpoint."""
    if torch.compiler.is_compiling() or type(value) is not Tensor or value.is_meta:
        return False
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(value)
    return not (is_wrapped or torch._C._is_tracing() or is_in_backward())


def _denominator(value: Tensor, labels: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    total = saved(value.grad_fn, "total_weight")
    if total is not None and total.itemsize >= 4:  # Sixteen bits cannot count far.
        return total.detach()
    counted = labels != ignored
    return (counted if weight is None else weight[labels.long() * counted] * counted).sum()
