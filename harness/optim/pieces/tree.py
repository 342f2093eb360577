"""Adds up the pieces of a batch in an order that does not depend on who computed them.

The order is a binary tree over the pieces' numbers. A rank adds the siblings that it has as they
finish. Then each rank gets one slice of every partial sum, finishes the tree, and all gather.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from harness.collectives import Collectives
from harness.collectives.agreement import Agreement
from harness.optim import gradients
from harness.optim.replicas import split_by_size

T = TypeVar("T")
Terms = dict[Any, Any]
"""Numbers and tensors, by any key. What a piece lacks counts as zero."""

_MESSAGE_BYTES = 8 << 20


class _Node(NamedTuple):
    """The sum of the pieces from `number * 2**level` up to the next such node's."""

    level: int
    number: int

    @property
    def sibling(self) -> "_Node":
        return _Node(self.level, self.number ^ 1)

    @property
    def parent(self) -> "_Node":
        return _Node(self.level + 1, self.number >> 1)


class _Dense(NamedTuple):
    """What other ranks are told of a dense tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool


class PieceTree:
    """This rank's partial sums. Without `in_order`, an allreduce adds up the ranks'."""

    def __init__(self, collectives: Collectives, agreement: Agreement, in_order: bool) -> None:
        self._collectives, self._agreement, self._in_order = collectives, agreement, in_order
        self._nodes: dict[_Node, Terms] = {}

    @torch.no_grad()
    def add(self, number: int, terms: Terms) -> None:
        """Takes the tensors over. Pieces with the same number are added as they come."""
        node = _Node(0, number)
        terms = _add(self._nodes.pop(node, {}), terms)
        while node.sibling in self._nodes:
            node, terms = node.parent, _add(self._nodes.pop(node.sibling), terms)
        self._nodes[node] = terms

    @torch.no_grad()
    def total(self, note: T) -> tuple[Terms, list[T]]:
        """The sum over all ranks' pieces, and every rank's `note`. All ranks call this together."""
        own, self._nodes = self._nodes, {}
        if self._collectives.size == 1:
            return _fold(own, _add) or {}, [note]
        outline = {node: {k: _outline(v) for k, v in terms.items()} for node, terms in own.items()}
        outlines, notes = zip(*self._agreement.poll((outline, note)), strict=True)
        nodes = {node: terms for of_rank in outlines for node, terms in of_rank.items()}
        dense = {k: v for terms in nodes.values() for k, v in terms.items() if type(v) is _Dense}
        rest = {n: {k: v for k, v in terms.items() if k not in dense} for n, terms in nodes.items()}
        total = _fold(rest, _add) or {}
        total |= self._dense_total(list(own.values()), dense, list(map(list, outlines)))
        return total, list(notes)

    def _dense_total(
        self, own: list[Terms], dense: dict[Hashable, _Dense], by_rank: list[list[_Node]]
    ) -> Terms:
        """The result is written over this rank's first partial sum, a message at a time."""
        kinds: dict[tuple[torch.dtype, bool], list[Sequence[Tensor]]] = defaultdict(list)
        total: Terms = {}
        for key, form in dense.items():
            tensors = [self._contiguous(terms.pop(key, None), form) for terms in own or [{}]]
            total[key], length = tensors[0], _MESSAGE_BYTES // form.dtype.itemsize
            kinds[form[1:]] += zip(*(each.view(-1).split(length) for each in tensors), strict=True)
        # Two terms have one sum in either order.
        is_plain = not self._in_order or sum(map(len, by_rank)) <= 2
        for message in _messages(kinds):
            rows = [torch.cat(row) for row in zip(*message, strict=True)]
            flat = self._allreduce(rows) if is_plain else self._sum_in_order(rows, by_rank)
            targets = [first for first, *_ in message]
            torch._foreach_copy_(targets, flat.split(list(map(len, targets))))
        return total

    def _contiguous(self, term: Tensor | None, form: _Dense) -> Tensor:
        if term is not None:
            return term.to_dense().contiguous()
        device = "cpu" if form.is_cpu else self._collectives.device
        # Adding a negative zero changes no bit of any number.
        return torch.zeros(form.shape, dtype=form.dtype, device=device).neg_()

    def _allreduce(self, rows: list[Tensor]) -> Tensor:
        flat = sum(rows[1:], rows[0])
        self._collectives.allreduce(flat)
        return flat

    def _sum_in_order(self, rows: list[Tensor], by_rank: list[list[_Node]]) -> Tensor:
        collectives, length = self._collectives, len(rows[0])
        width, count = -(-length // collectives.size), len(by_rank[collectives.rank])
        padded = rows[0].new_zeros(count, collectives.size * width)
        for target, row in zip(padded, rows, strict=False):
            target[:length] = row
        slices = padded.view(count, collectives.size, width).transpose(0, 1).contiguous()
        received = collectives.all_to_all(slices, list(map(len, by_rank)))
        nodes = (node for of_rank in by_rank for node in of_rank)
        own = _fold(dict(zip(nodes, received, strict=True)), Tensor.add_)
        assert own is not None
        return torch.cat(collectives.allgather(own))[:length]


def _fold(nodes: dict[_Node, T], add: Callable[[T, T], T]) -> T | None:
    """Finish the tree, from the bottom up."""
    while len(nodes) > 1:
        value = nodes.pop(node := min(nodes))
        nodes[node.parent] = add(value, nodes.pop(node.sibling)) if node.sibling in nodes else value
    return next(iter(nodes.values()), None)


def _add(total: Terms, terms: Terms) -> Terms:
    """Into `total`. Each element gets one addition, so which is which makes no difference."""
    sums, others = [], []
    for key, term in terms.items():
        if (earlier := total.get(key)) is None:
            total[key] = term
        elif not isinstance(term, Tensor):
            total[key] = earlier + term
        elif earlier.is_sparse or term.is_sparse:
            both = gradients.add(earlier, term)
            total[key] = both.coalesce() if both.is_sparse else both
        else:
            sums.append(earlier)
            others.append(term)
    if sums:
        torch._foreach_add_(sums, others)
    return total


def _outline(term: Any) -> Any:
    """Numbers and sparse tensors travel as they are."""
    if not isinstance(term, Tensor) or term.is_sparse:
        return term
    return _Dense(tuple(term.shape), term.dtype, term.is_cpu)


def _messages(kinds: dict[Any, list[Sequence[Tensor]]]) -> Iterator[list[Sequence[Tensor]]]:
    for parts in kinds.values():
        parts = [part for part in parts if len(part[0])]
        yield from split_by_size(parts, [part[0].nbytes for part in parts], _MESSAGE_BYTES)
