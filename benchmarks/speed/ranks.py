"""Runs a contender in processes of its own, forked from this one so that imports are paid once."""

import ctypes
import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Listener

import torch
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

from benchmarks.speed.contenders import CONTENDERS, DROP_IN, HOROVOD
from benchmarks.speed.meter import Reading
from benchmarks.speed.workloads import Case

_CLONE_NEWNET = 0x40000000
_FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Link:
    """How the ranks reach rank 0."""

    address: str = "127.0.0.1"
    interface: str = "lo"
    namespaces: Sequence[str] = ()


LOOPBACK = Link()


@contextmanager
def slow_link(rate: str) -> Iterator[Link]:
    """Two network namespaces, joined by a cable with that rate each way. Needs root."""
    first, second = names = [f"bench{os.getpid()}-{rank}" for rank in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add cable netns {first} type veth peer name cable netns {second}")
    for number, name in enumerate(names, 1):
        commands += [
            f"-n {name} address add 10.213.0.{number}/24 dev cable",
            f"-n {name} link set cable up",
            f"-n {name} link set lo up",
            f"netns exec {name} tc qdisc add dev cable root tbf rate {rate} burst 256kb latency 1s",
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield Link("10.213.0.1", "cable", names)
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


class Entrant:
    """A contender's ranks, warmed up and frozen between turns: Horovod's threads never rest."""

    def __init__(self, name: str, case: Case, link: Link) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with Listener() as referee:
            self._processes = [
                _FORK.Process(target=_be_rank, args=(name, case, link, port, rank, referee.address))
                for rank in range(case.ranks)
            ]
            for process in self._processes:
                process.start()
            self._ranks = [referee.accept() for _ in range(case.ranks)]
        self._collect()

    def take_turn(self) -> Reading:
        """The slowest rank's reading."""
        self._release()
        return max(self._collect(), key=lambda reading: reading.milliseconds)

    def close(self) -> None:
        with suppress(OSError):
            self._release()
        for process in self._processes:
            process.join(60)
            process.kill()

    def _collect(self) -> list[Reading]:
        readings = [rank.recv() for rank in self._ranks]
        self._pids = [reading.pid for reading in readings]
        for pid in self._pids:
            os.kill(pid, signal.SIGSTOP)
        return readings

    def _release(self) -> None:
        for pid in self._pids:
            os.kill(pid, signal.SIGCONT)
        for rank in self._ranks:
            rank.send(None)


def race(names: Sequence[str], case: Case, link: Link = LOOPBACK) -> dict[str, list[Reading]]:
    """Turns are short, so that all contenders meet the same slow spells of the machine."""
    with ExitStack() as stack:
        entrants = {name: stack.enter_context(closing(Entrant(name, case, link))) for name in names}
        rounds = [{name: entrants[name].take_turn() for name in names} for _ in range(case.turns)]
    return {name: [each[name] for each in rounds] for name in names}


def _be_rank(name: str, case: Case, link: Link, port: int, rank: int, referee: str) -> None:
    if link.namespaces:
        with open(f"/run/netns/{link.namespaces[rank]}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
    threads = max(len(os.sched_getaffinity(0)) // 2, 1)  # also for one rank, which is steadier so
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    variables = {
        "OMP_NUM_THREADS": threads,
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": case.ranks,
        "LOCAL_WORLD_SIZE": case.ranks,
        "MASTER_ADDR": link.address,
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": link.interface,
        "NCCL_SOCKET_IFNAME": link.interface,
    }
    if case.device == "cuda" and torch.cuda.device_count() < case.ranks:
        variables["NCCL_HOSTID"] = f"rank{rank}"  # or NCCL refuses to share a GPU
    if name in (HOROVOD, DROP_IN):
        variables |= _as_horovodrun_would(case, link, port, rank)
    os.environ.update({key: str(value) for key, value in variables.items()})
    CONTENDERS[name](case, rank, referee)


def _as_horovodrun_would(case: Case, link: Link, port: int, rank: int) -> dict[str, object]:
    if rank == 0:
        server = RendezvousHTTPServer((link.address, port), RendezvousHandler, False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
    settings = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "SIZE": case.ranks,
        "LOCAL_SIZE": case.ranks,
        "CROSS_RANK": 0,
        "CROSS_SIZE": 1,
        "HOSTNAME": "bench",
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "GLOO_IFACE": link.interface,
        "GLOO_RENDEZVOUS_ADDR": link.address,
        "GLOO_RENDEZVOUS_PORT": port,
    }
    return {f"HOROVOD_{key}": value for key, value in settings.items()}
