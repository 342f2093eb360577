"""The range of a chart's vertical axis, chosen so that a diverged run does not flatten the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

from harness.runs.summary import RunSummary

_TIMES_THE_USUAL = 10


@dataclass(frozen=True)
class Spread:
    """The finite values of one curve."""

    line: list[float]
    band: list[float]
    usual_size: float | None
    """The largest magnitude on its line while the run was sound."""
    is_best: bool
    has_diverged: bool
    """Whether its run diverged, or it had a NaN or an infinity, or ended far above its start."""

    @classmethod
    def of(
        cls, points: Mapping[str, list[Any]], sound_until: float, run: RunSummary, *, is_best: bool
    ) -> Spread:
        line = [(x, y) for x, y in zip(points["x"], points["y"], strict=True) if y is not None]
        band = [y for y in points.get("low", []) + points.get("high", []) if y is not None]
        usual_size = max((abs(y) for x, y in line if x <= sound_until), default=None)
        values = [y for _, y in line]
        is_broken = bool(points["broken"]) or not values or _has_grown(values[0], values[-1])
        return cls(values, band, usual_size, is_best, is_broken or _has_diverged(run))

    @classmethod
    def of_score(cls, score: float, run: RunSummary, *, is_best: bool) -> Spread:
        return cls([score], [], abs(score), is_best, _has_diverged(run))


def limits(spreads: Sequence[Spread]) -> tuple[float, float] | None:
    """The lowest and highest values to show, or None if the axis should hold them all.

    An outlier is many times larger than the values of both the best run and the median sound run.
    """
    sized = [(each, each.usual_size) for each in spreads if each.usual_size is not None]
    sizes = [size for each, size in sized if each.is_best]
    if sound := [size for each, size in sized if not each.has_diverged]:
        sizes.append(median_low(sound))
    if not (usual := max(sizes, default=0)):
        return None
    most, kept = usual * _TIMES_THE_USUAL, []
    for each in spreads:
        # A line that leaves the chart should not stretch it on the way out.
        bound = usual if any(abs(y) > most for y in each.line) else most
        kept += [y for y in each.line + each.band if abs(y) <= bound]
    count = sum(len(each.line) + len(each.band) for each in spreads)
    return (min(kept), max(kept)) if len(kept) < count and min(kept) < max(kept) else None


def _has_diverged(run: RunSummary) -> bool:
    last = run.metrics.get(run.metric or "")
    has_grown = run.score is not None and isinstance(last, float) and _has_grown(run.score, last)
    return has_grown or run.state == "failed"


def _has_grown(earlier: float, later: float) -> bool:
    return earlier != 0 and not abs(later) <= _TIMES_THE_USUAL * abs(earlier)  # NaN counts too.
