"""One command at a time in a folder.

These are POSIX record locks. Unlike `flock`'s, they are not inherited, so a loader's worker that
outlives a killed run cannot keep its folder locked. Their price is that a process never conflicts
with itself, and loses its lock by closing any descriptor of the file. Hence `_held`.
"""

from __future__ import annotations

import errno
import os
import socket
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.errors import StorageError, UsageError
from harness.runs.files import reason, writing

LOCK_FILE = ".lock"
_TAKEN = (errno.EACCES, errno.EAGAIN)

_held: dict[str, int] = {}
_held_guard = threading.Lock()
_exclusive_guard = threading.Lock()


class FolderLost(StorageError):
    """A command's folder is no longer the one that it started in."""

    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"{folder} was removed, moved or replaced while this command ran in it, so nothing "
            "more is written there. If it was moved, resume it in its new place."
        )


def _start_afresh_in_child() -> None:
    global _held_guard, _exclusive_guard
    _held.clear()
    _held_guard, _exclusive_guard = threading.Lock(), threading.Lock()


os.register_at_fork(after_in_child=_start_afresh_in_child)


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Hold `folder`, making it if need be. Raises UsageError if somebody else holds it."""
    path = os.path.realpath(folder / LOCK_FILE)
    with _held_guard:
        if path in _held:
            raise _in_use(folder, "this process")
        descriptor = _acquire(folder)
        _held[path] = descriptor
    try:
        yield
    finally:
        with _held_guard:
            _held.pop(path, None)
            os.close(descriptor)


def check_still_held(folder: Path) -> None:
    """Raise FolderLost unless the lock in `folder` is the very one that this process took."""
    path = os.path.realpath(folder / LOCK_FILE)
    with _held_guard, suppress(KeyError, FileNotFoundError, NotADirectoryError):
        if os.path.samestat(os.fstat(_held[path]), os.stat(path)):
            return
    raise FolderLost(folder)


def is_locked(folder: Path) -> bool:
    """Whether a live process holds `folder`; also True where the file system cannot tell."""
    path = os.path.realpath(folder / LOCK_FILE)
    with _held_guard:
        if path in _held:
            return True
        try:
            with open(path, "rb") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
    return False


def holder_of(folder: Path) -> str | None:
    """Names the other process that is known to hold `folder`, if there is one."""
    path = os.path.realpath(folder / LOCK_FILE)
    with _held_guard:
        if path in _held:
            return None
        with suppress(OSError), open(path, "rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except OSError as error:
                return _holder(file.fileno()) if error.errno in _TAKEN else None
    return None


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Wait until no other thread or process is in this block. `path` is the file to lock."""
    with _exclusive_guard, writing(path), path.open("ab") as file:
        with suppress(OSError):  # `lock_folder` has warned of a file system without locks.
            os.lockf(file.fileno(), os.F_LOCK, 0)
        yield


def _acquire(folder: Path) -> int:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UsageError(
            f"Cannot use {folder} as a run's folder: {reason(error)}. Choose another --output."
        ) from None
    try:
        os.lockf(descriptor, os.F_TLOCK, 0)
    except OSError as error:
        if error.errno in _TAKEN:
            holder = _holder(descriptor)
            os.close(descriptor)
            raise _in_use(folder, holder) from None
        warnings.warn(
            f"{folder} cannot be locked ({reason(error)}), so nothing keeps a second command out.",
            stacklevel=1,
        )
    with suppress(OSError):  # The name only serves the message above.
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
    return descriptor


def _holder(descriptor: int) -> str:
    return os.read(descriptor, 200).decode(errors="replace").strip() or "another process"


def _in_use(folder: Path, holder: str) -> UsageError:
    return UsageError(
        f"{folder} is in use by {holder}. Wait for it to end, or choose another --output."
    )
