"""Feeds a rank from data that can only be iterated."""

import copy
import io
import pickle
from abc import abstractmethod
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import fields
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import torch

from harness.errors import HarnessError, UsageError
from harness.randomness import PrivateStream, derive
from harness.training.data.base import Feed, FeedContext
from harness.training.data.batches import Share, cut, digest, length_of
from harness.training.data.bookmarks import START, Place, read
from harness.training.data.collation import Collated, Collation, is_empty
from harness.training.data.cutting import Portion
from harness.training.data.epochs import announce_epoch
from harness.training.data.loader import DataLoader, is_described, to_torch
from harness.training.data.replay import replay

_Placed = Iterator[tuple[Any, Place]]

_UNSTORABLE = (
    "the training stream's `state_dict()` cannot be checkpointed, so a resume will replay its "
    "epoch. {}"
)
_REPLAYS = (
    "the training stream's `state_dict()` fails to bring back the same samples, as it does if it "
    "leaves out a shuffle buffer. The epoch so far is replayed instead."
)
_FINISHED = (
    "optimizations.micro_batch_size: this {} yields finished batches, but pieces are cut before "
    "they are collated. Return `harness.DataLoader` with a data set of samples and a `batch_size`."
)
_LOST = (
    "the training stream gives other samples than it gave before the checkpoint, so this run will "
    "differ from an unbroken one. Keep all that decides its order in its `state_dict()`."
)


class _StreamFeed(Feed):
    """Resumes a stream from its bookmarks where it has any, and replays the rest of the way."""

    _collation: Collation | None

    def __init__(self, loader: Any, context: FeedContext, readers: int) -> None:
        self._loader, self._context, self._collectives = loader, context, context.collectives
        self._layout = [readers, getattr(loader, "num_workers", 0)]
        """A place means nothing once the stream is split in another way."""
        self._epoch, self._given, self._place, self._has_ended = 0, 0, START, False

    def _epoch_from(self, epoch: int, skip: int) -> Generator[Share, None, None]:
        shares = chain(self._shares(epoch, skip), [None])
        for given, (now, following) in enumerate(pairwise(shares), skip + 1):
            assert now
            self._epoch, self._given, self._has_ended = epoch, given, following is None
            self._place = (following or now)[1]
            yield now[0]._replace(ends_epoch=following is None)

    def state_dict(self) -> dict[str, Any] | None:
        if not self._place.bookmarks:
            return None
        try:
            place = self._place.state_dict()
        except Exception as error:
            self._context.tell("stream's state", _UNSTORABLE.format(error))
            return None
        position = {"epoch": self._epoch, "given": self._given, "has_ended": self._has_ended}
        return position | {"place": place, "layout": self._layout}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if not state or state.get("layout") != self._layout:
            return
        self._epoch, self._given = state["epoch"], state["given"]
        self._place, self._has_ended = Place.from_state_dict(state["place"]), state["has_ended"]
        # What a stream carries into its next epoch is whatever reading to its end leaves in it.
        if self._has_ended and not (is_described(self._loader) and self._loader.num_workers):
            deque(self._read(self._epoch, self._place) or (), maxlen=0)

    @abstractmethod
    def _shares(self, epoch: int, skip: int) -> Iterator[tuple[Share, Place]]: ...

    @abstractmethod
    def _prepared(self, epoch: int) -> tuple[Iterable[Any], int]:
        """What to iterate in that epoch, and under which seed."""

    def _read(self, epoch: int, place: Place) -> _Placed | None:
        loader, seed = self._prepared(epoch)
        for part in ("dataset", "sampler", "batch_sampler"):
            found = getattr(loader, part, None)
            if set_epoch := getattr(found, "set_epoch", None):
                set_epoch(epoch)
            elif part == "dataset" and self._context.is_training:
                announce_epoch(found, epoch, seed)
        return read(loader, seed, place)

    def _open(self, epoch: int, skip: int) -> tuple[list[tuple[Any, Place]], _Placed, int]:
        """The first batch that was read, if any; all from that one on; and its index."""
        place = self._place if (self._epoch, self._given) == (epoch, skip) else START
        if (batches := self._read(epoch, place)) is None:
            self._context.tell("replay", _REPLAYS)
            batches, place = self._verified(self._read(epoch, START) or iter(()), place), START
        first = list(islice(batches, 1))
        return first, chain(first, batches), place.batches

    def _in_pieces(self, batch: "_RawBatch", portion: Portion, offset: int = 0) -> Share:
        collation = self._collation
        assert collation

        def load(places: range) -> Collated:
            with PrivateStream.seeded(derive(batch.seed, places.start)):
                return collation(batch.samples[places.start : places.stop])

        return self._context.in_pieces(portion, load, collation.may_drop, offset=offset)

    def _verified(self, batches: _Placed, stored: Place) -> _Placed:
        for batch, place in batches:
            for worker, bookmark in stored.bookmarks.items() if place.round <= stored.round else ():
                found = place.bookmarks.get(worker)
                if (
                    found
                    and found.number == bookmark.number
                    and found.checksum != bookmark.checksum
                ):
                    self._context.tell("other samples", _LOST)
            yield batch, place


