"""Feeds a rank from data that can only be iterated. Resuming replays the epoch so far."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from torch.utils import data

from harness.collectives import Collectives
from harness.errors import HarnessError
from harness.randomness import PrivateStream, derive
from harness.training.data.batches import Share, cut, digest, length_of, mark_last
from harness.training.data.loader import DataLoader, to_torch

T = TypeVar("T")


class SharedStreamFeed:
    """Every rank reads the same stream, and keeps its cut of each global batch."""

    def __init__(self, loader: DataLoader, collectives: Collectives, seed: int) -> None:
        self._loader, self._collectives, self._seed = loader, collectives, seed
        self._shares = [share or 0 for share in collectives.allgather_object(loader.batch_size)]
        self.batch_size: int | None = sum(self._shares)
        with collectives.group.alone():  # or a stream that asks for its rank would be split twice
            self.batches_per_epoch = length_of(to_torch(loader, batch_size=self.batch_size))

    def epoch(self, epoch: int, skip: int = 0) -> Iterator[Share]:
        collate = _Cutter(self._loader.collate_fn, self._shares, self._collectives.rank)
        # Without a generator of its own, the loader seeds its workers from the epoch's stream.
        options = {"batch_size": self.batch_size, "collate_fn": collate, "generator": None}
        loader = to_torch(self._loader, **options)
        batches = self._collectives.group.iterate_alone(
            lambda: _iterate(loader, derive(self._seed, epoch), epoch)
        )
        first = list(islice(batches, 1))
        if len(set(self._collectives.allgather_object(first[0][3] if first else None))) > 1:
            raise HarnessError(
                "the iterable data set gives each rank other samples. If it splits itself by "
                "rank, pass `sharded=True` to `harness.DataLoader`; if it shuffles, seed it alike "
                "on all ranks."
            )
        for batch, is_last in _after(skip, chain(first, batches), self._collectives):
            yield Share(batch[0], batch[1], batch[2], is_last)


class OwnStreamFeed:
    """Every rank has batches of its own. One that runs out early idles until all have."""

    def __init__(
        self,
        loader: Iterable[Any],
        collectives: Collectives,
        seed: int,
        measure: Callable[[Any], int],
        allows_copies: bool = False,
    ) -> None:
        self._loader, self._collectives = loader, collectives
        self._seed, self._measure, self._allows_copies = seed, measure, allows_copies
        found = collectives.allgather_object((getattr(loader, "batch_size", 0), length_of(loader)))
        sizes, lengths = zip(*found, strict=True)
        self.batch_size: int | None = sum(sizes) if all(sizes) else None
        self.batches_per_epoch: int | None = None if None in lengths else max(lengths)

    def epoch(self, epoch: int, skip: int = 0) -> Iterator[Share]:
        for batch, is_last in _after(skip, self._in_step(epoch), self._collectives):
            yield Share(*batch, is_last)

    def _in_step(self, epoch: int) -> Iterator[tuple[Any, int, int]]:
        collectives = self._collectives
        seed = derive(self._seed, epoch, collectives.rank)
        if isinstance(self._loader, DataLoader):
            _reseed_generators(self._loader, seed)
        batches = _iterate(self._loader, seed, epoch)
        first = list(islice(batches, 1))
        latest = self._compare_first(first)
        batches = chain(first, batches)
        while True:
            own = list(islice(batches, 1))
            latest = own[0] if own else latest
            samples = self._measure(latest) if own else 0
            collectives.allreduce(total := torch.tensor([samples], device="cpu"))
            if not total:
                return
            yield latest, samples, int(total)

    def _compare_first(self, first: list[Any]) -> Any:
        """Refuse copies of one stream. Returns a batch to idle on, for a rank that has none."""
        collectives = self._collectives
        if collectives.size == 1:
            return None
        own = digest(first[0], unknown=b"%d" % collectives.rank) if first else None
        digests = collectives.allgather_object(own)
        if first and len(set(digests)) == 1 and not self._allows_copies:
            raise HarnessError(
                "the data loader is said to be sharded, but all ranks got the same first batch. "
                "Split the data by `context.distributed.get_rank()`, or drop `sharded=True`."
            )
        lenders = [rank for rank, found in enumerate(digests) if found]
        if not lenders or len(lenders) == collectives.size:
            return None
        return collectives.broadcast_object(first[0] if first else None, lenders[0])


class _Cutter:
    """Collates this rank's cut. With the first batch goes a digest of all of its samples."""

    def __init__(self, collate: Callable[[Any], Any] | None, shares: list[int], rank: int) -> None:
        self._collate, self._shares, self._rank = collate or data.default_collate, shares, rank
        self._is_first = True

    def __call__(self, samples: list[Any]) -> tuple[Any, int, int, bytes | None]:
        witness, self._is_first = digest(samples) if self._is_first else None, False
        own = cut(len(samples), self._shares, self._rank)
        chosen = samples[own.start : own.stop] or samples[: len(samples) // len(self._shares) + 1]
        # Ranks collate different samples, which must not move their streams' generators apart.
        with PrivateStream.seeded(derive(int(torch.randint(2**31, ())), own.start)):
            return self._collate(chosen), len(own), len(samples), witness


def _after(skip: int, batches: Iterable[T], collectives: Collectives) -> Iterator[tuple[T, bool]]:
    """The batches after the first `skip`, each with whether it is the last."""
    marked = mark_last(batches)
    for index, _ in enumerate(islice(marked, skip)):
        collectives.heartbeat.mark(
            index, "replaying the epoch"
        )  # which may be slow, but is no hang
    return marked


def _reseed_generators(loader: DataLoader, seed: int) -> None:
    """Or an epoch's order would depend on the epochs before, which resuming does not replay."""
    for owner in (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            generator.manual_seed(seed)


def _iterate(loader: Iterable[Any], seed: int, epoch: int) -> Iterator[Any]:
    for part in ("dataset", "sampler", "batch_sampler"):
        if set_epoch := getattr(getattr(loader, part, None), "set_epoch", None):
            set_epoch(epoch)
    return PrivateStream.seeded(seed).iterate(loader)
