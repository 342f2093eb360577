"""Runs the methods of a remote file system in a process of its own.

Storage clients draw from the global `random` to space their retries, on background threads and at
any moment. In a rank, that would change the stream that all ranks share and a checkpoint restores.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cache, partial
from typing import Any

import cloudpickle

from harness.runs.files import reason

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"
_HUNG_UP = EOFError, BrokenPipeError, pickle.UnpicklingError
_DIED = "the process that talks to the storage has died"


class Remote:
    """Stands for an fsspec file system or, given its handle, for a file that is open on one."""

    def __init__(self, target: Any, environment: dict[str, str]) -> None:
        # A file system is pickled as its class and options. Credentials may be in the environment.
        self._target, self._environment = cloudpickle.dumps(target), environment

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_") or method in ("fileno", "readinto"):  # Local by nature.
            raise AttributeError(method)
        return partial(self._call, method)

    def _call(self, method: str, *args: Any, **options: Any) -> Any:
        args = tuple(bytes(each) if isinstance(each, memoryview) else each for each in args)
        request = self._target, self._environment, method, args, options
        if isinstance(result := _storage_process(os.getpid()).ask(request), OSError):
            raise result
        return Remote(result, self._environment) if method == "open" else result


class _StorageProcess:
    """Starts at the first call, serves one call at a time, and ends when this process does."""

    def __init__(self, parent: int) -> None:
        self._parent, self._lock = parent, threading.Lock()
        self._process: Any = None
        atexit.register(self._stop)

    def ask(self, request: Any) -> Any:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            try:
                pickle.dump(request, self._process.stdin)
                self._process.stdin.flush()
                return pickle.load(self._process.stdout)
            except BaseException as error:
                self._stop()  # Also after a Ctrl-C, or the next request would get this one's reply.
                if isinstance(error, _HUNG_UP):
                    raise OSError(_DIED) from None
                raise

    def _start(self) -> None:
        # It inherits this mask, and so outlives a signal to the whole job to store a checkpoint.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            command = [sys.executable, "-c", _START, str(self._parent), *sys.path]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _stop(self) -> None:
        if self._process and os.getpid() == self._parent:
            with suppress(OSError), self._process:
                self._process.kill()


_storage_process = cache(_StorageProcess)  # By process id: a forked child needs one of its own.


def serve() -> None:
    """The storage process's main function."""
    threading.Thread(target=_exit_with, args=[int(sys.argv[1])], daemon=True).start()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a client prints must not end up among the replies.
    files: dict[str, Any] = {}
    with suppress(*_HUNG_UP):
        while True:
            pickle.dump(_answer(files, pickle.load(sys.stdin.buffer)), replies)
            replies.flush()
    os._exit(0)  # Finalizers would upload what was left half written.


def _answer(files: dict[str, Any], request: Any) -> Any:
    pickled, environment, method, args, options = request
    try:
        os.environ.clear()
        os.environ.update(environment)
        if isinstance(target := pickle.loads(pickled), str):
            if target not in files:
                raise OSError(_DIED)
            target = files.pop(target) if method == "close" else files[target]
        result = getattr(target, method)(*args, **options)
    except (FileNotFoundError, NotADirectoryError) as error:
        return FileNotFoundError(reason(error))
    except Exception as error:  # A client's own exceptions may not survive pickling.
        return OSError(reason(error))
    if method != "open":
        return result
    files[handle := f"{os.getpid()}/{id(result)}"] = result
    return handle


def _exit_with(parent: int) -> None:
    """An upload that outlived a killed run could land among the files of its restart."""
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(0)
