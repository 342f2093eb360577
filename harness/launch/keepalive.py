"""Finds out that a machine is gone, where the harness has not launched the ranks.

A dead link closes no connection, so a back end would wait for ever. TCP keepalive probes are
answered by the kernel, so a rank that is slow, suspended or holding the GIL never counts as lost.
"""

import json
import math
import os
import socket
from contextlib import suppress
from multiprocessing.connection import wait

import psutil

from harness.errors import UsageError
from harness.launch.store import RendezvousStore


class Keepalive:
    """Rank 0 keeps an idle connection to each other rank. Theirs is the one to the store."""

    def __init__(self, store: RendezvousStore, timeout: float) -> None:
        self._store, self._timeout = store, timeout
        self._sockets: dict[int, socket.socket] = {}
        self._machines: dict[int, str] = {}
        self._unconnected: list[int] = []
        self.lost: dict[int, str] = {}
        """On rank 0: the machine of each rank that can no longer be reached."""

    def open(self) -> None:
        rank_info = self._store.rank_info
        if rank_info.cross_size == 1:
            return
        if rank_info.rank == 0:
            self._unconnected = list(range(1, rank_info.size))
            return
        for each in psutil.Process().net_connections("tcp"):  # torch has no option for this.
            if each.raddr and each.raddr.port == self._store.port:
                with suppress(OSError), _borrowed(each.fd) as connection:
                    self._keep_probing(connection)
        # With no interface, the rank is failing and says why. With no port, the timeout remains.
        with suppress(UsageError, OSError):
            # It never accepts: the kernel completes the connection, and resets it at our exit.
            listener = socket.create_server((self._store.rendezvous.interface.address, 0))
            self._sockets[rank_info.rank] = listener
            self._store.post("keepalive", json.dumps(listener.getsockname()))

    def check(self) -> None:
        """On rank 0: brings `lost` up to date."""
        for rank in [each for each in self._unconnected if self._store.posted("keepalive", [each])]:
            self._unconnected.remove(rank)
            self._machines[rank], port = json.loads(self._store.read("keepalive", [rank])[0])
            line = self._sockets[rank] = socket.socket()
            self._keep_probing(line)
            line.setblocking(False)
            line.connect_ex((self._machines[rank], port))
        broken = set(wait(list(self._sockets.values()), 0))  # Nothing is ever sent.
        self.lost = {r: self._machines[r] for r, line in self._sockets.items() if line in broken}

    def close(self) -> None:
        for each in self._sockets.values():
            each.close()

    def _keep_probing(self, connection: socket.socket) -> None:
        interval = math.ceil(self._timeout / 4)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(self._timeout * 1e3))


def _borrowed(descriptor: int) -> socket.socket:
    """Another's socket, left in the mode that it has.

    After `socket.setdefaulttimeout`, Python makes any socket non-blocking unless told that it is.
    """
    kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
    return socket.socket(type=kind, fileno=os.dup(descriptor))
