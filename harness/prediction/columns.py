"""Finds the columns of an output, which are its parts that have a row for each sample."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.errors import HarnessError
from harness.formatting import count
from harness.prediction.outputs import (
    BadOutput,
    Output,
    OutputPath,
    format_path,
    parts_of,
    with_parts,
)

Column = Tensor | np.ndarray | list[Any]
Columns = dict[OutputPath, Column]

_ARRAYS = Tensor, np.ndarray
_CONTAINERS = dict, list, tuple
_COLUMN = object()  # stands for one in a layout, which is otherwise nested as the outputs are
_MOST_WAITING = 100

_SOMETIMES_NONE = "is None in some batches only. Return the same parts for each."
_UNEQUAL_ROWS = (
    "the rows of {name} have the shape {first} in one batch and {second} in another, so each row "
    "keeps its own. If that is padding, it depends on the batch size and the number of ranks: "
    "return a list in which each sample is cut to its length."
)


class _Ambiguous(HarnessError):
    """A list could be a column, or several. A batch of another size would show which."""

    def __init__(self, path: OutputPath, samples: int) -> None:
        super().__init__(
            f"`predict_batch`: {format_path(path)} is a list of {samples} with "
            f"{count(samples, 'row')} in each entry, and the batches have as many samples. If it "
            "holds several outputs, return a tuple or a dict. If it has an entry for each sample, "
            "stack them into one tensor, or predict with another batch size."
        )


class Splitter:
    """Splits outputs into columns, and hands those on. All must be nested as the first ones are."""

    def __init__(self, take: Callable[[Columns, int], None], notify: Callable[[str], None]) -> None:
        self._take, self._notify = take, notify
        self._layout: Any = None
        self._waiting: list[Output] = []
        self._row_shapes: dict[OutputPath, list[list[int]]] = defaultdict(list)
        self.samples = 0

    def add(self, output: Output) -> None:
        self._waiting.append(output)
        try:
            self.flush()
        except _Ambiguous:  # A later batch may settle it.
            if len(self._waiting) >= _MOST_WAITING:
                raise

    def flush(self) -> None:
        """Hand on the outputs that wait for a list's meaning to show. Fails if it has not."""
        if self._waiting and self._layout is None:
            self._layout = _layout_of(self._waiting, ())
        for value, samples in self._waiting:
            if not (columns := dict(_columns_in(value, self._layout, samples, ()))):
                raise HarnessError(f"`predict_batch` returned no outputs: {value!r}.")
            self._take(columns, samples)
            self._tell_of_unequal_rows(columns)
            self.samples += samples
        self._waiting = []

    def nested(self, columns: Columns) -> Any:
        """The columns, in containers like those of the outputs."""

        def fill(layout: Any, path: OutputPath) -> Any:
            if isinstance(layout, _CONTAINERS):
                return with_parts(layout, lambda key, part: fill(part, (*path, key)))
            return columns.get(path)

        return fill(self._layout, ())

    def _tell_of_unequal_rows(self, columns: Columns) -> None:
        for path, column in columns.items():
            seen = self._row_shapes[path]
            if isinstance(column, list) or len(seen) > 1 or [*column.shape[1:]] in seen:
                continue
            seen.append([*column.shape[1:]])
            if len(seen) > 1:
                self._notify(
                    _UNEQUAL_ROWS.format(name=format_path(path), first=seen[0], second=seen[1])
                )


class JoinedColumns:
    """Keeps every batch's columns in memory."""

    def __init__(self) -> None:
        self._batches: dict[OutputPath, list[Any]] = defaultdict(list)

    def add(self, columns: Columns, samples: int) -> None:
        for path, column in columns.items():
            self._batches[path].append(column)

    def joined(self) -> Columns:
        """One at a time, so that only one is ever held twice."""
        return {path: _joined(self._batches.pop(path)) for path in list(self._batches)}


def _joined(batches: list[Any]) -> Column:
    """A list of the rows, if they differ in shape."""
    if len({(type(each), getattr(each, "shape", ())[1:]) for each in batches}) == 1:
        if isinstance(batches[0], Tensor):
            return torch.cat(batches)
        if isinstance(batches[0], np.ndarray):
            return np.concatenate(batches)
    return list(chain.from_iterable(batches))


