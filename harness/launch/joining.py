"""Turns a process into a rank: its threads, its device, and its connection to the others."""

import ctypes
import os
import platform
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch

from harness.collectives import Collectives, SingleProcess
from harness.collectives.choice import choose_backend
from harness.collectives.heartbeat import Heartbeat
from harness.collectives.network import Rendezvous
from harness.collectives.rank_info import RankInfo
from harness.collectives.shared_memory import SharedSums
from harness.errors import UsageError
from harness.launch.children import prepare_children
from harness.launch.gpus import choose_nccl_interface, settle_sharing, take_device
from harness.launch.placement import Placement

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CANNOT_SHARE = (
    "distributed.shared_memory has no effect, since the ranks are not all on one machine, in one "
    "container, or the system gives them no memory to share. The back end sums everything."
)


def join(
    placement: Placement,
    rank_info: RankInfo,
    heartbeat: Heartbeat,
    rendezvous: Rendezvous,
    tune: bool = True,
) -> Collectives:
    """Without `tune`, the settings of threads, malloc and NCCL stay as a script has made them."""
    prepare_children()
    device = take_device(placement, rank_info)
    if tune:
        _take_threads(placement.threads_for(rank_info))
        if device.type == "cpu":
            _keep_freed_memory()
        elif rank_info.size > 1:
            choose_nccl_interface(rank_info, rendezvous.interface)
    if rank_info.size == 1:
        return SingleProcess(device, heartbeat)

    backend, notice = choose_backend(placement.backend, on_gpu=device.type == "cuda")
    # Machines can differ, and two back ends would wait for each other until the timeout.
    if (theirs := rendezvous.share(ours := f"{backend} on {device.type}")) != ours:
        raise UsageError(
            f"Rank 0 uses {theirs}, but {socket.gethostname()} would use {ours}. "
            "Set distributed.backend and resources.device to what all machines have."
        )
    with _batch_scheduling() if device.type == "cpu" else nullcontext():
        collectives: Collectives
        if backend == "horovod":
            from harness.collectives.horovod_backend import HorovodCollectives

            collectives = HorovodCollectives(
                rank_info, device, heartbeat, rendezvous, placement.cycle_time
            )
        else:
            from harness.collectives.torch_backend import TorchCollectives

            collectives = TorchCollectives(rank_info, device, heartbeat, rendezvous)
    notices = [notice]
    if tune and device.type != "cpu":
        notices.append(settle_sharing(placement, collectives))
    if placement.wants_shared_memory and rank_info.cross_size == 1:
        collectives.local_sums = SharedSums.connect(collectives)
    if placement.shared_memory and not collectives.local_sums:
        notices.append(_CANNOT_SHARE)
    collectives.notice = " ".join(filter(None, notices)) or None
    return collectives


def _keep_freed_memory() -> None:
    """glibc gives freed tensors back to the kernel, and each batch then faults them in again."""
    if platform.libc_ver()[0] == "glibc" and not any(k.startswith("MALLOC_") for k in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it allows.
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads started inside keep their share of the CPU, but do not preempt others on waking.

    Gloo's socket thread spins until it gets a lock. When training fills the cores, it tends to
    preempt the very thread that holds that lock, and then spins for a whole time slice.
    """
    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    _set_policy(os.SCHED_BATCH)  # Of this thread alone, and inherited.
    try:
        yield
    finally:
        _set_policy(os.SCHED_OTHER)


def _set_policy(policy: int) -> None:
    with suppress(OSError):  # Some sandboxes have one policy only.
        os.sched_setscheduler(0, policy, os.sched_param(0))


def _take_threads(threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)  # For libraries that the trial loads later.
    torch.set_num_threads(threads)
