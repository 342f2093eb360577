"""Starts a monitor over ssh for each slot of `distributed.hosts` that is on another machine.

The launcher talks to each through ssh's stdin and stdout, so from there on the launch is the same
as on one machine. When either end is lost, the other finds its input closed.

Ranks meet on a subnet in which every host has an address of its own, by preference the one that ssh
came in on. With no such subnet, they use their routes to the first remote host. Ranks behind a dead
link end when their sshd gives up; after a restart they can write no checkpoint or metric.

Only the variables that start with `LD_` or `PYTHON` appear on ssh's command line.
"""

import math
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv4Interface
from pathlib import Path

from harness.collectives.network import is_this_machine, own_addresses
from harness.launch.failure import HostLost
from harness.launch.fork_server import request_monitors
from harness.launch.monitor import monitor_rank
from harness.launch.placement import Placement
from harness.launch.processes import ConnectedProcess, connect_to_launcher, python_command
from harness.launch.supervisor import WorkerGroup
from harness.launch.waiting import SILENCE, named, wait_until

# Any user can read a command line, so it carries only what Python needs to start. The rest of the
# environment reaches the ranks with their assignments.
_NEEDED_TO_START = ("LD_", "PYTHON")
# A monitor's first output, after whatever the login shell has printed.
_GREETING = re.compile(rb"harness monitor at ([ ./0-9]*)\n")


@contextmanager
def remote_group(
    placement: Placement,
    environment: Mapping[str, str],
    shared_folder: Path,
    preload: Sequence[str],
) -> Iterator[WorkerGroup]:
    hosts = placement.host_by_rank()
    here = set(filter(is_this_machine, placement.slots_by_host()))
    with ExitStack() as stack:
        sessions: dict[int, ConnectedProcess] = {}
        monitors, starters = [], []
        for rank, host in enumerate(hosts):
            if host in here:
                starter, [monitor] = request_monitors(1, environment, preload)
                stack.callback(monitor.close)
            else:
                starter = sessions[rank] = _log_in(host, placement, environment, shared_folder)
                monitor = starter.connection
                stack.callback(_end, starter)
            monitors.append(monitor)
            starters.append(starter)
        greetings = _greetings(sessions, hosts, placement)
        addresses = list({hosts[rank]: greetings[rank] for rank in sessions}.values())
        if here:
            addresses.append(own_addresses(first=()))
        peer = common_address(addresses) if len(addresses) > 1 else None
        yield WorkerGroup(monitors, starters, hosts, peer)


def can_start_ranks(
    host: str, placement: Placement, environment: Mapping[str, str], shared_folder: Path
) -> bool:
    """Starts a monitor there, and ends it before it has a rank."""
    if is_this_machine(host):
        return True
    session = _log_in(host, placement, environment, shared_folder)
    output, deadline = b"", time.monotonic() + placement.host_timeout + SILENCE
    try:
        while session.connection.poll(max(deadline - time.monotonic(), 0)):
            output += (data := os.read(session.connection.fileno(), 1 << 16))
            if not data or _GREETING.search(output):
                return bool(data)
        return False
    finally:
        _end(session)


def _log_in(
    host: str, placement: Placement, environment: Mapping[str, str], shared_folder: Path
) -> ConnectedProcess:
    options = {
        "BatchMode": "yes",
        "StrictHostKeyChecking": "accept-new",
        "ConnectTimeout": math.ceil(placement.host_timeout),
        "ServerAliveInterval": math.ceil(placement.host_timeout / 4),  # It gives up at the fourth.
    }
    ssh = ["ssh", "-T", *(f"-o{name}={value}" for name, value in options.items()), host]
    needed = [f"{k}={v}" for k, v in environment.items() if k.startswith(_NEEDED_TO_START)]
    command = ["env", *needed, *python_command(_serve, os.path.abspath(shared_folder))]
    # If there is no ssh, env says so.
    return ConnectedProcess(["env", *ssh, shlex.join(command)], environment)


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
    sessions: Mapping[int, ConnectedProcess], hosts: list[str], placement: Placement
) -> dict[int, list[IPv4Interface]]:
    """Waits until every monitor runs, and returns the addresses of each rank's machine."""
    output = dict.fromkeys(sessions, b"")
    greetings: dict[int, list[IPv4Interface]] = {}

    def silent() -> list[int]:
        return [rank for rank in sessions if rank not in greetings]

    def all_have_greeted() -> bool:
        for rank in silent():
            if sessions[rank].connection.poll():
                if not (data := os.read(sessions[rank].connection.fileno(), 1 << 16)):
                    raise _cannot_start(rank, hosts[rank], sessions[rank])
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
        rank = silent()[0]
        raise _cannot_start(rank, hosts[rank], sessions[rank]) from None
    return greetings


def _cannot_start(rank: int, host: str, session: ConnectedProcess) -> HostLost:
    _end(session)  # Its last errors may still be on their way.
    advice = (
        "Could not start ranks on distributed.hosts. Each host needs ssh without a password, and "
        f"the project, the run's folder and {sys.executable} at the same paths as here. "
        f"Starting one on {host} gave:"
    )
    return HostLost("\n  ".join([advice, *(session.errors() or ["no answer"])]), rank)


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
