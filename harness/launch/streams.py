"""A stdout and a stderr that a run can do without.

Output that cannot be written is dropped, as is that to a pipe that nobody has read for a while.
"""

import functools
import io
import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

STALL_TIMEOUT = 10.0  # Seconds


class _LossyFile(io.FileIO):
    """Drops what it cannot write: to a closed pipe, a terminal that has hung up, or a full disk.

    The same goes for a pipe that nobody reads, as horovodrun's once its own output has failed.
    """

    _is_stalled = False

    def write(self, data: Any) -> int:
        whole = rest = memoryview(data).cast("B")
        with suppress(OSError):
            while rest and self._has_room():
                rest = rest[super().write(rest[: select.PIPE_BUF]) or 0 :]
        return len(whole)

    def _has_room(self) -> bool:
        poll = select.poll()
        poll.register(self, select.POLLOUT)
        self._is_stalled = not poll.poll(0 if self._is_stalled else 1000 * STALL_TIMEOUT)
        return not self._is_stalled


def make_streams_lossy() -> list[str]:
    """From now on, no print fails. Returns the names of the streams that it has replaced.

    A stream that a notebook or the caller has set is left alone.
    """
    flush_output()
    _reopen_closed_streams()
    replaced = []
    for name in "stdout", "stderr":
        stream = getattr(sys, name)
        if stream and stream is getattr(sys, f"__{name}__") and not stream.closed:
            setattr(sys, name, _lossy(stream))
            replaced.append(name)
    return replaced


@contextmanager
def lossy_streams() -> Iterator[None]:
    """`make_streams_lossy` for the length of a block, in a program that is not ours."""
    replaced = make_streams_lossy()
    try:
        yield
    finally:
        flush_output()
        for name in replaced:
            if getattr(sys, name) is _lossy(original := getattr(sys, f"__{name}__")):
                setattr(sys, name, original)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # The trial closed or replaced it.
            stream.flush()


def _reopen_closed_streams() -> None:
    """After `>&-`, the next file to be opened would get all that is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in "stdout", "stderr":
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", errors="replace"))  # noqa: SIM115


@functools.cache  # Once collected it would close its buffer, which a trial may have wrapped anew.
def _lossy(stream: io.TextIOWrapper) -> io.TextIOWrapper:
    file = _LossyFile(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(
        file if stream.write_through else io.BufferedWriter(file),
        stream.encoding,
        stream.errors,
        line_buffering=True,
        write_through=stream.write_through,
    )
