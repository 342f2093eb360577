"""What a feed is, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from harness.collectives import Collectives
from harness.training.data.batches import Share, batch_length
from harness.training.data.collation import Collated, Collation, is_empty
from harness.training.data.cutting import Cutting, Pieces, Portion
from harness.training.data.loader import DataLoader, PerSlot

_UNCOUNTED = (
    "the `collate_fn` seems to leave out samples, but how many cannot be seen, so its batches "
    "count as full ones. Define `get_batch_length(self, batch)` in the trial."
)


@dataclass
class FeedContext:
    """What a feed needs of its run."""

    collectives: Collectives
    seed: int
    is_training: bool
    batch_length: Callable[[Any], int] | None
    """The trial's own `get_batch_length`, if it has one."""
    tell: Callable[[str, str], None]
    """Shows the user a text, once for each cause."""
    cutting: Cutting | None = None
    avoids_workers: bool = False
    """Whether to load in this process where that gives the same batches, for a debugger's sake."""
    _has_had_samples: bool = False

    def collation(self, collate: Callable[[Any], Any] | None) -> Collation:
        return Collation(collate, counts=self.batch_length is None)

    def count(self, collated: Collated) -> int:
        """The samples of a batch that a `collate_fn` has made, or that came finished."""
        if is_empty(collated.batch):
            with suppress(Exception):  # The trial may count a placeholder, or not expect one.
                if self.batch_length and collated.samples is None:
                    return self.batch_length(collated.batch)
            return 0
        if self.batch_length or collated.samples is None:
            return (self.batch_length or batch_length)(collated.batch)
        if collated.is_doubtful:
            self.tell("uncounted", _UNCOUNTED)
        return collated.samples

    def agree_on(self, batch: Any, samples: int, is_over: bool = False) -> Share | None:
        """Add up the ranks' samples, and lend a stand-in to any rank whose batch is empty.

        None once the data of all ranks `is_over`.
        """
        collectives, lacks = self.collectives, not samples and is_empty(batch)
        row = [0] * collectives.size + [int(lacks), int(not is_over)]
        row[collectives.rank] = samples
        collectives.allreduce(sums := torch.tensor(row, device="cpu"))
        *by_rank, any_lacks, any_goes_on = sums.tolist()
        if not any_goes_on:
            return None
        self._has_had_samples |= any(by_rank)
        if self.is_training and not self._has_had_samples:  # A trial may make up its own data.
            return Share(batch, 1, collectives.size, ends_epoch=False)
        if any_lacks and any(by_rank):
            lent = collectives.broadcast_object(batch, by_rank.index(max(by_rank)))
            batch = lent if lacks else batch
        return Share(batch, samples, sum(by_rank), ends_epoch=False)

    def recounted(self, share: Share) -> Share:
        """A share whose `data` is still `Collated`, with the samples that collating has left."""
        agreed = self.agree_on(share.data.batch, share.samples and self.count(share.data))
        assert agreed
        return agreed._replace(ends_epoch=share.ends_epoch)

    def shares(self, loader: DataLoader) -> list[int]:
        """Each rank's part of a full batch. All ranks call this."""
        shares = self.collectives.allgather_object(int(loader.batch_size or 0))
        is_own_size = not (self.is_training or isinstance(loader.batch_size, PerSlot))
        # A size of its own would make validation's batches, and so their sums, depend on the ranks.
        if self.cutting and self.cutting.is_fixed and is_own_size:
            return [max(shares), *[0] * (len(shares) - 1)]
        return shares

    def in_pieces(
        self, portion: Portion, load: Callable[[range], Collated], may_drop: bool, **options: Any
    ) -> Share:
        """This rank's share as `Pieces`. `load` collates the samples at a range of places."""
        assert self.cutting
        pieces = Pieces(self.cutting, portion, load, self.count if may_drop else None, **options)
        cut = pieces.cut()
        share = Share(pieces, sum(piece.samples for piece in cut), portion.length, False)
        if may_drop and self.is_training:
            agreed = self.agree_on(cut[0].data, share.samples)
            assert agreed
            pieces.lent = None if agreed.data is cut[0].data else agreed.data
            return share._replace(total_samples=agreed.total_samples)
        return share


class Feed(ABC):
    """A source of this rank's shares of the global batches."""

    batch_size: int | None
    """Of a full global batch, where that is fixed."""
    batches_per_epoch: int | None

    _running: Generator[Share, None, None] | None = None

    def epoch(self, epoch: int, skip: int = 0) -> Iterator[Share]:
        """This rank's share of each batch after the first `skip`. All ranks iterate together."""
        self._running = self._epoch_from(epoch, skip)
        return self._running

    @abstractmethod
    def _epoch_from(self, epoch: int, skip: int) -> Generator[Share, None, None]: ...

    def begin_epoch(self, epoch: int) -> None:  # noqa: B027
        """Before the trial's callbacks hear of it, so that theirs is the last word."""

    def state_dict(self) -> dict[str, Any] | None:
        """What it takes to go on after the share that was last given, beside the batch's number."""
        return None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:  # noqa: B027
        """Called before `epoch`, which may be asked for another place than the state's."""

    def close(self) -> None:
        """Stop the workers. The cycle collector would wait for them without telling them to."""
        if self._running:
            self._running.close()
