"""A peer's ranks, forked from this process, which has done all the importing."""

import gc
import multiprocessing
import os
import tempfile
import threading
import time
import traceback
from multiprocessing.connection import wait

import horovod.torch as hvd
import psutil
import torch.distributed as dist
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

from benchmarks.contest.cases import CASES
from benchmarks.contest.peers import RANKS, Horovod
from harness.collectives.network import loopback

_FORK = multiprocessing.get_context("fork")
_START_SECONDS = 300
_TICK = 0.05


class Failed(Exception):
    """Its arguments are `error` or `hang`, and what more is known."""


class Ranks:
    """They serve one attempt after another, and are replaced after any error or hang."""

    def __init__(self, peer, patience):
        self._peer, self._patience = peer, patience
        self._processes, self._pipes = [], []

    def train(self, name, frequency, options):
        """Each rank's final weights."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((name, frequency, options))
        try:
            return self._collect()
        except Failed:
            self.close()
            raise

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        gc.freeze()  # Or a rank's first collection would copy all of this process's memory.
        server = RendezvousHTTPServer((loopback().address, 0), RendezvousHandler, False)
        with server, tempfile.TemporaryDirectory() as folder:
            for rank in range(RANKS):
                ours, theirs = _FORK.Pipe()
                arguments = self._peer, rank, server, folder, theirs
                self._processes.append(_FORK.Process(target=_serve, args=arguments, daemon=True))
                self._processes[-1].start()
                self._pipes.append(ours)
                theirs.close()
            for pipe in self._pipes:
                problem = pipe.recv() if pipe.poll(_START_SECONDS) else "it took too long"
                if problem:  # The benchmark's fault, not the peer's: it must not enter the table.
                    raise RuntimeError(f"{self._peer.__name__} did not start: {problem}")

    def _collect(self):
        weights, clocks = {}, self._clocks()
        while len(weights) < RANKS:
            for pipe in wait(self._pipes, _TICK):
                try:
                    message = pipe.recv()
                except (EOFError, ConnectionError):
                    raise Failed("error", "a rank crashed") from None
                if isinstance(message, Exception):  # A fault of the benchmark, not of the peer.
                    raise message
                if isinstance(message, str):
                    raise Failed("error", message)
                if message is not None:
                    weights[pipe] = message
                clocks = self._clocks()
            if min(clock.read() for clock in clocks) > self._patience:
                raise Failed("hang", "")
        return list(weights.values())

    def _clocks(self):
        return [_OwnTime(process.pid) for process in self._processes]


class _OwnTime:
    """Seconds that a process has computed or slept. Waiting for a busy machine does not count."""

    def __init__(self, pid):
        self._process = psutil.Process(pid)
        self._start, self._slept, self._read_at = self._computed(), 0.0, time.monotonic()

    def read(self):
        now = time.monotonic()
        if self._process.status() == psutil.STATUS_SLEEPING:
            self._slept += min(now - self._read_at, _TICK)
        self._read_at = now
        return max(self._slept, self._computed() - self._start)

    def _computed(self):
        return sum(self._process.cpu_times()[:2])


def _serve(peer, rank, server, folder, pipe):
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        _join_horovod(rank, server) if peer is Horovod else _join_torch(rank, folder)
        peer()  # Whatever it imports lazily must not count as a hang.
        pipe.send(None)
        while True:
            name, frequency, options = pipe.recv()
            weights = peer(**options).train(CASES[name], frequency, rank, lambda: pipe.send(None))
            pipe.send([tensor.numpy() for tensor in weights])
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_ours = frame.f_globals["__name__"].startswith("benchmarks.")
        pipe.send(RuntimeError(traceback.format_exc()) if is_ours else repr(error))
        time.sleep(_START_SECONDS)  # Until it is killed: exiting would fail the other rank too.


def _join_torch(rank, folder):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS}
    # The peers want an address, but never use it: they find the group already made.
    unused = {"MASTER_ADDR": loopback().address, "MASTER_PORT": 0}
    os.environ.update({key: str(value) for key, value in (place | unused).items()})
    os.environ["GLOO_SOCKET_IFNAME"] = loopback().name
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    dist.barrier()


def _join_horovod(rank, server):
    if rank == 0:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    settings = {
        "RANK": rank,
        "SIZE": RANKS,
        "LOCAL_RANK": rank,
        "LOCAL_SIZE": RANKS,
        "CROSS_RANK": 0,
        "CROSS_SIZE": 1,
        "HOSTNAME": "localhost",
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "GLOO_IFACE": loopback().name,
        "GLOO_RENDEZVOUS_ADDR": loopback().address,
        "GLOO_RENDEZVOUS_PORT": server.server_port,
        "GLOO_TIMEOUT_SECONDS": _START_SECONDS,
    }
    os.environ.update({f"HOROVOD_{key}": str(value) for key, value in settings.items()})
    hvd.init()
