"""Images and text, as files that rows of `metrics.jsonl` name; and the matrices among metrics."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from harness.formatting import slug
from harness.runs.files import NON_FINITE, flatten, from_strict_json

MEDIA_FOLDER = "media"
LARGEST_TABLE = 128
"""The most rows or columns of a matrix that TensorBoard and trackers are given."""

MediaType = Literal["image", "text"]
Matrix = list[list[float]]

_SUFFIXES = {"image": "png", "text": "txt"}
_FILE_NAME = re.compile(r"\d{8,}-[\w.-]+-[0-9a-f]{12}\.(png|txt)")


@dataclass(frozen=True)
class Media:
    """An image, as a PNG file, or a text, in UTF-8. A name has one of each type at each step."""

    type: MediaType
    name: str
    """With its kind, as in `validation/samples`. It is the user's text, and never a path."""
    batches: int

    @classmethod
    def of_row(cls, row: Mapping[str, Any]) -> Media | None:
        match row:
            case {
                "media": {"type": "image" | "text" as type_, "name": str(name)},
                "batches": int(),
            }:
                return cls(type_, name, row["batches"])
        return None

    @property
    def file_name(self) -> str:
        """The digest tells apart names whose readable part is the same."""
        name = self.name.encode(errors="backslashreplace")
        readable = slug(name.decode("ascii", "replace"))
        digest = hashlib.sha256(name).hexdigest()[:12]
        return f"{self.batches:08}-{readable}-{digest}.{_SUFFIXES[self.type]}"

    def path(self, run: Path) -> Path:
        return run / MEDIA_FOLDER / self.file_name


def remove_others(run: Path, kept: Collection[Media]) -> None:
    """Remove the files that no row names. Those that a trial has put there itself stay."""
    names = {media.file_name for media in kept}
    for path in (run / MEDIA_FOLDER).iterdir():
        if path.name not in names and _FILE_NAME.fullmatch(path.name):
            path.unlink()


def matrices(metrics: Mapping[str, Any]) -> dict[str, Matrix]:
    """A stored row's metrics that are tables of numbers. Nested names are joined by slashes."""
    found = flatten(metrics, "/")
    return {name: from_strict_json(value) for name, value in found.items() if _is_matrix(value)}


def _is_matrix(value: Any) -> bool:
    if not (isinstance(value, list) and value and all(isinstance(row, list) for row in value)):
        return False
    return all(row and len(row) == len(value[0]) and all(map(_is_number, row)) for row in value)


def _is_number(cell: Any) -> bool:
    return isinstance(cell, int | float) or (isinstance(cell, str) and cell in NON_FINITE)


def tables(metrics: Mapping[str, Any]) -> dict[str, Matrix]:
    """The matrices that are small enough to be read as tables."""
    return {name: rows for name, rows in matrices(metrics).items() if fits_a_table(rows)}


def fits_a_table(rows: Matrix) -> bool:
    return max(len(rows), len(rows[0])) <= LARGEST_TABLE
