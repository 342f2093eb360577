"""Lets the processes that a script starts reach its trial's `Master`.

They call its methods over a Unix socket, in a folder that only this user can enter.
"""

from __future__ import annotations

import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from harness.errors import HarnessError

ADDRESS = "HARNESS_DETERMINED_MASTER"


def remote_master() -> Any:
    """What stands for the `Master` in such a process. None in any other."""
    address = os.environ.get(ADDRESS)
    return _connect(address, os.getpid()) if address else None


@cache
def _connect(address: str, pid: int) -> _Proxy:
    """A forked process must not share its parent's connection."""
    return _Proxy(Client(address))


class _Proxy:
    """Each of its methods is the `Master`'s."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._call, name)

    def _call(self, name: str, *args: Any, **options: Any) -> Any:
        with self._lock:
            self._connection.send((name, args, options))
            result, error = self._connection.recv()
        if error:
            raise error
        return result


@contextmanager
def serving(master: Any, **more: Callable[..., Any]) -> Iterator[str]:
    """Answers calls of `master`'s methods and of `more`, one at a time. Yields the address."""
    server = _Server(master, more)
    # The path of a socket may have about a hundred characters, and TMPDIR may have more.
    with (
        tempfile.TemporaryDirectory(prefix="harness-", dir="/tmp") as folder,
        Listener(os.path.join(folder, "master"), backlog=128) as listener,
    ):
        threading.Thread(target=server.accept, args=[listener], daemon=True).start()
        yield listener.address


class _Server:
    """Has a thread for each worker, and is where the workers' collectives meet."""

    def __init__(self, master: Any, more: dict[str, Callable[..., Any]]) -> None:
        self._master, self._more = master, more
        self._turn = threading.Condition()
        self._rounds: dict[int, dict[int, bytes]] = defaultdict(dict)
        self._calls: dict[int, int] = defaultdict(int)
        self._gone: set[int] = set()

    def accept(self, listener: Listener) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[listener.accept()], daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        rank = None
        with connection, suppress(EOFError, OSError):
            while True:
                name, args, options = connection.recv()
                rank = args[0] if name == "exchange" else rank
                connection.send(self._answer(name, args, options))
        with self._turn:
            self._gone |= set() if rank is None else {rank}
            self._turn.notify_all()

    def _answer(self, name: str, args: Any, options: Any) -> tuple[Any, Exception | None]:
        try:
            with self._turn:
                if name == "exchange":
                    return self._exchange(*args), None
                return (self._more.get(name) or getattr(self._master, name))(*args, **options), None
        except Exception as error:
            return None, error

    def _exchange(self, rank: int, size: int, content: bytes) -> list[bytes]:
        """Every worker's `content`, once all have given theirs."""
        self._gone.discard(rank)
        self._calls[rank] += 1
        given = self._rounds[self._calls[rank]]
        given[rank] = content
        if len(given) == size:
            del self._rounds[self._calls[rank]]
            self._turn.notify_all()
        self._turn.wait_for(lambda: len(given) == size or self._gone - given.keys())
        if len(given) < size:
            absent = min(self._gone - given.keys())
            raise HarnessError(f"worker {absent} has ended, but worker {rank} waits for it.")
        return [given[each] for each in range(size)]
