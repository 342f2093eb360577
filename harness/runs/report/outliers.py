"""The range of a chart's vertical axis, chosen so that a diverged run does not flatten the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

_TIMES_THE_USUAL = 10


@dataclass(frozen=True)
class Spread:
    """The finite values of one curve."""

    line: list[float]
    band: list[float]
    usual_size: float | None
    """The largest magnitude on its line while the run was sound."""
    is_best: bool
    is_broken: bool = False
    """Whether it had a NaN or an infinity."""

    @classmethod
    def of(cls, points: Mapping[str, list[Any]], sound_until: float, *, is_best: bool) -> Spread:
        line = [(x, y) for x, y in zip(points["x"], points["y"], strict=True) if y is not None]
        band = [y for y in points.get("low", []) + points.get("high", []) if y is not None]
        usual_size = max((abs(y) for x, y in line if x <= sound_until), default=None)
        return cls([y for _, y in line], band, usual_size, is_best, bool(points["broken"]))


def limits(spreads: Sequence[Spread]) -> tuple[float, float] | None:
    """The lowest and highest values to show, or None if the axis should hold them all.

    An outlier is many times larger than both the best run's values and the median run's.
    """
    sized = [(each, each.usual_size) for each in spreads if each.usual_size is not None]
    sizes = [size for each, size in sized if each.is_best]
    if unbroken := [size for each, size in sized if not each.is_broken]:
        sizes.append(median_low(unbroken))
    if not (usual := max(sizes, default=0)):
        return None
    most, kept = usual * _TIMES_THE_USUAL, []
    for each in spreads:
        # A line that leaves the chart should not stretch it on the way out.
        bound = usual if any(abs(y) > most for y in each.line) else most
        kept += [y for y in each.line + each.band if abs(y) <= bound]
    count = sum(len(each.line) + len(each.band) for each in spreads)
    return (min(kept), max(kept)) if len(kept) < count else None
