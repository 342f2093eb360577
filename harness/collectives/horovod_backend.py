"""Collectives over Horovod: NCCL for tensors on a GPU, Gloo for those on the CPU.

Horovod's own tensor fusion is off, since it would make the order of a sum depend on timing. The
build of `harness install-horovod` wakes on each request. Any other looks for work every 1 ms with
GPUs, and every 2 ms on CPUs, where each cycle takes time from training.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import horovod.torch as hvd
import torch
from horovod.common.exceptions import HorovodInternalError
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer
from torch import Tensor

from harness.collectives.base import BACKEND_TIMEOUT_SECONDS, CollectiveError, Collectives, Pending
from harness.collectives.bfloat16 import Bfloat16Sums
from harness.collectives.heartbeat import Heartbeat
from harness.collectives.network import Rendezvous
from harness.collectives.rank_info import RankInfo
from harness.collectives.torch_backend import start_default_group

# Our build of Horovod sleeps until it has something to send, or for this long.
_IDLE_MILLISECONDS = 200

# Any other build wakes once a cycle and talks to all ranks, even with nothing to send. Beside a
# GPU it has a core to itself; on the CPU each cycle is taken from training.
_GPU_CYCLE_MILLISECONDS, _CPU_CYCLE_MILLISECONDS = 1.0, 2.0

# How many allreduces of one shape may be in flight before the next waits for the oldest.
_NAMES_PER_SHAPE = 16

# Horovod has no bfloat16. Up to this size, twice the bytes cost less than a second message does.
_MOST_WIDENED_BYTES = 1 << 20


class HorovodCollectives(Collectives):
    """Starts Horovod without its launcher, and names each operation as Horovod requires.

    Without a `rendezvous` it uses the Horovod that is running, and leaves torch.distributed alone.
    """

    name = "horovod"

    def __init__(
        self,
        rank_info: RankInfo,
        device: torch.device,
        heartbeat: Heartbeat,
        rendezvous: Rendezvous | None,
        cycle_time: float | None = None,
    ) -> None:
        super().__init__(rank_info, device, heartbeat)
        if cycle_time is None:
            cycle_time = (
                _CPU_CYCLE_MILLISECONDS if device.type == "cpu" else _GPU_CYCLE_MILLISECONDS
            )
            wake_on_request()
        if rendezvous:
            if not hvd.is_initialized():
                _join(rank_info, rendezvous, cycle_time)
            self.group = start_default_group(rank_info, device, heartbeat, rendezvous)
        self._issued: Counter[str] = Counter()
        self._in_flight: dict[str, _HorovodPending] = {}
        self._bfloat16 = Bfloat16Sums(self.size, _exchange_slices, _gather_slices)

    def close(self) -> None:
        """Horovod crashes if it is started twice, so it runs on until its own exit handler."""
        self._bfloat16.close()
        super().close()

    def _allreduce(self, tensor: Tensor) -> Pending:
        if tensor.dtype == torch.bfloat16 and tensor.nbytes > _MOST_WIDENED_BYTES:
            return self._bfloat16.start(tensor.view(-1))

        # Horovod matches operations by name, and skips a round of negotiation for a name that it
        # has seen with the same shape. So each shape has a short cycle of names of its own.
        shape = f"{tensor.device.type}.{tensor.dtype}.{tensor.numel()}"
        name = f"{shape}.{self._issued[shape] % _NAMES_PER_SHAPE}"
        self._issued[shape] += 1
        if earlier := self._in_flight.get(name):
            earlier.wait()

        flat = tensor.view(-1)
        # float32 holds bfloat16 exactly, and the sum is rounded only once.
        wire = flat.float() if flat.dtype == torch.bfloat16 else flat

        def finish() -> None:
            del self._in_flight[name]
            if wire is not flat:
                flat.copy_(wire)

        handle = _HorovodPending(_call(hvd.allreduce_async_, wire, name=name, op=hvd.Sum), finish)
        self._in_flight[name] = handle
        return handle

    def _broadcast(self, data: Tensor, root: int) -> None:
        _result(_call(hvd.broadcast_async_, data, root, name="bytes"))

    @torch.inference_mode(False)  # Horovod's thread could not resize an inference tensor.
    def _allgather(self, data: Tensor) -> Sequence[Tensor]:
        name = "lengths" if len(data) == 8 else "bytes"  # Lengths stay in Horovod's cache.
        gathered = _result(_call(hvd.allgather_async, data, name=f"{data.device.type}.{name}"))
        return gathered.split(len(data))

    @torch.inference_mode(False)
    def _all_to_all(self, data: Tensor, lengths: list[int]) -> Tensor:
        return _exchange_slices(data, [len(data) // self.size] * self.size, "pieces")

    @torch.inference_mode(False)
    def _gather(self, data: Tensor) -> Sequence[Tensor]:
        # Horovod has no gather, but an all-to-all may send everything one way.
        splits = torch.tensor([len(data)] + [0] * (self.size - 1), dtype=torch.int32, device="cpu")
        gathered, _ = _result(_call(hvd.alltoall_async, data, splits, name="bytes"))
        return gathered.split(len(data)) if self.rank == 0 else []


class _HorovodPending(Pending):
    """An allreduce in flight, and what to do once when it is complete."""

    def __init__(self, handle: int, finish: Callable[[], None]) -> None:
        self._handle = handle
        self._finish: Callable[[], None] | None = finish

    def wait(self) -> None:
        if finish := self._finish:
            self._finish = None
            _result(self._handle)
            finish()


def _exchange_slices(data: Tensor, lengths: list[int], name: str = "slices") -> Tensor:
    splits = torch.tensor(lengths, dtype=torch.int32, device="cpu")
    return _result(_call(hvd.alltoall_async, data, splits, name=f"{data.device.type}.{name}"))[0]


def _gather_slices(data: Tensor) -> Tensor:
    return _result(_call(hvd.allgather_async, data, name=f"{data.device.type}.sums"))


def _result(handle: int) -> Any:
    # `synchronize` spins, on a core that Horovod's own threads need to finish the operation.
    started = time.monotonic()
    while not hvd.poll(handle):
        time.sleep(min(max(2e-5, (time.monotonic() - started) / 50), 0.01))
    return _call(hvd.synchronize, handle)


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (HorovodInternalError, ValueError) as error:
        if isinstance(error, ValueError) and hvd.is_initialized():
            raise  # A bad argument. Once a peer is lost, Horovod reports that as ValueError too.
        raise CollectiveError(f"Horovod: {error}") from error


class _RendezvousServer(RendezvousHTTPServer):
    """Horovod's key-value store, with room for all ranks to connect at once."""

    daemon_threads = True
    request_queue_size = 1024


