"""A run's metrics as curves that are small enough to draw, however long it ran."""

from __future__ import annotations

from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.runs.metrics import scalars, stored_rows


@dataclass(frozen=True)
class MetricCurve:
    """One metric's values, with the batch of each."""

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


def read_curves(path: Path, *, each_batch: bool = False) -> dict[tuple[str, str], MetricCurve]:
    """The scalar metrics of a `metrics.jsonl`, by kind and name."""
    columns: dict[tuple[str, str], Any] = defaultdict(lambda: (array("q"), array("d")))
    for row in stored_rows(path):
        for batch, numbers in _by_batch(row) if each_batch else _whole(row):
            for name, value in numbers.items():
                batches, values = columns[row["kind"], name]
                batches.append(batch)
                values.append(value)
    return {key: MetricCurve(*map(np.asarray, column)) for key, column in columns.items()}


def _whole(row: dict[str, Any]) -> list[tuple[int, dict[str, float]]]:
    return [(row["batches"], scalars(row["metrics"]))]


def _by_batch(row: dict[str, Any]) -> list[tuple[int, dict[str, float]]]:
    """Each batch's own numbers, and then those that only the row has, such as its speed."""
    each = list(map(scalars, row.get("each_batch", ())))
    names = {name for numbers in each for name in numbers}
    rest = {name: value for name, value in scalars(row["metrics"]).items() if name not in names}
    return [*enumerate(each, start=row["batches"] - len(each) + 1), (row["batches"], rest)]


def _rounded(values: np.ndarray) -> list[float | None]:
    finite = np.isfinite(values).tolist()
    pairs = zip(values.tolist(), finite, strict=True)
    return [float(f"{value:.6g}") if is_finite else None for value, is_finite in pairs]
