"""What `ls`, `show` and `compare` print. It is plain text: nothing in a name is read as markup."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from harness.formatting import nearby, printable, shortened, table
from harness.runs.files import differences, flatten, to_strict_json
from harness.runs.folder import RunFolder
from harness.runs.summary import RunSummary, SearchSummary, best_of, labels, varied_hyperparameters
from harness.runs.text import (
    count_text,
    distinct_texts,
    metric_facts,
    setting_facts,
    time_text,
    value_text,
    why_it_ended,
)

MAX_RUNS_SIDE_BY_SIDE = 6
_clip = partial(shortened, width=48)


def listing(entries: Sequence[RunSummary | SearchSummary]) -> str:
    rows = [["RUN", "NAME", "STATE", "BATCHES", "METRIC", "BEST", "STARTED"]]
    for entry in entries:
        facts = entry.as_json()
        name = _clip(value_text(facts["name"]))
        if isinstance(entry, SearchSummary):
            name += f" ({entry.searcher}, {len(entry.trials)} trials)"
        result = [value_text(facts["metric"]), value_text(facts["best_metric"])]
        batches, started = count_text(facts["batches"]), time_text(facts["created"])
        rows.append([nearby(entry.path), name, entry.state, batches, *result, started])
    return table(rows)


def trial_listing(search: SearchSummary) -> str:
    trials, best = search.trials, search.best_trial
    varied = varied_hyperparameters(trials)
    rows = [["TRIAL", "STATE", "BATCHES", value_text(search.record.get("metric")), *varied, ""]]
    for index, trial in enumerate(trials):
        result = [trial.state, count_text(trial.record.get("batches")), value_text(trial.score)]
        values = [_clip(value_text(column[index])) for column in varied.values()]
        notes = [
            "best" if trial is best else "",
            why_it_ended(trial.state, trial.record, trial.metric),
        ]
        rows.append([trial.path.name, *result, *values, "; ".join(filter(None, notes))])
    return table(rows)


def run_details(run: RunSummary) -> str:
    record = run.record
    why = "" if record.get("error") else why_it_ended(run.state, record, run.metric)
    state = f"{run.state} ({why})" if why else run.state
    overview = {
        "name": record.get("name"),
        "folder": nearby(run.path),
        "state": state,
        "batches": count_text(record["batches"]) if record.get("batches") else None,
        f"best {run.metric}": run.score,
        "best checkpoint": run.best_checkpoint_text,
        "checkpoint": record.get("checkpoint"),
    }
    return _paragraphs(
        _facts({name: value for name, value in overview.items() if value is not None}),
        _error(record.get("error")),
        _section("Last validation", metric_facts(run.metrics)),
        *_tests(run),
        _section("Hyperparameters", run.hyperparameters),
        _section("Setting", setting_facts(run, RunFolder(run.path).provenance())),
    )


def search_details(search: SearchSummary) -> str:
    best = search.best_trial
    overview = {
        "name": search.record.get("name"),
        "folder": nearby(search.path),
        "state": search.state,
        "searcher": search.searcher,
        "trials": len(search.trials),
    }
    if best:
        overview |= {
            "best trial": nearby(best.path),
            f"best {best.metric}": best.score,
            "best checkpoint": best.best_checkpoint_text,
        }
    tests = [text for each in search.trials for text in _tests(each, f"trial {each.path.name}'s")]
    error = _error(search.record.get("error"))
    return _paragraphs(_facts(overview), error, trial_listing(search), *tests)


def compare(runs: Sequence[RunSummary]) -> dict[str, Any]:
    """What differed between `runs`, and what came of it."""
    best = best_of(runs)
    return {
        "runs": [run.as_json() for run in runs],
        "config": differences([run.config for run in runs]),
        "setting": differences([_comparable_setting(run) for run in runs]),
        "best": str(best.path) if best else None,
    }


def comparison(runs: Sequence[RunSummary]) -> str:
    found, names, best = compare(runs), labels(runs), best_of(runs)
    differed = found["config"] | found["setting"]
    results = _results(runs)
    results["batches"] = list(map(count_text, results["batches"]))

    def rows(columns: Mapping[str, list[Any]]) -> list[list[str]]:
        return [[key, *map(_clip, distinct_texts(values))] for key, values in columns.items()]

    if len(runs) > MAX_RUNS_SIDE_BY_SIDE:
        text = table(zip(["RUN", *names], *rows(results), *rows(differed), strict=True))
    else:
        blank = [""] * len(runs)
        heading = ["WHAT DIFFERED" if differed else "NOTHING DIFFERED", *names]
        outcome = [["", *blank], ["WHAT CAME OF IT", *blank], *rows(results)]
        text = table([heading, *rows(differed), *outcome])
    return _paragraphs(text, f"Best: {printable(names[runs.index(best)], keep='')}" if best else "")


def comparison_csv(runs: Sequence[RunSummary]) -> str:
    """A row for each run, with every digit."""
    found = compare(runs)
    columns = {"run": labels(runs)} | _results(runs) | found["config"] | found["setting"]
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(_cell, r) for r in rows)
    return text.getvalue().removesuffix("\n")


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(to_strict_json(value))
    if not isinstance(value, str):
        return value
    # A spreadsheet would run such text as a formula.
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value, keep="")


def _results(runs: Sequence[RunSummary]) -> dict[str, list[Any]]:
    """What came of the runs, each result with its values in their order."""
    results: dict[str, list[Any]] = {
        "state": [run.state for run in runs],
        "batches": [run.record.get("batches") for run in runs],
    }
    for metric in dict.fromkeys(run.metric for run in runs):
        results[f"best {metric}"] = [run.score if run.metric == metric else None for run in runs]
    results |= _columns("last", [run.metrics for run in runs])
    if any(tests := [run.test for run in runs]):
        results["tested"] = [test and test.subject for test in tests]
        results |= _columns("test", [test.metrics if test else {} for test in tests])
    return results


def _columns(prefix: str, by_run: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    flat = [flatten(metrics, "/") for metrics in by_run]
    names = dict.fromkeys(name for metrics in flat for name in metrics)
    return {f"{prefix} {name}": [metrics.get(name) for metrics in flat] for name in names}


def _tests(run: RunSummary, whose: str = "the") -> list[str]:
    return [
        _section(printable(f"Test of {whose} {test.subject}", keep=""), metric_facts(test.metrics))
        for test in run.tests
    ]


def _comparable_setting(run: RunSummary) -> dict[str, Any]:
    provenance = RunFolder(run.path).provenance()
    git = provenance.get("git") or {}
    hashes = {"commit": git.get("commit"), "diff": git.get("diff_sha256")}
    return {
        **{key: run.record.get(key) for key in ("seed", "backend", "ranks")},
        "git": {key: value and value[:10] for key, value in hashes.items()},
        **{key: provenance.get(key, {}) for key in ("python", "hardware", "packages")},
    }


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _section(title: str, facts: Mapping[str, Any]) -> str:
    return f"{title}\n{_facts(facts, indent='  ')}" if facts else ""


def _error(error: Any) -> str:
    lines = [f"  {printable(line)}" for line in str(error).splitlines()]
    return "\n".join(["Error", *lines]) if error else ""


def _facts(facts: Mapping[str, Any], indent: str = "") -> str:
    return table([[indent + name, value_text(value, digits=6)] for name, value in facts.items()])
