"""What SIGTERM does to the processes that a rank forks."""

import atexit
import functools
import mmap
import multiprocessing.util  # noqa: F401  Its exit handler must be registered before ours.
import os
import signal

from harness.torch_internals import in_every_loader_worker


@functools.cache
def prepare_children() -> None:
    """Makes SIGTERM end a forked child, but not a loader's worker until the rank is exiting.

    Schedulers send SIGTERM to every process of a job. torch would fail the trial for a worker that
    dies of it, before the checkpoint that the signal asks for.
    """
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    # At exit, multiprocessing terminates the workers that are left, and waits for them.
    rank_is_exiting = mmap.mmap(-1, 1)
    atexit.register(rank_is_exiting.write_byte, True)

    def on_sigterm(*_: object) -> None:
        if rank_is_exiting[0]:
            os._exit(0)

    in_every_loader_worker(lambda: signal.signal(signal.SIGTERM, on_sigterm))
