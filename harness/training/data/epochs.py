"""Tells a data set which epoch it is."""

from collections.abc import Iterator
from typing import Any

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
    if hasattr(dataset, "set_epoch"):
        yield dataset
        return
    for value in getattr(dataset, "__dict__", {}).values():
        parts = value.values() if isinstance(value, dict) else value
        for part in parts if isinstance(value, dict | list | tuple) else [value]:
            if not _is_data_set(part):
                break  # It may be a long list of samples.
            yield from _listeners(part, seen)


def _is_data_set(value: Any) -> bool:
    """Many have no base class."""
    kind = type(value)
    is_custom = hasattr(kind, "__getitem__") and hasattr(value, "__dict__")
    return is_custom and (isinstance(value, data.Dataset) or hasattr(kind, "__len__"))
