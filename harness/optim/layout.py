"""Which parameters share a bucket, learned from the order in which backward produces them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from harness.collectives import Collectives
from harness.optim.bucket import Bucket
from harness.optim.gradients import grad_dtype
from harness.optim.replicas import ParameterIndex, split_by_size
from harness.torch_internals import count_accumulation_hooks

# Only the last bucket cannot be sent during backward, so even a mid-sized model gets several.
_PIECES = 6
_WORTH_A_MESSAGE = 4 << 20  # bytes
_NBYTES = attrgetter("nbytes")


class Layout:
    """A parameter is placed when it first has a gradient, so a frozen one never costs a byte."""

    def __init__(
        self, collectives: Collectives, index: ParameterIndex, bucket_bytes: float
    ) -> None:
        self._collectives = collectives
        self._index = index
        self._bucket_bytes = bucket_bytes
        self.buckets: list[Bucket] = []
        self.sparse: set[int] = set()
        self.bucket_of: dict[int, int] = {}
        self._on_bucket_filled: Callable[[], object] | None = None
        self._arrivals: dict[int, int] = {}
        self._order_hooks: dict[int, RemovableHandle] = {}
        self._triggers: dict[Tensor, RemovableHandle] = {}
        self._unseen: list[int] = []
        self._listed = 0
        self._placed: list[Tensor] = []
        self._placed_bytes: list[int] = []

    @contextmanager
    def listening(self, on_bucket_filled: Callable[[], object] | None) -> Iterator[None]:
        """Around a backward call: tell of full buckets, and note the order of new gradients."""
        self._hook_unplaced()
        for parameter in self._triggers if on_bucket_filled else ():
            if parameter.requires_grad and count_accumulation_hooks([parameter]) > 1:
                self._trigger_on(parameter)  # last, so that the others still find `.grad`
        self._on_bucket_filled = on_bucket_filled
        try:
            yield
        finally:
            self._on_bucket_filled = None

    def place(self, indices: Collection[int], sparse_here: Collection[int]) -> None:
        """Give these parameters places, in rank 0's order. All ranks call this together."""
        mine = sorted(indices, key=lambda i: (self._arrivals.get(i, len(self._arrivals)), -i))
        proposals = self._collectives.allgather_object((mine, list(sparse_here)))
        self.sparse.update(index for _, sparse in proposals for index in sparse)
        kinds = defaultdict(list)
        for index in proposals[0][0]:
            if index in self._order_hooks:
                self._order_hooks.pop(index).remove()
            if index not in self.sparse:
                parameter = self._index.parameters[index]
                kind = self._index.owners[index], grad_dtype(parameter), parameter.device
                kinds[kind].append(index)
        for alike in kinds.values():
            sizes = [self._index.parameters[index].nbytes for index in alike]
            limit = min(self._bucket_bytes, max(sum(sizes) / _PIECES, _WORTH_A_MESSAGE))
            for run in split_by_size(alike, sizes, limit):
                self._add_bucket(run)

    def has_foreign_hooks(self) -> bool:
        """Whether other code is called as gradients accumulate, and so may look at them."""
        own = len(self._order_hooks) + len(self._triggers)
        return count_accumulation_hooks(self._index.parameters) > own

    def outgrown(self) -> list[Tensor]:
        """The parameters that have been resized, or given another type, since they were placed."""
        if list(map(_NBYTES, self._placed)) == self._placed_bytes:
            return []
        return [
            p for p, size in zip(self._placed, self._placed_bytes, strict=True) if p.nbytes != size
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"buckets": [each.indices for each in self.buckets], "sparse": sorted(self.sparse)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for indices in state["buckets"]:
            self._add_bucket(indices)
        self.sparse.update(state["sparse"])

    def close(self) -> None:
        for handle in (*self._order_hooks.values(), *self._triggers.values()):
            handle.remove()

    def _add_bucket(self, indices: list[int]) -> None:
        parameters = [self._index.parameters[index] for index in indices]
        self.bucket_of.update(dict.fromkeys(indices, len(self.buckets)))
        self.buckets.append(Bucket(indices, parameters))
        self._placed += parameters
        self._placed_bytes += map(_NBYTES, parameters)
        # One hook per bucket, not per tensor: its last gradient is the cue to send it.
        if (last := parameters[-1]).requires_grad:
            self._trigger_on(last)

    def _trigger_on(self, parameter: Tensor) -> None:
        if earlier := self._triggers.get(parameter):
            earlier.remove()
        self._triggers[parameter] = parameter.register_post_accumulate_grad_hook(self._note_filled)

    def _hook_unplaced(self) -> None:
        parameters = self._index.parameters
        self._unseen += range(self._listed, len(parameters))
        self._listed = len(parameters)
        still_frozen = []
        for index in self._unseen:
            parameter = parameters[index]
            if not parameter.requires_grad or is_lazy(parameter):
                still_frozen.append(index)
            elif index not in self.bucket_of and index not in self.sparse:
                hook = partial(self._note_arrival, index)
                self._order_hooks[index] = parameter.register_post_accumulate_grad_hook(hook)
        self._unseen = still_frozen

    def _note_arrival(self, index: int, _: Tensor) -> None:
        self._arrivals.setdefault(index, len(self._arrivals))

    def _note_filled(self, _: Tensor) -> None:
        if self._on_bucket_filled:
            self._on_bucket_filled()
