"""The life of a rank that we started, from the fork to its exit."""

from __future__ import annotations

import atexit
import gc
import importlib
import os
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Protocol

import cloudpickle

from harness.collectives.heartbeat import Heartbeat
from harness.collectives.network import Interface, Rendezvous
from harness.launch.messages import Address, Assignment, Event, Finished, Joined
from harness.launch.tracebacks import describe_exception

if TYPE_CHECKING:
    from harness.collectives import Collectives


class Link(Protocol):
    """A rank's line to the `on_event` of its launch."""

    def send(self, event: Any) -> None: ...

    def ask(self, event: Any) -> Any:
        """Waits for what `on_event` returns."""


Work = Callable[["Collectives", Link], Any]


class _RemoteLink:
    def __init__(self, keeper: Connection) -> None:
        self._keeper = keeper
        self._lock = threading.RLock()  # A checkpoint's writer has a thread of its own.

    def send(self, event: Any) -> None:
        self.tell(Event(cloudpickle.dumps(event), wants_reply=False))

    def ask(self, event: Any) -> Any:
        with self._lock:
            self.tell(Event(cloudpickle.dumps(event), wants_reply=True))
            return pickle.loads(self._keeper.recv().payload)

    def tell(self, message: object) -> None:
        flush_output()  # What was printed before an event is shown before it.
        with self._lock:
            self._keeper.send(message)


def run_rank(
    assignment: Assignment, interface: Interface, heartbeat: Heartbeat, keeper: Connection
) -> None:
    link = _RemoteLink(keeper)

    def share(text: str) -> str:
        if assignment.rank_info.rank > 0:
            return keeper.recv().text
        link.tell(Address(text))
        return text

    try:
        _adopt_surroundings(assignment)
        from harness.launch.joining import join  # Imports torch, so after the environment is set.

        collectives = join(
            assignment.placement, assignment.rank_info, heartbeat, Rendezvous(interface, share)
        )
        work: Work = pickle.loads(assignment.work)
        link.tell(Joined())
        link.tell(Finished(cloudpickle.dumps(work(collectives, link)), heartbeat.read()))
    except BaseException as error:
        link.tell(describe_exception(error, heartbeat.read()))
        # Exiting would break the other ranks' connections, and bury this cause under their errors.
        while True:
            time.sleep(60)
    keeper.recv()  # Order.RELEASE
    collectives.close()
    del work
    _finalize()


def _adopt_surroundings(assignment: Assignment) -> None:
    """Replaces what the template started with by what the caller has now."""
    os.environ.clear()
    os.environ.update(assignment.environment)
    os.chdir(assignment.cwd)
    sys.path[:] = assignment.path
    importlib.invalidate_caches()
    tempfile.tempdir = None
    time.tzset()


def _finalize() -> None:
    """The part of the interpreter's shutdown that a trial may rely on. Unloading torch is slow."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    gc.collect()  # Flushes files that the trial left open.
    flush_output()


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # The trial closed or replaced it.
            stream.flush()
