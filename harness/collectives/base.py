"""The interface, built from the few primitives that each back end supplies."""

import io
import pickle
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor

from harness.collectives.group import TrialGroup
from harness.collectives.heartbeat import Heartbeat
from harness.collectives.rank_info import RankInfo
from harness.devices import gpu_type
from harness.errors import HarnessError

T = TypeVar("T")

# Horovod counts elements in 32 bits, so data travels in messages of at most this size.
MAX_MESSAGE_BYTES = 1 << 30

# Back ends would give up on a rank that is slow but alive. The launcher tells that from a hang,
# so their own limit is as long as Gloo can count in 32 bits of milliseconds.
BACKEND_TIMEOUT_SECONDS = 24 * 24 * 3600


class CollectiveError(HarnessError):
    """The back end failed, usually because of something that happened on another rank."""


class Pending:
    """An operation that has been started. This base is one that needed no communication."""

    def wait(self) -> None:
        """Returns when the result can be used. May be called again."""


class _AllPending(Pending):
    """An operation that was started in pieces."""

    def __init__(self, pieces: list[Pending]) -> None:
        self._pieces = pieces

    def wait(self) -> None:
        for piece in self._pieces:
            piece.wait()


class LocalSums(Protocol):
    """Sums CPU tensors in the back end's place, when it is waited for or told to `finish`."""

    def allreduce(self, tensor: Tensor) -> Pending: ...

    def finish(self) -> None: ...

    def close(self) -> None: ...


