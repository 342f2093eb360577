"""The key-value store through which ranks talk when the harness has not launched them."""

import functools
import itertools
import os
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import torch.distributed as dist

from harness.collectives.network import Rendezvous
from harness.collectives.rank_info import RankInfo
from harness.collectives.torch_backend import meet_at_store, serve_store
from harness.errors import HarnessError
from harness.launch.external import ExternalLaunch

POLL_INTERVAL = 0.02
_launches = itertools.count()


class RendezvousStore:
    """The keys of one launch. Making it waits until all ranks have arrived."""

    def __init__(self, store: dist.Store, rank: int, size: int, host: str) -> None:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"harness/{attempt}/{next(_launches)}", store)
        self._rank, self._size, self._shares = rank, size, itertools.count()
        self.post("machine", _machine())
        self.rank_info = RankInfo.among(self.read("machine", range(size)), rank)
        self.rendezvous = Rendezvous(host if self.rank_info.cross_size > 1 else None, self._share)

    def post(self, topic: str, text: str = "") -> None:
        self._store.set(f"{topic}/{self._rank}", text)

    def read(self, topic: str, ranks: Iterable[int]) -> list[str]:
        """The ranks' latest posts. Waits for those that have made none."""
        return [text.decode() for text in self._store.multi_get([f"{topic}/{r}" for r in ranks])]

    def posted(self, topic: str, ranks: Iterable[int], within: float = 0) -> bool:
        """Whether all of `ranks` have posted, or do so within some seconds."""
        keys, deadline = [f"{topic}/{rank}" for rank in ranks], time.monotonic() + within
        # The store's own `wait` would fill the terminal with warnings when it times out.
        while not (found := self._store.check(keys)) and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL)
        return found

    def _share(self, text: str) -> str:
        self.post(topic := f"shared/{next(self._shares)}", text)
        return self.read(topic, [0])[0]


def store_of_launch(launch: ExternalLaunch, timeout: float) -> RendezvousStore:
    try:
        store = _connect(launch, timedelta(seconds=timeout))
        return RendezvousStore(store, launch.rank, launch.size, launch.host)
    except (OSError, dist.DistError) as error:
        raise HarnessError(
            f"Rank {launch.rank} could not meet the {launch.size} ranks that {launch.launcher} "
            f"started, at {launch.host} port {launch.port}: {str(error).splitlines()[0]}"
        ) from None


def store_of_group(timeout: float) -> RendezvousStore:
    """For ranks that have made a default group. Its own store may be a file, which would grow."""
    rank, size, host = dist.get_rank(), dist.get_world_size(), socket.gethostname()
    group: Any = dist.new_group(backend="gloo")  # The default one may need a GPU.

    def gather(text: str) -> list[str]:
        texts = [""] * size
        dist.all_gather_object(texts, text, group)
        return texts

    peer = host if len(set(gather(_machine()))) > 1 else None
    store = meet_at_store(rank, Rendezvous(peer, lambda text: gather(text)[0]))
    store.set_timeout(timedelta(seconds=timeout))
    dist.destroy_process_group(group)
    return RendezvousStore(store, rank, size, host)


@functools.cache  # Rank 0's server lasts as long as its process, and serves later launches too.
def _connect(launch: ExternalLaunch, timeout: timedelta) -> dist.Store:
    if launch.launcher == "horovodrun":
        # Its own store is too simple to watch ranks through, so it only tells where rank 0's is.
        is_local = os.environ.get("HOROVOD_LOCAL_SIZE") == str(launch.size)
        share = functools.partial(_share_through_horovodrun, launch, timeout)
        store = meet_at_store(launch.rank, Rendezvous(None if is_local else launch.host, share))
    elif launch.rank > 0 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.TCPStore(launch.host, launch.port, timeout=timeout)
    else:
        is_local = launch.host in ("localhost", "127.0.0.1")
        store = serve_store("127.0.0.1" if is_local else "0.0.0.0", launch.port)
    store.set_timeout(timeout)
    return store


def _share_through_horovodrun(launch: ExternalLaunch, timeout: timedelta, text: str) -> str:
    url = f"http://{launch.host}:{launch.port}/harness/store"
    opener = build_opener(ProxyHandler({}))
    if launch.rank == 0:
        opener.open(Request(url, text.encode(), method="PUT")).close()
    deadline = time.monotonic() + timeout.total_seconds()
    while time.monotonic() < deadline:
        with suppress(HTTPError), opener.open(url) as response:
            return response.read().decode()
        time.sleep(POLL_INTERVAL)
    raise TimeoutError("rank 0 has not started")


def _machine() -> str:
    """Equal for ranks that can reach each other over loopback."""
    network = 0
    with suppress(OSError):
        network = os.stat("/proc/self/ns/net").st_ino
    return f"{socket.gethostname()} {network}"
