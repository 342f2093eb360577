"""Reads a stream in batches, and takes it up again from its `state_dict`.

The convention is torchdata's: the data set or its iterator has `state_dict` and `load_state_dict`,
and each worker has a state of its own. Workers read ahead, so a state travels with its batch.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, NamedTuple, cast

from torch.utils import data

from harness import randomness
from harness.runs.store.encoding import encode
from harness.training.data.batches import digest
from harness.training.data.loader import (
    as_it_is,
    is_described,
    start_worker,
    worker_options,
)

# A state is copied with every batch if it is small, and less often if it holds a buffer.
_BYTES_PER_BATCH, _MOST_BATCHES_APART = 2**16, 100
_CHECKED_SAMPLES = 8


class Bookmark(NamedTuple):
    """How one worker's stream stood before its batch `number`."""

    number: int
    state: bytes | str
    """Pickled, which is a copy that travels cheaply; or why that failed."""
    generators: bytes
    draws: bool
    """Whether the stream draws as it goes. One that only shuffles at its start must do so again."""
    checksum: bytes
    """A digest of the batch, since a state may leave something out, such as a shuffle buffer."""

    @property
    def next_number(self) -> int:
        return self.number + min(1 + len(self.state) // _BYTES_PER_BATCH, _MOST_BATCHES_APART)


class Place(NamedTuple):
    """Where reading can begin again. In a round, each worker that has a batch left gives one."""

    round: int
    batches: int
    """In the rounds before."""
    bookmarks: dict[int, Bookmark]

    def state_dict(self) -> dict[str, Any]:
        """With no pickle in it. Raises if a checkpoint could not hold it."""
        marks = {}
        for worker, each in self.bookmarks.items():
            if isinstance(each.state, str):
                raise ValueError(each.state)
            opened = {key: pickle.loads(getattr(each, key)) for key in _PICKLED}
            encode(opened["state"], "state_dict()")
            marks[worker] = each._asdict() | opened
        return self._asdict() | {"bookmarks": marks}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Place":
        marks = {
            worker: Bookmark(**each | {key: pickle.dumps(each[key]) for key in _PICKLED})
            for worker, each in state["bookmarks"].items()
        }
        return cls(state["round"], state["batches"], marks)


START = Place(0, 0, {})
_PICKLED = "state", "generators"


def read(loader: Iterable[Any], seed: int, place: Place) -> Iterator[tuple[Any, Place]] | None:
    """The batches from `place` on, each with a place at or shortly before it.

    None if the bookmarks lead to other samples than they did.
    """
    source, workers = _reading(loader, place)
    entries = randomness.PrivateStream.seeded(seed).iterate(source)
    first_round = list(islice(entries, max(workers, 1))) if place.bookmarks else []
    if any(entry is None for entry in first_round):
        return None
    return _placed(chain(first_round, entries), place)


_Opened = tuple[Iterator[list[Any]], dict[str, Any]]
"""A stream's batches; and the stream and its iterator, as far as they have a state."""


class _WorkersBatch(NamedTuple):
    """One batch of one worker."""

    batch: Any
    worker: int
    number: int
    bookmark: Bookmark | None


@dataclass(eq=False)
class _Reader(data.IterableDataset[_WorkersBatch | None]):
    """Batches a stream as torch does. It yields None, and ends, if its bookmark misleads."""

    stream: Any
    place: Place
    batch_size: int | None = None
    drop_last: bool = False
    collate: Callable[[Any], Any] = as_it_is
    worker_init: Callable[[int], None] | None = None

    def start_worker(self, number: int) -> None:
        start_worker(self.stream, self.worker_init, number)

    def __iter__(self) -> Iterator[_WorkersBatch | None]:
        worker = info.id if (info := data.get_worker_info()) else 0
        loaded = self.place.bookmarks.get(worker)
        if not (opened := self._reopen(loaded) if loaded else self._open({})):
            yield None
            return
        batches, holders = opened
        draws, due = (loaded.draws, loaded.next_number) if loaded else (False, 1)
        for number in count(loaded.number if loaded else 0):
            state = _pickled(holders) if holders and number == due else None
            before = randomness.get_state() if holders and number else None
            if not (samples := next(batches, None)):
                return
            draws = draws or bool(before and randomness.moved_since(before))
            bookmark = None
            if state is not None:
                bookmark = Bookmark(number, state, pickle.dumps(before), draws, _checksum(samples))
                due = bookmark.next_number
            batch = self.collate(samples if self.batch_size else samples[0])
            if number >= self.place.round:
                yield _WorkersBatch(batch, worker, number, bookmark)

    def _open(self, state: dict[str, Any]) -> _Opened:
        holders = {"stream": self.stream} if _has_state(self.stream) else {}
        if "stream" in state:
            self.stream.load_state_dict(state["stream"])
        items = iter(self.stream)
        # A loader's state, unlike a data set's, includes that of its iterator.
        if _has_state(items) and (isinstance(self.stream, data.Dataset) or not holders):
            holders["iterator"] = items
        if "iterator" in state:
            items.load_state_dict(state["iterator"])
        return self._batches(items), holders

    def _reopen(self, bookmark: Bookmark) -> _Opened | None:
        """None, with the stream as it was, unless it gives the batch that it gave before."""
        generators, untouched = pickle.loads(bookmark.generators), None
        with suppress(Exception):  # A stream may have no state until it has been read.
            untouched = self.stream.state_dict()
        with suppress(
            Exception
        ):  # It may refuse its own state. Any other fault a replay meets too.
            batches, holders = self._open(pickle.loads(cast(bytes, bookmark.state)))
            if bookmark.draws:
                randomness.set_state(generators)
            if _checksum(first := next(batches)) == bookmark.checksum:
                if not bookmark.draws:
                    randomness.set_state(generators)
                return chain([first], batches), holders
        if untouched is not None:
            self.stream.load_state_dict(untouched)
        return None

    def _batches(self, items: Iterator[Any]) -> Iterator[list[Any]]:
        size = self.batch_size or 1
        while len(samples := list(islice(items, size))) == size:
            yield samples
        if samples and not self.drop_last:
            yield samples


def _reading(loader: Any, place: Place) -> tuple[Iterable[Any], int]:
    """What yields the entries, and by how many workers."""
    stream = loader.dataset if is_described(loader) else None
    # torch shards a data pipe among workers, and so has to see it.
    if not isinstance(stream, data.IterableDataset) or isinstance(stream, data.IterDataPipe):
        return _Reader(loader, place), 0
    size = None if loader.batch_size is None else loader.batch_size or 1
    collate = loader.collate_fn or data.default_convert
    reader = _Reader(stream, place, size, loader.drop_last, collate, loader.worker_init_fn)
    options: dict[str, Any] = worker_options(loader) | {"worker_init_fn": reader.start_worker}
    entries = data.DataLoader(
        reader, None, collate_fn=as_it_is, generator=loader.generator, **options
    )
    return entries, loader.num_workers


def _placed(entries: Iterable[_WorkersBatch], place: Place) -> Iterator[tuple[Any, Place]]:
    for index, entry in enumerate(entries, place.batches):
        if entry.number != place.round:
            place = Place(entry.number, index, place.bookmarks)
        if entry.bookmark:
            place = place._replace(bookmarks=place.bookmarks | {entry.worker: entry.bookmark})
        yield entry.batch, place


def _has_state(holder: Any) -> bool:
    return hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")


def _pickled(holders: dict[str, Any]) -> bytes | str:
    try:
        return pickle.dumps({name: holder.state_dict() for name, holder in holders.items()})
    except Exception as error:  # Training can do without it.
        return f"{type(error).__name__}: {error}"


def _checksum(samples: list[Any]) -> bytes:
    return digest([len(samples), samples[:: -1 - len(samples) // _CHECKED_SAMPLES]])
