"""Data that splits itself by torch.distributed's rank, although the harness is about to cut it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch.utils import data

from harness import randomness
from harness.collectives import Collectives
from harness.training.data.batches import digest
from harness.training.data.loader import DataLoader, from_torch, to_torch, worker_options
from harness.training.run_state import RunState

_COMPARED_SAMPLES = 4


def whole_loader(build: Callable[[], Any], run: RunState) -> Any:
    """What `build` returns; if that is one rank's part of the data, what it returns to a lone rank.

    Code that guards its split by `dist.is_initialized()` then gives what it gives on one rank.
    """
    before = randomness.get_state()
    return made_whole(build(), build, before, run)


def made_whole(built: Any, build: Callable[[], Any], before: dict[str, Any], run: RunState) -> Any:
    """As `whole_loader`, once `build` has returned `built` from the generators' state `before`."""
    collectives = run.collectives
    may_be_split = any(collectives.allgather_object(collectives.group.was_asked_for_place))
    part = _as_ours(built) if may_be_split else None
    if part is None or not _differs_by_rank(part, collectives):
        return built
    try:
        whole = _built_again(build, before, collectives.group.hidden())
    except ValueError:  # It takes the group for granted.
        whole = _built_again(build, before, collectives.group.alone())
    if whole is not None and not _differs_by_rank(whole, collectives):
        return replace(whole, batch_size=part.batch_size)
    run.notify(
        f"{type(part.dataset).__name__} gives each rank other samples, and the trial has asked "
        "torch.distributed for its rank. So the data is taken to be split already, and is not cut "
        "again. If it is, pass `sharded=True` to `harness.DataLoader`; if it only shuffles, seed "
        "it alike on all ranks."
    )
    return replace(part, sharded=True)


def _built_again(
    build: Callable[[], Any], generators: dict[str, Any], view: AbstractContextManager[None]
) -> DataLoader | None:
    randomness.set_state(generators)
    with view:
        return _as_ours(build())


def _as_ours(loader: Any) -> DataLoader | None:
    """If the harness would cut its batches."""
    loader = from_torch(loader) if type(loader) is data.DataLoader else loader
    is_cut = type(loader) is DataLoader and not loader.sharded and loader.batch_size is not None
    return loader if is_cut else None


def _differs_by_rank(loader: DataLoader, collectives: Collectives) -> bool:
    # In a fork, so that a sampler or a stream with a state of its own is left as it is.
    options: dict[str, Any] = {"multiprocessing_context": "fork", "generator": torch.Generator()}
    fork = data.DataLoader[Any]([loader], None, num_workers=1, collate_fn=_opening, **options)  # type: ignore[arg-type]
    with collectives.group.alone():
        [opening] = fork
    return len(set(collectives.allgather_object(opening))) > 1


def _opening(loader: DataLoader) -> bytes:
    """A digest of its first samples."""
    in_this_process = worker_options(DataLoader([]))
    with suppress(Exception), randomness.PrivateStream.seeded(0):  # Training reports any error.
        samples = to_torch(loader, batch_size=1, collate_fn=digest, **in_this_process)
        return digest(list(islice(samples, _COMPARED_SAMPLES)))
    return b""
