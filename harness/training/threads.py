"""The number of CPU threads, on which the last bits of a sum or a convolution depend."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from harness.formatting import count
from harness.runs import RunFolder
from harness.training.run_state import RunState

RECORDED_AS = "cpu_threads"
"""In a run's record: one number that holds on any number of ranks, or else one for each rank."""

_KEPT = (
    "the run goes on with {} a rank, as before, since another number may change the last bits. "
    "To use {}, set `resources.cpu_threads`."
)


@contextmanager
def settled_threads(run: RunState) -> Iterator[None]:
    """Before the trial is built, whose constructor may well compute with its data."""
    collectives, offered = run.collectives, torch.get_num_threads()
    threads = run.config.resources.cpu_threads
    if threads is None:
        own = None if collectives.rank else (_default(run), _earlier(run))
        default, earlier = collectives.broadcast_object(own) or (None, None)
        threads = earlier[collectives.rank] if earlier else default or offered
        if threads != (default or offered):
            run.notify(_KEPT.format(count(threads, "CPU thread"), default or offered))
    by_rank = collectives.allgather_object(threads)
    run.cpu_threads = threads if run.config.optimizations.has_fixed_pieces else by_rank
    if threads == offered:
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(offered)


def _default(run: RunState) -> int | None:
    """A share of the machine's cores would make the bits depend on the number of ranks."""
    return 1 if run.config.optimizations.has_fixed_pieces else None


def _earlier(run: RunState) -> list[int] | None:
    """By rank, if the run has a checkpoint whose bits these ranks could go on with."""
    folder, ranks = RunFolder(run.job.folder), run.collectives.size
    record = folder.record() if folder.exists() else {}
    threads = record.get(RECORDED_AS) if record.get("checkpoint") else None
    if isinstance(threads, int):
        return [threads] * ranks if run.config.optimizations.has_fixed_pieces else None
    return threads if isinstance(threads, list) and len(threads) == ranks else None
