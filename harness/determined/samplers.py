"""`determined.pytorch.samplers`: for trials that shard, repeat and skip their data themselves.

None of them looks at what it passes on, so each twin for batches only renames an argument.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import Sampler


class _SamplerWrapper(Sampler[Any]):
    """A sampler over another sampler's items."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __len__(self) -> int:
        return len(self._sampler)


class RepeatSampler(_SamplerWrapper):
    """Endless, though its length is that of one pass."""

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield from self._sampler


class DistributedSampler(_SamplerWrapper):
    """Item k goes to rank `k % num_workers`."""

    def __init__(self, sampler: Any, num_workers: int, rank: int) -> None:
        if not 0 <= rank < num_workers:
            raise ValueError(f"rank must be from 0 to {num_workers - 1}, not {rank}")
        super().__init__(sampler)
        self.num_workers, self.rank = num_workers, rank

    def __iter__(self) -> Iterator[Any]:
        return islice(self._sampler, self.rank, None, self.num_workers)

    def __len__(self) -> int:
        return len(range(self.rank, len(self._sampler), self.num_workers))


class SkipSampler(_SamplerWrapper):
    """Drops the first `skip` items, though its length still counts them."""

    def __init__(self, sampler: Any, skip: int) -> None:
        super().__init__(sampler)
        self.skip = skip

    def __iter__(self) -> Iterator[Any]:
        return islice(self._sampler, self.skip, None)


class ReproducibleShuffleSampler(_SamplerWrapper):
    """Each pass has another order, and all follow from `seed`."""

    def __init__(self, sampler: Any, seed: int) -> None:
        super().__init__(sampler)
        self._generator = np.random.RandomState(seed)

    def __iter__(self) -> Iterator[Any]:
        items = list(self._sampler)
        return (items[place] for place in self._generator.permutation(len(items)))


class RepeatBatchSampler(RepeatSampler):
    """`RepeatSampler`, with the argument named for batches."""

    def __init__(self, batch_sampler: Any) -> None:
        super().__init__(batch_sampler)


class DistributedBatchSampler(DistributedSampler):
    """`DistributedSampler`, with the argument named for batches."""

    def __init__(self, batch_sampler: Any, num_workers: int, rank: int) -> None:
        super().__init__(batch_sampler, num_workers, rank)


class SkipBatchSampler(SkipSampler):
    """`SkipSampler`, with the argument named for batches."""

    def __init__(self, batch_sampler: Any, skip: int) -> None:
        super().__init__(batch_sampler, skip)


class ReproducibleShuffleBatchSampler(ReproducibleShuffleSampler):
    """`ReproducibleShuffleSampler`, with the argument named for batches."""

    def __init__(self, batch_sampler: Any, seed: int) -> None:
        super().__init__(batch_sampler, seed)
