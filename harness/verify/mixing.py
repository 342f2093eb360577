"""Finds where a loss mixes samples, from the operations of one forward pass at two batch sizes.

A tensor whose size differs between the two is per sample. One that was made from such tensors but
has a fixed size is a statistic of the batch, and the loss may only add statistics up.
"""

from collections.abc import Sequence
from math import prod

from harness.verify.trace import ForwardOperation

_LINEAR = {
    *("add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat", "clone", "detach", "alias"),
    *("view", "_unsafe_view", "squeeze", "unsqueeze", "select", "slice", "t", "_to_copy", "mul"),
    *("div", "dot", "ones_like", "unbind", "split", "expand"),
}
_REORDERS = {"flip", "roll"}


def first_mixing(
    ours: Sequence[ForwardOperation], theirs: Sequence[ForwardOperation], samples: tuple[int, int]
) -> str | None:
    """Says what mixes them, and where. None also if the two passes cannot be matched up."""
    if samples[0] == samples[1] or [op.name for op in ours] != [op.name for op in theirs]:
        return None
    varies = [prod(a.shape) != prod(b.shape) for a, b in zip(ours, theirs, strict=True)]
    is_statistic: list[bool] = []
    in_loss = _ancestors_of_last(ours)
    for number, (op, other) in enumerate(zip(ours, theirs, strict=True)):
        statistics = [source for source in op.inputs if is_statistic[source]]
        from_batch = statistics or any(varies[source] for source in op.inputs)
        is_statistic.append(bool(from_batch) and not varies[number] and op.name != "new_zeros")
        if number not in in_loss:
            continue
        learned = [source for source in statistics if ours[source].is_learned]
        sizes = list(zip(op.shape, other.shape, strict=False))
        if from_batch and sizes.count(samples) > 1:
            return f"{op.line} pairs each sample with every other (`{op.name}`)"
        if op.name in _REORDERS and op.is_on_first_dimension and sizes[:1] == [samples]:
            return f"{op.line} pairs each sample with another (`{op.name}`)"
        if statistics and varies[number]:
            return f"{op.line} applies a statistic of the batch to each sample (`{op.name}`)"
        is_product = op.name in ("mul", "div", "dot") and len(learned) > 1
        if learned and (op.name not in _LINEAR or is_product):
            return f"{op.line} is not linear in a statistic of the batch (`{op.name}`)"
    return None


def _ancestors_of_last(operations: Sequence[ForwardOperation]) -> set[int]:
    """The last operation before a backward call is on its loss."""
    found = {len(operations) - 1}
    for number in reversed(range(len(operations))):
        if number in found:
            found.update(operations[number].inputs)
    return found
