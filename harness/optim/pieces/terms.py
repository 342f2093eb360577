"""A window's sums as the terms of a tree, and back.

A term's key is `(owner, call, key)`. The owner says whose sum it is: an optimizer's, one of its
tasks', the buffers' or a closure's. `call` numbers the backward calls that are kept apart, from 1,
and is 0 for what is no gradient. The last part is a parameter's number, or a name such as `weight`.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.optim.pieces.tree import Terms
from harness.optim.window import GradSum


@torch.no_grad()
def terms_of(owner: Hashable, sums: GradSum, unit: float) -> Terms:
    """The tensors become multiples of `unit`, so that those of any two pieces can be added."""
    terms: Terms = {(owner, 1, "merged"): int(sums.has_merged_calls)}
    for call, each in {1: sums, **sums.later}.items():
        tensors = {i: t.coalesce() if t.is_sparse else t for i, t in each.sums.items()}
        if tensors and each.unit != unit:
            torch._foreach_mul_(list(tensors.values()), each.unit / unit)
        counts = ("weight", each.weight), ("samples", each.samples)
        terms |= {(owner, call, key): value for key, value in (*tensors.items(), *counts)}
    return terms


def by_owner(total: Terms) -> dict[Any, dict[int, Terms]]:
    """Empties `total`, so that each tensor is freed once it has been used."""
    found: dict[Any, dict[int, Terms]] = defaultdict(lambda: defaultdict(dict))
    while total:
        (owner, call, key), value = total.popitem()
        found[owner][call][key] = value
    return found


def absorb(
    sums: GradSum, by_call: dict[int, Terms], unit: float, parameters: Sequence[Tensor]
) -> None:
    """Add one owner's part of a tree's total to its sums."""
    for call in sorted(by_call):
        terms = by_call.pop(call)
        if terms.pop("merged", 0):
            sums.note_merged_calls()
        counts = {key: terms.pop(key) for key in ("weight", "samples")}
        tensors = {i: _laid_out_as(parameters[i], terms.pop(i)) for i in sorted(terms)}
        state = counts | {"sums": tensors, "unit": unit, "is_local": False}
        sums.of_call(call, 0).absorb(state, parameters)


def _laid_out_as(parameter: Tensor, total: Tensor) -> Tensor:
    """A norm adds in the order of memory, which must not depend on the way that a sum came."""
    if total.is_sparse or total.stride() == parameter.stride():
        return total
    return torch.empty_like(parameter, dtype=total.dtype).copy_(total)
