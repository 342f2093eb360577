"""The key-value store through which ranks talk when the harness has not launched them."""

import functools
import itertools
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterable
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
from harness.launch.failure import StoppedAtRendezvous
from harness.launch.signals import active_request
from harness.launch.waiting import named, wait_until

POLL_INTERVAL = 0.02
_launches = itertools.count()


class RendezvousStore:
    """The keys of one launch. Making it waits until all ranks have arrived."""

    def __init__(self, store: dist.TCPStore, launch: ExternalLaunch, timeout: float) -> None:
        self._launch, self._timeout, self._server = launch, timeout, store
        self._rank, self._ranks, self._shares = launch.rank, range(launch.size), itertools.count()
        self._store = self._attempts = dist.PrefixStore(f"harness/{next(_launches)}", store)
        self.rank_info = RankInfo.among(self._meet(), launch.rank)
        peer = launch.host if self.rank_info.cross_size > 1 else None
        self.rendezvous = Rendezvous(peer, self._share)

    @property
    def port(self) -> int:
        return self._server.port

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
        """Waits for all ranks, so that none goes on to wait inside a back end, deaf to signals."""
        self.post(topic := f"shared/{next(self._shares)}", text)
        self._wait(topic, lambda: self.posted(topic, self._ranks))
        return self.read(topic, [0])[0]

    def _meet(self) -> list[str]:
        """Moves to keys that no earlier attempt has used, and returns each rank's machine.

        torchrun's store outlives a restart, and its nodes count restarts differently. So rank 0
        names the attempt, and a rank believes the name once the roll under it has its own nonce.
        """
        nonce, attempt = uuid.uuid4().hex, None
        if self._rank == 0:
            self._attempts.set("latest", nonce)

        def is_on_the_roll() -> bool:
            nonlocal attempt
            if not self._attempts.check(["latest"]):
                return False
            if (latest := self._attempts.get("latest").decode()) != attempt:
                attempt, self._store = latest, dist.PrefixStore(latest, self._attempts)
                self.post("here", f"{nonce} {_machine()}")
            if self._rank == 0 and self.posted("here", self._ranks):
                self.post("roll", "\n".join(self.read("here", self._ranks)))
            return self.posted("roll", [0]) and nonce in self.read("roll", [0])[0]

        self._wait("here", is_on_the_roll)
        return [line.partition(" ")[2] for line in self.read("roll", [0])[0].splitlines()]

    def _wait(self, topic: str, done: Callable[[], bool]) -> None:
        def missing() -> list[int]:
            ranks = [rank for rank in self._ranks if not self.posted(topic, [rank])]
            return ranks if ranks and 0 not in ranks else [0]

        _wait_for(self._launch, missing, done, self._timeout)


def store_of_launch(launch: ExternalLaunch, timeout: float) -> RendezvousStore:
    try:
        return RendezvousStore(_connect(launch, timeout), launch, timeout)
    except (OSError, dist.DistError) as error:
        if active_request().requested:  # Rank 0 had the signal too, and was quicker to leave.
            raise StoppedAtRendezvous() from None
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
    return RendezvousStore(
        store, ExternalLaunch("the script", rank, size, host, store.port), timeout
    )


@functools.cache  # Rank 0's server lasts as long as its process, and serves later launches too.
def _connect(launch: ExternalLaunch, timeout: float) -> dist.TCPStore:
    if launch.launcher == "horovodrun":
        # Its own store is too simple to watch ranks through, so it only tells where rank 0's is.
        is_local = os.environ.get("HOROVOD_LOCAL_SIZE") == str(launch.size)
        share = functools.partial(_share_through_horovodrun, launch, timeout)
        store = meet_at_store(launch.rank, Rendezvous(None if is_local else launch.host, share))
    elif launch.rank > 0 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        _wait_for(launch, lambda: [0], lambda: _is_listening(launch), timeout)
        store = dist.TCPStore(launch.host, launch.port, timeout=timedelta(seconds=timeout))
    else:
        is_local = launch.host in ("localhost", "127.0.0.1")
        store = serve_store("127.0.0.1" if is_local else "0.0.0.0", launch.port)
    store.set_timeout(timedelta(seconds=timeout))
    return store


def _share_through_horovodrun(launch: ExternalLaunch, timeout: float, text: str) -> str:
    url = f"http://{launch.host}:{launch.port}/harness/store"
    opener = build_opener(ProxyHandler({}))
    if launch.rank == 0:
        opener.open(Request(url, text.encode(), method="PUT")).close()

    def shared() -> str:
        with suppress(HTTPError), opener.open(url) as response:
            return response.read().decode()
        return ""

    _wait_for(launch, lambda: [0], shared, timeout)
    return shared()


def _is_listening(launch: ExternalLaunch) -> bool:
    with suppress(OSError), socket.create_connection((launch.host, launch.port), timeout=2):
        return True
    return False


def _wait_for(
    launch: ExternalLaunch,
    missing: Callable[[], list[int]],
    done: Callable[[], object],
    timeout: float,
) -> None:
    def waiting() -> str:
        return (
            f"Rank {launch.rank} is waiting for {named(missing())} of the {launch.size} that "
            f"{launch.launcher} started, at {launch.host} port {launch.port}"
        )

    try:
        wait_until(done, waiting, timeout)
    except TimeoutError as error:
        raise HarnessError(f"{error} Each of them must run the same command.") from None


def _machine() -> str:
    """Equal for ranks that can reach each other over loopback."""
    network = 0
    with suppress(OSError):
        network = os.stat("/proc/self/ns/net").st_ino
    return f"{socket.gethostname()} {network}"
