"""A script's loaders are those of its serial form: `batch_size` is that of the global batch."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch.utils import data

from harness.callers import user_line
from harness.errors import HarnessError
from harness.training.data.base import Feed
from harness.training.data.feed import described
from harness.training.data.loader import DataLoader, batch_size_of, is_described, set_batch_sizes
from harness.training.own_split import whole_loader
from harness.training.run_state import RunState


def for_this_rank(loader: Any, run: RunState, per_slot: int | None) -> Any:
    """The loader that a trial would have returned. All ranks call this.

    `per_slot` is what `get_per_slot_batch_size` has told the script, if it has asked.
    """
    if isinstance(loader, data.Dataset) or not isinstance(loader, Iterable | Feed):
        raise HarnessError(
            f"expected a data loader, but got {type(loader).__name__}. Pass "
            "`DataLoader(dataset, batch_size=...)`."
        )
    collectives = run.collectives
    if collectives.size > 1 and _only_wraps(loader):
        raise HarnessError(
            f"{user_line()}: this {type(loader).__name__} hides the loader, whose batches are to "
            "be cut among ranks. Pass the loader itself, and wrap the result, as in "
            "`tqdm(context.batches(loader))`."
        )
    loader = described(whole_loader(lambda: loader, run))
    if collectives.size == 1 or not is_described(loader) or loader.sharded:
        return loader
    if (whole := batch_size_of(loader)) is None:
        return loader
    if all(collectives.allgather_object(whole == per_slot or not whole)):
        return loader
    share = whole // collectives.size + (collectives.rank < whole % collectives.size)
    set_batch_sizes({share: whole})  # by which the new loader knows the global batch
    loader = _with_batch_size(loader, share)
    set_batch_sizes({per_slot: run.config.hyperparameters["global_batch_size"]} if per_slot else {})
    return loader


def _only_wraps(loader: Any) -> bool:
    is_bar = isinstance(getattr(loader, "__dict__", {}).get("iterable"), data.DataLoader)
    return is_bar or isinstance(loader, enumerate)


def _with_batch_size(loader: DataLoader, size: int) -> DataLoader:
    if (stock := loader.batch_sampler) is None:
        return replace(loader, batch_size=size)
    assert isinstance(stock, data.BatchSampler)
    order: dict[str, Any] = {"sampler": stock.sampler, "drop_last": stock.drop_last}
    return replace(loader, batch_sampler=None, batch_size=size, **order)
