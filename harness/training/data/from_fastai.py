"""Feeds the ranks from a fastai `DataLoader`. Nothing here imports fastai, which takes seconds.

Its transforms pad, normalise and augment a batch as a whole. So every rank gets each global batch
as fastai makes it, and only the finished tensors are cut.
"""

import random
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
from torch import Tensor

from harness import randomness
from harness.collectives import Collectives
from harness.errors import HarnessError, UsageError
from harness.training.data.base import Feed, FeedContext
from harness.training.data.batches import (
    Share,
    batch_length,
    cut,
    digest,
    length_of,
    mark_last,
    to_device,
)
from harness.training.data.collation import Collated
from harness.training.data.loader import DataLoader, as_it_is
from harness.training.data.replay import replay
from harness.training.overriding import overriding

_OTHER_BATCHES = (
    "the fastai loader gives each rank other batches. Build the same `DataLoaders` on every rank: "
    "give a random split a `seed=` and a table its `cont_names`, seed any generator that a "
    "transform has of its own, and leave out `DistributedDL`."
)
_OTHER_COLUMNS = (
    "the table's continuous columns are in another order than at the checkpoint, as fastai orders "
    "them anew in each process. Pass `cont_names={}`."
)
_SAMPLES_SECOND = (
    "a batch of {size} samples has the shape {shape}, and cannot be cut among ranks. Put the "
    "samples in the first dimension, and transpose them in the model."
)


class FastaiFeed(Feed):
    """Runs the loader under generators of its own, which are the same on all ranks."""

    def __init__(self, loader: Any, context: FeedContext) -> None:
        self._loader, self._context, self._collectives = loader, context, context.collectives
        loader.to(self._collectives.device)
        if loader.bs:  # It may have passed for the per-slot size on some ranks only.
            _resize(loader, min(self._collectives.allgather_object(loader.bs)))
        self.batch_size, self.batches_per_epoch = loader.bs, length_of(loader)

    def state_dict(self) -> dict[str, Any] | None:
        return {"columns": columns} if (columns := columns_of(self._loader)) else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        require_columns(self._loader, (state or {}).get("columns", []))

    def _epoch_from(self, epoch: int, skip: int) -> Generator[Share, None, None]:
        loader, collectives = self._loader, self._collectives
        seed = randomness.derive(self._context.seed, epoch)
        with randomness.preserved(collectives.device):
            randomness.seed_all(seed)
            state = randomness.get_state(collectives.device)
        loader.rng = random.Random(seed)
        if texts := _order_of_texts(loader):
            texts.sort()
        generators = randomness.PrivateStream(state, collectives.device)
        batches = generators.iterate(whole_batches(loader, collectives))
        pass_over(batches, skip, collectives)
        for index, (batch, is_last) in enumerate(mark_last(batches)):
            length = samples_in(batch, loader, self._context.batch_length)
            own = own_rows(length, collectives)
            if cutting := self._context.cutting:
                load = partial(_piece_of, batch, length)
                share = self._context.in_pieces(cutting.portion(length, own, index), load, False)
                yield share._replace(ends_epoch=is_last)
            else:
                yield Share(rows_of(batch, own or range(1), length), len(own), length, is_last)


def is_fastai(value: Any, module: str = "fastai.data.load", name: str = "DataLoader") -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def with_global_batches(loader: Any) -> Any:
    """Its `bs` is the global batch, unless it is the per-slot size, as other loaders are given."""
    if loader.bs and (whole := DataLoader([], loader.bs).whole_batch_size):
        _resize(loader, whole)
    return loader


def whole_batches(loader: Iterable[Any], collectives: Collectives) -> Iterator[Any]:
    """Its batches, on every rank. All iterate together, and under equal generators."""
    batches = _from_shared_workers(loader, collectives) if collectives.size > 1 else iter(loader)
    first = list(islice(batches, 1))
    if len(set(collectives.allgather_object((length_of(loader), digest(first))))) > 1:
        raise HarnessError(_OTHER_BATCHES)
    yield from first
    yield from batches


def pass_over(batches: Iterator[Any], count: int, collectives: Collectives) -> None:
    """Load what was trained on before a resume, since that moves the workers' generators."""
    for _ in islice(batches, count):
        replay([None], collectives)


def samples_in(batch: Any, loader: Any, measure: Callable[[Any], int] | None = None) -> int:
    """Raises if they seem to lie along the second dimension, as in a time-first batch."""
    first = batch
    while isinstance(first, Mapping | list | tuple) and first:
        first = next(iter(first.values() if isinstance(first, Mapping) else first))
    size, shape = getattr(loader, "bs", None), list(getattr(first, "shape", ()))
    if shape[1:2] == [size] and shape[0] > size:
        raise HarnessError(_SAMPLES_SECOND.format(size=size, shape=shape))
    return (measure or batch_length)(batch)


