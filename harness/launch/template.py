"""A process that has imported torch once, and forks a keeper for each rank of each launch.

Forking is safe only from a process that has no threads and has never touched CUDA, which cannot be
promised of the caller. multiprocessing's fork server would run the caller's `__main__` again, and
keep the environment of its first use.
"""

import atexit
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from harness.collectives.network import loopback
from harness.launch.keeper import keep

# Variables that are read when the process starts or torch is imported. A launch that changes one
# cannot share a template with the others.
_READ_AT_IMPORT = ("LD_", "MALLOC_", "PYTHON", "TORCH", "PYTORCH_", "OMP_", "MKL_", "OPENBLAS_")
_READ_LATER = ("PYTHONPATH", "OMP_NUM_THREADS", "TORCHINDUCTOR_CACHE_DIR")
_MAX_TEMPLATES = 2

# Schedulers signal every process of a job. The template ends when its caller does, not before.
_BOOTSTRAP = """\
import signal, sys
for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGINT:
    signal.signal(number, signal.SIG_IGN)
descriptor, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from harness.launch.template import serve
serve(int(descriptor))
"""


class Template:
    """The caller's handle on a template process."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._requests, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        path = [*absolute_path(), str(Path(__file__).parents[2])]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *path],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env={
                    "OPENBLAS_NUM_THREADS": "1",  # Else importing numpy starts a thread per core.
                    **environment,
                    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Counts GPUs without starting CUDA.
                },
                start_new_session=True,  # Ctrl-C goes to the launcher alone.
            )

    def request(self, preload: Sequence[str], keepers: int) -> list[Connection]:
        """Asks for imports, and then for keepers. Returns at once, with a connection to each."""
        body = json.dumps(list(preload)).encode()
        connections = []
        with suppress(ConnectionError):  # A dead template shows as connections that are closed.
            self._requests.sendall(b"I" + len(body).to_bytes(4, "big") + body)
        for _ in range(keepers):
            ours, theirs = Pipe()
            connections.append(ours)
            with theirs, suppress(ConnectionError):
                socket.send_fds(self._requests, [b"K"], [theirs.fileno()])
        return connections

    def alive(self) -> bool:
        return self._process.poll() is None

    def output(self) -> str:
        if self._output.closed:
            return ""
        return os.pread(self._output.fileno(), 1 << 20, 0).decode(errors="replace")

    def retire(self) -> None:
        """Lets it serve the requests already made, and exit. Its keepers do not need it."""
        self._requests.close()
        self._output.close()
        threading.Thread(target=self._process.wait, daemon=True).start()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


_lock = threading.Lock()
_templates: dict[frozenset[tuple[str, str]], Template] = {}


def request_keepers(
    count: int, environment: Mapping[str, str], preload: Sequence[str]
) -> tuple[Template, list[Connection]]:
    key = frozenset(
        (name, value)
        for name, value in environment.items()
        if name.startswith(_READ_AT_IMPORT) and name not in _READ_LATER
    )
    with _lock:
        template = _templates.pop(key, None)
        if template is None or not template.alive():
            template = Template(environment)
        _templates[key] = template  # The most recently used comes last.
        if len(_templates) > _MAX_TEMPLATES:
            _templates.pop(next(iter(_templates))).retire()
        return template, template.request(preload, count)


@atexit.register
def _kill_templates() -> None:
    for template in _templates.values():
        template.kill()


os.register_at_fork(after_in_child=_templates.clear)  # They are the parent's to use and to kill.


def absolute_path() -> list[str]:
    """`sys.path`, for a process with another working directory."""
    return [os.path.abspath(entry) for entry in sys.path]


def serve(descriptor: int) -> None:
    """The template process itself."""
    gc.disable()  # Imports make many objects and little garbage.
    importlib.import_module("harness.launch.joining")
    importlib.import_module("torch._dynamo")  # The first optimizer imports it, which takes seconds.
    requests = socket.socket(fileno=descriptor)
    while True:
        kind, descriptors, _, _ = socket.recv_fds(requests, 1, 1)
        if kind == b"I":
            length = int.from_bytes(requests.recv(4, socket.MSG_WAITALL), "big")
            _preload(json.loads(requests.recv(length, socket.MSG_WAITALL)))
        elif kind == b"K":
            _fork_keeper(requests, descriptors[0])
        else:
            os._exit(0)


def _preload(modules: list[str]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # An import may run a program and wait for it.
    # fastai scripts a function as it loads; users can do nothing about torch's notice.
    warnings.filterwarnings("ignore", message=".*torch.jit.script.*")
    with _gpus_hidden():
        for module in modules:
            with suppress(Exception):  # The rank that needs it will fail, and can say why.
                importlib.import_module(module)
    gc.freeze()  # Else each rank's collector would visit, and so copy, all of these pages.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Keepers need no reaping.


@contextmanager
def _gpus_hidden() -> Iterator[None]:
    """An import that finds a GPU may start CUDA, and no fork could use CUDA after that."""
    cuda = sys.modules["torch.cuda"]
    is_available, hidden = cuda.is_available, True
    cuda.is_available = lambda: not hidden and is_available()  # type: ignore[attr-defined]
    try:
        yield
    finally:
        hidden = False  # For a module that has kept the stand-in.
        cuda.is_available = is_available  # type: ignore[attr-defined]


def _fork_keeper(requests: socket.socket, descriptor: int) -> None:
    if os.fork():
        os.close(descriptor)
        return
    try:
        requests.close()
        gc.enable()
        keep(Connection(descriptor), loopback())
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
