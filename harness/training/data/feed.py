"""Chooses how to feed the ranks from whatever a trial's `build_..._data_loader` returned."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from harness.errors import HarnessError
from harness.training.data.base import Feed, FeedContext
from harness.training.data.from_fastai import FastaiFeed, is_fastai, with_global_batches
from harness.training.data.indexed import IndexedFeed
from harness.training.data.loader import DataLoader, from_torch
from harness.training.data.streamed import OwnStreamFeed, SharedStreamFeed


@dataclass
class AsGiven:
    """Marks a loader that already yields one rank's batches."""

    loader: Iterable[Any]


def unmarked(loader: Any) -> Any:
    """The loader itself, whether or not it is marked `AsGiven`."""
    return loader.loader if isinstance(loader, AsGiven) else loader


def described(loader: Any) -> Any:
    """A plain torch loader as one of ours, and fastai's with global batches."""
    if is_fastai(loader):
        return with_global_batches(loader)
    is_torch = isinstance(loader, data.DataLoader)
    return (
        from_torch(loader)
        if is_torch and type(loader).__iter__ is data.DataLoader.__iter__
        else loader
    )


def make_feed(loader: Any, context: FeedContext) -> Feed:
    loader = described(loader)
    if isinstance(loader, Feed):
        return loader
    if isinstance(loader, AsGiven):
        return OwnStreamFeed(loader.loader, context, allows_copies=True)
    if is_fastai(loader):
        return FastaiFeed(loader, context)
    if is_fastai(loader, "fastai.data.core", "DataLoaders"):
        raise HarnessError("expected one loader, not `DataLoaders`: `dls.train` or `dls.valid`.")
    if isinstance(loader, DataLoader) and _is_only_iterable(loader.dataset):
        return OwnStreamFeed(_own_batches(loader), context)
    if isinstance(loader, data.Dataset) or not isinstance(loader, Iterable):
        raise HarnessError(
            f"expected a data loader from the trial, but got {type(loader).__name__}. Return "
            "`harness.DataLoader(dataset, batch_size=context.get_per_slot_batch_size())`."
        )
    is_sharded = isinstance(loader, DataLoader) and loader.sharded
    if isinstance(loader, DataLoader) and not is_sharded and loader.batch_size is not None:
        is_stream = isinstance(loader.dataset, data.IterableDataset)
        return (SharedStreamFeed if is_stream else IndexedFeed)(loader, context)
    if context.collectives.size > 1 and not (is_sharded or context.cutting):
        raise HarnessError(
            f"this {type(loader).__name__} yields finished batches, which cannot be cut among "
            "ranks, so every rank would train on the same data. Return `harness.DataLoader` with "
            "a `batch_size`; or, if each rank's batches are its own, "
            "`harness.DataLoader(batches, batch_size=None, sharded=True)`."
        )
    return OwnStreamFeed(loader, context)


def _is_only_iterable(dataset: Any) -> bool:
    """Such as a generator or another loader, which torch would try to index."""
    is_data_set = isinstance(dataset, data.IterableDataset) or hasattr(type(dataset), "__getitem__")
    return isinstance(dataset, Iterable) and not is_data_set


def _own_batches(loader: DataLoader) -> Iterable[Any]:
    if loader.sharded and loader.batch_size is None and loader.collate_fn is None:
        return loader.dataset
    raise HarnessError(
        f"`harness.DataLoader` was given a {type(loader.dataset).__name__}, which cannot be "
        "indexed. Give it a `Dataset` or an `IterableDataset`; or, for this rank's own finished "
        "batches, no other arguments than `batch_size=None, sharded=True`."
    )
