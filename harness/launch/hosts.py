"""Starts keepers on `distributed.hosts`, through Horovod's launcher and ssh.

That launcher finds a network that all hosts share, and runs this module once per slot. Each then
calls back, and from there on the launch is the same as on one machine.
"""

import json
import os
import secrets
import select
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path

from harness.collectives.network import interface_named
from harness.errors import HarnessError
from harness.launch.keeper import keep
from harness.launch.placement import Placement
from harness.launch.signals import active_request
from harness.launch.supervisor import Crew
from harness.launch.template import absolute_path

# Horovod puts its environment on each ssh command line, where any user can read it. So it gets
# only what Python and ssh need, and the rest reaches the ranks with their assignments.
_NEEDED_TO_START = ("PATH", "HOME", "LD_", "PYTHON", "SSH_AUTH_SOCK", "KRB5", "HOROVOD_START_")
_HANDSHAKE_SECONDS = 10


@contextmanager
def remote_crew(
    placement: Placement, environment: Mapping[str, str], shared_folder: Path
) -> Iterator[Crew]:
    key = secrets.token_bytes(32)
    with ExitStack() as stack:
        output = stack.enter_context(tempfile.TemporaryFile())

        def read_output() -> str:
            return os.pread(output.fileno(), 1 << 20, 0).decode(errors="replace")

        shared_folder.mkdir(parents=True, exist_ok=True)
        with (
            socket.create_server(("", 0), backlog=socket.SOMAXCONN) as listener,
            tempfile.NamedTemporaryFile(dir=shared_folder, prefix=".key-", buffering=0) as key_file,
        ):
            key_file.write(key)
            os.fsync(key_file.fileno())
            arguments = [str(listener.getsockname()[1]), os.path.abspath(key_file.name)]
            horovodrun = _start_horovodrun(placement, environment, arguments, output.fileno())
            stack.callback(_end, horovodrun)
            arrivals = {}
            for connection in _callers(listener, key, horovodrun, placement, read_output):
                stack.enter_context(connection)
                rank, machine = json.loads(connection.recv_bytes())
                arrivals[rank] = connection, machine
                if len(arrivals) == placement.ranks:
                    break
        keepers, machines = zip(*(arrivals[rank] for rank in sorted(arrivals)), strict=True)
        yield Crew(list(keepers), list(machines), read_output)


def _start_horovodrun(
    placement: Placement, environment: Mapping[str, str], arguments: list[str], output: int
) -> subprocess.Popen[bytes]:
    hosts = ",".join(f"{host}:{slots}" for host, slots in placement.slots_by_host().items())
    options = ["--gloo", "--disable-cache", "-np", str(placement.ranks), "-H", hosts]
    if interfaces := environment.get("GLOO_SOCKET_IFNAME"):
        options += ["--network-interface", interfaces.split(",")[0]]
    needed = {name: text for name, text in environment.items() if name.startswith(_NEEDED_TO_START)}
    path = [*absolute_path(), str(Path(__file__).parents[2])]
    python = [sys.executable, "-m"]
    return subprocess.Popen(
        [*python, "horovod.runner.launch", *options, *python, __name__, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env={**needed, "PYTHONPATH": os.pathsep.join(path)},
        cwd="/",  # Horovod pastes its working directory into a shell command, unquoted.
        start_new_session=True,
    )


def _callers(
    listener: socket.socket,
    key: bytes,
    horovodrun: subprocess.Popen[bytes],
    placement: Placement,
    read_output: Callable[[], str],
) -> Iterator[Connection]:
    """Connections from processes that know the key."""
    stop, deadline = active_request(), time.monotonic() + placement.start_timeout
    while horovodrun.poll() is None and time.monotonic() < deadline:
        if stop.forced:
            raise KeyboardInterrupt
        if select.select([listener], [], [], 0.1)[0]:
            with listener.accept()[0] as caller:
                connection = _authenticate(caller, key, deliver_challenge, answer_challenge)
            if connection:
                yield connection
    # What is not indented in Horovod's output is its messages; the rest is its own tracebacks.
    said = [line for line in read_output().splitlines() if line[:1].strip()]
    said = [line for line in dict.fromkeys(said) if not line.startswith("Traceback")]
    raise HarnessError(
        "\n  ".join(
            [
                "Could not start ranks on distributed.hosts. Each host needs ssh without a "
                f"password, and the project, the run's folder and {sys.executable} at the same "
                "paths as here. Horovod's launcher said:",
                *(said[-12:] or ["nothing"]),
            ]
        )
    )


def _authenticate(
    peer: socket.socket, key: bytes, *steps: Callable[[Connection, bytes], None]
) -> Connection | None:
    """Nothing is unpickled until both sides have shown that they hold the key."""
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _HANDSHAKE_SECONDS, 0))
    connection = Connection(os.dup(peer.fileno()))
    try:
        for step in steps:
            step(connection, key)
    except (AuthenticationError, AssertionError, EOFError, OSError):
        connection.close()
        return None
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
    return connection


def _end(horovodrun: subprocess.Popen[bytes]) -> None:
    """It exits when its keepers have. If it is killed, its own children end the ssh sessions."""
    with suppress(subprocess.TimeoutExpired):
        horovodrun.wait(3)
    horovodrun.kill()
    horovodrun.wait()


def _call_back(port: str, key_file: str) -> None:
    """What runs in each slot."""
    host = os.environ["HOROVOD_HOSTNAME"]
    try:
        key = Path(key_file).read_bytes()
    except OSError as error:
        sys.exit(f"{host} cannot read {Path(key_file).parent}: {error.strerror}.")
    with socket.create_connection((os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"], int(port))) as peer:
        launcher = _authenticate(peer, key, answer_challenge, deliver_challenge)
    if launcher is None:
        sys.exit(f"{host} was not accepted by the launcher.")
    launcher.send_bytes(json.dumps([int(os.environ["HOROVOD_RANK"]), host]).encode())
    keep(launcher, interface_named(os.environ["HOROVOD_GLOO_IFACE"]))


if __name__ == "__main__":
    _call_back(*sys.argv[1:])
