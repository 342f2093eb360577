"""Gives a rank its GPU, and tells NCCL how to reach the others.

NCCL refuses two ranks on one GPU. Under `share_gpus`, such ranks pose as separate hosts and talk
over sockets. They compare their GPUs' UUIDs, so nothing changes where each has its own.
"""

import os
import re
import socket
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from harness.collectives import Collectives
from harness.collectives.network import Interface, has_infiniband, named_interface
from harness.collectives.rank_info import RankInfo
from harness.devices import gpu_count, gpu_type
from harness.errors import HarnessError, UsageError
from harness.launch.external import external_launch
from harness.launch.placement import Placement
from harness.launch.waiting import named

_INTERFACE = "NCCL_SOCKET_IFNAME"


def take_device(placement: Placement, rank_info: RankInfo) -> torch.device:
    visible = 0 if placement.device == "cpu" else gpu_count()
    if external_launch():  # It may show each rank other GPUs, so `settle_sharing` is the judge.
        placement = replace(placement, share_gpus=True)
    index = placement.gpu_for(rank_info, visible)
    if index is None:
        return torch.device("cpu")
    device = torch.device(gpu_type(), index)
    try:
        torch.get_device_module(device).set_device(index)
    except RuntimeError as error:  # Counting GPUs does not start CUDA, so it shows no such fault.
        raise HarnessError(
            f"CUDA cannot start on GPU {index}: {str(error).splitlines()[0]}\n"
            f"Check that the GPU is free and that its driver supports CUDA {torch.version.cuda}, "
            "or set resources.device: cpu."
        ) from None
    return device


def choose_nccl_interface(rank_info: RankInfo, interface: Interface) -> None:
    """Loopback on one machine. On several, Gloo's, unless NCCL has been told or knows better."""
    is_left_to_nccl = _is_configured(_INTERFACE) or (has_infiniband() and not named_interface())
    if rank_info.cross_size == 1 or not is_left_to_nccl:
        os.environ[_INTERFACE] = f"={interface.name}"


def settle_sharing(placement: Placement, collectives: Collectives) -> str | None:
    """Finds ranks that have the same GPU, and returns what to tell the user of them.

    NCCL reads its variables when it is first used, which must not have happened yet.
    """
    device = collectives.device
    uuid = str(torch.get_device_module(device).get_device_properties(device).uuid)
    by_gpu = defaultdict(list)
    for rank, gpu in enumerate(collectives.allgather_object((socket.gethostname(), uuid))):
        by_gpu[gpu].append(rank)
    for (host, _), ranks in by_gpu.items():
        if len(ranks) == 1:
            continue
        sharing = f"{named(ranks).capitalize()} share a GPU on {host}"
        if not placement.share_gpus:
            raise UsageError(
                f"{sharing}. Start one rank for each GPU, or set resources.device: cpu. To test "
                "on fewer GPUs than ranks, set resources.share_gpus: true."
            )
        # NCCL refuses two ranks on one GPU of one host, so each poses as a host of its own.
        os.environ["NCCL_HOSTID"] = f"harness-rank-{collectives.rank}"
        os.environ["NCCL_NET"] = "Socket"
        return (
            f"{sharing}, so all ranks talk over sockets, without NVLink or InfiniBand. For speed, "
            "use no more ranks than GPUs."
        )
    return None


def _is_configured(variable: str) -> bool:
    """In the environment, or in one of the files that NCCL reads."""
    users = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for file in users, "/etc/nccl.conf":
        with suppress(OSError):
            if re.search(rf"(?m)^{variable}=", Path(file).read_text(errors="replace")):
                return True
    return variable in os.environ
