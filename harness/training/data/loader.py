"""`harness.DataLoader`: a description of how to load a data set, which the harness carries out."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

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

    deals_batches: ClassVar[bool] = False
    """Whether a `batch_sampler` gives one rank's batches, to be dealt out in turn."""

    def __post_init__(self) -> None:
        self.to_torch()  # for torch's checks of the arguments

    @classmethod
    def from_torch(cls, loader: data.DataLoader[Any]) -> "DataLoader":
        # torch has turned `shuffle` and `batch_size` into samplers, which say the same.
        order: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        if loader.batch_sampler is not None and loader.batch_size is None:
            order = {"batch_sampler": loader.batch_sampler}
        elif not isinstance(loader.dataset, data.IterableDataset):
            order["sampler"] = loader.sampler
        return cls(loader.dataset, collate_fn=loader.collate_fn, **order, **worker_options(loader))

    def to_torch(self, **changes: Any) -> data.DataLoader[Any]:
        options: dict[str, Any] = {
            # With fewer samples than ranks, a share can be empty.
            "batch_size": 1 if self.batch_size == 0 else self.batch_size,
            "shuffle": self.shuffle,
            "sampler": self.sampler,
            "batch_sampler": self.batch_sampler,
            "collate_fn": self.collate_fn,
            "drop_last": self.drop_last,
            "generator": self.generator,
        }
        return data.DataLoader(self.dataset, **(options | worker_options(self) | changes))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.to_torch())

    def __len__(self) -> int:
        return len(self.to_torch())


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
