"""Feeds a rank from a data set that can be indexed, loading no sample but its own."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch
from torch.utils import data

from harness.collectives import Collectives
from harness.errors import HarnessError
from harness.randomness import PrivateStream, derive
from harness.training.data.batches import Share, cut, length_of, mark_last
from harness.training.data.fetch import Fetcher, ShareRequest
from harness.training.data.loader import DataLoader, DealingLoader, worker_options


class IndexedFeed:
    """Draws each epoch's order alike on all ranks, and loads this rank's cut of each batch."""

    def __init__(self, loader: DataLoader, collectives: Collectives, seed: int) -> None:
        self._loader = loader = _simplified(loader)
        self._collectives, self._seed = collectives, seed
        self._own_order = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._deals = isinstance(loader, DealingLoader) and loader.batch_sampler is not None
        self._epochs_drawn = 0

        found = collectives.allgather_object((loader.batch_size, _outline(loader.dataset)))
        if len({outline for _, outline in found}) > 1:
            raise HarnessError(
                "the ranks' data sets differ, in length or in the subset chosen. Give every rank "
                "the whole data set, or pass `sharded=True` to `harness.DataLoader`."
            )
        self._shares = [share or 0 for share, _ in found]
        self.batch_size = None if loader.batch_sampler is not None else sum(self._shares)
        self.batches_per_epoch = self._count_batches()

        self._fetcher = Fetcher(loader.dataset, loader.collate_fn, seed, loader.worker_init_fn)
        self._queue = _Queue()
        self._workers = None
        if loader.num_workers:
            options: dict[str, Any] = worker_options(loader) | {
                "worker_init_fn": self._fetcher.start_worker,
                "pin_memory": collectives.device.type == "cuda",
                "generator": torch.Generator().manual_seed(derive(seed, collectives.rank)),
            }
            self._workers = data.DataLoader(
                self._fetcher, None, sampler=self._queue, collate_fn=_as_it_is, **options
            )

    def epoch(self, epoch: int, skip: int = 0) -> Iterator[Share]:
        order = self._default_order(epoch) if self._own_order is None else self._users_order(epoch)
        requests = islice(self._requests(order, epoch), skip, None)
        if self._workers is None:
            return map(self._fetcher.__getitem__, requests)
        self._queue.requests = requests
        return iter(self._workers)

    def stop_workers(self) -> None:
        """The cycle collector would wait for persistent ones without telling them to stop."""
        self._workers = None

    def _requests(self, order: Iterable[list[Any]], epoch: int) -> Iterator[ShareRequest]:
        rank, size = self._collectives.rank, self._collectives.size
        place = 0
        for group, is_last in mark_last(_chunks(order, size if self._deals else 1)):
            keys = list(chain.from_iterable(group))
            if self._deals:
                shares = [*map(len, group), *[0] * (size - len(group))]
            else:
                shares = self._shares
            own = cut(len(keys), shares, rank)
            chosen = keys[own.start : own.stop] or keys[: len(keys) // size + 1]
            yield ShareRequest(chosen, epoch, place + own.start, len(own), len(keys), is_last)
            place += len(keys)

    def _default_order(self, epoch: int) -> Iterator[list[Any]]:
        length, size = len(self._loader.dataset), sum(self._shares)
        generator = torch.Generator().manual_seed(derive(self._seed, epoch))
        order = torch.randperm(length, generator=generator) if self._loader.shuffle else None
        for start in range(0, length - size + 1 if self._loader.drop_last else length, size):
            stop = min(start + size, length)
            yield list(range(start, stop)) if order is None else order[start:stop].tolist()

    def draw_until(self, epoch: int) -> None:
        """Draw the epochs that a resumed run has missed: a sampler may have state of its own."""
        for missed in () if self._own_order is None else range(self._epochs_drawn, epoch):
            for _ in self._draw(missed):
                pass
        self._epochs_drawn = max(epoch, self._epochs_drawn)

    def _users_order(self, epoch: int) -> Iterator[list[Any]]:
        self.draw_until(epoch)
        self._epochs_drawn = epoch + 1
        batches = self._draw(epoch)
        first = list(islice(batches, 1))
        if any(other != first for other in self._collectives.allgather_object(first)):
            raise HarnessError(
                f"{type(self._own_order).__name__} gives each rank other indices. The harness cuts "
                "each batch among the ranks itself: remove `DistributedSampler` and seed a "
                "sampler alike on all ranks, or pass `sharded=True` to `harness.DataLoader`."
            )
        return chain(first, batches)

    def _draw(self, epoch: int) -> Iterator[list[Any]]:
        order: Any = self._own_order
        if hasattr(order, "set_epoch"):
            order.set_epoch(epoch)
        if self.batch_size is not None:
            order = data.BatchSampler(order, self.batch_size, self._loader.drop_last)
        batches = PrivateStream.seeded(derive(self._seed, epoch)).iterate(order)
        return (_plain(batch) for batch in batches if len(batch))

    def _count_batches(self) -> int | None:
        loader = self._loader
        length = length_of(loader.dataset if self._own_order is None else self._own_order)
        if length is None:
            return None
        size = self.batch_size or (self._collectives.size if self._deals else 1)
        return length // size if loader.drop_last else -(-length // size)


class _Queue:
    """A sampler whose contents are replaced for each epoch, so that workers can persist."""

    requests: Iterator[ShareRequest]

    def __iter__(self) -> Iterator[ShareRequest]:
        return self.requests


def _simplified(loader: DataLoader) -> DataLoader:
    """Spell torch's stock samplers as the arguments that they stand for."""
    if type(batches := loader.batch_sampler) is data.BatchSampler:
        loader = replace(
            loader,
            batch_sampler=None,
            sampler=batches.sampler,
            batch_size=batches.batch_size,
            drop_last=batches.drop_last,
        )
    sampler: Any = loader.sampler
    if loader.shuffle and loader.generator:
        sampler = data.RandomSampler(loader.dataset, generator=loader.generator)
        return replace(loader, shuffle=False, sampler=sampler)
    if type(sampler) not in (data.SequentialSampler, data.RandomSampler):
        return loader
    is_special = getattr(sampler, "replacement", False) or getattr(sampler, "generator", None)
    if is_special or not len(sampler) == len(sampler.data_source) == len(loader.dataset):
        return loader
    return replace(loader, sampler=None, shuffle=type(sampler) is data.RandomSampler)


def _outline(dataset: Any) -> tuple[int | None, ...]:
    """What can be compared between ranks without loading a sample."""
    chosen = dataset.indices[:100] if isinstance(dataset, data.Subset) else ()
    return length_of(dataset), *(int(key) for key in chosen if not isinstance(key, str))


def _chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def _plain(batch: Any) -> list[Any]:
    return batch.tolist() if hasattr(batch, "tolist") else list(batch)


def _as_it_is(share: Any) -> Any:
    return share
