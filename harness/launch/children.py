"""What SIGTERM does to the processes that a rank forks."""

import atexit
import functools
import mmap
import multiprocessing.util  # noqa: F401  Its exit handler must be registered before ours.
import os
import signal
from collections.abc import Callable

from torch.utils.data._utils import signal_handling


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

    _in_every_loader_worker(lambda: signal.signal(signal.SIGTERM, on_sigterm))


def _in_every_loader_worker(callback: Callable[[], object]) -> None:
    """Calls it once torch has set the worker's signal handlers. This replaces a private function.

    A `worker_init_fn` would miss the loaders that a trial iterates by itself.
    """
    set_torchs_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers() -> None:
        set_torchs_handlers()
        callback()

    signal_handling._set_worker_signal_handlers = set_handlers
