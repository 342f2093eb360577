"""Loads the samples of one rank's batch, each under a seed of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from harness import randomness
from harness.training.data.batches import Share
from harness.training.data.collation import Collated, Collation
from harness.training.data.cutting import Portion
from harness.training.data.epochs import announce_epoch
from harness.training.data.loader import start_worker


class ShareRequest(NamedTuple):
    """The samples to load for one `Share`."""

    keys: list[Any]
    epoch: int
    place: int
    """The first sample's place in the epoch's order."""
    samples: int
    total_samples: int
    ends_epoch: bool

    def part(self, places: range) -> "ShareRequest":
        keys = self.keys[places.start : places.stop]
        return self._replace(keys=keys, place=self.place + places.start)


class PiecesRequest(NamedTuple):
    """A whole global batch, and the pieces of it to load."""

    batch: ShareRequest
    portion: Portion
    pieces: list[range]


class Fetcher(data.Dataset[Any]):
    """A data set whose items are batches, so that torch's workers can serve it.

    The `data` of its shares is `Collated`. A request for pieces is returned with those.
    """

    def __init__(
        self,
        dataset: Any,
        collation: Collation,
        seed: int,
        worker_init: Callable[[int], None] | None,
        follows_epochs: bool,
    ) -> None:
        self._dataset, self._seed, self._worker_init = dataset, seed, worker_init
        self._collate, self._follows_epochs = collation, follows_epochs
        self._epoch: int | None = None
        self._is_plain = (
            type(dataset) is data.TensorDataset
            and not collation.may_drop
            and all(tensor.is_cpu for tensor in dataset.tensors)
        )
        self.is_random = False

    def __getitem__(self, request: ShareRequest | PiecesRequest) -> Any:
        if isinstance(request, PiecesRequest):
            return request, {each: self.load(request.batch.part(each)) for each in request.pieces}
        return Share(self.load(request), request.samples, request.total_samples, request.ends_epoch)

    def load(self, request: ShareRequest) -> Collated:
        self.enter_epoch(request.epoch)  # A persistent worker hears of it in no other way.
        if self._is_plain and min(request.keys) >= 0:
            rows = torch.from_numpy(np.array(request.keys, np.int64))
            return Collated([tensor.index_select(0, rows) for tensor in self._dataset.tensors])
        return self._load(request)

    def enter_epoch(self, epoch: int) -> None:
        if self._follows_epochs and epoch != self._epoch:
            self._epoch = epoch
            announce_epoch(self._dataset, epoch, self._seed)

    def start_worker(self, number: int) -> None:
        start_worker(self._dataset, self._worker_init, number)

    def _load(self, request: ShareRequest) -> Collated:
        before = randomness.get_state()
        # Seeding costs more than loading a simple sample, so it waits until something draws.
        if not self.is_random:
            batch = self._collate(self._unseeded(request.keys))
            if not randomness.moved_since(before):
                return batch
            self.is_random = True
        samples = []
        for place, key in enumerate(request.keys, request.place):
            randomness.seed_host(randomness.derive(self._seed, request.epoch, place))
            samples.append(self._dataset[key])
        batch = self._collate(samples)
        randomness.set_state(before)
        return batch

    def _unseeded(self, keys: list[Any]) -> list[Any]:
        if load_many := getattr(self._dataset, "__getitems__", None):
            return load_many(keys)
        return [self._dataset[key] for key in keys]
