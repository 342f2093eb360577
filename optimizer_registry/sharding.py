"""Dividing an optimizer's parameters among ranks, and its state back and forth."""

import heapq
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from optimizer_registry.errors import RecipeError
from optimizer_registry.families import Family
from optimizer_registry.families.state import State

# Optimizers outside torch whose steps use statistics, or random numbers, across parameters.
_COUPLED_CLASSES = re.compile(
    r"Prodigy\w*|DAdapt\w*|L?DoW?G|Ranger2\d|TRAC|Mechanic|AdaGC|Adai|AdamS|AvaGrad|DASH|LoRARite"
    r"|Gravity|Kron"
)


def refuse(reason: str, *path: str | int) -> RecipeError:
    return RecipeError(f"{reason}; turn off optimizations.shard_optimizer", path)


def require_independent(name: str, family: Family) -> None:
    """Refuse an optimizer whose update of one parameter is known to depend on the others."""
    settings = {**getattr(family.optimizer, "__dict__", {}), **family.defaults}
    clips_globally = bool(settings.get("max_grad_norm"))
    known = _COUPLED_CLASSES.fullmatch(type(family.optimizer).__name__)
    if family.needs_closure or clips_globally or known:
        raise refuse(f"{name} couples all parameters, so no rank can step a share alone", "recipe")
    for inner in getattr(family, "inner", ()):
        require_independent(name, inner)


def partition(tensors: Sequence[Tensor], idle: Collection[Tensor], ranks: int) -> dict[Tensor, int]:
    """Each tensor's rank: largest first, to the rank with the least so far."""
    if any(map(is_lazy, tensors)):
        raise refuse("lazy modules have no size yet to balance the shares by")
    owners = {}
    # Tensors that never train get no state, so they are balanced apart from the others.
    for is_idle in (False, True):
        loads = [(0, rank) for rank in range(ranks)]
        alike = [tensor for tensor in tensors if (tensor in idle) == is_idle]
        for tensor in sorted(alike, key=lambda tensor: -tensor.nbytes):
            load, owners[tensor] = loads[0]
            heapq.heapreplace(loads, (load + tensor.nbytes, owners[tensor]))
    return owners


class Shard:
    """One rank's view of a divided optimizer. `owners` has the rank of each group's tensors."""

    def __init__(self, family: Family, owners: list[list[int]], rank: int) -> None:
        self._family, self._owners, self._rank = family, owners, rank
        if [len(list(own)) for own in family.parameter_lists()] != self._sizes(rank):
            raise refuse("this recipe regroups the parameters that it is given", "recipe")
        family.split_state(family.state_dict(), self._sizes(rank))  # Fail now, not at a checkpoint.

    def _sizes(self, rank: int) -> list[int]:
        return [group.count(rank) for group in self._owners]

    def merge(self, states: Sequence[State]) -> State:
        splits = [self._family.split_state(own, self._sizes(r)) for r, own in enumerate(states)]
        shared = splits[0][0]
        if not all(_equal(shared, other) for other, _ in splits[1:]):
            raise refuse("the ranks' optimizers drifted apart, so this recipe couples parameters")
        entries = []
        for index, group in enumerate(self._owners):
            by_rank = [iter(own[index]) for _, own in splits]
            entries.append([next(by_rank[rank]) for rank in group])
        return self._family.join_state(shared, entries)

    def load(self, state: State) -> None:
        shared, entries = self._family.split_state(state, [len(group) for group in self._owners])
        own = [
            [entry for entry, rank in zip(*pair, strict=True) if rank == self._rank]
            for pair in zip(entries, self._owners, strict=True)
        ]
        self._family.load_state_dict(self._family.join_state(shared, own))


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first.cpu(), second.cpu())
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        # A rank with a sparse gradient stops fusing, and the others need not.
        keys = (first.keys() | second.keys()) - {"fused"}
        return all(_equal(first.get(key), second.get(key)) for key in keys)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return bool(first == second)