def _layout_of(outputs: Sequence[Output], path: OutputPath) -> Any:
    """The one layout that fits all of these outputs. Raises if there is none, or several."""
    first = outputs[0].value
    if first is None:
        return None
    if isinstance(first, list):
        return _layout_of_list(outputs, path)
    if isinstance(first, dict) or (isinstance(first, tuple) and not _is_column_tuple(first)):
        return _layout_of_parts(outputs, path)
    for value, samples in outputs:
        _require_rows(value, samples, path)
    return _COLUMN


def _layout_of_parts(outputs: Sequence[Output], path: OutputPath) -> Any:
    first = outputs[0].value
    parts = [(_parts_like(first, value, path), samples) for value, samples in outputs]

    def of_part(key: Any, _: Any) -> Any:
        return _layout_of([Output(each[key], samples) for each, samples in parts], (*path, key))

    return with_parts(first, of_part)


def _layout_of_list(outputs: Sequence[Output], path: OutputPath) -> Any:
    """It may be a column, as a detector's results are, or hold several, as `[x, y]` does."""
    is_column = all(
        isinstance(value, list) and len(value) == samples and _are_alike(value)
        for value, samples in outputs
    )
    try:
        layout = _layout_of_parts(outputs, path)
    except BadOutput:
        if is_column:
            return _COLUMN
        for value, samples in outputs:
            if isinstance(value, list) and _are_alike(value):
                _require_rows(value, samples, path)
        raise
    if is_column and _has_column(layout):
        raise _Ambiguous(path, outputs[0].samples)
    return _COLUMN if is_column else layout


def _has_column(layout: Any) -> bool:
    if isinstance(layout, _CONTAINERS):
        return any(map(_has_column, parts_of(layout).values()))
    return layout is _COLUMN


def _columns_in(
    value: Any, layout: Any, samples: int, path: OutputPath
) -> Iterator[tuple[OutputPath, Column]]:
    if layout is _COLUMN:
        _require_rows(value, samples, path)
        yield path, list(value) if isinstance(value, tuple) else value
    elif layout is not None:
        parts = _parts_like(layout, value, path)
        for key, part in parts_of(layout).items():
            yield from _columns_in(parts[key], part, samples, (*path, key))
    elif value is not None:
        raise BadOutput(path, _SOMETIMES_NONE)


def _parts_like(model: Any, value: Any, path: OutputPath) -> dict[Any, Any]:
    keys = parts_of(model).keys()
    if isinstance(value, _CONTAINERS) and (parts := parts_of(value)).keys() == keys:
        return parts
    found = list(parts_of(value)) if isinstance(value, _CONTAINERS) else "none"
    raise BadOutput(
        path,
        f"has the parts {list(keys)} in one batch, and {found} in another. Return the same parts "
        "for each batch, and use a list for what has an entry for each sample.",
    )


def _require_rows(value: Any, samples: int, path: OutputPath) -> None:
    if value is None:
        raise BadOutput(path, _SOMETIMES_NONE)
    if not (isinstance(value, list | tuple) or (isinstance(value, _ARRAYS) and value.ndim)):
        problem = "is a single value"
        advice = "Leave out what belongs to the batch, such as its loss"
    elif len(value) != samples:
        problem = f"has a length of {len(value):,}"
        advice = "Put the samples in the first dimension, or return a list with an entry for each"
    else:
        return
    if samples == 1:
        advice += ". Give any `squeeze()` a dimension, or it removes that of a lone sample"
    raise BadOutput(path, f"{problem}, in a batch of {count(samples, 'sample')}. {advice}.")


def _is_column_tuple(value: tuple[Any, ...]) -> bool:
    """torch collates text into a tuple. Any other tuple holds several outputs."""
    is_plain = not any(isinstance(each, (*_CONTAINERS, *_ARRAYS)) for each in value)
    return type(value) is tuple and is_plain and any(each is not None for each in value)


def _are_alike(entries: list[Any]) -> bool:
    """Whether they have one number of dimensions, unlike a loss beside its logits."""
    arrays = [each for each in entries if isinstance(each, _ARRAYS) and 0 not in each.shape]
    has_lone_value = any(isinstance(each, str | int | float | np.generic) for each in entries)
    ndims = {each.ndim for each in arrays} | ({0} if has_lone_value else set())
    return len(ndims) <= 1
