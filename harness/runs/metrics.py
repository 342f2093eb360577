"""`metrics.jsonl`: one JSON object per line, and the same as TensorBoard events.

An image or a text has a row too, so that one count of rows says what a checkpoint has seen.
"""

from __future__ import annotations

import itertools
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.runs.events import EventLog, image_value, scalar_value, table_value, text_value
from harness.runs.files import NON_FINITE, from_strict_json, to_strict_json, write_file, writing
from harness.runs.media import MEDIA_FOLDER, Media, remove_others, tables

SHORT_RUN = 1000
"""Up to this batch, a row that is a mean also has `each_batch`, from which the report can draw."""

_ROW_KEYS = {"kind", "batches", "time", "metrics"}
# `json.loads` is markedly slower on short lines. Pydantic's parser is quicker still, but it would
# lose a row whose text has a lone surrogate, as a file's name may.
_DECODER = json.JSONDecoder()


class MetricsLog:
    """Appends rows. Opening drops those after the first `keep_rows`, to be written again."""

    def __init__(
        self,
        path: Path,
        tensorboard_dir: Path,
        keep_rows: int,
        guard: Callable[[], None] = lambda: None,
    ) -> None:
        """`guard` is called before a file is opened or a row is added, and raises to forbid it."""
        guard()
        self._guard = guard
        self.path = path
        self.tensorboard = True
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self.rows_kept, self._last_time = _truncate(path, keep_rows)
            self._events = EventLog(tensorboard_dir, keep_until=self._last_time, guard=guard)
            self._file = path.open("ab")
            self._media: set[Media] = set()
            if (path.parent / MEDIA_FOLDER).is_dir():
                self._media.update(read_media(path))
                remove_others(path.parent, self._media)

    def append(
        self,
        kind: str,
        batches: int,
        epoch: int,
        metrics: Mapping[str, Any],
        each_batch: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """`each_batch` has the batches, up to this one, that `metrics` are the mean of."""
        self._guard()
        values = to_strict_json(metrics)
        shown = [scalar_value(f"{kind}/{name}", each) for name, each in scalars(values).items()]
        shown += [table_value(f"{kind}/{name}", each) for name, each in tables(values).items()]
        fields = {"metrics": values}
        if len(each_batch) > 1 and batches <= SHORT_RUN:
            fields["each_batch"] = to_strict_json(list(map(_floats, each_batch)))
        self._append_row(kind, batches, epoch, fields, shown)

    def append_media(self, media: Media, epoch: int, content: bytes) -> bool:
        """Returns whether it got a row. Its name may have one at that step already."""
        if media in self._media:
            return False
        self._guard()
        self._media.add(media)
        write_file(media.path(self.path.parent), content)
        if media.type == "image":
            shown = image_value(media.name, content)
        else:
            shown = text_value(media.name, content.decode())
        file = f"{MEDIA_FOLDER}/{media.file_name}"
        fields = {"metrics": {}, "media": {"type": media.type, "name": media.name, "file": file}}
        self._append_row("media", media.batches, epoch, fields, [shown])
        return True

    def sync(self) -> None:
        """Put the rows so far on the disk, before a checkpoint that counts on them."""
        with writing(self.path):
            os.fsync(self._file.fileno())
            self._events.sync()

    def close(self) -> None:
        with writing(self.path):
            self._file.close()
            self._events.close()

    def _append_row(
        self, kind: str, batches: int, epoch: int, fields: dict[str, Any], shown: list[Any]
    ) -> None:
        # Times rise strictly, whatever the clock does: they match events to their rows.
        self._last_time = max(time.time(), math.nextafter(self._last_time, math.inf))
        row = {"kind": kind, "batches": batches, "epoch": epoch, "time": self._last_time}
        with writing(self.path):
            self._file.write(json.dumps(row | fields).encode() + b"\n")
            self._file.flush()
            if self.tensorboard:
                self._events.append(self._last_time, batches, shown)


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a `metrics.jsonl`, even while it is written. Broken lines are passed over."""
    for row in stored_rows(path):
        row.pop("each_batch", None)
        yield row | {"metrics": from_strict_json(row["metrics"])}


def stored_rows(path: Path, containing: str = "") -> Iterator[dict[str, Any]]:
    """As `read_metrics`, but NaN and the infinities are still the strings that the file has.

    Lines that lack `containing` are not parsed, which makes a rare kind of row quick to find.
    """
    return (row for row in _all_rows(path, containing) if "media" not in row)


def read_media(path: Path) -> Iterator[Media]:
    """The images and texts that a `metrics.jsonl` names, in its order."""
    return filter(None, map(Media.of_row, _all_rows(path, '"media"')))


def _all_rows(path: Path, containing: str) -> Iterator[dict[str, Any]]:
    if path.exists():
        with path.open(encoding="utf-8-sig", errors="replace") as lines:
            yield from filter(None, (parse_row(line) for line in lines if containing in line))


def parse_row(line: str) -> dict[str, Any] | None:
    try:
        row, _ = _DECODER.raw_decode(line.lstrip())
    except ValueError:
        return None
    return row if isinstance(row, dict) and row.keys() >= _ROW_KEYS else None


def scalars(metrics: dict[str, Any], prefix: str = "") -> dict[str, float]:
    """A stored row's metrics that are single numbers. Nested names are joined by slashes."""
    found = {}
    for name, value in metrics.items():
        if isinstance(value, (float, int)):
            found[prefix + name] = float(value)
        elif isinstance(value, dict):
            found |= scalars(value, f"{prefix}{name}/")
        elif isinstance(value, str) and value in NON_FINITE:
            found[prefix + name] = NON_FINITE[value]
    return found


def _floats(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, float)}


def _truncate(path: Path, keep_rows: int) -> tuple[int, float]:
    """Cut the file after `keep_rows` whole lines. Returns how many remain, and the last's time."""
    rows, size, last = 0, 0, b""
    with path.open("a+b") as file:
        file.seek(0)
        for line in itertools.islice(file, keep_rows):
            if line.endswith(b"\n"):
                rows, size, last = rows + 1, size + len(line), line
        file.truncate(size)
    row = parse_row(last.decode("utf-8-sig", "replace"))
    return rows, row["time"] if row else time.time() if last else 0.0
