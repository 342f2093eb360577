"""Feeds a rank from a data set that can be indexed, loading no sample but its own."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils import data

from harness.errors import HarnessError
from harness.randomness import PrivateStream, derive
from harness.training.data.base import Feed, FeedContext
from harness.training.data.batches import Share, cut, length_of, mark_last, pinned
from harness.training.data.collation import Collated
from harness.training.data.fetch import Fetcher, PiecesRequest, ShareRequest
from harness.training.data.loader import DataLoader, DealingLoader, worker_options
from harness.training.data.replay import replay

# How much of a sampler is passed over at a time. Changing generators costs more than an index.
_KEYS_AT_ONCE, _BATCHES_AT_ONCE = 2**16, 2**8


class IndexedFeed(Feed):
    """Draws each epoch's order alike on all ranks, and loads this rank's cut of each batch."""

    def __init__(self, loader: DataLoader, context: FeedContext) -> None:
        self._context, collectives, seed = context, context.collectives, context.seed
        self._loader = loader = _simplified(loader)
        self._collectives, self._seed = collectives, seed
        self._own_order = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._deals = isinstance(loader, DealingLoader) and loader.batch_sampler is not None
        self._epochs_drawn = 0

        if len(set(collectives.allgather_object(_outline(loader.dataset)))) > 1:
            raise HarnessError(
                "the ranks' data sets differ, in length or in the subset chosen. Give every rank "
                "the whole data set, or pass `sharded=True` to `harness.DataLoader`."
            )
        self._shares = context.shares(loader)
        self.batch_size = None if loader.batch_sampler is not None else sum(self._shares)
        self.batches_per_epoch = self._count_batches()

        collation = context.collation(loader.collate_fn)
        self._finished: Callable[[Any], Share] = (
            context.recounted if collation.may_drop else _unwrapped
        )
        if context.cutting:
            self._finished = partial(self._in_pieces, collation.may_drop)
        # Validation may share a data set with training, whose epoch it must leave alone.
        self._fetcher = Fetcher(
            loader.dataset, collation, seed, loader.worker_init_fn, context.is_training
        )
        self._queue = _Queue()
        self._workers = None
        if loader.num_workers and (loader.worker_init_fn or not context.avoids_workers):
            options: dict[str, Any] = worker_options(loader) | {
                "worker_init_fn": self._fetcher.start_worker,
                "pin_memory": collectives.device.type != "cpu",
                "generator": torch.Generator().manual_seed(derive(seed, collectives.rank)),
            }
            in_transit = partial(_InTransit, loader.pin_memory)
            self._workers = data.DataLoader(
                self._fetcher, None, sampler=self._queue, collate_fn=in_transit, **options
            )

    def begin_epoch(self, epoch: int) -> None:
        self._fetcher.enter_epoch(epoch)

    def _epoch_from(self, epoch: int, skip: int) -> Generator[Share, None, None]:
        self.begin_epoch(epoch)
        if self._own_order is None:
            order, place = self._default_order(epoch, skip), skip * sum(self._shares)
        else:
            order, place = self._users_order(epoch, skip)
        requests = self._requests(order, epoch, place)
        self._queue.requests = requests
        if self._workers is None:
            return (self._finished(self._fetcher[request]) for request in requests)
        return (self._finished(each.share) for each in self._workers)

    def state_dict(self) -> dict[str, Any] | None:
        """Finding this out again would load a batch twice, and move the data's own generators."""
        return {"is_random": True} if self._fetcher.is_random else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._fetcher.is_random = bool(state and state.get("is_random"))

    def close(self) -> None:
        super().close()
        self._workers = None

    def _requests(
        self, order: Iterable[list[Any]], epoch: int, place: int
    ) -> Iterator[ShareRequest | PiecesRequest]:
        rank, size = self._collectives.rank, self._collectives.size
        groups = _chunks(order, size if self._deals else 1)
        for index, (group, is_last) in enumerate(mark_last(groups)):
            keys = list(chain.from_iterable(group))
            if self._deals:
                shares = [*map(len, group), *[0] * (size - len(group))]
            else:
                shares = self._shares
            own = cut(len(keys), shares, rank)
            if cutting := self._context.cutting:
                batch = ShareRequest(keys, epoch, place, len(keys), len(keys), is_last)
                portion = cutting.portion(len(keys), own, index)
                yield PiecesRequest(batch, portion, cutting.to_load(portion))
            else:
                chosen = keys[own.start : own.stop] or keys[: len(keys) // size + 1]
                yield ShareRequest(chosen, epoch, place + own.start, len(own), len(keys), is_last)
            place += len(keys)

    def _in_pieces(
        self, may_drop: bool, fetched: tuple[PiecesRequest, dict[range, Collated]]
    ) -> Share:
        """Pieces of another size than the workers were asked for are loaded in this process."""
        (batch, portion, _), loaded = fetched

        def load(places: range) -> Collated:
            return self._fetcher.load(batch.part(places))

        share = self._context.in_pieces(portion, load, may_drop, loaded=loaded)
        return share._replace(ends_epoch=batch.ends_epoch)

    def _default_order(self, epoch: int, skip: int) -> Iterator[list[Any]]:
        length, size = len(self._loader.dataset), sum(self._shares)
        generator = torch.Generator().manual_seed(derive(self._seed, epoch))
        shuffles = self._loader.shuffle
        order = torch.randperm(length, generator=generator, device="cpu") if shuffles else None
        end = length - size + 1 if self._loader.drop_last else length
        for start in range(skip * size, end, size):
            stop = min(start + size, length)
            yield list(range(start, stop)) if order is None else order[start:stop].tolist()

    def draw_until(self, epoch: int) -> None:
        """Draw the epochs that a resumed run has missed: a sampler may have state of its own."""
        for missed in () if self._own_order is None else range(self._epochs_drawn, epoch):
            self._pass_over(*self._draw(missed), None)
        self._epochs_drawn = max(epoch, self._epochs_drawn)

    def _users_order(self, epoch: int, skip: int) -> tuple[Iterator[list[Any]], int]:
        """Its batches after the first `skip`, and how many samples those had."""
        self.draw_until(epoch)
        self._epochs_drawn = epoch + 1
        items, generators = self._draw(epoch)
        per_batch = self.batch_size or (self._collectives.size if self._deals else 1)
        place = self._pass_over(items, generators, skip * per_batch) if skip else 0
        if self.batch_size is not None:
            items = iter(data.BatchSampler(items, self.batch_size, self._loader.drop_last))
        batches = map(_plain, generators.iterate(items))
        first = list(islice(batches, 1))
        if any(other != first for other in self._collectives.allgather_object(first)):
            raise HarnessError(
                f"{type(self._own_order).__name__} gives each rank other indices. The harness cuts "
                "each batch among the ranks itself: remove `DistributedSampler` and seed a "
                "sampler alike on all ranks, or pass `sharded=True` to `harness.DataLoader`."
            )
        return chain(first, batches), place

    def _draw(self, epoch: int) -> tuple[Iterator[Any], PrivateStream]:
        """The sampler's keys or batches, and the generators under which to read them."""
        order: Any = self._own_order
        if hasattr(order, "set_epoch"):
            order.set_epoch(epoch)
        with (generators := PrivateStream.seeded(derive(self._seed, epoch))):
            return iter(order) if self.batch_size else filter(len, order), generators

    def _pass_over(self, items: Iterator[Any], generators: PrivateStream, limit: int | None) -> int:
        """Returns how many samples they stood for."""
        at_once = _KEYS_AT_ONCE if self.batch_size else _BATCHES_AT_ONCE
        chunks = generators.iterate(_chunks(islice(items, limit), at_once))
        sizes = (len(chunk) if self.batch_size else sum(map(len, chunk)) for chunk in chunks)
        samples: list[int] = []
        replay(map(samples.append, sizes), self._collectives)
        return sum(samples)

    def _count_batches(self) -> int | None:
        loader = self._loader
        length = length_of(loader.dataset if self._own_order is None else self._own_order)
        if length is None:
            return None
        size = self.batch_size or (self._collectives.size if self._deals else 1)
        return length // size if loader.drop_last else -(-length // size)


@dataclass
class _InTransit:
    """A share from a worker. It is no tuple, so that torch leaves the pinning to its method."""

    user_asked_to_pin: bool
    share: Any

    def pin_memory(self) -> "_InTransit":
        return replace(self, share=pinned(self.share, self.user_asked_to_pin))


class _Queue:
    """A sampler whose contents are replaced for each epoch, so that workers can persist."""

    requests: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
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


def _unwrapped(share: Share) -> Share:
    return Share(share.data.batch, *share[1:])
