"""Combines the gradients of several tasks, each already averaged over its window and all ranks."""

import random
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from harness.optim.gradients import Grads, add


@torch.no_grad()
def combine(tasks: Sequence[Grads], how: str, order: random.Random) -> tuple[Grads, float | None]:
    """The combined gradient, and the mean cosine between pairs of tasks."""
    dots = _dot_products(tasks)
    if how == "pcgrad":
        factors = _pcgrad_factors(dots, order)
    else:
        factors = [1 / len(tasks) if how == "mean" else 1.0] * len(tasks)
    combined: Grads = []
    for grads in zip(*tasks, strict=True):
        terms = [g * factor for g, factor in zip(grads, factors, strict=True) if g is not None]
        combined.append(reduce(add, terms) if terms else None)
    return combined, _mean_cosine(dots)


def _pcgrad_factors(dots: Tensor, order: random.Random) -> list[float]:
    """PCGrad (Yu et al. 2020), on coefficients.

    A projected gradient is a linear combination of the original ones, so the surgery needs their
    dot products only, and no copy of them.
    """
    projected = torch.eye(len(dots), dtype=dots.dtype)
    for task, coefficients in enumerate(projected):
        others = [other for other in range(len(dots)) if other != task]
        order.shuffle(others)
        for other in others:
            if (conflict := coefficients @ dots[other]) < 0:
                coefficients[other] -= conflict / dots[other, other]
    return projected.sum(0).tolist()


def _dot_products(tasks: Sequence[Grads]) -> Tensor:
    count = len(tasks)
    by_device: dict[torch.device, Tensor] = {}
    for grads in zip(*tasks, strict=True):
        if (some := next((grad for grad in grads if grad is not None), None)) is None:
            continue
        zeros = some.new_zeros((), dtype=torch.float32, layout=torch.strided).expand(some.shape)
        rows = torch.stack([zeros if grad is None else grad.to_dense() for grad in grads])
        rows = rows.reshape(count, -1).to(torch.promote_types(rows.dtype, torch.float32))
        with torch.autocast(rows.device.type, enabled=False):
            by_device[rows.device] = (rows @ rows.T).double() + by_device.get(rows.device, 0)
    return sum((part.cpu() for part in by_device.values()), torch.zeros(count, count).double())


def _mean_cosine(dots: Tensor) -> float | None:
    if len(dots) < 2:
        return None
    norms = dots.diagonal().sqrt()
    cosines = (dots / norms.outer(norms)).nan_to_num(0.0)
    first, second = torch.triu_indices(len(dots), len(dots), offset=1)
    return cosines[first, second].mean().item()
