"""Runs' images, texts and matrices, thinned and shrunk so that the page stays small."""

from __future__ import annotations

import base64
import io
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from harness.runs.folder import RunFolder
from harness.runs.media import LARGEST_TABLE, Matrix, fits_a_table, matrices
from harness.runs.metrics import read_media, stored_rows
from harness.runs.summary import RunSummary

MOST_BYTES = 8_000_000
MOST_CARDS = 48
MOST_STEPS = 50
_LARGEST_SIDE = 640
_MOST_CHARACTERS = 10_000

Frame = dict[str, Any]
"""A step's `content`, which is None if it cannot be shown, and perhaps a `note` about it."""


class Steps:
    """An evenly spaced choice among however many steps are added, always with the last."""

    def __init__(self) -> None:
        self.total, self._stride = 0, 1
        self._kept: list[tuple[int, Callable[[int], Frame]]] = []

    def add(self, batches: int, make_frame: Callable[[int], Frame]) -> None:
        """`make_frame` is given the bytes that it may take."""
        if self.total and (self.total - 1) % self._stride:
            self._kept.pop()  # It was kept only for being the last.
        if len(self._kept) >= MOST_STEPS:
            self._kept, self._stride = self._kept[::2], self._stride * 2
        self._kept.append((batches, make_frame))
        self.total += 1

    def frames(self, room: int) -> list[Frame]:
        """As many as fit in `room` bytes. Only those that are tried are read."""
        frames = {}
        for index in _coarse_to_fine(len(self._kept)):
            batches, make_frame = self._kept[index]
            frame = {"batches": batches, **make_frame(room)}
            if (size := _size(frame)) > room:
                break
            frames[index], room = frame, room - size
        too_large = {"batches": self._kept[-1][0], **_absent("It is too large for this page.")}
        return [frames[index] for index in sorted(frames)] or [too_large]


def gallery(runs: Sequence[tuple[str, RunSummary]]) -> tuple[list[dict[str, Any]], int]:
    """A card for each name in each of the labelled runs, and how many cards were left out."""
    found = [(key, label, steps) for label, run in runs for key, steps in _media_of(run).items()]
    places = {key: place for place, key in enumerate(dict.fromkeys(key for key, _, _ in found))}
    shown = sorted(found, key=lambda each: places[each[0]])[:MOST_CARDS]
    cards = [
        {
            "type": type_,
            "name": name,
            "eyebrow": " · ".join(filter(None, [label, kind])),
            "frames": steps.frames(MOST_BYTES // len(shown)),
            "total": steps.total,
        }
        for (type_, kind, name), label, steps in shown
    ]
    return cards, len(found) - len(shown)


def _media_of(run: RunSummary) -> dict[tuple[str, str, str], Steps]:
    """By type, kind and name."""
    file = RunFolder(run.path).metrics_file
    found: dict[tuple[str, str, str], Steps] = defaultdict(Steps)
    for media in read_media(file):
        kind, _, name = media.name.partition("/")
        make_frame = partial(_image if media.type == "image" else _text, media.path(run.path))
        found[media.type, kind, name].add(media.batches, make_frame)
    for kind, batches, metrics in _rows(run, file):
        for name, rows in matrices(metrics).items():
            kept = rows if fits_a_table(rows) else None  # A large one need not stay in memory.
            found["matrix", kind, name].add(batches, partial(_matrix, kept))
    return found


def _rows(run: RunSummary, file: Path) -> Iterator[tuple[str, int, Mapping[str, Any]]]:
    for row in stored_rows(file, containing="[["):
        yield row["kind"], row["batches"], row["metrics"]
    if run.test:
        yield "test", run.test.batches, run.test.metrics


def _image(path: Path, room: int) -> Frame:
    from PIL import Image

    try:
        with Image.open(path, formats=["PNG"]) as image:
            whole = image.size
            image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
            # Photographs and noise are large without loss. Masks and diagrams are not.
            source = _data_url(image, lossless=True)
            if len(source) > room // 10:
                source = min(source, _data_url(image, quality=85), key=len)
    except (OSError, Image.DecompressionBombError):
        return _unreadable(path)
    frame: Frame = {"content": {"source": source, "width": image.width}}
    if image.size != whole:
        frame["note"] = f"Reduced from {whole[0]:,} by {whole[1]:,} pixels."
    return frame


def _data_url(image: Any, **options: Any) -> str:
    image.save(encoded := io.BytesIO(), "WEBP", method=1, **options)
    return "data:image/webp;base64," + base64.b64encode(encoded.getvalue()).decode()


def _text(path: Path, _room: int) -> Frame:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            text, is_cut = file.read(_MOST_CHARACTERS), bool(file.read(1))
    except OSError:
        return _unreadable(path)
    note = f"These are the first {_MOST_CHARACTERS:,} characters of media/{path.name}."
    return {"content": text} | ({"note": note} if is_cut else {})


def _matrix(rows: Matrix | None, _room: int) -> Frame:
    if rows is None:
        return _absent(f"A matrix of over {LARGEST_TABLE} rows or columns is not drawn.")
    return {"content": [list(map(_cell, row)) for row in rows]}


def _cell(value: float) -> float | str:
    if not math.isfinite(value):
        return str(value)
    return int(value) if abs(value) < 1e15 and value == int(value) else float(f"{value:.6g}")


def _unreadable(path: Path) -> Frame:
    return _absent(f"media/{path.name} is missing or damaged.")


def _absent(note: str) -> Frame:
    return {"content": None, "note": note}


def _size(frame: Frame) -> int:
    """In the page, where the characters that HTML gives a meaning are escaped."""
    text = json.dumps(frame, separators=(",", ":"))
    return len(text) + 5 * sum(map(text.count, "<>&'"))


def _coarse_to_fine(count: int) -> list[int]:
    """The last index, the first, and then those between, at ever smaller intervals."""
    between = sorted(range(1, count - 1), key=lambda index: -(index & -index))
    return list(dict.fromkeys([count - 1, 0, *between]))
