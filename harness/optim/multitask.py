"""One optimizer's gradients, kept apart by task until they can be combined."""

import random
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from harness import randomness
from harness.errors import HarnessError
from harness.optim.gradients import Grads, add
from harness.optim.sync import GradientSync
from harness.optim.window import GradSum
from optimizer_registry.checks import aggregator

Aggregator = Callable[[Tensor], Tensor]
"""From a matrix with one row for each task to one vector, as TorchJD's are."""


class TaskGradients:
    """A sum for each task over the open window, for an optimizer that has `combine`."""

    def __init__(self, name: str, how: str, sync: GradientSync) -> None:
        self._name, self._sync = name, sync
        self._how: str | Aggregator = aggregator(how) if ":" in how else how
        self.sums: list[GradSum] = []
        self.waiting: list[list[tuple[Grads, float]]] = []
        """By backward call and task: this rank's gradient and its weight, until a step."""
        self.cosine: float | None = None

    def offer(self, tasks: list[tuple[Grads, float]]) -> None:
        self.waiting.append(tasks)

    def discard_waiting(self) -> None:
        self.waiting = []

    def unscale(self, scale: float) -> None:
        for call in self.waiting:
            for grads, _ in call:
                grads[:] = [None if grad is None else grad / scale for grad in grads]

    def contribute(self, indices: Sequence[int]) -> None:
        """Move what is waiting into the sums, as one batch."""
        sync = self._sync
        if not self.waiting:
            return
        self.sums = self.sums or [GradSum() for _ in self.waiting[0]]
        if counts := {len(call) for call in self.waiting} - {len(self.sums)}:
            raise HarnessError(
                f"optimizer {self._name!r} got {len(self.sums)} and then {counts.pop()} losses "
                f"before one step, in batch {sync.batch.index}. Pass the same tasks each time."
            )
        for sums, (first, *rest) in zip(self.sums, zip(*self.waiting, strict=True), strict=True):
            sums.add(indices, *first)
            for grads, _ in rest:
                sums.add_terms(indices, grads, first[1])
        self.waiting = []

    def add_combined(self, indices: Sequence[int], grads: Grads) -> Grads:
        """`grads` plus the combination of each task's mean over the window and all ranks."""
        sync = self._sync
        by_task, self.sums = self.sums, []
        means = [
            sync.mean(sums, f"task {task} {self._name}", indices, local=sync.collectives.size > 1)
            for task, sums in enumerate(by_task)
        ]
        if not (tasks := [mean for mean in means if mean]):
            return grads
        order = random.Random(f"{sync.batch.seed} {sync.batch.index}")
        combined, self.cosine = combine(tasks, self._how, order)
        return [a if b is None else add(a, b) for a, b in zip(grads, combined, strict=True)]

    def state_dict(self) -> list[dict[str, Any]]:
        return [sums.state_dict() for sums in self.sums]

    def absorb(self, state: list[dict[str, Any]], cosine: float | None) -> None:
        """Add stored sums to these."""
        self.sums, self.cosine = self.sums or [GradSum() for _ in state], cosine
        for sums, stored in zip(self.sums, state, strict=False):
            sums.absorb(stored, self._sync.index.parameters)


@torch.no_grad()
def combine(
    tasks: Sequence[Grads], how: str | Aggregator, order: random.Random
) -> tuple[Grads, float | None]:
    """The combined gradient, and the mean cosine between pairs of tasks."""
    dots = _dot_products(tasks)
    if callable(how):
        return _aggregate(tasks, how, order.getrandbits(32)), _mean_cosine(dots)
    if how == "pcgrad":
        factors = _pcgrad_factors(dots, order)
    else:
        factors = [1 / len(tasks) if how == "mean" else 1.0] * len(tasks)
    combined: Grads = []
    for grads in zip(*tasks, strict=True):
        terms = [g * factor for g, factor in zip(grads, factors, strict=True) if g is not None]
        combined.append(reduce(add, terms) if terms else None)
    return combined, _mean_cosine(dots)


def _aggregate(tasks: Sequence[Grads], rule: Aggregator, seed: int) -> Grads:
    """A parameter that no task has a gradient for has no columns, and gets none."""
    by_parameter = list(zip(*tasks, strict=True))
    like = [next((grad for grad in grads if grad is not None), None) for grads in by_parameter]
    blocks = [
        _rows(grads) for grads, some in zip(by_parameter, like, strict=True) if some is not None
    ]
    if not blocks:
        return like
    matrix = torch.cat(blocks, 1)
    # Some draw random numbers, which must be the same on all ranks.
    with randomness.preserved(matrix.device), torch.autocast(matrix.device.type, enabled=False):
        randomness.seed_all(seed)
        vector = rule(matrix)
    if getattr(vector, "shape", None) != matrix.shape[1:]:
        raise HarnessError(
            f"`combine` must turn the {list(matrix.shape)} matrix of the tasks' gradients into a "
            f"vector of {matrix.shape[1]}, but gave {getattr(vector, 'shape', type(vector))}."
        )
    parts = iter(vector.split([block.shape[1] for block in blocks]))
    return [
        some
        if some is None
        else torch.empty_like(some.to_dense()).copy_(next(parts).view(some.shape))
        for some in like
    ]


def _rows(grads: Sequence[Tensor | None]) -> Tensor:
    """One parameter's gradient in each task, of which at least one exists, as a matrix."""
    some = next(grad for grad in grads if grad is not None)
    zeros = some.new_zeros((), dtype=torch.float32, layout=torch.strided).expand(some.shape)
    rows = torch.stack([zeros if grad is None else grad.to_dense() for grad in grads])
    return rows.reshape(len(grads), -1).to(torch.promote_types(rows.dtype, torch.float32))


def _pcgrad_factors(dots: Tensor, order: random.Random) -> list[float]:
    """PCGrad (Yu et al. 2020), on coefficients.

    A projected gradient is a linear combination of the original ones, so the surgery needs their
    dot products only, and no copy of them.
    """
    projected = torch.eye(len(dots), dtype=dots.dtype, device=dots.device)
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
        if all(grad is None for grad in grads):
            continue
        rows = _rows(grads)
        with torch.autocast(rows.device.type, enabled=False):
            by_device[rows.device] = (rows @ rows.T).double() + by_device.get(rows.device, 0)
    zeros = torch.zeros(count, count, dtype=torch.float64, device="cpu")
    return sum((part.cpu() for part in by_device.values()), zeros)


def _mean_cosine(dots: Tensor) -> float | None:
    if len(dots) < 2:
        return None
    norms = dots.diagonal().sqrt()
    cosines = (dots / norms.outer(norms)).nan_to_num(0.0)
    first, second = torch.triu_indices(len(dots), len(dots), offset=1, device=dots.device)
    return cosines[first, second].mean().item()
