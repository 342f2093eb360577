"""TensorBoard's event files."""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

# A record is a length, its checksum, an Event and its checksum. An Event begins with its time.
_RECORD_START = struct.Struct("<Q4xxd")
_RECORD_OVERHEAD = 16


class EventLog:
    """Appends scalars to a new file, having cut what followed `keep_until` from the older ones.

    TensorBoard's own way to undo events goes by step, which cannot tell a training row that a
    resumed run keeps from the validation at the same step that it repeats.
    """

    def __init__(self, folder: Path, keep_until: float, guard: Callable[[], None]) -> None:
        self._folder, self._guard = folder, guard
        self._file: BinaryIO | None = None
        for path in folder.glob("events.out.tfevents.*.harness"):
            _truncate(path, keep_until)

    def append(self, wall_time: float, step: int, scalars: Mapping[str, float]) -> None:
        # Imported at the first row, so that the first batch does not wait for it.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        events = [Event(wall_time=wall_time, step=step, summary=Summary(value=values))]
        if self._file is None:
            self._guard()
            self._folder.mkdir(parents=True, exist_ok=True)
            # TensorBoard reads files in the order of their names.
            name = f"events.out.tfevents.{time.time():.6f}.harness"
            self._file = (self._folder / name).open("ab")
            events.insert(0, Event(wall_time=wall_time, file_version="brain.Event:2"))
        for event in events:
            RecordWriter(self._file).write(event.SerializeToString())
        self._file.flush()

    def sync(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file:
            self._file.close()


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
