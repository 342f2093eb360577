"""Tells a data set which epoch it is."""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from torch import Tensor
from torch.utils import data

from harness.randomness import PrivateStream, derive


def announce_epoch(dataset: Any, epoch: int, seed: int) -> None:
    """Call `set_epoch` on an indexed data set, or else on those that it wraps, once on each."""
    for listener in _listeners(dataset, set()):
        with PrivateStream.seeded(derive(seed, epoch, "set_epoch")):  # alike in every process
            listener.set_epoch(epoch)


def _listeners(dataset: Any, seen: set[int]) -> Iterator[Any]:
    if id(dataset) in seen or isinstance(dataset, data.IterableDataset):
        return
    seen.add(id(dataset))
    if callable(getattr(dataset, "set_epoch", None)):
        yield dataset
        return
    for name, value in getattr(dataset, "__dict__", {}).items():
        if not isinstance(value, dict | list | tuple):
            parts = [value] if _may_be_data_set(value) else []
        else:  # It may be a long list of samples.
            items = value.values() if isinstance(value, dict) else value
            is_part = _may_be_data_set if "dataset" in name else _is_data_set
            parts = list(takewhile(is_part, items))
        for part in parts:
            yield from _listeners(part, seen)


def _is_data_set(value: Any) -> bool:
    return isinstance(value, data.Dataset) or hasattr(type(value), "set_epoch")


def _may_be_data_set(value: Any) -> bool:
    """Many have no base class."""
    is_indexed = hasattr(type(value), "__getitem__") and not isinstance(value, Tensor | Mapping)
    return is_indexed and hasattr(value, "__dict__")
