"""Determined's `DataLoader`, and how a trial's loaders become what our feeds take."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch.utils import data

from harness.determined import samplers
from harness.determined.context import PyTorchTrialContext
from harness.training.data import loader as native
from harness.training.data.batches import length_of
from harness.training.data.feed import AsGiven

TorchData = dict[str, torch.Tensor] | list[torch.Tensor] | tuple[torch.Tensor, ...] | torch.Tensor


class DataLoader(data.DataLoader[Any]):
    """Takes torch's arguments. Its batches are one rank's; the harness shards and resumes it."""

    def get_data_loader(
        self, repeat: bool = False, skip: int = 0, num_replicas: int = 1, rank: int = 0
    ) -> data.DataLoader[Any]:
        batches = adapt_batch_sampler(self.batch_sampler, repeat, skip, num_replicas, rank)
        options = native.worker_options(self) | {"generator": self.generator}
        return data.DataLoader(
            self.dataset, batch_sampler=batches, collate_fn=self.collate_fn, **options
        )


def adapt_batch_sampler(
    batch_sampler: Any, repeat: bool = False, skip: int = 0, num_replicas: int = 1, rank: int = 0
) -> Any:
    repeated = samplers.RepeatSampler(batch_sampler) if repeat else batch_sampler
    return samplers.SkipSampler(samplers.DistributedSampler(repeated, num_replicas, rank), skip)


def for_training(loader: Any, context: PyTorchTrialContext) -> Any:
    ranks = context.distributed
    if _builds_its_own(loader):
        loader = loader.get_data_loader(
            repeat=True, skip=context.get_initial_batch(), num_replicas=ranks.size, rank=ranks.rank
        )
    elif not _is_as_given(loader, context):
        return _described(loader)
    if not (length := ranks.broadcast(length_of(loader))):
        return AsGiven(loader)
    # A trial that asks for its first batch skips to it by itself.
    skipped = context.state.origin.batches % length if context.state.gave_initial_batch else 0
    return AsGiven(_InEpochs(loader, length, skipped))


def for_validation(loader: Any, context: PyTorchTrialContext, *, is_sharded: bool) -> Any:
    ranks = context.distributed
    if _builds_its_own(loader):
        size, rank = (ranks.size, ranks.rank) if is_sharded else (1, 0)
        return AsGiven(loader.get_data_loader(repeat=False, skip=0, num_replicas=size, rank=rank))
    return AsGiven(loader) if _is_as_given(loader, context) else _described(loader)


def for_prediction(loader: Any) -> Any:
    """Its batches are cut among the ranks, since dealing them out would change their order."""
    return native.from_torch(loader) if isinstance(loader, DataLoader) else loader


def _builds_its_own(loader: Any) -> bool:
    method = getattr(type(loader), "get_data_loader", None)
    return isinstance(loader, DataLoader) and method is not DataLoader.get_data_loader


def _is_as_given(loader: Any, context: PyTorchTrialContext) -> bool:
    is_ours = isinstance(loader, DataLoader | native.DataLoader)
    return context.state.takes_loaders_as_given and not is_ours and isinstance(loader, Iterable)


def _described(loader: Any) -> Any:
    is_determined = isinstance(loader, DataLoader)
    return native.from_torch(loader, native.DealingLoader) if is_determined else loader


class _InEpochs:
    """One stream of batches, endless or started afresh when it ends, cut into epochs."""

    def __init__(self, loader: Iterable[Any], length: int, skipped: int) -> None:
        self.batch_size = getattr(loader, "batch_size", None)
        self._loader, self._length = loader, length
        self._stream = self._batches(skipped)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return islice(self._stream, self._length)

    def _batches(self, skipped: int) -> Iterator[Any]:
        while first := list(islice(batches := iter(self._loader), 1)):
            # A feed that resumes drops the epoch's first batches, so it is given some to drop.
            yield from chain(repeat(first[0], skipped + 1), batches)
            skipped = 0
