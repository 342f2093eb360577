"""`harness.DataLoader`: a description of how to load a data set, which the harness carries out."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch.utils import data


@dataclass(eq=False, repr=False)
class DataLoader:
    """Takes the arguments of torch's `DataLoader`.

    `batch_size` is this rank's share of a global batch: `context.get_per_slot_batch_size()`.
    A `sampler` gives the order over the whole data set, and a `batch_sampler` of your own gives
    global batches; the harness cuts them among the ranks. Set `sharded=True` if the data set
    already holds this rank's samples alone. Outside a run, iterating works as it does in torch.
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
        to_torch(self)  # for torch's checks of the arguments

    def __iter__(self) -> Iterator[Any]:
        return iter(to_torch(self))

    def __len__(self) -> int:
        return len(to_torch(self))


class DealingLoader(DataLoader):
    """Its `batch_sampler` gives one rank's batches, to be dealt out in turn."""


def from_torch(loader: data.DataLoader[Any], kind: type[DataLoader] = DataLoader) -> DataLoader:
    # torch has turned `shuffle` and `batch_size` into samplers, which say the same.
    order: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if loader.batch_sampler is not None and loader.batch_size is None:
        order = {"batch_sampler": loader.batch_sampler}
    elif not isinstance(loader.dataset, data.IterableDataset):
        order["sampler"] = loader.sampler
    return kind(loader.dataset, collate_fn=loader.collate_fn, **order, **worker_options(loader))


def to_torch(loader: DataLoader, **changes: Any) -> data.DataLoader[Any]:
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
    return data.DataLoader(loader.dataset, **(options | worker_options(loader) | changes))


def worker_options(loader: DataLoader | data.DataLoader[Any]) -> dict[str, Any]:
    return {
        "num_workers": loader.num_workers,
        "pin_memory": loader.pin_memory and torch.cuda.is_available(),
        "timeout": loader.timeout,
        "worker_init_fn": loader.worker_init_fn,
        "multiprocessing_context": loader.multiprocessing_context,
        "prefetch_factor": loader.prefetch_factor,
        "persistent_workers": loader.persistent_workers,
    }
