"""A rank's parent, which outlives it just long enough to say how it ended and to clean up.

It runs none of the user's code, so it still answers when the rank is stuck, and it notices when
the launcher is gone, however that happened.
"""

import faulthandler
import multiprocessing.util
import os
import select
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

import psutil

from harness.collectives.heartbeat import Heartbeat
from harness.launch.messages import Assignment, Exited, Order, StackDump
from harness.launch.processes import adopt_orphans, set_title, signal_at_parents_death
from harness.launch.rank import run_rank
from harness.system import temporary_environment

_SNAPSHOT_INTERVAL = 0.25
_DUMP_SIGNAL = signal.SIGUSR2


def monitor_rank(orders: Connection, reports: Connection) -> None:
    """Runs the rank that the launcher assigns, until it ends or the launcher does."""
    with suppress(EOFError, ConnectionError):
        monitor = _RankMonitor(orders, reports, orders.recv())
        try:
            monitor.relay()
        finally:
            code = monitor.kill_all()
        monitor.report_exit(code)


class _RankMonitor:
    """Forks the rank, and relays its messages, output and heartbeat to the launcher."""

    def __init__(self, orders: Connection, reports: Connection, assignment: Assignment) -> None:
        set_title(f"monitor of rank {assignment.rank_info.rank}")
        self._orders, self._reports = orders, reports
        self._heartbeat = Heartbeat()
        self._dumps = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._dumped = 0
        self._oom_kills = _oom_kills()
        self._code: int | None = None
        self._scratch = _multiprocessing_folder(assignment.environment)
        self._rank, rank_end = Pipe()
        self._output, output_end = os.pipe()

        # Schedulers signal every process of a job. The rank inherits these handlers.
        for number in assignment.stop_signals:
            signal.signal(number, lambda *_: self._heartbeat.request_stop())
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(_DUMP_SIGNAL, signal.SIG_IGN)
        adopt_orphans()  # so that the rank's can be found

        self._pid = os.fork()
        if self._pid == 0:
            self._become_rank(assignment, rank_end, output_end)
        rank_end.close()
        os.close(output_end)

    def _become_rank(self, assignment: Assignment, monitor: Connection, output: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal_at_parents_death(signal.SIGKILL)
            for connection in self._orders, self._reports, self._rank:
                connection.close()
            os.close(self._output)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            sys.stdout = os.fdopen(1, "w", buffering=1, encoding="utf-8", closefd=False)
            faulthandler.enable(self._dumps)
            faulthandler.register(_DUMP_SIGNAL, self._dumps)
            run_rank(assignment, self._heartbeat, monitor)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def relay(self) -> None:
        """Passes messages both ways until the rank exits or is to be killed."""
        sources: list[Any] = [self._output, self._rank, self._orders]
        next_snapshot = 0.0
        while not self._has_exited():
            if time.monotonic() >= next_snapshot:
                self._reports.send(self._heartbeat.read())
                next_snapshot = time.monotonic() + _SNAPSHOT_INTERVAL
            exiting = self._rank not in sources
            for source in wait(sources, 0.002 if exiting else _SNAPSHOT_INTERVAL):
                if source is self._orders:
                    if (message := self._orders.recv()) is Order.KILL:
                        return
                    self._obey(message)
                elif not (self._pass_message() if source is self._rank else self._pass_output()):
                    sources.remove(source)

    def _obey(self, message: object) -> None:
        if message is Order.STOP:
            self._heartbeat.request_stop()
        elif message is Order.DUMP_STACK:
            self._reports.send(StackDump(self._dump_stack()))
        else:
            with suppress(ConnectionError):  # The rank has died, as the next turn will find.
                self._rank.send(message)

    def _pass_message(self) -> bool:
        try:
            data = self._rank.recv_bytes()
        except (EOFError, OSError):
            return False
        self._reports.send_bytes(data)
        return True

    def _pass_output(self) -> bool:
        if data := os.read(self._output, 1 << 16):
            self._reports.send(data)
        return bool(data)

    def _has_exited(self) -> bool:
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        if pid:
            self._code = os.waitstatus_to_exitcode(status)
        return bool(pid)

    def kill_all(self) -> int:
        """Ends the rank and whatever it started, and returns the rank's exit code."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        if self._code is None:
            os.kill(self._pid, signal.SIGKILL)  # It may not have made its group yet.
            self._code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        with suppress(ChildProcessError):  # Raised when no child is left.
            while True:
                if os.waitpid(-1, os.WNOHANG)[0] == 0:
                    for child in psutil.Process().children(recursive=True):
                        with suppress(psutil.Error):
                            child.kill()
                    time.sleep(0.002)
        shutil.rmtree(self._scratch, ignore_errors=True)
        return self._code

    def report_exit(self, code: int) -> None:
        while select.select([self._output], [], [], 0)[0] and self._pass_output():
            pass
        while self._rank.poll() and self._pass_message():
            pass
        out_of_memory = code == -signal.SIGKILL and _oom_kills() > self._oom_kills
        for message in self._heartbeat.read(), StackDump(self._new_dump()):
            self._reports.send(message)
        self._reports.send(Exited(code, out_of_memory))

    def _dump_stack(self) -> str:
        """faulthandler writes from the signal handler, so this works even if the GIL is held."""
        os.kill(self._pid, _DUMP_SIGNAL)
        dump = ""
        for _ in range(40):
            time.sleep(0.05)
            more = self._new_dump()
            if dump and not more:
                break
            dump += more
        return dump

    def _new_dump(self) -> str:
        data = os.pread(self._dumps.fileno(), 1 << 20, self._dumped)
        self._dumped += len(data)
        return data.decode(errors="replace")


def _multiprocessing_folder(environment: Mapping[str, str]) -> str:
    """Makes the `pymp-*` folder that the rank and its workers inherit.

    Else each would make its own, and leave it behind when it is killed.
    """
    tempfile.tempdir = None
    with temporary_environment(environment):
        return multiprocessing.util.get_temp_dir()


def _oom_kills() -> int:
    """How many processes the kernel has killed for want of memory."""
    with suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
