"""Turns a process into a rank: its threads, its device, and its connection to the others."""

import os

import torch

from harness.collectives import Collectives, SingleProcess
from harness.collectives.choice import choose_backend
from harness.collectives.network import Rendezvous
from harness.collectives.pulse import Pulse
from harness.collectives.seat import Seat
from harness.launch.placement import Placement


def join(placement: Placement, seat: Seat, pulse: Pulse, rendezvous: Rendezvous) -> Collectives:
    _take_threads(placement.threads_for(seat))
    device = _take_device(placement, seat)
    if seat.size == 1:
        return SingleProcess(device, pulse)

    if device.type == "cuda":
        _configure_nccl(placement, seat, rendezvous)
    backend, notice = choose_backend(placement.backend, on_gpu=device.type == "cuda")
    # Machines can differ, and two back ends would wait for each other until the timeout.
    rendezvous = rendezvous.agreeing_on(f"{backend} on {device.type}")
    collectives: Collectives
    if backend == "horovod":
        from harness.collectives.horovod_backend import HorovodCollectives

        collectives = HorovodCollectives(seat, device, pulse, rendezvous, placement.cycle_time)
    else:
        from harness.collectives.torch_backend import TorchCollectives

        collectives = TorchCollectives(seat, device, pulse, rendezvous)
    collectives.notice = notice
    return collectives


def _take_threads(threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)  # For libraries that the trial loads later.
    torch.set_num_threads(threads)


def _take_device(placement: Placement, seat: Seat) -> torch.device:
    visible = 0 if placement.device == "cpu" else torch.cuda.device_count()
    index = placement.gpu_for(seat, visible)
    if index is None:
        return torch.device("cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _configure_nccl(placement: Placement, seat: Seat, rendezvous: Rendezvous) -> None:
    only_interface = f"={rendezvous.interface.name}"
    if seat.cross_size == 1:
        os.environ["NCCL_SOCKET_IFNAME"] = only_interface
    else:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", only_interface)
    gpus = torch.cuda.device_count() if placement.gpus is None else len(placement.gpus)
    if seat.local_size > gpus:
        # NCCL refuses two ranks on one GPU of one host, so each poses as a host of its own.
        os.environ["NCCL_HOSTID"] = f"harness-rank-{seat.rank}"
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
