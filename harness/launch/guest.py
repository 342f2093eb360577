"""Runs this process as one of the ranks that another launcher has started."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.collectives.heartbeat import Heartbeat
from harness.collectives.network import Rendezvous
from harness.launch import failure
from harness.launch.board import Board
from harness.launch.external import ExternalJob
from harness.launch.joining import join
from harness.launch.output import log_path
from harness.launch.placement import Placement
from harness.launch.rank import Work, flush_output
from harness.launch.signals import graceful_stop
from harness.launch.tracebacks import describe_exception
from harness.launch.watchdog import Watchdog


class _DirectLink:
    def __init__(self, on_event: Callable[[Any], Any] | None) -> None:
        self._on_event = on_event

    def send(self, event: Any) -> None:
        self.ask(event)

    def ask(self, event: Any) -> Any:
        return self._on_event(event) if self._on_event else None


def run_as_guest(
    job: ExternalJob,
    work: Work,
    placement: Placement,
    log_dir: Path | None,
    on_event: Callable[[Any], Any] | None,
    env: Mapping[str, str],
    cwd: Path | None,
) -> list[Any]:
    heartbeat = Heartbeat()
    log_dir = log_dir and log_dir.absolute()
    with ExitStack() as stack:
        stack.enter_context(_surroundings(env, cwd))
        stack.enter_context(_stopping_on_signals(heartbeat))
        board = Board(job, placement.start_timeout)
        watchdog = Watchdog(board, heartbeat, placement.start_timeout)
        stack.callback(watchdog.close)
        log = log_dir and log_path(log_dir, job.rank)
        if log:
            stack.enter_context(_logging_to(log, shown=job.rank == 0))
        try:
            rendezvous = Rendezvous(board.interface(), board.share)
            collectives = join(placement, board.rank_info, heartbeat, rendezvous)
            watchdog.timeout = placement.timeout
            result = work(collectives, _DirectLink(on_event))
            watchdog.wait_for_all()
            watchdog.close()
            results = collectives.allgather_object(result)
        except (Exception, SystemExit) as error:
            raised = describe_exception(error, heartbeat.read())
            own = failure.raised(job.rank, job.size, raised)
            if log:
                with suppress(OSError), log.open("a", encoding="utf-8") as file:
                    print(own, file=file)
            raise watchdog.first_cause(own, secondary=raised.secondary) from None
        collectives.close()
        return results


@contextmanager
def _surroundings(env: Mapping[str, str], cwd: Path | None) -> Iterator[None]:
    environment, directory = dict(os.environ), os.getcwd()
    os.environ.update(env)
    try:
        os.chdir(cwd or directory)
        yield
    finally:
        os.chdir(directory)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


@contextmanager
def _stopping_on_signals(heartbeat: Heartbeat) -> Iterator[None]:
    with graceful_stop() as stop:
        stop.listeners.append(heartbeat.request_stop)
        if stop.requested:
            heartbeat.request_stop()
        try:
            yield
        finally:
            stop.listeners.remove(heartbeat.request_stop)


@contextmanager
def _logging_to(path: Path, *, shown: bool) -> Iterator[None]:
    # A process, not a thread, so that a crash loses nothing that was printed before it.
    tee = subprocess.Popen(
        ["sh", "-c", 'trap "" INT TERM USR1; exec tee -a "$0"', str(path)],
        stdin=subprocess.PIPE,
        stdout=None if shown else subprocess.DEVNULL,
    )
    assert tee.stdin is not None
    flush_output()
    with suppress(AttributeError):  # Not every stream is a file.
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with tee.stdin:
        for descriptor in originals:
            os.dup2(tee.stdin.fileno(), descriptor)
    try:
        yield
    finally:
        flush_output()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
        with suppress(subprocess.TimeoutExpired):  # A loader's worker may still hold the pipe.
            tee.wait(1)