class SharedStreamFeed(_StreamFeed):
    """Every rank reads the same stream, and keeps its cut of each global batch."""

    _collation: Collation

    def __init__(self, loader: DataLoader, context: FeedContext) -> None:
        super().__init__(loader, context, readers=1)
        self._sizes = context.shares(loader)
        self._collation = context.collation(loader.collate_fn)
        self.batch_size = sum(self._sizes)
        # A stream that asks torch.distributed for its rank would be split twice.
        with self._collectives.group.alone():
            self.batches_per_epoch = length_of(to_torch(loader, batch_size=self.batch_size))

    def _read(self, epoch: int, place: Place) -> _Placed | None:
        with (group := self._collectives.group).alone():
            batches = super()._read(epoch, place)
        return batches and group.iterate_alone(lambda: batches)

    def _prepared(self, epoch: int) -> tuple[Iterable[Any], int]:
        # Without a generator of its own, the loader seeds its workers from the epoch's stream.
        loader = DataLoader(
            **{each.name: getattr(self._loader, each.name) for each in fields(DataLoader)}
        )
        loader.batch_size, loader.generator, loader.sharded = self.batch_size, None, True
        collation = None if self._context.cutting else self._collation
        loader.collate_fn = _Cutter(collation, self._sizes, self._collectives.rank)
        return loader, derive(self._context.seed, epoch)

    def _shares(self, epoch: int, skip: int) -> Iterator[tuple[Share, Place]]:
        first, batches, index = self._open(epoch, skip)
        found = self._collectives.allgather_object((index, first[0][0][1] if first else None))
        if len({checksum for start, checksum in found if not start}) > 1:
            raise HarnessError(
                "the iterable data set gives each rank other samples. If it splits itself by "
                "rank, pass `sharded=True` to `harness.DataLoader`; if it shuffles, seed it alike "
                "on all ranks."
            )
        if skip:
            replay(islice(batches, skip - index), self._collectives)
        for number, ((share, _), place) in enumerate(batches):
            if cutting := self._context.cutting:
                own = cut(share.total_samples, self._sizes, self._collectives.rank)
                portion = cutting.portion(share.total_samples, own, number)
                yield self._in_pieces(share.data, portion), place
            elif self._collation.may_drop:
                yield self._context.recounted(share), place
            else:
                yield share._replace(data=share.data.batch), place


