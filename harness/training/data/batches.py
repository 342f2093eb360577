"""Batches of any nesting: moving them, measuring them and telling them apart."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from harness.errors import HarnessError

T = TypeVar("T")
_NUMERIC = "biufc"  # NumPy's kinds of dtype


class Share(NamedTuple):
    """This rank's part of a global batch."""

    data: Any
    """The batch, or its `Pieces` under `optimizations.micro_batch_size`."""
    samples: int
    """Zero when the rank has none of its own, and `data` is a stand-in to keep it in step."""
    total_samples: int
    ends_epoch: bool


def to_device(data: Any, device: torch.device) -> Any:
    """Move every tensor, keeping the containers' types. Numeric arrays become tensors."""
    if isinstance(data, Tensor):
        if device.type in ("cpu", "meta"):
            return data if data.device == device else data.to(device)
        return pinned(data).to(device, non_blocking=True)
    if type(data) in (list, tuple):
        return type(data)([to_device(item, device) for item in data])
    if isinstance(data, np.ndarray) and data.dtype.kind in _NUMERIC:
        return to_device(torch.from_numpy(np.require(data, requirements=("C", "W"))), device)
    if callable(getattr(type(data), "to", None)):
        return data.to(device)
    return _with_items(data, partial(to_device, device=device))


def has_arrays(data: Any) -> bool:
    """Whether `to_device` would turn a NumPy array in it into a tensor."""
    if isinstance(data, np.ndarray):
        return data.dtype.kind in _NUMERIC
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        data = [getattr(data, field.name) for field in dataclasses.fields(data)]
    if isinstance(data, Mapping | list | tuple):
        return any(map(has_arrays, data.values() if isinstance(data, Mapping) else data))
    return False


def pinned(data: Any, own_methods: bool = False) -> Any:
    """With its plain tensors in pinned memory. Other objects' `pin_memory` needs `own_methods`."""
    if isinstance(data, Tensor):
        is_dense = type(data) is Tensor and data.layout is torch.strided and not data.is_nested
        if not (is_dense and data.is_cpu) or data.requires_grad or data.is_pinned():
            return data
        # `pin_memory()` keeps the strides, which fails for an expanded tensor.
        return torch.empty_like(data, pin_memory=True).copy_(data)
    if callable(getattr(type(data), "pin_memory", None)):
        return data.pin_memory() if own_methods else data
    is_special = callable(getattr(type(data), "to", None)) and not isinstance(data, MutableMapping)
    return data if is_special else _with_items(data, partial(pinned, own_methods=own_methods))


def _with_items(data: Any, change: Callable[[Any], Any]) -> Any:
    """A container of the same type, with each item changed. Anything else stays as it is."""
    if isinstance(data, Mapping):
        changed = copy.copy(data) if isinstance(data, MutableMapping) else {}
        changed.update({key: change(value) for key, value in data.items()})
        return changed
    if isinstance(data, list | tuple):
        items = [change(item) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        clone = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(clone, field.name, change(getattr(data, field.name)))
        return clone
    return data


def batch_length(data: Any) -> int:
    """The first dimension of the first tensor or array."""
    if isinstance(data, Tensor | np.ndarray) and data.ndim:
        return len(data)
    if isinstance(data, Mapping | list | tuple) and len(data):
        return batch_length(next(iter(data.values() if isinstance(data, Mapping) else data)))
    raise HarnessError(
        f"cannot tell how many samples a batch has from its {type(data).__name__}. "
        "Define `get_batch_length(self, batch)` in the trial."
    )


def digest(data: Any, unknown: bytes = b"") -> bytes:
    """Equal for equal contents. `unknown` stands for each object that cannot be looked into."""
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        data = [getattr(data, field.name) for field in dataclasses.fields(data)]
    if isinstance(data, Tensor):
        data = data.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy()
    if isinstance(data, np.ndarray) and data.dtype.kind != "O":
        content = data.tobytes()
    elif isinstance(data, Mapping | list | tuple):
        items = data.values() if isinstance(data, Mapping) else data
        content = b"".join(digest(item, unknown) for item in items)
    else:
        is_plain = isinstance(data, str | bytes | int | float | np.generic | None)
        content = repr(data).encode() if is_plain else unknown
    return hashlib.sha256(content).digest()


def cut(length: int, shares: list[int], rank: int) -> range:
    """This rank's places in a global batch. A short one is cut in proportion, rank 0 first."""
    total, before = sum(shares), sum(shares[:rank])
    return range(-(-before * length // total), -(-(before + shares[rank]) * length // total))


def mark_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    held: list[T] = []
    for item in items:
        if held:
            yield held.pop(), False
        held.append(item)
    if held:
        yield held.pop(), True


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
