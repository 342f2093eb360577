"""The parameters that all ranks hold, numbered alike, and the means to keep them equal."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from harness.collectives import Collectives
from harness.collectives.agreement import first_mismatch
from harness.collectives.base import as_bytes
from harness.errors import HarnessError
from harness.torch_internals import tree_leaves, tree_map_only

T = TypeVar("T")
_BROADCAST_BYTES = 32 << 20
_EQUALIZE_BYTES = 4 << 20  # It is rare, so its memory matters more than its speed.
_CHECKSUM_WORDS = 1 << 17
_UNKNOWN_CAUSE = (
    "The gradients and the optimizers' settings were equal, and what else changed it is not known. "
    "Look for an update in place, in a forward pass, a hook or the optimizer, that depends on the "
    "rank's own samples or generator. Make it alike on all ranks with `context.distributed`."
)
_MAX_NORM = (
    "Its {} has `max_norm`, which rescales only the rows that a rank looks up. Remove `max_norm`, "
    "and call `weight.data.renorm_(2, 0, limit)` in a callback's `on_optimizer_step_end`."
)


class ReplicasDiffer(HarnessError):
    """Training has left the ranks with different weights."""


class ParameterIndex:
    """Every parameter of every model and optimizer. Numbers change only between windows."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self.models: list[nn.Module] = []
        self.parameters: list[Tensor] = []
        self.names: list[str] = []
        self.owners: list[str] = []
        """The optimizer that brought each. Empty for one that only a model has."""
        self.numbers: dict[int, int] = {}
        """By `id`."""
        self._suspect = ""

    def numbers_of(self, parameters: Iterable[Tensor]) -> list[int]:
        return [self.numbers[id(parameter)] for parameter in parameters]

    def of_models(self, method: str = "named_parameters") -> list[tuple[str, Tensor]]:
        models = enumerate(self.models)
        return [item for n, model in models for item in getattr(model, method)(f"model_{n}")]

    def name(self, owner: str, parameters: Iterable[Tensor]) -> list[tuple[str, Tensor]]:
        """An optimizer's parameters, by their names in the models or else their places in it."""
        names = {id(parameter): name for name, parameter in reversed(self.of_models())}
        return [(names.get(id(p), f"{owner}[{place}]"), p) for place, p in enumerate(parameters)]

    def add(self, named: Iterable[tuple[str, Tensor]], owner: str) -> range:
        """Number those that are new, giving them rank 0's values. All ranks call this together."""
        new = {id(p): (name, p) for name, p in named if id(p) not in self.numbers}
        equalize(self._collectives, list(new.values()))
        known = len(self.parameters)
        for key, (name, parameter) in new.items():
            self.numbers[key] = len(self.parameters)
            self.parameters.append(parameter)
            self.names.append(name)
            self.owners.append(owner)
        return range(known, len(self.parameters))

    def renumber(self, names: Sequence[str]) -> None:
        """Take a stored run's numbering, in which parameters that joined midway came last."""
        if missing := sorted(set(names) - set(self.names)):
            raise HarnessError(
                f"the checkpoint has the parameter {missing[0]}, which this trial lacks. If the "
                "trial makes it during training, make it again in `Trial.load_state_dict`."
            )
        stored = {name: position for position, name in enumerate(names)}
        last = len(names)
        self._select(sorted(range(len(self.names)), key=lambda i: stored.get(self.names[i], last)))

    def keep_only(self, parameters: Iterable[Tensor]) -> None:
        ids = {*map(id, parameters), *(id(parameter) for _, parameter in self.of_models())}
        self._select([i for i, parameter in enumerate(self.parameters) if id(parameter) in ids])

    def _select(self, order: list[int]) -> None:
        self.parameters[:] = [self.parameters[i] for i in order]
        self.names = [self.names[i] for i in order]
        self.owners = [self.owners[i] for i in order]
        self.numbers.clear()
        self.numbers.update({id(parameter): i for i, parameter in enumerate(self.parameters)})

    def has_any(self, tensors: Any) -> bool:
        return any(id(tensor) in self.numbers for tensor in tree_leaves(tensors))

    def suspect(self, cause: str) -> None:
        """Name this as the cause, should the next check find that the ranks' weights differ."""
        self._suspect = cause

    def check_equal(self, batches: int) -> None:
        """Fail if training has left the ranks with different weights."""
        if self._collectives.size == 1:
            return
        own, self._suspect = (checksums(self.parameters), self._suspect), ""
        prints, suspects = zip(*self._collectives.allgather_object(own), strict=True)
        if found := first_mismatch(prints):
            rank, position = found
            cause = self.rescaler_of(self.parameters[position]) or max(suspects) or _UNKNOWN_CAUSE
            raise ReplicasDiffer(
                f"after batch {batches - 1}, {self.names[position]} differs between rank 0 and "
                f"rank {rank}. {cause}"
            )

    def rescaler_of(self, parameter: Tensor | None) -> str | None:
        """Says so if it is an embedding's that is rescaled as its rows are looked up."""
        for module in (each for model in self.models for each in model.modules()):
            if getattr(module, "max_norm", None) and getattr(module, "weight", 0) is parameter:
                return _MAX_NORM.format(type(module).__name__)
        return None