class Collectives(ABC):
    """Operations among all ranks, which must call them in the same order.

    Tensors may be on `device` or on the CPU. Those on the CPU never wait for the GPU.
    """

    name: ClassVar[str]

    def __init__(self, rank_info: RankInfo, device: torch.device, heartbeat: Heartbeat) -> None:
        self.rank, self.size = rank_info.rank, rank_info.size
        self.local_rank, self.local_size = rank_info.local_rank, rank_info.local_size
        self.cross_rank, self.cross_size = rank_info.cross_rank, rank_info.cross_size
        self.device = device
        self.heartbeat = heartbeat
        self.group = TrialGroup()
        """What torch.distributed shows to the trial's own code."""
        self.local_sums: LocalSums | None = None
        self.bytes_reduced = 0
        self.notice: str | None = None
        """Why `auto` passed over an installed Horovod, for the user to read."""

    def allreduce_async(self, tensor: Tensor) -> Pending:
        """Starts to sum a contiguous tensor in place. All ranks get the same bits, in every run."""
        if not tensor.is_contiguous():
            raise ValueError("allreduce works in place, so it needs a contiguous tensor")
        if self.size == 1 or tensor.numel() == 0:
            return Pending()
        tensor = tensor.detach()
        if tensor.is_complex():  # Neither Horovod nor NCCL has such a type.
            tensor = torch.view_as_real(tensor)
        self.heartbeat.record("allreduce", tensor.dtype, tensor.numel())
        self.bytes_reduced += tensor.nbytes
        if self.local_sums and tensor.is_cpu:
            return self.local_sums.allreduce(tensor)
        if tensor.nbytes <= MAX_MESSAGE_BYTES:
            return self._allreduce(tensor)
        pieces = tensor.view(-1).split(MAX_MESSAGE_BYTES // tensor.itemsize)
        return _AllPending([self._allreduce(piece) for piece in pieces])

    def allreduce(self, tensor: Tensor) -> None:
        self.allreduce_async(tensor).wait()

    def broadcast(self, tensor: Tensor, root: int = 0) -> None:
        """Overwrites a tensor of any dtype and layout with `root`'s."""
        if self.size == 1:
            return
        if tensor.layout != torch.strided:
            received = self.broadcast_object(tensor.detach().cpu(), root)
            with torch.no_grad():
                tensor.copy_(received.to(tensor.device))
            return
        target = _without_repeats(tensor.detach())
        dense = target.contiguous()
        self._broadcast_bytes(as_bytes(dense), root)
        if dense is not target and self.rank != root:
            target.copy_(dense)

    def allgather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor, by rank and outside autograd. First dimensions may differ."""
        tensor = tensor.detach()
        if self.size == 1:
            return [tensor.clone()]
        parts = self._collect(as_bytes(tensor.contiguous()), everywhere=True)
        if tensor.ndim == 0:
            return [part.view(tensor.dtype).reshape(()) for part in parts]
        if 0 in tensor.shape[1:]:  # Rows of no bytes cannot be counted from what arrived.
            return [tensor.new_empty(shape) for shape in self.allgather_object(tensor.shape)]
        return [part.view(tensor.dtype).reshape(-1, *tensor.shape[1:]) for part in parts]

    def all_to_all(self, slices: Tensor, counts: Sequence[int]) -> Tensor:
        """Rank r gets the rows `slices[r]` of every rank, in their order. Each has `counts` rows.

        `slices` is contiguous, and its rows have one length on all ranks.
        """
        if self.size == 1:
            return slices[0].clone()
        self._finish_local_sums()
        row_bytes = slices.shape[-1] * slices.itemsize
        self.heartbeat.record("all_to_all", slices.dtype, slices.shape[-1])
        self.bytes_reduced += slices.nbytes
        received = self._all_to_all(as_bytes(slices), [count * row_bytes for count in counts])
        return received.view(slices.dtype).view(-1, slices.shape[-1])

    def allgather_object(self, obj: T) -> list[T]:
        if self.size == 1:
            return [obj]
        return [_unpickled(part) for part in self._collect(_pickled(obj), everywhere=True)]

    def gather_object(self, obj: T) -> list[T] | None:
        """Every rank's object on rank 0, and None elsewhere."""
        if self.size == 1:
            return [obj]
        parts = self._collect(_pickled(obj), everywhere=False)
        return [_unpickled(part) for part in parts] if self.rank == 0 else None

    def broadcast_object(self, obj: T, root: int = 0) -> T:
        if self.size == 1:
            return obj
        data = _pickled(obj if self.rank == root else None)
        length = torch.tensor([len(data)], device="cpu")
        self._broadcast_bytes(as_bytes(length), root)
        if self.rank != root:
            data = data.new_empty(int(length))
        self._broadcast_bytes(data, root)
        return obj if self.rank == root else _unpickled(data)

    def barrier(self) -> None:
        if self.size > 1:
            self.heartbeat.record("barrier")
            self._finish_local_sums()
            self._allreduce(torch.zeros(1, dtype=torch.int32, device="cpu")).wait()

    def close(self) -> None:
        """Leaves the group. All ranks call it, once they have finished."""
        if self.local_sums:
            self.local_sums.close()
            self.local_sums = None
        self.group.close()

    def _finish_local_sums(self) -> None:
        """Before the back end blocks, since another rank may be waiting for one of them."""
        if self.local_sums:
            self.local_sums.finish()

    def _broadcast_bytes(self, data: Tensor, root: int) -> None:
        self._finish_local_sums()
        for start in range(0, len(data), MAX_MESSAGE_BYTES):
            piece = data[start : start + MAX_MESSAGE_BYTES]
            self.heartbeat.record("broadcast", piece.dtype, len(piece))
            self._broadcast(piece, root)

    def _collect(self, data: Tensor, *, everywhere: bool) -> list[Tensor]:
        """Every rank's bytes, however many each has: on all ranks, or on rank 0 alone."""
        self._finish_local_sums()
        length = as_bytes(torch.tensor([len(data)], device="cpu"))
        self.heartbeat.record("allgather", length.dtype, len(length))
        lengths = [int(row.view(torch.int64)) for row in self._allgather(length)]
        parts = [data.new_empty(n) for n in lengths] if everywhere or self.rank == 0 else []

        longest, step = max(lengths), MAX_MESSAGE_BYTES // self.size
        for start in range(0, longest, step):
            width = min(step, longest - start)
            piece = data[start : start + width]
            if len(piece) < width:
                piece = torch.cat([piece, piece.new_zeros(width - len(piece))])
            self.heartbeat.record("allgather" if everywhere else "gather", piece.dtype, width)
            rows = self._allgather(piece) if everywhere else self._gather(piece)
            for part, row in zip(parts, rows, strict=True):
                target = part[start : start + width]
                target.copy_(row[: len(target)])
        return parts

    @abstractmethod
    def _allreduce(self, tensor: Tensor) -> Pending: ...

    @abstractmethod
    def _broadcast(self, data: Tensor, root: int) -> None: ...

    @abstractmethod
    def _allgather(self, data: Tensor) -> Sequence[Tensor]:
        """One row of bytes per rank. All ranks give the same number of bytes."""

    @abstractmethod
    def _all_to_all(self, data: Tensor, lengths: list[int]) -> Tensor:
        """Sends each rank an equal part of the bytes. `lengths` are those that come from each."""

    @abstractmethod
    def _gather(self, data: Tensor) -> Sequence[Tensor]:
        """As `_allgather` on rank 0; no rows elsewhere."""


def as_bytes(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def _without_repeats(tensor: Tensor) -> Tensor:
    """Undoes `expand`, whose result cannot be written to."""
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


class _TensorPickler(pickle.Pickler):
    """Sends a GPU's tensor to the receiver's GPU. torch would rebuild it on the sender's."""

    def reducer_override(self, obj: object) -> Any:
        if type(obj) is Tensor and obj.device.type == gpu_type():
            return _on_own_gpu, (obj.detach().cpu(),)
        return NotImplemented


def _on_own_gpu(tensor: Tensor) -> Tensor:
    return tensor.to(gpu_type())


def _pickled(obj: object) -> Tensor:
    buffer = io.BytesIO()
    _TensorPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(obj)
    return torch.frombuffer(bytearray(buffer.getbuffer()), dtype=torch.uint8)


def _unpickled(data: Tensor) -> Any:
    return pickle.loads(data.numpy().data)
