"""Starts the launcher's own Python processes, and names them for `ps`."""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from setproctitle import setproctitle

from harness.launch.signals import STOP_SIGNALS
from harness.system import temporary_environment

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def python_command(function: Callable[..., None], *arguments: str | int) -> list[str]:
    """A command that calls `function` in a new interpreter, with this one's `sys.path`.

    It ignores the stop signals, which a scheduler sends to every process of a job.
    """
    statements = [  # On one line, which any login shell can quote.
        "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; import signal",
        *(f"signal.signal({number.value}, signal.SIG_IGN)" for number in STOP_SIGNALS),
        f"from {function.__module__} import {function.__name__} as main; main(*{arguments!a})",
    ]
    path = [*absolute_path(), str(Path(__file__).parents[2])]
    return [sys.executable, "-c", "; ".join(statements), *path]


def absolute_path() -> list[str]:
    """`sys.path`, for a process with another working directory."""
    return [os.path.abspath(entry) for entry in sys.path]


class ConnectedProcess:
    """A program whose stdin and stdout are the other end of `connection`."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.connection, theirs = Pipe()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._stderr,
                env=environment,
                start_new_session=True,  # Ctrl-C goes to the launcher alone.
            )

    def errors(self) -> list[str]:
        """The last lines that it wrote to stderr."""
        data = os.pread(self._stderr.fileno(), 1 << 20, 0)
        return data.decode(errors="replace").strip().splitlines()[-20:]


def connect_to_launcher() -> tuple[Connection, Connection]:
    """In a `ConnectedProcess`: takes stdin and stdout, so that no print can corrupt them."""
    ends = Connection(os.dup(0), writable=False), Connection(os.dup(1), readable=False)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return ends


def set_title(title: str) -> None:
    with temporary_environment({"SPT_NOENV": "1"}):  # Else it overwrites /proc/PID/environ.
        setproctitle(f"harness: {title}")


def signal_at_parents_death(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent has died."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
