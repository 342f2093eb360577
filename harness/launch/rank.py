"""The life of a rank that the harness has launched, from the fork to its exit."""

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
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Protocol

import cloudpickle

from harness.collectives.heartbeat import Heartbeat
from harness.collectives.network import Rendezvous
from harness.launch.breakpoints import refuse_breakpoints
from harness.launch.failure import raised
from harness.launch.messages import Assignment, Finished, Joined, RankEvent, Shared
from harness.launch.processes import set_title
from harness.launch.streams import flush_output

if TYPE_CHECKING:
    from harness.collectives import Collectives


class Link(Protocol):
    """A rank's line to the `on_event` of its launch."""

    def send(self, event: Any) -> None: ...

    def ask(self, event: Any) -> Any:
        """Waits for what `on_event` returns."""


RankFunction = Callable[["Collectives", Link], Any]


class _MonitorLink:
    """A `Link` to the launcher, through the rank's monitor."""

    def __init__(self, monitor: Connection) -> None:
        self._monitor = monitor
        self._lock = threading.RLock()  # A checkpoint's writer has a thread of its own.

    def send(self, event: Any) -> None:
        self.tell(RankEvent(cloudpickle.dumps(event), wants_reply=False))

    def ask(self, event: Any) -> Any:
        with self._lock:
            self.tell(RankEvent(cloudpickle.dumps(event), wants_reply=True))
            return pickle.loads(self._monitor.recv())

    def tell(self, message: object) -> None:
        flush_output()  # What was printed before an event is shown before it.
        with self._lock:
            self._monitor.send(message)


def run_rank(assignment: Assignment, heartbeat: Heartbeat, monitor: Connection) -> None:
    link, rank_info = _MonitorLink(monitor), assignment.rank_info
    set_title(title := f"rank {rank_info.rank} of {rank_info.size}")
    os.register_at_fork(after_in_child=lambda: set_title(f"child of {title}"))

    def share(text: str) -> str:
        if rank_info.rank > 0:
            return monitor.recv().text
        link.tell(Shared(text))
        return text

    try:
        _adopt_surroundings(assignment)
        refuse_breakpoints()
        from harness.launch.joining import join  # Imports torch, so after the environment is set.

        rendezvous = Rendezvous(assignment.peer, share)
        collectives = join(assignment.placement, rank_info, heartbeat, rendezvous)
        function: RankFunction = pickle.loads(assignment.function)
        link.tell(Joined())
        result = cloudpickle.dumps(function(collectives, link))
        collectives.group.move_on()
        link.tell(Finished(result, heartbeat.read()))
    except BaseException as error:
        link.tell(raised(error, rank_info, heartbeat.read()))
        # Exiting would break the other ranks' connections, and bury this cause under their errors.
        while True:
            time.sleep(60)
    monitor.recv()  # Order.RELEASE
    collectives.close()
    del function
    _finalize()


def _adopt_surroundings(assignment: Assignment) -> None:
    """Replaces what the fork server started with by what the caller has now."""
    os.environ.clear()
    os.environ.update(assignment.environment)
    os.chdir(assignment.cwd)
    sys.path[:] = assignment.path
    importlib.invalidate_caches()
    tempfile.tempdir = None
    time.tzset()


def _finalize() -> None:
    """The part of the interpreter's shutdown that a trial may rely on. Unloading torch is slow."""
    threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001
    atexit._run_exitfuncs()  # noqa: SLF001
    gc.collect()  # Flushes files that the trial left open.
    flush_output()
