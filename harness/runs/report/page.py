"""What the report shows. `page.html` lays it out, and `scripts/` draws the charts."""

from __future__ import annotations

import base64
import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from harness.errors import UsageError
from harness.formatting import duration, shortened
from harness.runs.files import differences, flatten, write_file
from harness.runs.folder import RunFolder
from harness.runs.metrics import scalars
from harness.runs.report.charts import Charts, is_number
from harness.runs.report.gallery import gallery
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
from harness.runs.text import (
    count_text,
    metric_facts,
    setting_facts,
    time_text,
    value_text,
    why_it_ended,
)

_ASSETS = Path(__file__).parent
_SCRIPTS = ("common", "scales", "plot", "curves", "dots", "media", "table", "main")
_MOST_RUNS_WITH_MEDIA = 4
_MOST_TEST_COLUMNS = 3


def write_report(folders: Iterable[str | os.PathLike[str]], output: str | os.PathLike[str]) -> Path:
    """Write the page about the runs and searches in `folders`, and return its path."""
    output = Path(output)
    if output.suffix not in (".html", ".htm"):
        raise UsageError(f"The report is a web page, so end {output} in .html.")
    entries = gather(folders)
    if not entries:
        raise UsageError("Give at least one run to report on.")
    write_file(output, _render(entries).encode(errors="replace"))
    return output


def _render(entries: Sequence[RunSummary | SearchSummary]) -> str:
    runs = runs_of(entries)
    subject = entries[0] if len(entries) == 1 else None
    search = subject if isinstance(subject, SearchSummary) else None
    single, noun = len(runs) == 1, "trial" if search else "run"
    names, ranking, best = labels(runs), _ranking(runs), runs[0] if single else best_of(runs)
    varied = varied_hyperparameters(runs) if search else _varied_settings(runs)
    charts = Charts(runs, runs.index(best) if best else None)
    with_media = ranking[: 1 if search else _MOST_RUNS_WITH_MEDIA]
    media, media_left_out = gallery([("" if single else names[i], runs[i]) for i in with_media])
    series = [source.label for source in charts.sources] if single else names
    return _template().render(
        title=_title(entries),
        subject=subject,
        search=search,
        runs=runs,
        names=names,
        ranking=ranking,
        best=best,
        states=Counter(run.state for run in runs),
        whys=[why_it_ended(run.state, run.record, run.metric) for run in runs],
        # A run that has failed or is still training has rows that its record does not know of.
        batches=max(sum(run.batches for run in runs), charts.last_batch),
        varied=varied,
        numeric={name for name, column in varied.items() if any(map(is_number, column))},
        tested=_test_columns(runs),
        featured=best and _details(best),
        media_left_out=media_left_out,
        runs_with_media=[names[index] for index in with_media],
        data={
            "single": single,
            "noun": noun,
            "metric": best and best.metric,
            "names": series,
            "order": list(range(len(series))) if single else ranking,
            "charts": charts.of_metrics(),
            "scatters": charts.of_settings(varied),
            "media": media,
        },
    )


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


def _test_columns(runs: Sequence[RunSummary]) -> dict[str, list[float | None]]:
    """The first few numbers of each run's last test, beginning with the searcher's metric."""
    results = [scalars(run.test.metrics) if run.test else {} for run in runs]
    judged_by = {run.metric for run in runs}
    names = dict.fromkeys(name for metrics in results for name in metrics)
    shown = sorted(names, key=lambda name: name not in judged_by)[:_MOST_TEST_COLUMNS]
    return {name: [metrics.get(name) for metrics in results] for name in shown}


def _metric_facts(metrics: Mapping[str, Any]) -> dict[str, str]:
    facts = metric_facts(metrics)
    return {name: shortened(value_text(value, 6), 120) for name, value in facts.items()}


def _details(run: RunSummary) -> dict[str, Any]:
    config = run.path / "config.yaml"
    return {
        "run": run,
        "setting": setting_facts(run, RunFolder(run.path).provenance()),
        "config": config.read_text("utf-8", "replace") if config.exists() else None,
    }


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(
        value=value_text,
        thousands=count_text,
        time=time_text,
        duration=duration,
        metric_facts=_metric_facts,
    )
    environment.tests["finite"] = is_number
    page, style = ((_ASSETS / name).read_text("utf-8") for name in ("page.html", "page.css"))
    parts = ((_ASSETS / "scripts" / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    script = "\n".join(['"use strict";', *parts])
    # The page's policy lets this one script run, and nothing be fetched.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assets = {"style": style, "script": script, "script_hash": script_hash}
    return environment.from_string(page, globals=assets)
