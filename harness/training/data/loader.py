"""`harness.DataLoader`: a description of how to load a data set, which the harness carries out."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeGuard

import torch
from torch.utils import data

from harness.devices import has_gpu

_batch_sizes: dict[int, int] = {}
"""Of the run that this process is in: the global batch size, by this rank's share of it."""


def set_batch_sizes(sizes: dict[int, int]) -> None:
    """For the loaders that are made from now on."""
    global _batch_sizes
    _batch_sizes = sizes


class PerSlot(int):
    """A rank's share of the global batch, as against a number that equals it by chance."""


@dataclass(eq=False, repr=False)
class DataLoader:
    """Takes the arguments of torch's `DataLoader`.

    `batch_size` is this rank's share of a global batch: `context.get_per_slot_batch_size()`.
    A `sampler` gives the order over the whole data set, and a `batch_sampler` of your own gives
    global batches; the harness cuts them among the ranks. Set `sharded=True` if the data set
    already holds this rank's samples alone. Its length, and its batches if you iterate it
    yourself, are those that it has on one rank.
    """

    dataset: Any
    batch_size: int | None = 1
    shuffle: bool | None = False
    sampler: Iterable[Any] | None = None
    batch_sampler: Iterable[list[Any]] | None = None
    num_workers: int = 0
    collate_fn: Callable[[Any], Any] | None = None
    pin_memory: bool = False
    drop_last: bool = False
    timeout: float = 0
    worker_init_fn: Callable[[int], None] | None = None
    multiprocessing_context: Any = None
    generator: torch.Generator | None = None
    _: KW_ONLY
    prefetch_factor: int | None = None
    persistent_workers: bool = False
    sharded: bool = False

    def __post_init__(self) -> None:
        self._batch_sizes = _batch_sizes
        self.stated_length: int | None = None
        """What `len` last returned, which the run compares with the truth."""
        to_torch(self)  # for torch's checks of the arguments

    @property
    def whole_batch_size(self) -> int | None:
        """The global batch size, if this loader was given the per-slot one."""
        own = batch_size_of(self)
        return None if self.sharded or own is None else self._batch_sizes.get(own)

    def __iter__(self) -> Iterator[Any]:
        return iter(to_torch(self))

    def __len__(self) -> int:
        self.stated_length = len(to_torch(self))
        return self.stated_length


class DealingLoader(DataLoader):
    """Its `batch_sampler` gives one rank's batches, to be dealt out in turn."""


def is_described(loader: Any) -> TypeGuard[DataLoader]:
    """Whether its fields say all that it does."""
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def batch_size_of(loader: DataLoader) -> int | None:
    """None for finished batches, and for a batch sampler of the user's own."""
    if loader.batch_sampler is None:
        return loader.batch_size
    return (
        loader.batch_sampler.batch_size if type(loader.batch_sampler) is data.BatchSampler else None
    )


def from_torch(loader: data.DataLoader[Any], kind: type[DataLoader] = DataLoader) -> DataLoader:
    # torch has turned `shuffle` and `batch_size` into samplers, which say the same.
    order: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if loader.batch_sampler is not None and loader.batch_size is None:
        order = {"batch_sampler": loader.batch_sampler}
    elif not isinstance(loader.dataset, data.IterableDataset):
        order["sampler"] = loader.sampler
    return kind(loader.dataset, collate_fn=loader.collate_fn, **order, **worker_options(loader))


def to_torch(loader: DataLoader, **changes: Any) -> data.DataLoader[Any]:
    """With the batches that it has on one rank, unless `batch_size` is among the changes."""
    options: dict[str, Any] = {
        # With fewer samples than ranks, a share can be empty.
        "batch_size": 1 if loader.batch_size == 0 else loader.batch_size,
        "shuffle": loader.shuffle,
        "sampler": loader.sampler,
        "batch_sampler": loader.batch_sampler,
        "collate_fn": loader.collate_fn,
        "drop_last": loader.drop_last,
        "generator": loader.generator,
    }
    if batch_size := changes.pop("batch_size", None) or loader.whole_batch_size:
        if type(stock := loader.batch_sampler) is data.BatchSampler:
            options["batch_sampler"] = data.BatchSampler(stock.sampler, batch_size, stock.drop_last)
        else:
            options["batch_size"] = batch_size
    return data.DataLoader(loader.dataset, **(options | worker_options(loader) | changes))


def worker_options(loader: DataLoader | data.DataLoader[Any]) -> dict[str, Any]:
    return {
        "num_workers": loader.num_workers,
        "pin_memory": loader.pin_memory and has_gpu(),
        "timeout": loader.timeout,
        "worker_init_fn": loader.worker_init_fn,
        "multiprocessing_context": loader.multiprocessing_context,
        "prefetch_factor": loader.prefetch_factor,
        "persistent_workers": loader.persistent_workers,
    }


def start_worker(dataset: Any, worker_init: Callable[[int], None] | None, number: int) -> None:
    """In a worker whose data set is one of ours: the user's code expects to find its own there."""
    object.__setattr__(data.get_worker_info(), "dataset", dataset)
    if worker_init:
        worker_init(number)


def as_it_is(item: Any) -> Any:
    return item
