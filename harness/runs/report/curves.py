"""A run's metrics as curves that are small enough to draw, however long it ran."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json

from harness.runs.metrics import parse_row, scalars

_CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class Curve:
    batches: np.ndarray
    values: np.ndarray

    def points(self, limit: int) -> dict[str, list[Any]]:
        """At most `limit` points. If that is too few, each is the mean of consecutive rows.

        Their lowest and highest come along, so that no spike is lost. `broken` lists where
        there was a NaN or an infinity, with its name.
        """
        count = len(self.values)
        starts = np.arange(0, count, -(-count // limit))
        finite = np.isfinite(self.values)
        with np.errstate(invalid="ignore", over="ignore"):
            sums = np.add.reduceat(np.where(finite, self.values, 0), starts)
            means = sums / np.add.reduceat(finite, starts, dtype=int)
        broken = np.flatnonzero(~finite)
        _, first_in_point = np.unique(np.searchsorted(starts, broken, "right"), return_index=True)
        points = {
            "x": self.batches[np.append(starts[1:], count) - 1].tolist(),
            "y": _rounded(means),
            "broken": [[int(self.batches[i]), str(self.values[i])] for i in broken[first_in_point]],
        }
        if len(starts) < count:
            values = np.where(finite, self.values, np.nan)
            points["low"] = _rounded(np.fmin.reduceat(values, starts))
            points["high"] = _rounded(np.fmax.reduceat(values, starts))
        return points


def read_curves(path: Path) -> dict[tuple[str, str], Curve]:
    """The scalar metrics of a `metrics.jsonl`, by kind and name."""
    pieces = defaultdict(list)
    for rows in _chunks(path):
        # Rows that have the same names are converted as one block.
        alike = defaultdict(list)
        for row in rows:
            alike[(row["kind"], *row["metrics"])].append(row)
        for (kind, *names), block in alike.items():
            for name, piece in _columns(names, block):
                pieces[kind, name].append(piece)
    return {key: _joined(each) for key, each in pieces.items()}


def _chunks(path: Path) -> Iterator[list[dict[str, Any]]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        while lines := file.readlines(_CHUNK_BYTES):
            try:  # Several times as fast as parsing line by line.
                yield from_json(b"[" + b",".join(lines) + b"]")
            except ValueError:
                yield list(filter(None, map(parse_row, lines)))


def _columns(names: list[str], rows: list[dict[str, Any]]) -> Iterator[tuple[str, Curve]]:
    batches = np.array([row["batches"] for row in rows])
    flat = [value for row in rows for value in row["metrics"].values()]
    for index, name in enumerate(names):
        column = flat[index :: len(names)]
        if set(map(type, column)) <= {int, float}:
            yield name, Curve(batches, np.array(column, dtype=float))
            continue
        # Non-finite values, nested metrics, arrays or text.
        mixed: dict[str, dict[int, float]] = defaultdict(dict)
        for position, value in enumerate(column):
            for leaf, number in scalars({name: value}).items():
                mixed[leaf][position] = number
        for leaf, numbers in mixed.items():
            yield leaf, Curve(batches[list(numbers)], np.array(list(numbers.values())))


def _joined(pieces: list[Curve]) -> Curve:
    batches = np.concatenate([piece.batches for piece in pieces])
    order = np.argsort(batches, kind="stable")
    return Curve(batches[order], np.concatenate([piece.values for piece in pieces])[order])


def _rounded(values: np.ndarray) -> list[float | None]:
    finite = np.isfinite(values).tolist()
    pairs = zip(values.tolist(), finite, strict=True)
    return [float(f"{value:.6g}") if is_finite else None for value, is_finite in pairs]
