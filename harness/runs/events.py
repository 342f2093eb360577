"""TensorBoard's event files."""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

# A record is a length, its checksum, an Event and its checksum. An Event begins with its time.
_RECORD_START = struct.Struct("<Q4xxd")
_RECORD_OVERHEAD = 16


class EventLog:
    """Appends scalars to a new file, having cut what followed `keep_until` from the older ones.

    TensorBoard's own way to undo events goes by step, which cannot tell a training row that a
    resumed run keeps from the validation at the same step that it repeats.
    """

    def __init__(self, folder: Path, keep_until: float) -> None:
        self._folder = folder
        self._writer: Any = None
        for path in folder.glob("events.out.tfevents.*.harness"):
            _truncate(path, keep_until)

    def append(self, wall_time: float, step: int, scalars: Mapping[str, float]) -> None:
        # Imported at the first row, so that the first batch does not wait for it.
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        if self._writer is None:
            self._writer = self._open()
            version = Event(wall_time=wall_time, file_version="brain.Event:2")
            self._writer.write(version.SerializeToString())
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        event = Event(wall_time=wall_time, step=step, summary=Summary(value=values))
        self._writer.write(event.SerializeToString())

    def sync(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _open(self) -> Any:
        from tensorboardX.record_writer import RecordWriter, register_writer_factory

        self._folder.mkdir(parents=True, exist_ok=True)
        # Unbuffered, a row shows without `flush`, which would make training wait for the disk.
        register_writer_factory("unbuffered", SimpleNamespace(open=_open_unbuffered))
        # TensorBoard reads files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.harness"
        return RecordWriter(f"unbuffered:{self._folder / name}")


def _open_unbuffered(url: str) -> BinaryIO:
    return open(url.partition(":")[2], "ab", buffering=0)


def _truncate(path: Path, keep_until: float) -> None:
    content, kept = path.read_bytes(), 0
    while kept + _RECORD_START.size <= len(content):
        length, wall_time = _RECORD_START.unpack_from(content, kept)
        end = kept + length + _RECORD_OVERHEAD
        if wall_time > keep_until or end > len(content):
            break
        kept = end
    if kept:
        os.truncate(path, kept)
    else:
        path.unlink()
