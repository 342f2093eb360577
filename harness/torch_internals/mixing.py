"""The places where a loss may mix the samples of a batch, as read from its graph.

A graph has shapes but does not say which dimension is the samples', so these are only candidates.
Each comes with numbers that are the same for any samples unless the loss does mix them there.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from harness.torch_internals.loss_graph import input_shapes, is_packed, is_weight, kind_of, saved

_MOST_NODES = 256
_LARGEST_STATISTIC = 1024  # elements
_NON_LINEAR = {"Var", "Std", "LinalgVectorNorm", "Logsumexp"}
_NON_LINEAR |= {"Max", "Min", "Amax", "Amin", "Median", "Topk"}
_JOINS = ("Add", "Sub", "Stack")
_PAIRWISE = {"Mm": ("self", "mat2"), "Cdist": ("x1", "x2")}


class Candidate(NamedTuple):
    """One such place."""

    route: tuple[int, ...]
    """Which input leads there from each node, beginning at the loss."""
    operations: tuple[str, ...]
    checksums: tuple[float, ...]


@torch.no_grad()
def batch_statistics(loss: Tensor, samples: int) -> list[Candidate]:
    """Reductions over the samples, each with the loss's derivative by it.

    That derivative is constant if the loss is linear in the statistic. It is not for the root of
    a mean, the Dice loss of a batch, or the balance of a mixture of experts. A reduction that is
    not linear itself, such as a maximum, comes with what it has reduced instead.
    """
    found: list[Candidate] = []
    waiting: deque[Any] = deque([(loss.grad_fn, torch.ones_like(loss), (), ())])
    for _ in range(_MOST_NODES):
        if not waiting:
            return _outside_loops(found, samples)
        node, grad, route, operations = waiting.popleft()
        if not node or isinstance(node, BackwardCFunction) or len(node._input_metadata) != 1:
            continue
        kind, shapes = kind_of(node), input_shapes(node)
        operations += () if kind in _JOINS else (kind,)
        if 0 in shapes and _reduces_samples(kind, shapes[0], grad.shape, samples):
            source = kind_of(node.next_functions[0][0])
            evidence = _what_was_reduced(node) if kind in _NON_LINEAR else None
            checksum = _checksum(grad if evidence is None else evidence)
            found.append(Candidate(route, (*operations, source), (checksum,)))
        if is_packed(node):
            continue
        if shapes and all(_is_statistic(shape, samples) for shape in shapes.values()):
            # A constant factor may follow a schedule. `loss_terms` reads those.
            grads = [grad, grad] if _scales_by_constant(node, kind, shapes) else node(grad)
            grads = [grads] if isinstance(grads, Tensor) else grads
            for number, shape in shapes.items():
                if grads[number] is not None:
                    source, own = node.next_functions[number][0], grads[number].sum_to_size(shape)
                    waiting.append((source, own, (*route, number), operations))
    return []


def sample_pairs(loss: Tensor, samples: int, sides: Collection[int]) -> list[Candidate]:
    """Products with a row and a column for each sample, each with its two factors."""
    found: list[Candidate] = []
    for route, node in _nearest(loss):
        names = _PAIRWISE.get(kind := kind_of(node))
        is_square = names and all(side in sides for side in node._input_metadata[0].shape)
        if names and is_square and not any(is_weight(each) for each, _ in node.next_functions):
            first, second = (saved(node, name) for name in names)
            if second is not None:
                factors = (second,) if first is None else (first, second)
                found.append(Candidate(route, (kind,), tuple(map(_checksum, factors))))
    return _outside_loops(found, samples)


def gathers_without_gradient(loss: Tensor, rank: int, ranks: int) -> list[Candidate]:
    """Joins of one tensor for each rank, in which only this rank's own takes a gradient."""
    return [
        Candidate(route, ("Cat",), (rank,))
        for route, node in _nearest(loss)
        if kind_of(node) == "Cat"
        and len(node.next_functions) == ranks
        and list(input_shapes(node)) == [rank]
    ]


def _nearest(loss: Tensor) -> Iterator[tuple[tuple[int, ...], Any]]:
    seen = {loss.grad_fn}
    waiting: deque[Any] = deque([((), loss.grad_fn)] if loss.grad_fn else [])
    while waiting and len(seen) < _MOST_NODES:
        route, node = waiting.popleft()
        yield route, node
        for number, (source, _) in enumerate(node.next_functions):
            if source and source not in seen:
                seen.add(source)
                waiting.append(((*route, number), source))


def _reduces_samples(kind: str, given: torch.Size, result: torch.Size, samples: int) -> bool:
    is_reduction = kind in {"Mean", "Sum", *_NON_LINEAR} or "Loss" in kind or "Entropy" in kind
    if not is_reduction or given[:1] == result[:1]:
        return False
    dimensions = given[:1] if result else given
    is_long = given.numel() >= result.numel() ** 2 or kind == "Topk"
    return is_long and any(size and size % samples == 0 for size in dimensions)


def _what_was_reduced(node: Any) -> Tensor | None:
    given = saved(node, "self")
    return saved(node, "indices") if given is None else given


def _is_statistic(shape: torch.Size, samples: int) -> bool:
    return samples not in shape and shape.numel() <= _LARGEST_STATISTIC


def _scales_by_constant(node: Any, kind: str, shapes: dict[int, torch.Size]) -> bool:
    if len(shapes) != 1 or kind not in ("Mul", "Div") or (kind == "Div" and 1 in shapes):
        return False
    factor = getattr(node, "_saved_other" if 0 in shapes else "_saved_self", None)
    return not getattr(factor, "ndim", 0)


def _outside_loops(found: list[Candidate], samples: int) -> list[Candidate]:
    """What is repeated once for each sample is taken for a loop over them."""
    counts = Counter(each.operations for each in found)
    return [each for each in found if counts[each.operations] % samples]


def _checksum(tensor: Tensor) -> float:
    values = tensor.detach().to_dense().flatten()[:_LARGEST_STATISTIC].cpu().abs().double()
    return (values * torch.arange(1, len(values) + 1, device="cpu")).sum().item()
