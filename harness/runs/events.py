"""TensorBoard's event files.

Its modules are imported at the first row, so that the first batch does not wait for them.
"""

from __future__ import annotations

import os
import struct
import textwrap
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from harness.formatting import printable
from harness.runs.media import Matrix

# A record is a length, its checksum, an Event and its checksum. An Event begins with its time.
_RECORD_START = struct.Struct("<Q4xxd")
_RECORD_OVERHEAD = 16
_PNG_SIZE = struct.Struct(">16xII")


class EventLog:
    """Appends to a new file, having cut what followed `keep_until` from the older ones.

    TensorBoard's own way to undo events goes by step, which cannot tell a training row that a
    resumed run keeps from the validation at the same step that it repeats.
    """

    def __init__(self, folder: Path, keep_until: float, guard: Callable[[], None]) -> None:
        self._folder, self._guard = folder, guard
        self._file: BinaryIO | None = None
        for path in folder.glob("events.out.tfevents.*.harness"):
            _truncate(path, keep_until)

    def append(self, wall_time: float, step: int, values: Iterable[Mapping[str, Any]]) -> None:
        """`values` come from this module's functions."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        events = [Event(wall_time=wall_time, step=step, summary={"value": values})]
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


def scalar_value(tag: str, number: float) -> dict[str, Any]:
    return {"tag": tag, "simple_value": number}


def image_value(tag: str, png: bytes) -> dict[str, Any]:
    width, height = _PNG_SIZE.unpack_from(png)
    return {"tag": tag, "image": {"width": width, "height": height, "encoded_image_string": png}}


def text_value(tag: str, text: str) -> dict[str, Any]:
    """TensorBoard reads Markdown, in which an indented block stays as it is."""
    block = textwrap.indent(printable(text), "    ")
    return _strings(tag, [block], shape=[])


def table_value(tag: str, rows: Matrix) -> dict[str, Any]:
    cells = [f"{cell:.0f}" if cell % 1 == 0 else f"{cell:.4g}" for row in rows for cell in row]
    return _strings(tag, cells, shape=[len(rows), len(rows[0])])


def _strings(tag: str, strings: list[str], shape: list[int]) -> dict[str, Any]:
    tensor = {
        "dtype": "DT_STRING",
        "tensor_shape": {"dim": [{"size": size} for size in shape]},
        "string_val": [string.encode() for string in strings],
    }
    return {"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}


def _truncate(path: Path, keep_until: float) -> None:
    """It reads only the start of each record, since images make the file large."""
    size, kept = path.stat().st_size, 0
    with path.open("rb") as file:
        while kept + _RECORD_START.size <= size:
            file.seek(kept)
            length, wall_time = _RECORD_START.unpack(file.read(_RECORD_START.size))
            end = kept + length + _RECORD_OVERHEAD
            if wall_time > keep_until or end > size:
                break
            kept = end
    if kept:
        os.truncate(path, kept)
    else:
        path.unlink()
