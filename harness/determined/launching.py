"""Gives a script what Determined's launchers would, or else a process of its own."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

import harness
from harness.collectives import Collectives
from harness.determined import cluster, workers
from harness.determined.entrypoint import Command
from harness.determined.imports import STAND_IN
from harness.determined.master import Master
from harness.errors import HarnessError
from harness.job import Interrupted
from harness.system import temporary_environment
from harness.torch_internals import diverted

_POLL_SECONDS = 0.2


@contextmanager
def as_under_torchrun(ranks: Collectives, address: str) -> Iterator[None]:
    """With torchrun's variables, and a default group even for one rank."""
    variables = {
        "RANK": ranks.rank,
        "LOCAL_RANK": ranks.local_rank,
        "GROUP_RANK": ranks.cross_rank,
        "WORLD_SIZE": ranks.size,
        "LOCAL_WORLD_SIZE": ranks.local_size,
        "GROUP_WORLD_SIZE": ranks.cross_size,
        "USE_TORCH_DISTRIBUTED": True,
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", address),
        "MASTER_PORT": os.environ.get("MASTER_PORT", 0),
    }
    with ExitStack() as stack:
        stack.enter_context(temporary_environment({k: str(v) for k, v in variables.items()}))
        if not dist.is_initialized():
            stack.enter_context(_group_of_one(ranks.device.type))
        yield


@contextmanager
def _group_of_one(device: str) -> Iterator[None]:
    """As on several ranks, a script's own call to start or end the default group does nothing."""
    own = dist.get_default_backend_for_device(device)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    backend = own if device == "cpu" else f"cpu:gloo,{device}:{own}"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    def end(original: Callable[..., None], group: Any = None) -> None:
        if group not in (None, dist.group.WORLD):
            original(group)

    try:
        with (
            diverted(dist.init_process_group, lambda *args, **options: None),
            diverted(dist.destroy_process_group, end),
        ):
            yield
    finally:
        dist.destroy_process_group()


@contextmanager
def keeping_horovod(ranks: Collectives) -> Iterator[None]:
    """Makes a script's `hvd.shutdown()` do nothing, since the ranks still need Horovod."""
    if ranks.name != "horovod":
        yield
        return
    hvd: Any = sys.modules["horovod.torch"]
    shutdown, hvd.shutdown = hvd.shutdown, lambda: None
    try:
        yield
    finally:
        hvd.shutdown = shutdown


@contextmanager
def relaying_signals(master: Master, ranks: Collectives) -> Iterator[None]:
    """A script that never asks whether to stop gets SIGTERM, and ends unless it handles that."""
    has_ended = threading.Event()

    def can_end() -> bool:
        return not (master.is_connected or master.is_superseded)  # A library may have called.

    def relay() -> None:
        while not has_ended.wait(_POLL_SECONDS):
            if ranks.heartbeat.stop_requested and can_end():
                master.interrupt()
                return os.kill(os.getpid(), signal.SIGTERM)

    def end(*_: object) -> None:
        if not can_end():
            return ranks.heartbeat.request_stop()
        if ranks.size > 1 and not master.serves_workers:  # The others may be in any collective.
            raise HarnessError("A signal has ended the script, which takes no checkpoints.")
        master.interrupt()
        raise Interrupted

    before = signal.signal(signal.SIGTERM, end)
    threading.Thread(target=relay, daemon=True).start()
    try:
        with suppress(Interrupted):
            yield
    finally:
        has_ended.set()
        signal.signal(signal.SIGTERM, before)


def run_once(command: Command, master: Master, ranks: Collectives) -> None:
    """Run the script in a child of rank 0, where it can start process groups of its own."""
    master.serves_workers = True
    if ranks.rank:
        return
    paths = [STAND_IN, str(Path(harness.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    with workers.serving(master, cluster_info=cluster.get_cluster_info) as address:
        variables = {workers.ADDRESS: address, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        words = [sys.executable, "-u", *["-m"] * command.is_module, *command.argv]
        with subprocess.Popen(words, env=os.environ | command.variables | variables) as script:
            try:
                script.wait()
            finally:
                script.terminate()
    if script.returncode:
        raise HarnessError(
            f"{command.argv[0]} exited with {script.returncode}. Its output says why."
        )
