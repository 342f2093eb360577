"""Collates samples, and counts those that are left: a `collate_fn` may drop unreadable ones.

No dimension of a batch is taken for its samples on trust, since it may be time, tokens or nodes.
Where the shapes leave it open, the function is asked about each sample alone. If nothing is left
on any rank, `train_batch` gets the `None`, as in a serial loop, and validation skips the batch.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils import data

from harness import randomness

_Axis = tuple[Any, ...]
"""The path to a tensor and the number of a dimension, or the path to a container and "len"."""

_DEPTH, _BREADTH = 4, 16  # how far into a batch to look
_LONGEST_COPIED = 10_000


class Collated(NamedTuple):
    """A batch, and what is known of its samples."""

    batch: Any
    samples: int | None = None
    is_doubtful: bool = False


class Collation:
    """A loader's `collate_fn`, as a function from samples to `Collated`."""

    def __init__(self, collate: Callable[[Any], Any] | None, counts: bool = True) -> None:
        self._collate = collate or data.default_collate
        self.may_drop = self._collate is not data.default_collate
        self._counts = counts and self.may_drop
        self._sample_axes: set[_Axis] | None = None
        """Those that have had one entry for each sample, in every batch so far."""

    def __call__(self, samples: list[Any]) -> Collated:
        if not self._counts:
            return Collated(self._collate(samples), len(samples))
        batch = self._collate(copy.copy(samples))  # which it may filter in place
        if is_empty(batch):
            return Collated(batch, 0)
        if (given := len(samples)) == 1:
            return Collated(batch, 1)
        sizes = dict(_sizes(batch))
        if self._sample_axes is None and _is_plainly_whole(sizes, given):
            self._sample_axes = _of_size(sizes, given)
        if self._sample_axes and self._sample_axes <= _of_size(sizes, given):
            return Collated(batch, given)
        return Collated(batch, *self._count(samples, sizes))

    def _count(self, samples: list[Any], sizes: dict[_Axis, int]) -> tuple[int, bool]:
        given, earlier = len(samples), self._sample_axes or set()
        with randomness.preserved():
            collate = _copy_of(self._collate)
            blank, *alone = (_sizes_from(collate, part) for part in ([], *([s] for s in samples)))
        # A batch without samples may still have a name or a constant in it.
        blank = blank if blank and 0 in blank.values() else None
        kept = [each for each in alone if each is not None and each != blank]
        axes = set(sizes).intersection(*(_of_size(each, 1) for each in kept))
        # A function may also fill the gap with another sample.
        count = given if not kept or axes & _of_size(sizes, given) else len(kept)
        if kept and count > 1:
            self._sample_axes = axes & _of_size(sizes, count)
        # It may need several samples, or judge one by the others.
        has_shrunk = any(sizes.get(axis, given) < given for axis in earlier & axes)
        firsts = {size for axis, size in sizes.items() if axis[-1] == 0}
        is_short = len(firsts) == 1 and max(firsts) < given and (has_shrunk or not kept)
        return count, count == given and is_short and not axes & _of_size(sizes, given)


def _sizes_from(collate: Callable[[Any], Any], samples: list[Any]) -> dict[_Axis, int] | None:
    """None if the function makes nothing of them."""
    try:
        batch = collate(copy.deepcopy(samples))
    except Exception:  # as stacking no tensors does
        return None
    return None if is_empty(batch) else dict(_sizes(batch))


def _copy_of(value: Any, depth: int = 3) -> Any:
    """Deep enough that calling it moves no generator or counter. It shares tensors and models."""
    if isinstance(value, randomness.GENERATORS):
        return copy.deepcopy(value)
    if type(value) in (list, dict, set, deque):
        return copy.copy(value) if len(value) < _LONGEST_COPIED else value
    # A copy with a finaliser would close the original's file, or stop its workers.
    is_shared = isinstance(value, type | ModuleType | Tensor) or hasattr(type(value), "__del__")
    if depth and not is_shared:
        with suppress(TypeError, ValueError):  # Not everything can be taken apart.
            return _rebuilt(value, depth)
    return value


def _rebuilt(value: Any, depth: int) -> Any:
    def copies(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _copy_of(each, depth - 1) for name, each in values.items()}

    if isinstance(value, partial):
        func, *args = (_copy_of(each, depth - 1) for each in (value.func, *value.args))
        return partial(func, *args, **copies(value.keywords))
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _copy_of(value.__self__, depth))
    if isinstance(value, FunctionType):
        code, scope = value.__code__, value.__globals__
        scope = scope | copies({name: scope[name] for name in code.co_names if name in scope})
        cells = (_copy_of(cell.cell_contents, depth - 1) for cell in value.__closure__ or ())
        function = FunctionType(code, scope, None, value.__defaults__, (*map(CellType, cells),))
        function.__kwdefaults__ = value.__kwdefaults__
        return function
    if not vars(value) or getattr(type(value), "__slots__", None):
        return value
    clone = object.__new__(type(value))
    vars(clone).update(copies(vars(value)))
    return clone


def is_empty(batch: Any) -> bool:
    """Whether it is None, or holds nothing but None and tensors without elements."""
    if isinstance(batch, Tensor):
        return not batch.numel()
    if isinstance(batch, np.ndarray):
        return not batch.size
    if isinstance(batch, Mapping | list | tuple):
        return all(map(is_empty, batch.values() if isinstance(batch, Mapping) else batch))
    return batch is None


def _sizes(part: Any, path: _Axis = ()) -> Iterator[tuple[_Axis, int]]:
    if isinstance(part, Tensor) and part.is_nested:
        yield (*path, 0), part.size(0)
    elif isinstance(part, Tensor | np.ndarray):
        yield from (((*path, dimension), size) for dimension, size in enumerate(part.shape))
    elif len(path) < _DEPTH and not isinstance(part, str | bytes | int | float):
        if isinstance(part, list | tuple):
            yield (*path, "len"), len(part)
            items: Any = enumerate(part)
        else:
            items = (part if isinstance(part, Mapping) else getattr(part, "__dict__", {})).items()
        for key, item in islice(items, _BREADTH):
            yield from _sizes(item, (*path, key))


def _of_size(sizes: dict[_Axis, int], wanted: int) -> set[_Axis]:
    return {axis for axis, size in sizes.items() if size == wanted}


def _is_plainly_whole(sizes: dict[_Axis, int], given: int) -> bool:
    """Every tensor has a row for each sample, and one has no dimension that could count fewer."""
    tensors = {axis[:-1] for axis in sizes if axis[-1] == 0}
    with_shorter = {axis[:-1] for axis, size in sizes.items() if size < given}
    return all(sizes[(*path, 0)] == given for path in tensors) and bool(tensors - with_shorter)
