"""Sums of CPU tensors among the ranks of one machine, without the kernel's network stack.

Each rank copies its terms to a row of one shared file, and the ranks meet through pipes: a system
call orders memory on any processor, and a pipe ends when its writer dies. The file is a memfd,
since containers cap /dev/shm, and so it has no name that could be left behind.

It takes 2 MB a rank. In a GPU run, only the header of each reduction goes this way.
"""

import ctypes
import mmap
import os
import struct
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from harness.collectives.base import CollectiveError, Collectives, Pending

_ROW_BYTES = 1 << 20  # A larger tensor goes in pieces, which stay in the cache.
_WORTH_SHARING_OUT = 1 << 18  # bytes of other ranks' terms; less is not worth a second meeting
_TAG = struct.Struct("I")
_MFD_CLOEXEC = 1


class SharedSums:
    """Sums in the order of the ranks. The work is done by whoever waits, in the order of asking."""

    def __init__(self, rank: int, size: int, memory: int, pipes: list[tuple[int, int]]) -> None:
        self._rank, self._size, self._pipes = rank, size, pipes
        with torch.inference_mode(False):
            whole = torch.frombuffer(mmap.mmap(memory, 0), dtype=torch.uint8)
        # Two sets of rows take turns, so a rank may write on while another still reads.
        self._sets = whole.view(2, size, _ROW_BYTES)
        self._rows: dict[torch.dtype, list[tuple[Tensor, ...]]] = {}
        self._turn = self._done = 0
        self._queue: deque[Tensor] = deque()

    @classmethod
    def connect(cls, collectives: Collectives) -> "SharedSums | None":
        """All ranks call this. None if any cannot reach the others, as from another container."""
        rank, size, allgather = collectives.rank, collectives.size, collectives.allgather_object
        distances = [1 << power for power in range((size - 1).bit_length())]
        with ExitStack() as for_now, ExitStack() as for_good:
            own = [os.pipe() for _ in distances]
            for reader, writer in own:
                for_good.callback(os.close, reader)
                for_now.callback(os.close, writer)
            offered = _offer([writer for _, writer in own], 2 * size * _ROW_BYTES, for_now)
            offers, sums = allgather(offered), None
            with suppress(OSError):
                if all(offers):
                    memory = offers[0][-1].open(os.O_RDWR, for_now)
                    targets = [offers[(rank + d) % size][n] for n, d in enumerate(distances)]
                    writers = [target.open(os.O_WRONLY, for_good) for target in targets]
                    pipes = [(r, w) for (r, _), w in zip(own, writers, strict=True)]
                    sums = cls(rank, size, memory, pipes)
            if not all(allgather(sums is not None)):
                return None
            for_good.pop_all()
        assert sums
        _CONNECTED.add(sums)
        return sums

    def allreduce(self, tensor: Tensor) -> Pending:
        self._queue.append(tensor)
        return _Queued(partial(self._sum_until, self._done + len(self._queue)))

    def finish(self) -> None:
        """Do all that has been asked for."""
        self._sum_until(self._done + len(self._queue))

    def close(self) -> None:
        while self._pipes:
            for end in self._pipes.pop():
                os.close(end)

    def _sum_until(self, count: int) -> None:
        while self._done < count:
            flat, self._done = self._queue.popleft().view(-1), self._done + 1
            tag = _TAG.pack(zlib.crc32(f"{flat.dtype} {len(flat)}".encode()))
            with torch.inference_mode(flat.is_inference()):
                for piece in flat.split(_ROW_BYTES // flat.itemsize):
                    self._sum(piece, tag)

    def _sum(self, piece: Tensor, tag: bytes) -> None:
        rows = [row[: len(piece)] for row in self._next_rows(piece.dtype)]
        rows[self._rank].copy_(piece)
        self._meet(tag)
        if (self._size - 2) * piece.nbytes < _WORTH_SHARING_OUT:
            return _add_up(rows, piece)
        # Each rank sums one slice, and puts it in the first row for all to read.
        own = [row.tensor_split(self._size)[self._rank] for row in rows]
        _add_up(own, own[0])
        self._meet(tag)
        piece.copy_(rows[0])

    def _next_rows(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        if dtype not in self._rows:
            with torch.inference_mode(False):
                self._rows[dtype] = [each.unbind() for each in self._sets.view(dtype)]
        self._turn = 1 - self._turn
        return self._rows[dtype][self._turn]

    def _meet(self, tag: bytes) -> None:
        """A dissemination barrier. No rank passes it unless all have come with the same tag."""
        problem = "" if self._pipes else "the ranks have parted"
        for reader, writer in self._pipes:
            try:
                os.write(writer, tag)
                theirs = os.read(reader, len(tag))
            except BrokenPipeError:
                theirs = b""
            if theirs != tag:
                problem = "another rank sums another tensor" if theirs else "another rank has gone"
                break
        if problem:
            self.close()  # which passes the news on
            raise CollectiveError(f"shared memory: {problem}")


def _close_all() -> None:
    for sums in _CONNECTED:
        sums.close()


_CONNECTED: WeakSet[SharedSums] = WeakSet()
os.register_at_fork(after_in_child=_close_all)  # A worker must not keep its rank alive.


def _add_up(rows: list[Tensor], total: Tensor) -> None:
    if len(rows) > 2 and total.is_floating_point() and total.itemsize < 4:  # to round only once
        total.copy_(sum(rows[1:], rows[0].float()))
        return
    torch.add(rows[0], rows[1], out=total)
    for row in rows[2:]:
        total.add_(row)


class _Queued(Pending):
    """A sum that is made when it, or a later one, is waited for."""

    def __init__(self, make: Callable[[], None]) -> None:
        self._make = make

    def wait(self) -> None:
        self._make()


class _Offer(NamedTuple):
    """An open file of one process, as another can find it."""

    path: str
    identity: tuple[str, int, int]

    @classmethod
    def of(cls, descriptor: int) -> "_Offer":
        return cls(path := f"/proc/{os.getpid()}/fd/{descriptor}", _identity(path))

    def open(self, flags: int, stack: ExitStack) -> int:
        if _identity(self.path) != self.identity:  # In another container it is another's number.
            raise FileNotFoundError(self.path)
        stack.callback(os.close, descriptor := os.open(self.path, flags))
        return descriptor


def _offer(writers: list[int], size: int, stack: ExitStack) -> list[_Offer]:
    """The pipes into this rank, and last some memory, of which only rank 0's is used."""
    try:
        # conda's Pythons are built for an old glibc, and so have no `os.memfd_create`.
        memory = ctypes.CDLL(None).memfd_create(b"harness-sums", _MFD_CLOEXEC)
        if memory < 0:
            return []
        stack.callback(os.close, memory)
        os.ftruncate(memory, size)
        return [_Offer.of(descriptor) for descriptor in (*writers, memory)]
    except (OSError, AttributeError):  # glibc has it from 2.27 on.
        return []


def _identity(path: str) -> tuple[str, int, int]:
    status = os.stat(path)
    return Path("/proc/sys/kernel/random/boot_id").read_text(), status.st_dev, status.st_ino
