"""What a loss is a mean over, as read from the nodes of its graph."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


class LossTerm(NamedTuple):
    """A sum of elements that a loss adds in, times `multiplier / (divisor * its denominator)`."""

    elements: int
    """The denominator, unless there is a `total_weight`: 1 for a sum, or for what is not known."""
    rows: int = 0
    """The first dimension of what was added up."""
    summed: int = 0
    """The number of elements, if they are added up and no mean is taken."""
    total_weight: Tensor | None = None
    """A mean cross entropy's denominator, which leaves out ignored labels."""
    is_cross_entropy: bool = False
    factors: tuple[float, ...] = ()
    divisor: float = 1.0

    @property
    def multiplier(self) -> float:
        return math.prod(self.factors)


MEAN, SUM = 1, 2
"""torch's codes for `reduction=`."""
_KEEPS_VALUE = ("ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Alias", "Neg", "Stack")
_OF_ONE_TENSOR = ("T", "Transpose", "Permute", "Select", "Slice", "View", "ToCopy", "Abs", "Pow")
_MOST_TERMS = 64


def loss_terms(loss: Tensor, reads_device: bool) -> list[LossTerm]:
    """Reads the scalar arithmetic at the root of its graph, before backward has freed it.

    A factor that is learned, or on a device that must not be waited for, is taken for 1.
    """
    budget = _MOST_TERMS

    def factor(node: Any, side: str) -> float:
        value = getattr(node, f"_saved_{side}", None)
        if isinstance(value, Tensor):
            is_known = value.numel() == 1 and (value.is_cpu or reads_device)
            # A dispatch mode cannot read a number that torch has wrapped.
            with torch._C._DisableTorchDispatch():
                value = value.item() if is_known else None
        return value if isinstance(value, int | float) else 1.0

    def terms(node: Any) -> list[LossTerm]:
        nonlocal budget
        budget -= 1
        kind, inputs = kind_of(node), [n for n, _ in node.next_functions]
        if budget < 0 or not any(inputs) or (kind in ("Mul", "Div") and is_packed(node)):
            return [LossTerm(1)]
        if kind == "Add" and (smoothed := _smoothed_cross_entropy(inputs)):
            return terms(smoothed)
        is_of_scalars = kind in ("Mean", "Sum") and _is_of_scalars(node)
        if not (is_of_scalars or kind in ("Add", "Sub", "Mul", "Div", *_KEEPS_VALUE)):
            return [_reduction(node, kind)]
        found = [term for each in filter(None, inputs) for term in terms(each)]
        left_varies, right_varies = inputs[0] is not None, any(inputs[1:])
        if right_varies and (kind == "Div" or (kind == "Mul" and left_varies)):
            return [term._replace(is_cross_entropy=False) for term in found]
        factors = [factor(node, "other" if left_varies else "self")] if kind == "Mul" else []
        divisor = factor(node, "other") if kind == "Div" else 1
        if kind == "Mean":
            divisor = input_shapes(node)[0].numel()
        return [
            term._replace(factors=(*term.factors, *factors), divisor=term.divisor * divisor)
            for term in found
        ]

    return terms(loss.grad_fn) if loss.grad_fn else [LossTerm(1)]


def kind_of(node: Any) -> str:
    """The forward operation's name, such as `Mean`."""
    return node.name().partition("Backward")[0]


def input_shapes(node: Any) -> dict[int, torch.Size]:
    """Of the forward operation's inputs that take a gradient, by their positions."""
    return {
        position: torch.Size(source._input_metadata[number].shape)
        for position, (source, number) in enumerate(node.next_functions)
        if source
    }


def is_packed(node: Any) -> bool:
    """Whether hooks hold what it has saved, as under activation checkpointing.

    Reading that would run the forward pass again, or use up what backward needs.
    """
    node_type: type = type(node)
    for name in _saved_slots(node_type):
        slots = getattr(node, name)
        for slot in slots if isinstance(slots, tuple) else (slots,):
            if getattr(slot, "unpack_hook", None):
                return True
    return False


def saved(node: Any, name: str) -> Any:
    """What it has saved for backward under this name. None if that cannot be read."""
    return None if is_packed(node) else getattr(node, f"_saved_{name}", None)


def keep_denominator(cross_entropy: Tensor, denominator: Tensor) -> None:
    """Leaves it in the graph, where `loss_terms` finds it even if the node is packed."""
    node: Any = cross_entropy.grad_fn
    while node and kind_of(node) in ("Add", "Mul"):  # label smoothing
        node = node.next_functions[0][0]
    if node:
        node.metadata["denominator"] = denominator


def is_weight(node: Any) -> bool:
    """Whether its result is made from one parameter alone."""
    while node and kind_of(node) in _OF_ONE_TENSOR:
        node = node.next_functions[0][0]
    return isinstance(getattr(node, "variable", None), torch.nn.Parameter)


@cache
def _saved_slots(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def _reduction(node: Any, kind: str) -> LossTerm:
    if kind == "CompiledFunction":
        return _compiled(node)
    how = {"Mean": MEAN, "Sum": SUM}.get(kind) or getattr(node, "_saved_reduction", None)
    if how not in (MEAN, SUM) or (source := node.next_functions[0][0]) is None:
        return LossTerm(1)
    shape = input_shapes(node)[0]
    rows = shape[0] if shape and not (kind == "Sum" and is_weight(source)) else 0
    if how == SUM:
        return LossTerm(1, rows, summed=shape.numel())
    if kind.startswith("NllLoss"):
        labels = shape.numel() // shape[min(len(shape) - 1, 1)]
        if (total := node.metadata.get("denominator")) is None:
            total = saved(node, "total_weight")
        return LossTerm(labels, rows, 0, total, is_cross_entropy=True)
    return LossTerm(shape.numel() if kind != "CtcLoss" else 1, rows)


def _compiled(node: Any) -> LossTerm:
    """A compiled graph hides its operations, but a cross entropy in it still saves its count."""
    kept = [] if is_packed(node) else [t for t in node.saved_tensors if t is not None]
    counts = [t for t in kept if not t.ndim and t.is_floating_point() and not t.requires_grad]
    labels = [t for t in kept if t.ndim and t.dtype is torch.int64]
    return (
        LossTerm(labels[-1].numel(), total_weight=counts[-1]) if counts and labels else LossTerm(1)
    )


def _is_of_scalars(node: Any) -> bool:
    is_stack = node.next_functions[0][0].name().startswith("Stack")
    return len(shape := input_shapes(node)[0]) == 0 or (is_stack and len(shape) == 1)


def _smoothed_cross_entropy(inputs: list[Any]) -> Any:
    """Label smoothing adds a second mean over the same labels. Returns the first one's node."""

    def chain(node: Any, length: int) -> list[Any]:
        if node is None or not length:
            return []
        return [
            node,
            *chain(node.next_functions[0][0] if node.next_functions else None, length - 1),
        ]

    if inputs[0] is None or inputs[0].name() != "MulBackward1":
        return None
    first, second = chain(inputs[0], 2), chain(inputs[-1], 4)
    names = [kind_of(node) for node in first + second]
    is_smoothed = names[1].startswith("NllLoss") and names[2:5] == ["Mul", "Div", "Sum"]
    return first[1] if is_smoothed and names[5:] in (["MaskedFill"], ["Neg"]) else None
