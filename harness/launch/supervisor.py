"""The launcher's side of a launch: hears every rank, and ends them all at the first failure."""

import math
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle

from harness.collectives.heartbeat import HeartbeatSnapshot
from harness.launch.failure import (
    Disagreement,
    Hang,
    HostLost,
    RankDied,
    RankFailure,
    StoppedAtRendezvous,
    died,
)
from harness.launch.judge import STORING_TIMEOUT, Judge, RankStatus
from harness.launch.messages import Exited, Finished, Joined, Order, RankEvent, Shared, StackDump
from harness.launch.output import RankOutput
from harness.launch.processes import ConnectedProcess
from harness.launch.signals import active_request
from harness.launch.tracebacks import dumped_stack
from harness.launch.waiting import STOP_GRACE

_TICK = 0.05
# Seconds allowed for:
_STACK_TIMEOUT = 3.0  # each rank's stack
_EXIT_TIMEOUT = 30.0  # exit handlers, after the work is done
_KILL_TIMEOUT = 5.0  # the monitors to confirm that nothing is left


@dataclass(frozen=True)
class WorkerGroup:
    """By rank: monitors that await their assignments, what started each, and on which machine."""

    monitors: list[Connection]
    starters: list[ConnectedProcess]
    machines: list[str]
    peer: str | None = None
    """As in `Rendezvous`."""


class Supervisor:
    """Turns the monitors' messages into output, events, results, and statuses for the `Judge`."""

    def __init__(
        self,
        group: WorkerGroup,
        outputs: Sequence[RankOutput],
        on_event: Callable[[Any], Any] | None,
    ) -> None:
        self._group, self._outputs, self._on_event = group, outputs, on_event
        self._statuses = [RankStatus() for _ in outputs]
        self._results = [b""] * len(outputs)
        self._alive = dict(enumerate(group.monitors))
        self._heard: set[int] = set()

    def run(
        self, assignments: Sequence[object], judge: Judge, should_stop: Callable[[], bool]
    ) -> list[Any]:
        """Returns each rank's result. However it ends, no rank is left."""
        try:
            for rank, assignment in enumerate(assignments):
                self._tell(assignment, [rank])
            self._supervise(judge, should_stop)
            self._tell(Order.RELEASE)
            self._listen_until(lambda: not self._alive, _EXIT_TIMEOUT)
        except RankFailure as error:
            self._outputs[error.rank].log(f"{error}\n".encode(errors="replace"))
            raise
        finally:
            self._on_event = None
            self._tell(Order.KILL)
            # A monitor that has not started yet will find the order, and is not waited for.
            self._listen_until(lambda: self._heard.isdisjoint(self._alive), _KILL_TIMEOUT)
        return list(map(pickle.loads, self._results))

    def _supervise(self, judge: Judge, should_stop: Callable[[], bool]) -> None:
        stop, meet_by = active_request(), math.inf
        while not (verdict := judge.verdict(self._statuses)):
            if all(each.finished for each in self._statuses):
                return
            if stop.forced:
                raise KeyboardInterrupt
            if meet_by == math.inf and (stop.requested or should_stop()):
                self._tell(Order.STOP)
                meet_by = time.monotonic() + STOP_GRACE
            if time.monotonic() > meet_by and not all(each.joined for each in self._statuses):
                raise StoppedAtRendezvous()
            self._listen()
        if isinstance(verdict, Disagreement | Hang):
            self._fetch_stacks()
            verdict = judge.verdict(self._statuses) or verdict
        if not isinstance(verdict, Hang):  # It may be the storage that hangs.
            self._await_checkpoint()
        raise verdict

    def _await_checkpoint(self) -> None:
        """A rank 0 that has failed or finished has waited for it already, or is dead."""
        first, stop = self._statuses[0], active_request()
        first.snapshot = replace(first.snapshot, is_storing=first.joined)  # until fresh news comes
        self._listen_until(
            lambda: (
                bool(first.failure or first.finished or stop.forced)
                or not first.snapshot.is_storing
            ),
            STORING_TIMEOUT,
        )

    def _fetch_stacks(self) -> None:
        running = [rank for rank in self._alive if not self._statuses[rank].finished]
        self._tell(Order.DUMP_STACK, running)
        self._listen_until(
            lambda: all(self._statuses[rank].stack is not None for rank in running), _STACK_TIMEOUT
        )

    def _tell(self, message: object, ranks: Sequence[int] | None = None) -> None:
        for rank in self._alive if ranks is None else ranks:
            with suppress(OSError):  # Reading from it will show what became of it.
                self._group.monitors[rank].send(message)

    def _listen_until(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            self._listen()

    def _listen(self) -> None:
        ready = wait(list(self._alive.values()), _TICK)
        for rank, monitor in list(self._alive.items()):
            if monitor in ready:
                try:
                    message = monitor.recv()
                except (EOFError, OSError, pickle.UnpicklingError):
                    message = None
                self._hear(rank, message)

    def _hear(self, rank: int, message: object) -> None:
        self._heard.add(rank)
        status, output = self._statuses[rank], self._outputs[rank]
        match message:
            case HeartbeatSnapshot() if not status.finished:
                status.snapshot = message
            case bytes():
                output.write(message)
            case RankEvent(payload, wants_reply):
                reply = self._on_event(pickle.loads(payload)) if self._on_event else None
                if wants_reply:
                    self._tell(cloudpickle.dumps(reply), [rank])
            case Shared():
                self._tell(message, range(1, len(self._statuses)))
            case Joined():
                status.joined = True
            case Finished(result, snapshot):
                status.finished, status.snapshot, self._results[rank] = True, snapshot, result
            case StackDump(text):
                status.stack = dumped_stack(text)
            case RankFailure():
                status.failure = message
            case Exited() | None:
                del self._alive[rank]
                if not status.finished:
                    status.failure = self._death(rank, message)

    def _death(self, rank: int, exited: Exited | None) -> RankDied:
        place, stack = self._statuses[rank].snapshot.place, self._statuses[rank].stack
        if exited:
            return died(rank, place, exited, stack or "", self._outputs[rank].tail())
        # Not even the monitor is left to say how the rank ended.
        where = f" on {self._group.machines[rank]}" if self._group.peer else ""
        message = f"The launcher lost contact with rank {rank}{where} {place}."
        return HostLost("\n  ".join([message, *self._group.starters[rank].errors()]), rank)