class OwnStreamFeed(_StreamFeed):
    """Every rank has batches of its own. One that runs out early idles until all have."""

    def __init__(
        self, loader: Iterable[Any], context: FeedContext, allows_copies: bool = False
    ) -> None:
        super().__init__(loader, context, readers=context.collectives.size)
        self._allows_copies = allows_copies
        self._collation = None
        if is_described(loader) and loader.batch_size is not None:
            self._collation = context.collation(loader.collate_fn)
        elif context.cutting:
            raise UsageError(_FINISHED.format(type(loader).__name__))
        own = getattr(loader, "batch_size", 0), length_of(loader)
        sizes, lengths = zip(*self._collectives.allgather_object(own), strict=True)
        self.batch_size = sum(sizes) if all(sizes) else None
        self.batches_per_epoch = None if None in lengths else max(lengths)

    def _prepared(self, epoch: int) -> tuple[Iterable[Any], int]:
        loader, seed = self._loader, derive(self._context.seed, epoch, self._collectives.rank)
        if isinstance(loader, DataLoader):
            _reseed_generators(loader, seed)
        if self._collation:
            loader = copy.copy(loader)
            loader.collate_fn = _with_seed if self._context.cutting else self._collation
        return loader, seed

    def _shares(self, epoch: int, skip: int) -> Iterator[tuple[Share, Place]]:
        first, batches, index = self._open(epoch, skip)
        self._refuse_copies(self._collated(first[0][0]).batch if first and not index else None)
        latest = deque([(Collated(None) if self._collation else None, START)], maxlen=1)
        if skip:
            replay(map(latest.append, islice(batches, skip - index)), self._collectives)
        while True:
            latest.extend(own := list(islice(batches, 1)))
            if not (share := self._agreed(self._collated(latest[0][0]), is_over=not own)):
                return
            yield share, latest[0][1]

    def _agreed(self, collated: Collated, is_over: bool) -> Share | None:
        context, batch = self._context, collated.batch
        if not context.cutting:
            return context.agree_on(batch, 0 if is_over else context.count(collated), is_over)
        if not (share := context.agree_on(batch, 0 if is_over else len(batch.samples), is_over)):
            return None
        portion = Portion(len(share.data.samples), range(share.samples))
        # Each rank counts its places from 0. The offset keeps their seeds and their order apart.
        pieces = self._in_pieces(share.data, portion, offset=self._collectives.rank << 32)
        assert self._collation
        is_recounted = self._collation.may_drop and context.is_training
        return pieces if is_recounted else pieces._replace(total_samples=share.total_samples)

    def _collated(self, item: Any) -> Collated:
        return item if isinstance(item, Collated) else Collated(item)

    def _refuse_copies(self, first: Any) -> None:
        collectives = self._collectives
        if collectives.size == 1 or self._allows_copies:
            return
        first = first.samples if isinstance(first, _RawBatch) else first
        own = None if is_empty(first) else digest(first, unknown=b"%d" % collectives.rank)
        if len(set(collectives.allgather_object(own))) == 1 and own:
            raise HarnessError(
                "the data loader is said to be sharded, but all ranks got the same first batch. "
                "Split the data by `context.distributed.get_rank()`, or drop `sharded=True`."
            )


class _RawBatch(NamedTuple):
    """A batch that is collated once it is cut into pieces, whose size a worker cannot know."""

    samples: list[Any]
    seed: int


class _Samples(list[Any]):
    """They leave a worker as bytes. torch would keep a file open for each of their tensors."""

    def __reduce__(self) -> tuple[Any, ...]:
        _CompactPickler(buffer := io.BytesIO()).dump(list(self))
        return pickle.loads, (buffer.getvalue(),)


class _CompactPickler(pickle.Pickler):
    """A sample may be a view of the whole data set, all of which would be sent along."""

    def reducer_override(self, value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return value.clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL) if is_tensor else NotImplemented


def _with_seed(samples: list[Any]) -> _RawBatch:
    return _RawBatch(_Samples(samples), int(torch.randint(2**31, ())))


class _Cutter:
    """Collates this rank's cut. With the first batch goes a digest of all of its samples."""

    def __init__(self, collation: Collation | None, shares: list[int], rank: int) -> None:
        self._collation, self._shares, self._rank = collation, shares, rank
        self._is_first = True

    def __call__(self, samples: list[Any]) -> tuple[Share, bytes | None]:
        checksum, self._is_first = digest(samples) if self._is_first else None, False
        if not self._collation:
            return Share(_with_seed(samples), 0, len(samples), False), checksum
        own = cut(len(samples), self._shares, self._rank)
        chosen = samples[own.start : own.stop] or samples[: len(samples) // len(self._shares) + 1]
        # Ranks collate different samples, which must not move their streams' generators apart.
        with PrivateStream.seeded(derive(int(torch.randint(2**31, ())), own.start)):
            return Share(self._collation(chosen), len(own), len(samples), False), checksum


def _reseed_generators(loader: DataLoader, seed: int) -> None:
    """Or an epoch's order would depend on the epochs before, which resuming does not replay."""
    for owner in (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            generator.manual_seed(seed)
