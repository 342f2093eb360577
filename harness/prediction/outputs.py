"""What `predict_batch` returns, as plain data that a process can take without the trial's code."""

import dataclasses
from collections import namedtuple
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.errors import HarnessError

OutputPath = tuple[Any, ...]
"""The keys and positions that lead to a part of an output."""

_MOST_NESTING = 32


class Output(NamedTuple):
    """Of one call of `predict_batch`."""

    value: Any
    samples: int


class BadOutput(HarnessError):
    """A part of what `predict_batch` returned cannot be kept."""

    def __init__(self, path: OutputPath, problem: str) -> None:
        super().__init__(f"`predict_batch`: {format_path(path)} {problem}")


def format_path(path: OutputPath) -> str:
    return "output" + "".join(f"[{key!r}]" for key in path)


def portable(value: Any, path: OutputPath = ()) -> Any:
    """A copy on the host. Mappings and dataclasses, such as Hugging Face's, become dicts."""
    if len(path) > _MOST_NESTING:
        raise BadOutput(path[:3], f"contains itself, or has over {_MOST_NESTING} levels.")
    if isinstance(value, Tensor):
        return _portable_tensor(value)
    if isinstance(value, np.ndarray | np.generic):
        is_plain = value.dtype.kind in "biufcU"
        return np.array(value)[()] if is_plain else _portable_objects(value, path)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return {_key(key, path): portable(item, (*path, key)) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return portable({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, path)
    if isinstance(value, list | tuple):
        items = [portable(item, (*path, place)) for place, item in enumerate(value)]
        # torch's own, such as what `topk` returns, have no `_fields`.
        if fields := getattr(value, "__match_args__", None):
            return _named_tuple(type(value).__name__, fields, items)
        return items if isinstance(value, list) else tuple(items)
    raise _unknown(value, path)


def parts_of(value: Any) -> dict[Any, Any]:
    """The items of a portable container, by key, field name or position."""
    if isinstance(value, dict):
        return value
    return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))


def with_parts(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A portable container of the same type, which has `change(key, item)` for each item."""
    changed = {key: change(key, item) for key, item in parts_of(value).items()}
    if isinstance(value, dict):
        return changed
    return type(value)(**changed) if hasattr(value, "_fields") else type(value)(changed.values())


def _portable_tensor(tensor: Tensor) -> Tensor | list[Tensor]:
    if tensor.is_nested:
        return [row.detach().to("cpu", copy=True) for row in tensor.unbind()]
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    # A copy, since a view is pickled with all that it is a view of, and a buffer may be used again.
    return torch.empty(dense.shape, dtype=dense.dtype, device="cpu").copy_(
        dense.as_subclass(Tensor)
    )


def _portable_objects(array: np.ndarray | np.generic, path: OutputPath) -> Any:
    if array.dtype.kind not in "OT":  # Python's objects, and NumPy's strings of any length
        raise BadOutput(path, f"is an array of {array.dtype}. Convert it to numbers or text.")
    return portable(array.tolist(), path)


def _key(key: Any, path: OutputPath) -> str | int:
    if type(plain := key.item() if isinstance(key, np.generic) else key) not in (str, int):
        raise BadOutput(path, f"has the key {key!r}. Use text or whole numbers as keys.")
    return plain


def _unknown(value: Any, path: OutputPath) -> BadOutput:
    return BadOutput(
        path,
        f"is a {type(value).__name__}. Leave it out, or convert it: an output may hold tensors, "
        "arrays, numbers and text, in dicts, tuples, lists and dataclasses.",
    )


def _named_tuple(name: str, fields: tuple[str, ...], items: list[Any]) -> Any:
    return _named_tuple_type(name, fields)(*items)


@cache
def _named_tuple_type(name: str, fields: tuple[str, ...]) -> type:
    """It is pickled by its fields, since the original may be in a module that only a rank has."""

    def reduce(self: Any) -> tuple[Any, ...]:
        return _named_tuple, (name, fields, list(self))

    base = namedtuple(name, fields, rename=True)  # type: ignore[misc]
    return type(name, (base,), {"__slots__": (), "__reduce__": reduce})
