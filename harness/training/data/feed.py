"""Chooses how to feed the ranks from whatever a trial's `build_..._data_loader` returned."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from torch.utils import data

from harness.collectives import Collectives
from harness.errors import HarnessError
from harness.training.data.batches import Share
from harness.training.data.indexed import IndexedFeed
from harness.training.data.loader import DataLoader, from_torch
from harness.training.data.streamed import OwnStreamFeed, SharedStreamFeed


class Feed(Protocol):
    """A source of this rank's shares of the global batches."""

    batch_size: int | None
    """Of a full global batch, where that is fixed."""
    batches_per_epoch: int | None

    def epoch(self, epoch: int, skip: int = 0) -> Iterator[Share]:
        """This rank's share of each batch after the first `skip`. All ranks iterate together."""


@dataclass
class AsGiven:
    """Marks a loader that already yields one rank's batches."""

    loader: Iterable[Any]


def make_feed(
    loader: Any, collectives: Collectives, seed: int, measure: Callable[[Any], int]
) -> Feed:
    if isinstance(loader, data.DataLoader) and type(loader).__iter__ is data.DataLoader.__iter__:
        loader = from_torch(loader)
    if isinstance(loader, AsGiven):
        return OwnStreamFeed(loader.loader, collectives, seed, measure, allows_copies=True)
    if isinstance(loader, data.Dataset) or not isinstance(loader, Iterable):
        raise HarnessError(
            f"expected a data loader from the trial, but got {type(loader).__name__}. Return "
            "`harness.DataLoader(dataset, batch_size=context.get_per_slot_batch_size())`."
        )
    is_sharded = isinstance(loader, DataLoader) and loader.sharded
    if isinstance(loader, DataLoader) and not is_sharded and loader.batch_size is not None:
        is_stream = isinstance(loader.dataset, data.IterableDataset)
        return (SharedStreamFeed if is_stream else IndexedFeed)(loader, collectives, seed)
    if collectives.size > 1 and not is_sharded:
        raise HarnessError(
            f"this {type(loader).__name__} yields finished batches, which cannot be cut among "
            "ranks, so every rank would train on the same data. Return `harness.DataLoader` with "
            "a `batch_size`; or, if each rank's batches are its own, "
            "`harness.DataLoader(batches, batch_size=None, sharded=True)`."
        )
    return OwnStreamFeed(loader, collectives, seed, measure)