def wake_on_request() -> None:
    """Call before Horovod starts. Our build then has no cycle, and other builds are unchanged."""
    os.environ["HOROVOD_IDLE_TIME"] = str(_IDLE_MILLISECONDS)


def _join(rank_info: RankInfo, rendezvous: Rendezvous, cycle_time: float) -> None:
    port = None
    if rank_info.rank == 0:
        # Horovod's own way to start this server listens on every interface.
        server = _RendezvousServer((rendezvous.interface.address, 0), RendezvousHandler, False)
        threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
        port = server.server_port
    address, port = rendezvous.locate(port)
    settings = {
        "RANK": rank_info.rank,
        "SIZE": rank_info.size,
        "LOCAL_RANK": rank_info.local_rank,
        "LOCAL_SIZE": rank_info.local_size,
        # Horovod connects the ranks that have the same local rank, and waits for this many.
        "CROSS_RANK": rank_info.column_rank,
        "CROSS_SIZE": rank_info.column_size,
        "HOSTNAME": f"machine{rank_info.cross_rank}",
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "GLOO_IFACE": rendezvous.interface.name,
        "GLOO_RENDEZVOUS_ADDR": address,
        "GLOO_RENDEZVOUS_PORT": port,
        "GLOO_TIMEOUT_SECONDS": BACKEND_TIMEOUT_SECONDS,
        "STALL_CHECK_DISABLE": 1,
        "CYCLE_TIME": cycle_time,
        # Our buckets are fused already. Horovod would fuse whichever happen to be ready together,
        # at the price of two copies, and the order of a sum would then depend on timing.
        "FUSION_THRESHOLD": 0,
        "AUTOTUNE": 0,
        # It would make the default stream wait for each sum at once, and other streams never.
        "ENABLE_ASYNC_COMPLETION": 0,
    }
    os.environ.update({f"HOROVOD_{key}": str(value) for key, value in settings.items()})
    os.environ.setdefault("HOROVOD_LOG_LEVEL", "fatal")  # Else each rank logs a peer's death.
    hvd.init()