def equalize(collectives: Collectives, named: Sequence[tuple[str, Tensor]]) -> None:
    """Give these tensors rank 0's values, once sure that all ranks mean the same tensors."""
    if collectives.size == 1:
        return
    outlines = collectives.allgather_object([_outline(*item) for item in named])
    if found := first_mismatch(outlines):
        rank, position = found
        first, other = (
            outlines[r][position] if position < len(outlines[r]) else "nothing" for r in (0, rank)
        )
        raise HarnessError(
            f"the ranks have different models: where rank 0 has {first}, rank {rank} has {other}. "
            "Build the same models and optimizers on every rank."
        )
    tensors = [tensor for _, tensor in named if not is_lazy(tensor)]
    broadcast_tensors(collectives, tensors, message_bytes=_EQUALIZE_BYTES)


def broadcast_tensors(
    collectives: Collectives,
    tensors: Sequence[Tensor],
    root: int = 0,
    message_bytes: int = _BROADCAST_BYTES,
) -> None:
    """Overwrite many tensors with the root's, in few messages."""
    dense = [tensor.data for tensor in tensors if tensor.layout is torch.strided]
    for run in _runs(dense, message_bytes):
        if len(run) == 1 and run[0].is_contiguous():
            collectives.broadcast(run[0], root)
            continue
        if collectives.rank == root:
            collectives.broadcast(torch.cat([tensor.reshape(-1) for tensor in run]), root)
            continue
        sizes = [tensor.numel() for tensor in run]
        flat = run[0].new_empty(sum(sizes))
        collectives.broadcast(flat, root)
        for tensor, values in zip(run, flat.split(sizes), strict=True):
            values = values.view(tensor.shape)
            # An expanded buffer, such as position ids, cannot be written to and need not be.
            if 0 not in tensor.stride() or not torch.equal(tensor, values):
                tensor.copy_(values)


def to_host(data: T) -> T:
    """With every tensor detached and on the CPU, fit to be pickled to another rank."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), data)


def fingerprint(tensor: Tensor) -> bytes:
    if is_lazy(tensor) or tensor.layout is not torch.strided:
        return b""
    raw = tensor.detach().reshape(-1).cpu().contiguous().view(torch.uint8)
    return hashlib.sha256(raw.numpy().data).digest()


def checksums(tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    """Of each tensor's bits, computed on its device. The host waits once, for a few integers.

    Each is a sum of words times random odd factors, modulo 2**64, which is the same in any order
    of addition. It always shows a change to one word, and misses others once in 2**32 at worst.
    """
    found: list[tuple[int, ...]] = [()] * len(tensors)
    by_device = defaultdict(list)
    for place, tensor in enumerate(tensors):
        if not is_lazy(tensor) and tensor.layout is torch.strided and tensor.numel():
            by_device[tensor.device].append(place)
    for device, places in by_device.items():
        count = min(max(tensors[place].nbytes for place in places), _CHECKSUM_WORDS)
        drawn = np.random.PCG64(0).random_raw(count) | np.uint64(1)
        factors = torch.from_numpy(drawn.view(np.int64)).to(device, non_blocking=True)
        sums = [_weighted_sums(tensors[place], factors) for place in places]
        for place, own in zip(places, torch.cat(sums).cpu().split([*map(len, sums)]), strict=True):
            found[place] = tuple(own.tolist())
    return found


def _weighted_sums(tensor: Tensor, factors: Tensor) -> Tensor:
    """Words have 32 bits at most: in 64, any two changes of sign would cancel."""
    word = {1: torch.uint8, 2: torch.int16}.get(tensor.itemsize, torch.int32)
    words = as_bytes(tensor.detach().contiguous()).view(word)
    pieces = words.split(len(factors))
    return torch.stack([piece.long().mul_(factors[: len(piece)]).sum() for piece in pieces])


def _outline(name: str, tensor: Tensor) -> str:
    shape = "not yet shaped" if is_lazy(tensor) else list(tensor.shape)
    return f"{name} ({shape}, {tensor.dtype})"


def _runs(tensors: Sequence[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Tensors of one kind, a bounded number of bytes at a time."""
    kinds = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            kinds[tensor.device, tensor.dtype].append(tensor)
    for alike in kinds.values():
        yield from split_by_size(alike, [tensor.nbytes for tensor in alike], limit)


def split_by_size(items: Sequence[T], sizes: Sequence[int], limit: float) -> Iterator[list[T]]:
    """Consecutive runs of at most `limit` in size. A larger item is a run by itself."""
    run: list[T] = []
    filled = 0
    for item, size in zip(items, sizes, strict=True):
        if run and filled + size > limit:
            yield run
            run, filled = [], 0
        run.append(item)
        filled += size
    if run:
        yield run
