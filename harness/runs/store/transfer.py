"""Moves encoded state between ranks one tensor at a time, so that none holds a second copy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.collectives import Collectives
from harness.collectives.base import as_bytes
from harness.runs.store.checkpoint import StoredPart
from harness.runs.store.encoding import Placeholder, Snapshot, decode, outline, unpacked
from harness.runs.store.tensor_file import RemoteTensor, Source, TensorSpec, on_host, spec_of
from harness.torch_internals import tree_leaves

SMALL_BYTES = 1 << 14
"""A tensor of this size is not worth messages of its own."""

Sinks = Mapping[Placeholder, Callable[[Tensor], Tensor | None]]
"""For dense tensors: what takes the values, and returns the tensor that has them now, if it can."""
_NO_SINKS: Sinks = {}


def placeholders_in(value: Any) -> set[Placeholder]:
    return {leaf for leaf in tree_leaves(value) if isinstance(leaf, Placeholder)}


def overwrite(target: Tensor, values: Tensor) -> Tensor | None:
    """A sink for a tensor that exists already, if the values fit it."""
    fits = (target.shape, target.dtype, target.layout) == (
        values.shape,
        values.dtype,
        values.layout,
    )
    return target.copy_(values) if fits and all(target.stride()) else None


class Delivery:
    """State that rank 0 has, in memory or in a checkpoint. Each rank takes what it needs of it.

    All ranks make it together, and receive together. Tensors that were on an accelerator go to
    the rank's device, but for those that are to be `hosted`.
    """

    def __init__(self, collectives: Collectives, source: Snapshot | StoredPart | None) -> None:
        self._collectives, self._source = collectives, source
        self._tree, self._specs = collectives.broadcast_object(
            (source.tree, source.specs) if source else (None, {})
        )
        self.outline, self._nodes = outline(self._tree)
        """The state with placeholders for its tensors, by which a rank chooses among them."""

    @property
    def was_on_device(self) -> bool:
        return any("device" in node for node in self._nodes.values())

    def is_large(self, placeholder: Placeholder) -> bool:
        return sum(self._specs[name].nbytes for name in placeholder.names) > SMALL_BYTES

    def receive(
        self,
        without: Iterable[Placeholder] = (),
        into: Sinks = _NO_SINKS,
        hosted: Iterable[Placeholder] = (),
    ) -> Any:
        """The state. What this rank does `without` stays a placeholder."""
        unwanted = {name for each in without for name in each.names}
        tensors = self.receive_tensors(self._nodes.keys() - unwanted, into, hosted)
        return decode(self._tree, tensors)

    def receive_tensors(
        self, names: Iterable[str], into: Sinks = _NO_SINKS, hosted: Iterable[Placeholder] = ()
    ) -> dict[str, Tensor]:
        """Those of the tensors with these names that are in this state."""
        wanted = self._nodes.keys() & names
        staying = {name for each in hosted for name in each.names}
        sinks = {each.names[0]: sink for each, sink in into.items()}
        received = {}
        for name, stored in self._broadcast(wanted):
            if name in wanted:
                sink, node = sinks.get(name), self._nodes[name]
                taken = sink(unpacked(node, stored)) if sink else None
                device = None if name in staying else self._collectives.device
                received[name] = unpacked(node, stored, device) if taken is None else taken
            del stored  # before the next one is made
        return received

    def _broadcast(self, wanted: set[str]) -> Iterator[tuple[str, Tensor]]:
        """Each tensor that any rank wants."""
        if not self._specs:
            return
        sent = set[str]().union(*self._collectives.allgather_object(wanted))
        if self._source:
            tensors = self._source.read(sent)
        else:
            tensors = ((name, spec.empty()) for name, spec in self._specs.items() if name in sent)
        for name, tensor in tensors:
            self._collectives.broadcast(tensor)
            yield name, tensor
            del tensor


class Collection:
    """State that all ranks have for rank 0 to store. Large tensors stay until it asks for them."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self._offered: list[Source] = []

    def gather(self, own: Snapshot) -> list[Snapshot] | None:
        """Every rank's on rank 0, and None elsewhere."""
        tensors = own.tensors if self._collectives.rank else {}
        offers = {name: self._offer(each) for name, each in tensors.items()}
        if (ranks := self._collectives.gather_object((own.tree, offers))) is None:
            return None
        return [own] + [
            Snapshot(tree, {name: self._accept(rank, each) for name, each in offers.items()})
            for rank, (tree, offers) in enumerate(ranks[1:], 1)
        ]

    def serve(self, stored: Iterable[Snapshot] = ()) -> None:
        """Rank 0 names what it is about to store. The others stay until it has fetched that."""
        count = sum(len(each.remote) for each in stored)
        count = self._collectives.broadcast_object(count)
        for _ in range(count if self._collectives.rank else 0):
            self._send(0, 0, 0)

    def _offer(self, tensor: Source) -> Tensor | tuple[int, TensorSpec]:
        if (spec := spec_of(tensor)).nbytes <= SMALL_BYTES:
            return on_host(tensor, copy=True)  # A view would be pickled with all that it is of.
        self._offered.append(tensor)
        return len(self._offered) - 1, spec

    def _accept(self, rank: int, offer: Tensor | tuple[int, TensorSpec]) -> Source:
        if isinstance(offer, Tensor):
            return offer
        return RemoteTensor(offer[1], partial(self._fetch, rank, *offer))

    def _fetch(self, rank: int, number: int, spec: TensorSpec) -> Tensor:
        return self._send(rank, number, spec.nbytes).view(spec.dtype).reshape(spec.shape)

    def _send(self, *request: int) -> Tensor:
        """The bytes of the tensor that rank 0 asks for. Back ends have no message to one rank."""
        self._collectives.broadcast(asked := torch.tensor(request, device="cpu"))
        owner, number, size = asked.tolist()
        if owner == self._collectives.rank:
            data = as_bytes(on_host(self._offered[number]))
        else:
            data = torch.empty(size, dtype=torch.uint8, device="cpu")
        self._collectives.broadcast(data, owner)
        return data
