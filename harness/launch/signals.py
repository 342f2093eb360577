"""Signals that ask a run to checkpoint and exit."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


def heeded_signals() -> tuple[signal.Signals, ...]:
    """The stop signals, less SIGHUP if this process ignores it, as under `nohup`."""
    is_detached = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return tuple(each for each in STOP_SIGNALS if not (is_detached and each == signal.SIGHUP))


@dataclass
class StopRequest:
    """Whether a signal has asked the run to checkpoint and exit."""

    requested: bool = False
    forced: bool = False
    """Ctrl-C was pressed on top of a request: nobody waits for a checkpoint."""
    listeners: list[Callable[[], None]] = field(default_factory=list)
    """Called from the signal handler, on the first request."""
    pid: int = field(default_factory=os.getpid)

    def handle(self, number: int, _frame: object) -> None:
        if not self.requested:
            self.requested = True
            # A loader's worker inherits this handler, and would announce the stop again.
            for listener in self.listeners if os.getpid() == self.pid else ():
                listener()
        elif number == signal.SIGINT:
            self.forced = True
            raise KeyboardInterrupt


_active: StopRequest | None = None


def active_request() -> StopRequest:
    """The request of the enclosing `graceful_stop`, or else one that nothing will make."""
    return _active or StopRequest()


@contextmanager
def graceful_stop() -> Iterator[StopRequest]:
    """Turns the `heeded_signals` into a stop request to the launches of all threads.

    A second Ctrl-C kills their ranks and raises KeyboardInterrupt in each of them. When nested, or
    off the main thread, where Python allows no handlers, it changes nothing.
    """
    global _active
    if _active is not None or threading.current_thread() is not threading.main_thread():
        yield active_request()
        return
    request = _active = StopRequest()
    previous = {number: signal.signal(number, request.handle) for number in heeded_signals()}
    try:
        yield request
    finally:
        _active = None
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
