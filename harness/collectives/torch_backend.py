"""Collectives over torch.distributed: NCCL for tensors on a GPU, Gloo for those on the CPU."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from harness.collectives.base import BACKEND_TIMEOUT_SECONDS, CollectiveError, Collectives, Pending
from harness.collectives.heartbeat import Heartbeat
from harness.collectives.network import Rendezvous
from harness.collectives.rank_info import RankInfo

_TIMEOUT = timedelta(seconds=BACKEND_TIMEOUT_SECONDS)


class TorchCollectives(Collectives):
    """Calls the process group itself: the functions in `dist` check more than they send."""

    name = "torch"

    def __init__(
        self,
        rank_info: RankInfo,
        device: torch.device,
        heartbeat: Heartbeat,
        rendezvous: Rendezvous,
    ) -> None:
        super().__init__(rank_info, device, heartbeat)
        os.environ["GLOO_SOCKET_IFNAME"] = rendezvous.interface.name
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=_meet(rank_info, rendezvous),
            rank=rank_info.rank,
            world_size=rank_info.size,
            timeout=_TIMEOUT,
        )
        assert dist.group.WORLD is not None
        self._group: dist.ProcessGroup = dist.group.WORLD
        self._sum = dist.AllreduceOptions()

    def close(self) -> None:
        dist.destroy_process_group()

    def _allreduce(self, tensor: Tensor) -> Pending:
        return _Work(self._group.allreduce([tensor], self._sum))

    def _broadcast(self, data: Tensor, root: int) -> None:
        _Work(self._group.broadcast(data, root)).wait()

    def _allgather(self, data: Tensor) -> list[Tensor]:
        rows = [torch.empty_like(data) for _ in range(self.size)]
        _Work(self._group.allgather(rows, data)).wait()
        return rows

    def _gather(self, data: Tensor) -> list[Tensor]:
        rows = [torch.empty_like(data) for _ in range(self.size if self.rank == 0 else 0)]
        options = dist.GatherOptions()
        options.rootRank = 0
        _Work(self._group.gather([rows] if rows else [], [data], options)).wait()
        return rows


class _Work:
    def __init__(self, work: dist.Work) -> None:
        self._work = work

    def wait(self) -> None:
        try:
            self._work.wait()  # With NCCL this orders the streams, and the host goes on.
        except RuntimeError as error:
            raise CollectiveError(f"torch.distributed: {error}") from error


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


def _meet(rank_info: RankInfo, rendezvous: Rendezvous) -> dist.Store:
    if rank_info.rank > 0:
        return dist.TCPStore(*rendezvous.locate(None), timeout=_TIMEOUT)
    store = serve_store(rendezvous.interface.address)
    rendezvous.locate(store.port)
    return store
