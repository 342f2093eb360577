"""A process that has imported torch once, and forks a monitor for each rank of each launch.

Forking is safe only from a process that has no threads and has never touched CUDA, which cannot be
promised of the caller. multiprocessing's fork server would run the caller's `__main__` again, and
there can be only one.
"""

import atexit
import gc
import importlib
import os
import signal
import threading
import traceback
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle

from harness.launch.monitor import monitor_rank
from harness.launch.processes import (
    ConnectedProcess,
    connect_to_launcher,
    python_command,
    set_title,
)
from harness.system import temporary_environment

# Variables that are read when the process starts or torch is imported. A launch that changes one
# needs a server of its own.
_READ_AT_IMPORT = ("LD_", "MALLOC_", "PYTHON", "TORCH", "PYTORCH_", "OMP_", "MKL_", "OPENBLAS_")
_READ_LATER = ("PYTHONPATH", "OMP_NUM_THREADS", "TORCHINDUCTOR_CACHE_DIR")
_MAX_SERVERS = 2

_lock = threading.Lock()
_servers: dict[frozenset[tuple[str, str]], ConnectedProcess] = {}
os.register_at_fork(after_in_child=_servers.clear)  # They are the parent's to use and to kill.


def request_monitors(
    count: int, environment: Mapping[str, str], preload: Sequence[str]
) -> tuple[ConnectedProcess, list[Connection]]:
    """Asks a server for imports, then for monitors. Returns at once, with a connection to each."""
    with _lock:
        server, monitors = _server_for(environment), []
        with suppress(ConnectionError):  # A dead server shows as connections that are closed.
            server.connection.send((list(preload), count))
        for _ in range(count):
            ours, theirs = Pipe()
            monitors.append(ours)
            with theirs, suppress(ConnectionError):
                send_handle(server.connection, theirs.fileno(), server.process.pid)
        return server, monitors


def _server_for(environment: Mapping[str, str]) -> ConnectedProcess:
    key = frozenset(
        (name, value)
        for name, value in environment.items()
        if name.startswith(_READ_AT_IMPORT) and name not in _READ_LATER
    )
    server = _servers.pop(key, None)
    if server is None or server.process.poll() is not None:
        variables = {
            "OPENBLAS_NUM_THREADS": "1",  # Else importing numpy starts a thread per core.
            "JE_ARROW_MALLOC_CONF": "background_thread:false",  # And pandas one, through pyarrow.
            **environment,
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Counts GPUs without starting CUDA.
        }
        server = ConnectedProcess(python_command(_serve), variables)
    _servers[key] = server  # The most recently used comes last.
    if len(_servers) > _MAX_SERVERS:
        oldest = _servers.pop(next(iter(_servers)))
        oldest.connection.close()  # It serves what was asked and exits; its monitors live on.
        threading.Thread(target=oldest.process.wait, daemon=True).start()
    return server


@atexit.register
def _kill_servers() -> None:
    for server in _servers.values():
        server.process.kill()
        server.process.wait()


def _serve() -> None:
    set_title("fork server")
    requests = connect_to_launcher()[0]
    gc.disable()  # Imports make many objects and little garbage.
    importlib.import_module("harness.launch.joining")
    importlib.import_module("torch._dynamo")  # The first optimizer imports it, which takes seconds.
    with suppress(EOFError):
        while True:
            modules, count = requests.recv()
            _preload(modules)
            for _ in range(count):
                with Connection(recv_handle(requests)) as launcher:
                    _fork_monitor(requests, launcher)
    os._exit(0)


def _preload(modules: list[str]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # An import may run a program and wait for it.
    # fastai scripts a function as it loads; users can do nothing about torch's notice.
    warnings.filterwarnings("ignore", message=".*torch.jit.script.*")
    # An import that finds a GPU may start CUDA, and no fork could use CUDA after that.
    with temporary_environment({"CUDA_VISIBLE_DEVICES": ""}):
        for module in modules:
            with suppress(Exception):  # The rank that needs it will fail, and can say why.
                importlib.import_module(module)
    gc.freeze()  # Else each rank's collector would visit, and so copy, all of these pages.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Monitors need no reaping.


def _fork_monitor(requests: Connection, launcher: Connection) -> None:
    if os.fork() == 0:
        try:
            requests.close()
            gc.enable()
            monitor_rank(launcher, launcher)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
