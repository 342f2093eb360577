"""Makes a loader give every sample once, in the data's order, or says why it will not."""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch.utils import data

from harness.errors import UsageError
from harness.training.data.feed import described
from harness.training.data.from_fastai import is_fastai
from harness.training.data.loader import DataLoader

# They only shuffle, repeat or share out the whole data set.
_OVER_ALL_SAMPLES = data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler

_OWN_ORDER = (
    "the predictions are in the order of the loader's {name}, which need not be the data set's. "
    "Use a loader without it, or return each sample's id from `predict_batch`."
)
_SHARDED = (
    "the prediction data is split among the ranks already, so the outputs come a batch from each "
    "rank in turn. For the data's order, give every rank all of it and drop `sharded=True`."
)
_CANNOT_CHANGE = (
    "The prediction loader is a {name} that {fault}, and has an `__iter__` of its own. Build it "
    "with `shuffle=False` and `drop_last=False`."
)


def in_order(loader: Any, ranks: int, notify: Callable[[str], None]) -> Any:
    """What `build_prediction_data_loader` returned, without `shuffle` and `drop_last`."""
    loader = described(loader)
    if is_fastai(loader):
        loader.shuffle = loader.drop_last = False
        if loader.n and any(a >= b for a, b in pairwise(loader.get_idxs())):
            notify(_OWN_ORDER.format(name=f"class {type(loader).__name__}"))
    elif isinstance(loader, DataLoader):
        loader = _without_shuffling(loader)
        own = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if loader.sharded and ranks > 1:
            notify(_SHARDED)
        elif own is not None and not _is_ascending(own):
            notify(_OWN_ORDER.format(name=type(own).__name__))
    elif isinstance(loader, data.DataLoader):
        shuffles = isinstance(loader.sampler, (*_OVER_ALL_SAMPLES, data.SubsetRandomSampler))
        if shuffles or loader.drop_last:
            fault = "shuffles" if shuffles else "drops its last batch"
            raise UsageError(_CANNOT_CHANGE.format(name=type(loader).__name__, fault=fault))
    return loader


def _without_shuffling(original: DataLoader) -> DataLoader:
    loader = copy.copy(original)
    if type(batches := loader.batch_sampler) is data.BatchSampler:
        loader.batch_sampler, loader.batch_size = None, batches.batch_size
        loader.sampler = batches.sampler
    loader.shuffle = loader.drop_last = False
    sampler: Any = loader.sampler
    if type(sampler) in _OVER_ALL_SAMPLES:
        loader.sampler = None
        loader.sharded &= not isinstance(sampler, data.DistributedSampler)
    elif type(sampler) is data.SubsetRandomSampler:
        loader.sampler = sorted(map(int, sampler.indices))
    if isinstance(loader.dataset, data.IterableDataset):
        loader.num_workers = min(loader.num_workers, 1)  # Several would take turns.
    return loader


def _is_ascending(sampler: Any) -> bool:
    """False for a sampler that cannot be read without changing what it gives next."""
    if type(sampler) in (list, tuple, range):
        return all(type(a) is type(b) is int and a < b for a, b in pairwise(sampler))
    return type(sampler) is data.SequentialSampler
