"""The processes that a rank forks: what SIGTERM does to them, and what they leave behind."""

import atexit
import functools
import mmap
import multiprocessing.util  # Its exit handler must be registered before ours.
import os
import shutil
import signal
from typing import NoReturn

from harness.torch_internals import in_every_loader_worker


@functools.cache
def prepare_children() -> None:
    """Makes SIGTERM end a forked child, but not a loader's worker until the rank is exiting.

    Schedulers send SIGTERM to every process of a job. torch would fail the trial for a worker that
    dies of it, before the checkpoint that the signal asks for.
    """
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    # At exit, multiprocessing terminates the workers that are left, and waits for them.
    atexit.register(_rank_is_exiting().write, b"\1")
    in_every_loader_worker(_guard_worker)
    _fork_by_default()


def exit_at_once(code: int) -> NoReturn:
    """Ends this rank and its workers without the exit handlers, which may be stuck."""
    _rank_is_exiting()[0] = True
    try:
        for child in multiprocessing.active_children():
            child.terminate()
        _remove_temporary_folder()
    finally:
        os._exit(code)


def _fork_by_default() -> None:
    """From Python 3.14 on, each epoch's workers would import torch anew, and be unguarded.

    `set_start_method` would make a trial's own call of it fail.
    """
    default = multiprocessing.context._default_context  # noqa: SLF001
    vars(default)["_default_context"] = multiprocessing.get_context("fork")


@functools.cache
def _rank_is_exiting() -> mmap.mmap:
    """A flag that the rank shares with its children."""
    return mmap.mmap(-1, 1)


def _guard_worker() -> None:
    inherited = _temporary_folder()

    def on_sigterm(*_: object) -> None:
        if _rank_is_exiting()[0]:
            if not inherited:
                _remove_temporary_folder()
            os._exit(0)

    signal.signal(signal.SIGTERM, on_sigterm)


def _temporary_folder() -> str | None:
    """The `pymp-*` folder, which multiprocessing makes on demand and removes at a normal exit."""
    return multiprocessing.current_process()._config.get("tempdir")  # type: ignore[attr-defined]  # noqa: SLF001


def _remove_temporary_folder() -> None:
    if folder := _temporary_folder():
        shutil.rmtree(folder, ignore_errors=True)