def own_rows(length: int, collectives: Collectives) -> range:
    return cut(length, [1] * collectives.size, collectives.rank)


def rows_of(data: Any, rows: range, length: int) -> Any:
    """Those rows of every part that has one for each of the batch's `length` samples."""
    if len(rows) == length:
        return data
    if isinstance(data, Tensor | np.ndarray):
        return data[rows.start : rows.stop] if data.shape[:1] == (length,) else data
    if isinstance(data, Mapping):
        return {key: rows_of(value, rows, length) for key, value in data.items()}
    if not isinstance(data, list | tuple):
        return data
    parts = [rows_of(item, rows, length) for item in data]
    if len(data) == length and all(new is old for new, old in zip(parts, data, strict=True)):
        parts = parts[rows.start : rows.stop]  # an item for each sample, such as its file's name
    return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)


def order_state(loader: Any) -> dict[str, Any]:
    """What decides its next epoch's order, beside the global generators."""
    if not is_fastai(loader):
        generator = getattr(loader, "generator", None)
        return {"generator": generator and generator.get_state()}
    return {"rng": loader.rng.getstate(), "texts": list(_order_of_texts(loader))}


def load_order_state(loader: Any, state: dict[str, Any]) -> None:
    if is_fastai(loader):
        loader.rng.setstate(state["rng"])
        texts = _order_of_texts(loader)
        for place, number in enumerate(state["texts"]):
            texts[place] = number
    elif state["generator"] is not None:
        loader.generator.set_state(state["generator"])


def columns_of(loader: Any) -> list[str]:
    is_table = is_fastai(loader, "fastai.tabular.core", "TabDataLoader")
    return list(map(str, loader.dataset.cont_names)) if is_table else []


def require_columns(loader: Any, stored: list[str]) -> None:
    """Left out, `cont_names` comes from a set, and the weights would meet the wrong columns."""
    if (columns := columns_of(loader)) != stored and sorted(columns) == sorted(stored):
        raise UsageError(_OTHER_COLUMNS.format(stored))


@dataclass
class _Turn:
    """A worker's next batch, which only the rank that has that worker's job has loaded."""

    rank: int
    batch: Any


def _from_shared_workers(loader: Any, collectives: Collectives) -> Iterator[Any]:
    """Each worker loads what it would load in one process, but on one rank only."""
    if not _has_stock_workers(loader):
        yield from loader
        return
    workers = loader.fake_l
    workers.num_workers = collectives.broadcast_object(workers.num_workers)
    loader.randomize()
    loader.before_iter()
    in_turns = {
        "randomize": _nothing,
        "before_iter": _nothing,
        "create_batches": partial(_turns, loader, collectives.rank, collectives.size),
        "after_batch": as_it_is,
    }
    turns = iter(loader)
    while True:
        with overriding(loader, **in_turns):
            if (turn := next(turns, None)) is None:
                return
        if (batch := collectives.broadcast_object(turn.batch, turn.rank)) is not None:
            yield loader.after_batch(to_device(batch, loader.device) if loader.device else batch)


def _turns(loader: Any, rank: int, ranks: int, keys: Iterable[Any]) -> Iterator[_Turn]:
    """In a worker. One that skips items may have fewer batches than turns."""
    keys, owner = list(keys), loader.offs % ranks
    batches = type(loader).create_batches(loader, keys) if owner == rank else ()
    for _, batch in zip(loader.chunkify(keys), chain(batches, repeat(None)), strict=False):
        yield _Turn(owner, batch)


def _has_stock_workers(loader: Any) -> bool:
    if not (is_fastai(loader) and loader.fake_l.num_workers and loader.indexed and loader.n):
        return False
    stock = sys.modules["fastai.data.load"].DataLoader
    return all(
        getattr(getattr(loader, name), "__func__", None) is getattr(stock, name)
        for name in ("__iter__", "create_batches", "chunkify")
    )


def _order_of_texts(loader: Any) -> Any:
    """`LMDataLoader` shuffles this list in place, each epoch from where the last one left it."""
    return loader.items.idxs if is_fastai(loader, "fastai.text.data", "LMDataLoader") else []


def _resize(loader: Any, size: int) -> None:
    if size != loader.bs and _order_of_texts(loader):  # It lays its texts out in `bs` rows.
        resized = loader.new(bs=size)
        vars(loader).update(vars(resized), fake_l=loader.fake_l)
    loader.bs = size


def _piece_of(batch: Any, length: int, rows: range) -> Collated:
    return Collated(rows_of(batch, rows, length))


def _nothing() -> None:
    pass
