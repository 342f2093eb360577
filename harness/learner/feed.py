"""A Learner's training batches, loaded under the global generators as they are without us."""

from collections.abc import Generator, Iterator
from typing import Any

from harness import randomness
from harness.collectives import Collectives
from harness.errors import HarnessError
from harness.training.data.base import Feed
from harness.training.data.batches import Share
from harness.training.data.from_fastai import (
    load_order_state,
    order_state,
    own_rows,
    pass_over,
    samples_in,
    whole_batches,
)


class EndOfData(Exception):
    """The loader has ended before its length, as one that skips items does."""


class LearnerFeed(Feed):
    """Its shares hold the whole batch. It never reads ahead of a callback's random numbers."""

    def __init__(self, loader: Any, collectives: Collectives) -> None:
        self.source, self._collectives = loader, collectives
        self.batch_size = getattr(loader, "bs", None) or getattr(loader, "batch_size", None)
        self.batches_per_epoch = len(loader)
        self.at_start: dict[str, Any] | None = None
        """The generators as the pass found them, from which a resumed run loads it again."""
        self._batches: Iterator[Any] = iter(())

    def _epoch_from(self, epoch: int, skip: int) -> Generator[Share, None, None]:
        loader, collectives = self.source, self._collectives
        now = equalize_generators(loader, collectives)
        self._batches = whole_batches(loader, collectives)
        if skip and self.at_start:
            _load(self.at_start, loader, collectives)
            pass_over(self._batches, skip, collectives)
            randomness.set_state(now["global"], collectives.device)
        else:
            self.at_start = now
        for number, batch in enumerate(self._batches, skip + 1):
            length = samples_in(batch, loader)
            own = len(own_rows(length, collectives))
            yield Share(batch, own, length, number == self.batches_per_epoch)
        raise EndOfData

    def finish(self) -> None:
        """Let the loader end its pass, which the loop does not wait for."""
        if next(self._batches, None) is not None:
            raise HarnessError(
                f"the training loader has more batches than its length of {self.batches_per_epoch}."
                " Give it the right `__len__`."
            )

    def close(self) -> None:
        super().close()
        self._batches = iter(())  # which stops the workers


def equalize_generators(loader: Any, collectives: Collectives) -> dict[str, Any]:
    """Give all ranks the state of rank 0's, the loader's own included, and return it."""
    state = {"global": randomness.get_state(collectives.device), "order": order_state(loader)}
    _load(state := collectives.broadcast_object(state), loader, collectives)
    return state


def _load(state: dict[str, Any], loader: Any, collectives: Collectives) -> None:
    randomness.set_state(state["global"], collectives.device)
    load_order_state(loader, state["order"])
