"""The launcher's side of a launch: hears every rank, and ends them all at the first failure."""

import pickle
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle

from harness.collectives.heartbeat import Reading
from harness.launch import failure
from harness.launch.failure import RankDied, RankFailure
from harness.launch.messages import (
    Address,
    Event,
    Exited,
    Finished,
    Joined,
    Order,
    Output,
    Raised,
    Reply,
    Report,
)
from harness.launch.output import RankOutput
from harness.launch.placement import Placement
from harness.launch.signals import active_request
from harness.launch.tracebacks import dumped_stack
from harness.launch.watch import IdleClock, first_difference

_TICK = 0.05
# Seconds allowed for:
_CAUSE_TIMEOUT = 3.0  # the cause to arrive, after a rank has reported only its effect
_REPORT_TIMEOUT = 3.0  # each rank's stack
_EXIT_TIMEOUT = 30.0  # exit handlers, after the work is done
_KILL_TIMEOUT = 5.0  # the keepers to confirm that nothing is left


@dataclass(frozen=True)
class Crew:
    """Keepers that await their assignments, by rank."""

    keepers: list[Connection]
    machines: list[str]
    output: Callable[[], str]
    """What the program that started them has printed."""


@dataclass
class RankState:
    rank: int
    keeper: Connection
    output: RankOutput
    reading: Reading = field(default_factory=Reading)
    heard: bool = False
    joined: bool = False
    finished: Finished | None = None
    stack: str | None = None
    gone: bool = False

    def tell(self, message: object) -> None:
        if not self.gone:
            with suppress(OSError):  # Reading from it will show what became of it.
                self.keeper.send(message)


class Supervisor:
    def __init__(
        self,
        ranks: Sequence[RankState],
        placement: Placement,
        on_event: Callable[[Any], Any] | None,
        starter_output: Callable[[], str],
    ) -> None:
        self._ranks = ranks
        self._placement = placement
        self._on_event = on_event
        self._starter_output = starter_output
        self._causes: list[RankFailure] = []
        self._effects: list[RankFailure] = []
        """Failures that another rank's death, or a disagreement, may have brought about."""

    def run(self) -> list[Any]:
        """Returns each rank's result. However it ends, no rank is left."""
        try:
            self._supervise()
            self._tell_all(Order.RELEASE)
            self._listen_until(self._all_gone, _EXIT_TIMEOUT)
        except RankFailure as error:
            self._ranks[error.rank].output.log(f"{error}\n".encode(errors="replace"))
            raise
        finally:
            self._on_event = None
            self._tell_all(Order.KILL)
            started = [each for each in self._ranks if each.heard]  # The rest will find the order.
            self._listen_until(lambda: all(each.gone for each in started), _KILL_TIMEOUT)
        return [pickle.loads(each.finished.result) for each in self._ranks if each.finished]

    def _supervise(self) -> None:
        stop, stopping = active_request(), False
        starting, working = IdleClock(longest_tick=1.0), IdleClock(longest_tick=1.0)
        while True:
            if stop.forced:
                raise KeyboardInterrupt
            if stop.requested and not stopping:
                self._tell_all(Order.STOP)
                stopping = True
            self._listen()

            readings, finished = self._readings(), self._finished()
            if self._causes or self._effects or first_difference(readings, finished) is not None:
                raise self._first_cause()
            if len(finished) == len(self._ranks):
                return
            if all(each.joined for each in self._ranks):
                clock, limit = working, self._placement.timeout
            else:
                clock, limit = starting, self._placement.start_timeout
            if clock.tick(readings) > limit:
                stacks = self._stacks()
                raise failure.hang(self._readings(), finished, limit, stacks)

    def _first_cause(self) -> RankFailure:
        def difference() -> int | None:
            return first_difference(self._readings(), self._finished())

        self._listen_until(lambda: bool(self._causes) or difference() is not None, _CAUSE_TIMEOUT)
        if not self._causes and (index := difference()) is not None:
            readings, finished = self._readings(), self._finished()
            stacks = self._stacks()
            if not self._causes:
                return failure.disagreement(readings, finished, index, stacks)
        # A crash explains a lost connection, whichever was heard of first.
        crashes = [each for each in self._effects if isinstance(each, RankDied)]
        return (self._causes or crashes or self._effects)[0]

    def _stacks(self) -> dict[int, str]:
        running = [each for each in self._ranks if not each.finished]
        for each in running:
            each.tell(Order.REPORT)
        self._listen_until(
            lambda: all(each.gone or each.stack is not None for each in running), _REPORT_TIMEOUT
        )
        return {each.rank: dumped_stack(each.stack) for each in running if each.stack}

    def _listen_until(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            self._listen()

    def _listen(self) -> None:
        present = {each.keeper: each for each in self._ranks if not each.gone}
        ready = wait(list(present), _TICK)
        for keeper, state in present.items():
            if keeper in ready:
                try:
                    message = keeper.recv()
                except (EOFError, OSError, pickle.UnpicklingError):
                    self._lose(state)
                else:
                    self._hear(state, message)

    def _hear(self, state: RankState, message: object) -> None:
        state.heard = True
        match message:
            case Reading() if not state.finished:
                state.reading = message
            case Output(data):
                state.output.write(data)
            case Event(payload, wants_reply) if self._on_event or wants_reply:
                reply = self._on_event(pickle.loads(payload)) if self._on_event else None
                if wants_reply:
                    state.tell(Reply(cloudpickle.dumps(reply)))
            case Address():
                for other in self._ranks[1:]:
                    other.tell(message)
            case Joined():
                state.joined = True
            case Finished(reading=reading):
                state.finished, state.reading = message, reading
            case Report(reading, stack):
                state.reading, state.stack = reading, stack
            case Raised(reading=reading):
                state.reading = reading
                error = failure.raised(state.rank, len(self._ranks), message)
                (self._effects if message.secondary else self._causes).append(error)
            case Exited(code, report):
                state.gone, state.reading, state.stack = True, report.reading, report.stack
                if not state.finished:
                    error = failure.died(state.rank, message, state.output.tail())
                    # Gloo aborts when a message has another size than it expects.
                    (self._effects if code == -signal.SIGABRT else self._causes).append(error)

    def _lose(self, state: RankState) -> None:
        state.gone = True
        if not state.finished:
            self._causes.append(failure.lost(state.rank, state.reading, self._starter_output()))

    def _tell_all(self, order: Order) -> None:
        for each in self._ranks:
            each.tell(order)

    def _readings(self) -> list[Reading]:
        return [each.reading for each in self._ranks]

    def _finished(self) -> set[int]:
        return {each.rank for each in self._ranks if each.finished}

    def _all_gone(self) -> bool:
        return all(each.gone for each in self._ranks)
