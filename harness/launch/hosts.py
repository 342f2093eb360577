"""Starts a monitor over ssh for each slot of `distributed.hosts`.

The launcher talks to each through ssh's stdin and stdout, so from there on the launch is the same
as on one machine. When either end is lost, the other finds its input closed.
"""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv4Interface
from pathlib import Path

from harness.collectives.network import is_this_machine, own_addresses
from harness.errors import HarnessError
from harness.launch.monitor import monitor_rank
from harness.launch.placement import Placement
from harness.launch.processes import ConnectedProcess, connect_to_launcher, python_command
from harness.launch.supervisor import WorkerGroup
from harness.launch.waiting import named, wait_until

_SSH_OPTIONS = ("BatchMode=yes", "StrictHostKeyChecking=accept-new", "ServerAliveInterval=30")
# Any user can read a command line, so it carries only what Python needs to start. The rest of the
# environment reaches the ranks with their assignments.
_NEEDED_TO_START = ("LD_", "PYTHON")
# A monitor's first output, after whatever the login shell has printed.
_GREETING = re.compile(rb"harness monitor at ([ ./0-9]*)\n")


@contextmanager
def remote_group(
    placement: Placement, environment: Mapping[str, str], shared_folder: Path
) -> Iterator[WorkerGroup]:
    needed = [f"{k}={v}" for k, v in environment.items() if k.startswith(_NEEDED_TO_START)]
    command = ["env", *needed, *python_command(_serve, os.path.abspath(shared_folder))]
    ssh = [
        "env",
        "ssh",
        "-T",
        *(f"-o{option}" for option in _SSH_OPTIONS),
    ]  # env names it if absent.
    hosts = [host for host, slots in placement.slots_by_host().items() for _ in range(slots)]
    with ExitStack() as stack:
        sessions = []
        for host in hosts:
            start = command if is_this_machine(host) else [*ssh, host, shlex.join(command)]
            sessions.append(ConnectedProcess(start, environment))
            stack.callback(_end, sessions[-1])
        addresses = dict(zip(hosts, _greetings(sessions, hosts, placement), strict=True))
        remote_first = [addresses[host] for host in sorted(addresses, key=is_this_machine)]
        peer = common_address(remote_first) if len(addresses) > 1 else None
        yield WorkerGroup([each.connection for each in sessions], sessions, hosts, peer)


def common_address(machines: list[list[IPv4Interface]]) -> str:
    """The first machine's first address on a subnet that all are on, or else its very first.

    An address that another machine has too, as with Docker's bridge, joins no machines.
    """
    first, *others = machines
    for ours in first:
        if all(any(x.network == ours.network and x != ours for x in each) for each in others):
            return str(ours.ip)
    return str(first[0].ip)


def _greetings(
    sessions: list[ConnectedProcess], hosts: list[str], placement: Placement
) -> list[list[IPv4Interface]]:
    """Waits until every monitor runs, and returns the addresses of each one's machine."""
    output = [b""] * len(sessions)
    greetings: dict[int, list[IPv4Interface]] = {}

    def silent() -> list[int]:
        return [rank for rank in range(len(sessions)) if rank not in greetings]

    def all_have_greeted() -> bool:
        for rank in silent():
            if sessions[rank].connection.poll():
                if not (data := os.read(sessions[rank].connection.fileno(), 1 << 16)):
                    raise _cannot_start(hosts[rank], sessions[rank])
                output[rank] += data
            if found := _GREETING.search(output[rank]):
                greetings[rank] = list(map(IPv4Interface, found[1].decode().split()))
        return not silent()

    def waiting() -> str:
        names = ", ".join(dict.fromkeys(hosts[rank] for rank in silent()))
        return f"The run is waiting for {named(silent())} to start on {names}"

    try:
        wait_until(all_have_greeted, waiting, placement.start_timeout)
    except TimeoutError:
        raise _cannot_start(hosts[silent()[0]], sessions[silent()[0]]) from None
    return [greetings[rank] for rank in range(len(sessions))]


def _cannot_start(host: str, session: ConnectedProcess) -> HarnessError:
    _end(session)  # Its last errors may still be on their way.
    advice = (
        "Could not start ranks on distributed.hosts. Each host needs ssh without a password, and "
        f"the project, the run's folder and {sys.executable} at the same paths as here. "
        f"Starting one on {host} gave:"
    )
    return HarnessError("\n  ".join([advice, *(session.errors() or ["no answer"])]))


def _end(session: ConnectedProcess) -> None:
    session.connection.close()
    with suppress(subprocess.TimeoutExpired):
        session.process.wait(1)
    session.process.kill()
    session.process.wait()


def _serve(shared_folder: str) -> None:
    """What runs in each slot."""
    if not os.path.isdir(shared_folder):
        sys.exit(f"This machine has no folder {shared_folder}.")
    orders, reports = connect_to_launcher()
    reached_at = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    addresses = own_addresses(first=reached_at)
    os.write(reports.fileno(), f"harness monitor at {' '.join(map(str, addresses))}\n".encode())
    monitor_rank(orders, reports)
