"""Collectives over torch.distributed: NCCL for tensors on a GPU, Gloo for those on the CPU."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.collectives.base import BACKEND_TIMEOUT_SECONDS, CollectiveError, Collectives, Pending
from harness.collectives.default_group import DefaultGroup
from harness.collectives.group import TrialGroup
from harness.collectives.heartbeat import Heartbeat
from harness.collectives.network import Rendezvous
from harness.collectives.rank_info import RankInfo
from harness.errors import UsageError

_TIMEOUT = timedelta(seconds=BACKEND_TIMEOUT_SECONDS)


class TorchCollectives(Collectives):
    """Uses the default process group, or a second one where a script has made the default.

    It calls the group's methods, because the checks in `dist`'s functions cost more than a message.
    """

    name = "torch"

    def __init__(
        self,
        rank_info: RankInfo,
        device: torch.device,
        heartbeat: Heartbeat,
        rendezvous: Rendezvous,
    ) -> None:
        super().__init__(rank_info, device, heartbeat)
        if (has_group := dist.is_initialized()) and dist.get_world_size() != self.size:
            raise UsageError(
                f"The script's torch.distributed group has {dist.get_world_size()} ranks, but "
                f"{self.size} were started. Remove its call of `init_process_group`."
            )
        self._own = dist.new_group(backend=_backend_for(device)) if has_group else None
        self.group = start_default_group(rank_info, device, heartbeat, rendezvous)
        self._group: Any = self._own or dist.group.WORLD
        self._sum = dist.AllreduceOptions()

    def close(self) -> None:
        super().close()
        if self._own and dist.is_initialized():  # A script may have destroyed all groups already.
            dist.destroy_process_group(self._own)

    def _allreduce(self, tensor: Tensor) -> Pending:
        return _TorchPending(self._group.allreduce([tensor], self._sum))

    def _broadcast(self, data: Tensor, root: int) -> None:
        _TorchPending(self._group.broadcast(data, root)).wait()

    def _allgather(self, data: Tensor) -> list[Tensor]:
        rows = [torch.empty_like(data) for _ in range(self.size)]
        _TorchPending(self._group.allgather(rows, data)).wait()
        return rows

    def _all_to_all(self, data: Tensor, lengths: list[int]) -> Tensor:
        received, sent = data.new_empty(sum(lengths)), [len(data) // self.size] * self.size
        options = dist.AllToAllOptions()
        _TorchPending(self._group.alltoall_base(received, data, lengths, sent, options)).wait()
        return received

    def _gather(self, data: Tensor) -> list[Tensor]:
        rows = [torch.empty_like(data) for _ in range(self.size if self.rank == 0 else 0)]
        options = dist.GatherOptions()
        options.rootRank = 0
        _TorchPending(self._group.gather([rows] if rows else [], [data], options)).wait()
        return rows


class _TorchPending(Pending):
    """An operation in flight, whose failure becomes a `CollectiveError`."""

    def __init__(self, work: dist.Work) -> None:
        self._work = work

    def wait(self) -> None:
        try:
            self._work.wait()  # With NCCL this orders the streams, and the host goes on.
        except RuntimeError as error:
            raise CollectiveError(f"torch.distributed: {error}") from error


def start_default_group(
    rank_info: RankInfo, device: torch.device, heartbeat: Heartbeat, rendezvous: Rendezvous
) -> TrialGroup:
    """Or adopt a script's. NCCL starts lazily, so a group that nobody uses takes no GPU memory."""
    rank, size = rank_info.rank, rank_info.size
    store = meet_at_store(rank, rendezvous)
    if is_ours := not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = rendezvous.interface.name
        dist.init_process_group(
            _backend_for(device), store=store, rank=rank, world_size=size, timeout=_TIMEOUT
        )
    if dist.get_world_size() != size:  # A script has given each rank a group to itself.
        return TrialGroup()
    return DefaultGroup(rank_info, heartbeat, store, is_ours)


def _backend_for(device: torch.device) -> str:
    if device.type == "cpu":
        return "gloo"
    return f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"


def serve_store(address: str, port: int = 0) -> dist.TCPStore:
    """A store that listens on `address` alone. Left to itself, it listens on every interface."""
    listener = socket.create_server((address, port), backlog=socket.SOMAXCONN)
    return dist.TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        timeout=_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,  # whose server cannot take over a socket in older versions of torch
    )


def meet_at_store(rank: int, rendezvous: Rendezvous) -> dist.TCPStore:
    """A new store, which rank 0 serves and the others connect to."""
    if rank > 0:
        return dist.TCPStore(*rendezvous.locate(None), timeout=_TIMEOUT)
    store = serve_store(rendezvous.interface.address)
    rendezvous.locate(store.port)
    return store
