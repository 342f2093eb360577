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
    """Set the number of threads. Enter it before building the trial, which may already compute."""
    collectives, offered = run.collectives, torch.get_num_threads()
    threads = run.config.resources.cpu_threads
    if threads is None:
        # A share of the machine's cores would make the bits depend on the number of ranks.
        default = 1 if run.config.optimizations.has_fixed_pieces else offered
        earlier = collectives.broadcast_object(None if collectives.rank else _earlier(run))
        threads = earlier[collectives.rank] if earlier else default
        if threads != default:
            run.notify(_KEPT.format(count(threads, "CPU thread"), default))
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


def _earlier(run: RunState) -> list[int] | None:
    """By rank, if the run has a checkpoint whose bits these ranks could go on with."""
    folder, ranks = RunFolder(run.job.folder), run.collectives.size
    record = folder.record() if folder.exists() else {}
    threads = record.get(RECORDED_AS) if record.get("checkpoint") else None
    if isinstance(threads, int):
        return [threads] * ranks if run.config.optimizations.has_fixed_pieces else None
    return threads if isinstance(threads, list) and len(threads) == ranks else None
