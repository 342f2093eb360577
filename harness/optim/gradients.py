"""Arithmetic on lists of gradients, of which any may be missing or sparse."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from harness.torch_internals import get_grad, set_grad
from optimizer_registry.spec import Clip

Grads = list[Tensor | None]


def get_grads(parameters: Iterable[Tensor]) -> Grads:
    return list(map(get_grad, parameters))


def set_grads(parameters: Iterable[Tensor], grads: Iterable[Tensor | None]) -> None:
    for parameter, grad in zip(parameters, grads, strict=False):
        set_grad(parameter, grad)


def grad_dtype(parameter: Tensor) -> torch.dtype:
    """Its own type, unless the trial has asked for another, which older torch cannot."""
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def zeros_for(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter, dtype=grad_dtype(parameter))


def clone(grads: Grads) -> Grads:
    return [None if grad is None else grad.clone() for grad in grads]


def add(first: Tensor | None, second: Tensor) -> Tensor:
    if first is None:
        return second
    return second + first if first.is_sparse else first + second  # torch has no sparse + dense


def add_scaled(grads: Grads | None, others: Grads | None, factor: float) -> Grads | None:
    if others is None:
        return grads
    pairs = zip(grads or [None] * len(others), others, strict=True)
    return [grad if other is None else add(grad, other * factor) for grad, other in pairs]


def values_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Dense tensors through which these parameters' gradients can be measured and changed."""
    values = []
    for parameter in parameters:
        grad = get_grad(parameter)
        if grad is not None and grad.is_sparse:
            set_grad(parameter, grad := grad.coalesce())
            grad = grad._values()
        if grad is not None:
            values.append(grad)
    return values


@torch.no_grad()
def scale(parameters: Iterable[Tensor], factor: float) -> None:
    if values := values_of(parameters):
        torch._foreach_mul_(values, factor)


@torch.no_grad()
def are_finite(parameters: Iterable[Tensor]) -> bool:
    values = [value for value in values_of(parameters) if value.numel()]
    return bool(torch.nn.utils.get_total_norm(values, torch.inf).isfinite())


@torch.no_grad()
def clip(parameters: Iterable[Tensor], rule: Clip) -> Tensor:
    """Clip as torch's functions do, and return the norm from before."""
    values = values_of(parameters)
    norm = torch.nn.utils.get_total_norm(values)
    if rule.norm is not None:
        factor = (rule.norm / (norm + 1e-6)).clamp(max=1.0)
        for device in {value.device for value in values}:
            torch._foreach_mul_([v for v in values if v.device == device], factor.to(device))
    if values and rule.value is not None:
        torch._foreach_clamp_min_(values, -rule.value)
        torch._foreach_clamp_max_(values, rule.value)
    return norm


def on_graph_of(own: Tensor | None, mean: Tensor | None) -> Tensor | None:
    """`mean`, differentiable as this rank's or batch's `own` gradient is after `create_graph`."""
    is_plain = own is None or mean is None or not own.requires_grad
    return mean if is_plain else _WithValue.apply(own, mean)


class _WithValue(torch.autograd.Function):
    """A penalty on the result is the global one, and the next reduction averages its derivative."""

    @staticmethod
    def forward(context: Any, local: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None
