"""How many batches a loader gives a run."""

from dataclasses import dataclass
from math import ceil
from typing import Any

from torch.utils import data

from harness.collectives import Collectives
from harness.errors import HarnessError, UsageError
from harness.training.data.batches import length_of
from harness.training.data.feed import described, unmarked
from harness.training.data.loader import DataLoader, DealingLoader, batch_size_of, to_torch


@dataclass(frozen=True)
class Extent:
    """The size of a full global batch, and the batches in an epoch, as far as they are known."""

    batch_size: int | None
    batches_per_epoch: int | None

    def batches_in(self, unit: str, amount: float, global_batch_size: int | None) -> int | None:
        """None for epochs of data that has no length."""
        if unit == "epochs":
            return self.batches_per_epoch and ceil(amount * self.batches_per_epoch)
        if unit == "batches" or not amount:
            return int(amount)
        if not (size := self.batch_size or global_batch_size):
            raise UsageError("a length in records needs `hyperparameters.global_batch_size`.")
        return max(int(amount // size), 1)


def foresee(loader: Any, collectives: Collectives) -> Extent:
    """What its feed will find. Only for data that is each rank's own are the others asked."""
    loader, ranks = described(loader), collectives.size
    if isinstance(loader, data.Dataset):
        raise HarnessError(f"`count_steps` takes a data loader, not a {type(loader).__name__}.")
    if isinstance(loader, DataLoader) and not loader.sharded and loader.batch_size is not None:
        if (own := batch_size_of(loader)) is None:
            length = length_of(loader)
            deals = length and isinstance(loader, DealingLoader)
            return Extent(None, -(-length // ranks) if length and deals else length)
        size = loader.whole_batch_size or own * ranks
        with collectives.group.alone():
            return Extent(size, _length(loader, to_torch(loader, batch_size=size)))
    loader = unmarked(loader)
    found = collectives.allgather_object(
        (getattr(loader, "batch_size", 0), _length(loader, loader))
    )
    sizes, lengths = zip(*found, strict=True)
    return Extent(sum(sizes) if all(sizes) else None, None if None in lengths else max(lengths))


def _length(loader: Any, batches: Any) -> int | None:
    """Each worker of a stream may end on a short batch, so its length is a mere estimate."""
    is_stream = isinstance(getattr(loader, "dataset", None), data.IterableDataset)
    is_batched = is_stream and loader.batch_size not in (None, 1)
    return None if is_batched and loader.num_workers > 1 else length_of(batches)
