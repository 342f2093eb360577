"""What the report shows. `page.html` lays it out, and `page.js` draws the charts."""

from __future__ import annotations

import base64
import hashlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from harness.errors import UsageError
from harness.formatting import duration
from harness.runs.files import differences, flatten, write_file
from harness.runs.folder import RunFolder
from harness.runs.report.curves import read_curves
from harness.runs.summary import (
    RunSummary,
    SearchSummary,
    best_of,
    gather,
    labels,
    ranked,
    runs_of,
    varied_hyperparameters,
)
from harness.runs.text import count_text, setting_facts, time_text, value_text

_ASSETS = Path(__file__).parent
_POINTS_PER_CHART = 20_000
_POINTS_PER_CURVE = (20, 500)
_GRADIENT_METRICS = ("grad_norm", "task_cosine")
_GROUPS = ("validation", "training", "schedule", "gradients", "throughput")


def write_report(folders: Iterable[str | os.PathLike[str]], output: str | os.PathLike[str]) -> Path:
    """Write the page about the runs and searches in `folders`, and return its path."""
    output = Path(output)
    if output.suffix not in (".html", ".htm"):
        raise UsageError(f"The report is a web page, so end {output} in .html.")
    entries = gather(folders)
    if not entries:
        raise UsageError("Give at least one run to report on.")
    runs = runs_of(entries)
    names, best = labels(runs), runs[0] if len(runs) == 1 else best_of(runs)
    search = entries[0] if len(entries) == 1 and isinstance(entries[0], SearchSummary) else None
    varied = varied_hyperparameters(runs) if search else _varied_settings(runs)
    html = _template().render(
        title=_title(entries),
        search=search,
        runs=runs,
        names=names,
        best=best,
        state=entries[0].state if len(entries) == 1 else None,
        states=Counter(run.state for run in runs),
        varied=varied,
        featured=best and _details(best),
        data={
            "names": names,
            "ranking": _ranking(runs),
            "charts": _charts(runs),
            "scatters": _scatters(runs, varied) if best else [],
            "metric": best and best.metric,
        },
    )
    write_file(output, html.encode(errors="replace"))
    return output


def _title(entries: Sequence[RunSummary | SearchSummary]) -> str:
    names = list(dict.fromkeys(entry.record.get("name") or entry.path.name for entry in entries))
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"


def _varied_settings(runs: Sequence[RunSummary]) -> dict[str, list[Any]]:
    """The hyperparameters that differ, and other settings that do not merely repeat one."""
    varied = varied_hyperparameters(runs)
    configs = [flatten(run.config) for run in runs]
    for key in differences([run.config for run in runs if run.config]):
        column = [config.get(key) for config in configs]
        is_new = key.split(".")[0] not in ("name", "description", "labels", "hyperparameters")
        if is_new and column not in varied.values():
            varied[key] = column
    return varied


def _ranking(runs: Sequence[RunSummary]) -> list[int]:
    """The runs' indices, best first."""
    places = {run.path: place for place, run in enumerate(ranked(runs))}
    return sorted(range(len(runs)), key=lambda index: places.get(runs[index].path, math.inf))


def _charts(runs: Sequence[RunSummary]) -> list[dict[str, Any]]:
    fewest, most = _POINTS_PER_CURVE
    limit = min(max(_POINTS_PER_CHART // max(len(runs), 1), fewest), most)
    charts = defaultdict(list)
    for index, run in enumerate(runs):
        curves = read_curves(RunFolder(run.path).metrics_file)
        optimizers = {name.partition("/")[0] for _, name in curves if name.endswith("/lr")}
        for (kind, name), curve in curves.items():
            if kind not in ("training", "validation"):  # a group of a script's own
                name = f"{kind}/{name}"
            group = _group(kind, name, optimizers)
            # A lone run's training and validation share a chart.
            if len(runs) == 1 and group == "training" and ("validation", name) in curves:
                group = "validation"
            charts[group, name].append({"run": index, "kind": kind, **curve.points(limit)})
    judged_by = {run.metric for run in runs}
    order = sorted(charts, key=lambda key: (_GROUPS.index(key[0]), key[1] not in judged_by))
    return [{"group": group, "name": name, "curves": charts[group, name]} for group, name in order]


def _group(kind: str, name: str, optimizers: set[str]) -> str:
    if kind == "validation":
        return "validation"
    if name == "samples_per_second":
        return "throughput"
    if name.rpartition("/")[2] in _GRADIENT_METRICS:
        return "gradients"
    return "schedule" if "/" in name and name.partition("/")[0] in optimizers else "training"


def _scatters(runs: Sequence[RunSummary], varied: dict[str, list[Any]]) -> list[dict[str, Any]]:
    scored = [index for index, run in enumerate(runs) if run.score is not None]
    scatters = []
    for name, column in varied.items():
        values = [column[index] for index in scored]
        numeric = all(map(_is_number, values))
        dots = [
            {"run": index, "x": value if numeric else value_text(value), "y": runs[index].score}
            for index, value in zip(scored, values, strict=True)
        ]
        if len(dots) > 1:
            scatters.append({"name": name, "numeric": numeric, "dots": dots})
    return scatters


def _details(run: RunSummary) -> dict[str, Any]:
    config = run.path / "config.yaml"
    return {
        "run": run,
        "validation": flatten(run.metrics, "/"),
        "setting": setting_facts(run, RunFolder(run.path).provenance()),
        "config": config.read_text("utf-8", "replace") if config.exists() else None,
    }


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(
        value=value_text, thousands=count_text, time=time_text, duration=duration
    )
    environment.tests["finite"] = _is_number
    page, style, script = (
        (_ASSETS / name).read_text("utf-8") for name in ("page.html", "page.css", "page.js")
    )
    # The page's policy lets this one script run, and nothing be fetched.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assets = {"style": style, "script": script, "script_hash": script_hash}
    return environment.from_string(page, globals=assets)
