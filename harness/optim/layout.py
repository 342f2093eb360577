"""Which parameters share a bucket, learned from the order in which backward produces them."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from harness.collectives import Collectives
from harness.optim.bucket import Bucket
from harness.optim.replicas import Roster, split_by_size

# Only the last bucket cannot be sent during backward, so even a mid-sized model gets several.
_PIECES = 6
_WORTH_A_MESSAGE = 4 << 20  # bytes


class Layout:
    """A parameter is placed when it first has a gradient, so a frozen one never costs a byte."""

    def __init__(self, collectives: Collectives, roster: Roster, bucket_bytes: float) -> None:
        self._collectives = collectives
        self._roster = roster
        self._bucket_bytes = bucket_bytes
        self.buckets: list[Bucket] = []
        self.sparse: set[int] = set()
        self.bucket_of: dict[int, int] = {}
        self.on_bucket_filled: Callable[[], None] | None = None
        self._arrivals: dict[int, int] = {}
        self._order_hooks: dict[int, RemovableHandle] = {}
        self._triggers: list[RemovableHandle] = []
        self._unseen: list[int] = []
        self._listed = 0

    def observe(self) -> None:
        """Before a backward: listen for the gradients of parameters that have no place yet."""
        parameters = self._roster.parameters
        self._unseen += range(self._listed, len(parameters))
        self._listed = len(parameters)
        still_frozen = []
        for index in self._unseen:
            parameter = parameters[index]
            if not parameter.requires_grad or is_lazy(parameter):
                still_frozen.append(index)
            elif not self.has(index):
                hook = partial(self._note_arrival, index)
                self._order_hooks[index] = parameter.register_post_accumulate_grad_hook(hook)
        self._unseen = still_frozen

    def has(self, index: int) -> bool:
        return index in self.bucket_of or index in self.sparse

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
                parameter = self._roster.parameters[index]
                kinds[self._roster.owners[index], parameter.dtype, parameter.device].append(index)
        for alike in kinds.values():
            sizes = [self._roster.parameters[index].nbytes for index in alike]
            limit = min(self._bucket_bytes, max(sum(sizes) / _PIECES, _WORTH_A_MESSAGE))
            for run in split_by_size(alike, sizes, limit):
                self.add_bucket(run)

    def add_bucket(self, indices: list[int]) -> None:
        parameters = [self._roster.parameters[index] for index in indices]
        self.bucket_of.update(dict.fromkeys(indices, len(self.buckets)))
        self.buckets.append(Bucket(indices, parameters))
        # One hook per bucket, not per tensor: its last gradient is the cue to send it.
        if (last := parameters[-1]).requires_grad:
            self._triggers.append(last.register_post_accumulate_grad_hook(self._note_filled))

    def close(self) -> None:
        for handle in (*self._order_hooks.values(), *self._triggers):
            handle.remove()

    def _note_arrival(self, index: int, _: Tensor) -> None:
        self._arrivals.setdefault(index, len(self._arrivals))

    def _note_filled(self, _: Tensor) -> None:
        if self.on_bucket_filled:
            self.on_bucket_filled()
