"""Which curves and dots share a chart, and in what order the charts come."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from harness.runs.folder import RunFolder
from harness.runs.metrics import SHORT_RUN
from harness.runs.report.curves import MetricCurve, read_curves
from harness.runs.report.outliers import Spread, limits
from harness.runs.summary import RunSummary
from harness.runs.text import value_text

_POINTS_PER_CHART = 20_000
_POINTS_PER_CURVE = (20, 500)
_TOO_FEW_POINTS = 10
_GRADIENT_METRICS = ("grad_norm", "task_cosine")
_ENDED = ("completed", "stopped", "failed")
_GROUPS = ("validation", "training", "schedule", "gradients", "throughput")


class CurveSource(NamedTuple):
    """What a curve of one run was measured on."""

    kind: str
    data_set: str = ""

    @property
    def label(self) -> str:
        if self.data_set == "training":  # It must not pass for the training's own curve.
            return "training (validation set)"
        return self.data_set or self.kind


@dataclass
class _DrawnCurve:
    """One metric of one run, ready to draw."""

    run: int
    source: CurveSource
    points: dict[str, list[Any]]
    spread: Spread


@dataclass
class _Chart:
    """The curves that share a pair of axes."""

    group: str
    name: str
    curves: list[_DrawnCurve] = field(default_factory=list)

    @property
    def eyebrow(self) -> str:
        if self.group not in ("training", "validation"):
            return self.group
        return " and ".join(sorted({curve.source.kind for curve in self.curves}))


class Charts:
    """The charts of some runs. `best` is the index of the one that wins, if they can be ranked."""

    def __init__(self, runs: Sequence[RunSummary], best: int | None) -> None:
        self._runs, self._best, self._is_single = runs, best, len(runs) == 1
        self._charts = self._read(each_batch=False)
        if self._are_too_short():
            self._charts = self._read(each_batch=True)
        found = (curve.source for chart in self._charts for curve in chart.curves)
        self.sources = list(dict.fromkeys([CurveSource("training"), *found]))
        """A lone run's curves are coloured by their place here."""

    @property
    def last_batch(self) -> int:
        curves = (curve for chart in self._charts for curve in chart.curves)
        return max((curve.points["x"][-1] for curve in curves), default=0)

    def of_metrics(self) -> list[dict[str, Any]]:
        return [
            {
                "group": chart.group,
                "eyebrow": chart.eyebrow,
                "name": chart.name,
                "curves": [{"series": self._series(c), **c.points} for c in chart.curves],
                "limits": self._limits(chart),
            }
            for chart in self._charts
        ]

    def of_settings(self, varied: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
        """Each setting that varied, against the runs' best results."""
        scores = {i: run.score for i, run in enumerate(self._runs) if run.score is not None}
        if self._best is None or len(scores) < 2:
            return []
        spreads = [
            Spread.of_score(y, self._runs[i], is_best=i == self._best) for i, y in scores.items()
        ]
        # Where runs diverge or fail is worth seeing too.
        results = {
            i: run.score for i, run in enumerate(self._runs) if i in scores or run.state in _ENDED
        }
        scatters, y_limits = [], limits(spreads)
        for name, column in varied.items():
            numeric = all(is_number(column[index]) for index in results)
            dots = [
                {"series": i, "x": column[i] if numeric else value_text(column[i]), "y": score}
                for i, score in results.items()
            ]
            scatters.append({"name": name, "numeric": numeric, "dots": dots, "limits": y_limits})
        return scatters

    def _series(self, curve: _DrawnCurve) -> int:
        return self.sources.index(curve.source) if self._is_single else curve.run

    def _limits(self, chart: _Chart) -> tuple[float, float] | None:
        if chart.group in ("schedule", "throughput"):  # These differ by choice.
            return None
        return limits([curve.spread for curve in chart.curves])

    def _are_too_short(self) -> bool:
        """For their rows to make curves, so that it takes each batch's own values."""
        curves = (curve for chart in self._charts for curve in chart.curves)
        rows = (len(curve.points["x"]) for curve in curves if curve.source.kind == "training")
        return self.last_batch <= SHORT_RUN and max(rows, default=0) < _TOO_FEW_POINTS

    def _read(self, *, each_batch: bool) -> list[_Chart]:
        fewest, most = _POINTS_PER_CURVE
        limit = min(max(_POINTS_PER_CHART // max(len(self._runs), 1), fewest), most)
        charts: dict[tuple[str, str], list[_DrawnCurve]] = defaultdict(list)
        for index, run in enumerate(self._runs):
            curves = read_curves(RunFolder(run.path).metrics_file, each_batch=each_batch)
            sound_until = _last_sound_batch(run, curves)
            for key, (group, name, source) in _places(curves, self._is_single).items():
                points = curves[key].points(limit)
                spread = Spread.of(points, sound_until, run, is_best=index == self._best)
                charts[group, name].append(_DrawnCurve(index, source, points, spread))
        judged_by = [run.metric or "" for run in self._runs]
        first = {*judged_by, *(metric.partition("/")[2] for metric in judged_by if self._is_single)}
        order = sorted(charts, key=lambda key: (_GROUPS.index(key[0]), key[1] not in first))
        return [_Chart(*key, sorted(charts[key], key=lambda c: (c.run, c.source))) for key in order]


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _places(
    keys: Iterable[tuple[str, str]], is_single: bool
) -> dict[tuple[str, str], tuple[str, str, CurveSource]]:
    """The group, the chart and the source of each of a run's metrics, by its kind and name.

    A lone run has one chart for a metric, which its training and its validation sets share.
    """
    keys = list(keys)
    optimizers = {name.partition("/")[0] for _, name in keys if name.endswith("/lr")}
    data_sets = _validation_sets(keys) if is_single else set()
    places = {}
    for kind, name in keys:
        first, slash, rest = name.partition("/")
        if kind == "validation":
            is_of_set = slash and first in data_sets
            chart, source = (
                (rest, CurveSource(kind, first)) if is_of_set else (name, CurveSource(kind))
            )
            places[kind, name] = kind, chart, source
    validated = {chart for _, chart, _ in places.values()} if is_single else set()
    for kind, name in keys:
        if kind != "validation":
            chart = name if kind == "training" else f"{kind}/{name}"  # a group of a script's own
            group = _group(chart, optimizers)
            is_shared = group == "training" and chart in validated
            places[kind, name] = "validation" if is_shared else group, chart, CurveSource(kind)
    return places


def _validation_sets(keys: Sequence[tuple[str, str]]) -> set[str]:
    """`a/loss` is the loss of the set `a` if there is also a `b/loss`, or a `loss`.

    If training has an `a/loss` too, `a` is a task, and those two belong in one chart.
    """
    parts = [name.partition("/") for kind, name in keys if kind == "validation" and "/" in name]
    uses = Counter([rest for _, _, rest in parts] + [name for _, name in keys])
    tasks = {first for first, _, rest in parts if ("training", f"{first}/{rest}") in keys}
    return {first for first, _, rest in parts if uses[rest] > 1} - tasks


def _group(name: str, optimizers: set[str]) -> str:
    if name == "samples_per_second":
        return "throughput"
    if name.rpartition("/")[2] in _GRADIENT_METRICS:
        return "gradients"
    return "schedule" if "/" in name and name.partition("/")[0] in optimizers else "training"


def _last_sound_batch(run: RunSummary, curves: Mapping[tuple[str, str], MetricCurve]) -> float:
    """The last validation that was no worse than the first. After it, the run may have diverged."""
    if (judged := curves.get(("validation", run.metric or ""))) is None:
        return math.inf
    values = judged.values if run.smaller_is_better else -judged.values
    sound = np.flatnonzero(values <= values[0])
    return judged.batches[sound[-1]] if len(sound) else math.inf
