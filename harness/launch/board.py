"""The store that stands in for our launcher when another one has started the ranks."""

import functools
import itertools
import os
import socket
import time
from contextlib import suppress
from datetime import timedelta
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import torch.distributed as dist

from harness.collectives.network import Interface, interface_named, interface_towards, loopback
from harness.collectives.rank_info import RankInfo
from harness.collectives.torch_backend import serve_store
from harness.errors import HarnessError
from harness.launch.external import ExternalJob

_launches = itertools.count()


class Board:
    """Text that the ranks of one launch post for each other."""

    def __init__(self, job: ExternalJob, timeout: float) -> None:
        """Returns when all ranks have arrived."""
        self._job = job
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        try:
            store = _connect(job, timeout)
            self._store = dist.PrefixStore(f"harness/{attempt}/{next(_launches)}", store)
            self.post("machine", _machine())
            self.rank_info = RankInfo.among(self.read_all("machine"), job.rank)
        except (OSError, dist.DistError) as error:
            raise HarnessError(
                f"Rank {job.rank} could not meet the {job.size} ranks that {job.launcher} started, "
                f"at {job.host} port {job.port}: {str(error).splitlines()[0]}"
            ) from None

    def interface(self) -> Interface:
        if self.rank_info.cross_size == 1:
            return loopback()
        names = os.environ.get("GLOO_SOCKET_IFNAME") or os.environ.get("HOROVOD_GLOO_IFACE")
        return interface_named(names.split(",")[0]) if names else interface_towards(self._job.host)

    def post(self, topic: str, text: str) -> None:
        self._store.set(f"{topic}/{self._job.rank}", text)

    def read_all(self, topic: str) -> list[str]:
        """Every rank's latest post. Waits for those that have made none."""
        keys = [f"{topic}/{rank}" for rank in range(self._job.size)]
        return [text.decode() for text in self._store.multi_get(keys)]

    def share(self, text: str) -> str:
        """What rank 0 gives."""
        if self._job.rank == 0:
            self._store.set("shared", text)
        return self._store.get("shared").decode()

    def add(self, counter: str, amount: int) -> int:
        return self._store.add(counter, amount)

    def claim(self, key: str, text: str) -> str:
        """Sets `key` unless another rank was first, and returns what it holds."""
        return self._store.compare_set(key, "", text).decode()

    def claimed(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None


@functools.cache  # Rank 0's server lasts as long as its process, and serves later launches too.
def _connect(job: ExternalJob, timeout: float) -> dist.Store:
    patience = timedelta(seconds=timeout)
    if job.launcher == "horovodrun":
        return _connect_through_horovodrun(job, patience)
    if job.rank > 0 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return dist.TCPStore(job.host, job.port, timeout=patience)
    alone = job.host in ("localhost", "127.0.0.1")
    store = serve_store("127.0.0.1" if alone else "0.0.0.0", job.port)
    store.set_timeout(patience)
    return store


def _connect_through_horovodrun(job: ExternalJob, patience: timedelta) -> dist.Store:
    """horovodrun's own store has no atomic operations, so it only tells where rank 0's is."""
    url = f"http://{job.host}:{job.port}/harness/store"
    opener = build_opener(ProxyHandler({}))
    if job.rank == 0:
        address = interface_named(os.environ["HOROVOD_GLOO_IFACE"]).address
        store = serve_store(address)
        store.set_timeout(patience)
        opener.open(Request(url, f"{address}:{store.port}".encode(), method="PUT")).close()
        return store
    deadline = time.monotonic() + patience.total_seconds()
    while time.monotonic() < deadline:
        with suppress(HTTPError), opener.open(url) as response:
            host, _, port = response.read().decode().partition(":")
            return dist.TCPStore(host, int(port), timeout=patience)
        time.sleep(0.05)
    raise TimeoutError("rank 0 has not started")


def _machine() -> str:
    """Equal for ranks that can reach each other over loopback."""
    network = 0
    with suppress(OSError):
        network = os.stat("/proc/self/ns/net").st_ino
    return f"{socket.gethostname()} {network}"
