"""Runs and searches as `ls`, `show`, `compare` and the report see them. Only reads."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.runs.files import differences, flatten, read_document
from harness.runs.folder import FORMAT, RECORD_FILE, RunFolder
from harness.runs.lock import is_locked
from harness.runs.tested import RecordedTest, read_tests

SEARCH_FILE = "search.json"
SEARCH_FORMAT = 1


@dataclass(frozen=True)
class RunSummary:
    """A run as its record describes it."""

    path: Path
    record: dict[str, Any]
    state: str
    """The record's; or `died` if its process is gone, or `unreadable`."""

    @property
    def config(self) -> dict[str, Any]:
        return self.record.get("config", {})

    @cached_property
    def hyperparameters(self) -> dict[str, Any]:
        return flatten(self.config.get("hyperparameters", {}))

    @property
    def metric(self) -> str | None:
        return self.config.get("searcher", {}).get("metric")

    @property
    def smaller_is_better(self) -> bool:
        return self.config.get("searcher", {}).get("smaller_is_better", True)

    @property
    def batches(self) -> int:
        return self.record.get("batches") or 0

    @property
    def metrics(self) -> dict[str, Any]:
        """The last validation's."""
        return self.record.get("metrics") or {}

    @cached_property
    def tests(self) -> list[RecordedTest]:
        """Its results on the test data, oldest first."""
        try:
            return read_tests(self.path)
        except UsageError as error:  # The rest of the run can still be shown.
            warnings.warn(str(error), stacklevel=1)
            return []

    @property
    def test(self) -> RecordedTest | None:
        """The result that was recorded last."""
        return self.tests[-1] if self.tests else None

    @property
    def score(self) -> float | None:
        """The best value of the searcher's metric so far."""
        for value in self.record.get("best_metric"), self.metrics.get(self.metric or ""):
            if isinstance(value, int | float) and math.isfinite(value):
                return value
        return None

    @property
    def best_checkpoint_text(self) -> str | None:
        """With its own metric, where that is not the run's best."""
        location, own = (
            self.record.get("best_checkpoint"),
            self.record.get("best_checkpoint_metric"),
        )
        if location and isinstance(own, float) and own != self.score:
            return f"{location} ({self.metric} {own:.6g})"
        return location

    @property
    def elapsed(self) -> float | None:
        """Seconds from its first start to its last update, pauses included."""
        return self.record["updated"] - self.record["created"] if "created" in self.record else None

    def as_json(self) -> dict[str, Any]:
        recorded = ("name", "created", "updated", "seed", "backend", "ranks", "batches")
        results = ("checkpoint", "best_checkpoint", "error")
        return {
            "kind": "run",
            "path": str(self.path),
            "state": self.state,
            **{key: self.record.get(key) for key in recorded},
            "metric": self.metric,
            "best_metric": self.score,
            "metrics": self.metrics,
            "tests": [asdict(each) for each in self.tests],
            "hyperparameters": self.config.get("hyperparameters", {}),
            **{key: self.record.get(key) for key in results},
        }


@dataclass(frozen=True)
class SearchSummary:
    """A search as its record describes it, with its trials."""

    path: Path
    record: dict[str, Any]
    state: str
    trials: list[RunSummary]

    @property
    def searcher(self) -> str | None:
        return self.record.get("searcher")

    @property
    def best_trial(self) -> RunSummary | None:
        return best_of(self.trials)

    def as_json(self) -> dict[str, Any]:
        best = self.best_trial
        times = [trial.record["created"] for trial in self.trials if "created" in trial.record]
        return {
            "kind": "search",
            "path": str(self.path),
            "state": self.state,
            "name": self.record.get("name"),
            "created": min(times, default=None),
            "searcher": self.searcher,
            "trials": len(self.trials),
            "batches": sum(trial.batches for trial in self.trials),
            "metric": self.record.get("metric"),
            "best_metric": best.score if best else None,
            "best_trial": str(best.path) if best else None,
            "error": self.record.get("error"),
        }


def read(path: str | os.PathLike[str]) -> RunSummary | SearchSummary:
    """The run or the search in a folder."""
    folder = Path(os.path.abspath(path))
    if (folder / SEARCH_FILE).is_file():
        return read_search(folder)
    if (folder / RECORD_FILE).is_file():
        return _read_run(folder)
    problem = f"has no {RECORD_FILE} or {SEARCH_FILE}" if folder.exists() else "does not exist"
    raise UsageError(f"{path} is not a run: it {problem}. `harness ls FOLDER` lists runs.")


def read_search(folder: Path) -> SearchSummary:
    record = read_document(folder / SEARCH_FILE, SEARCH_FORMAT)
    records = (folder / "trials").glob(f"*/{RECORD_FILE}")
    # By length first, so that 10000 follows 9999.
    trials = sorted((path.parent for path in records), key=lambda p: (len(p.name), p.name))
    runs = [_read_or_mark(each, _read_run) for each in trials]
    return SearchSummary(folder, record, _state(folder, record), runs)


def find(folder: Path, depth: int = 3) -> Iterator[RunSummary | SearchSummary]:
    """The runs and searches in or under `folder`. One that cannot be read is marked as such."""
    if is_run_or_search(folder):
        yield _read_or_mark(folder, read)
    elif depth:
        for child in sorted(folder.glob("[!.]*")):
            if os.access(child, os.X_OK) and child.is_dir():
                yield from find(child, depth - 1)


def gather(paths: Iterable[str | os.PathLike[str]]) -> list[RunSummary | SearchSummary]:
    """What is in each of `paths`: a run, a search, or any number of them further down."""
    entries = []
    for path in map(Path, paths):
        # `read` explains a path that has nothing, or whose own record is unreadable.
        entries += [read(path)] if is_run_or_search(path) else list(find(path)) or [read(path)]
    return entries


def is_run_or_search(folder: Path) -> bool:
    return os.path.isfile(folder / RECORD_FILE) or os.path.isfile(folder / SEARCH_FILE)


def project_of(file: Path) -> Path | None:
    """The project that a YAML file in a run's or a search's folder was written for."""
    beside = {"config.yaml": (RECORD_FILE, FORMAT), "best.yaml": (SEARCH_FILE, SEARCH_FORMAT)}
    with suppress(KeyError, UsageError):
        name, known_format = beside[file.name]
        project = Path(read_document(file.parent / name, known_format)["project"])
        return project_or_here(project)
    return None


def project_or_here(project: Path) -> Path:
    """A recorded project, or the working directory if it has moved."""
    if project.is_dir():
        return project
    warnings.warn(f"The project {project} is gone: using the code in {Path.cwd()}.", stacklevel=1)
    return Path.cwd()


def runs_of(entries: Iterable[RunSummary | SearchSummary]) -> list[RunSummary]:
    """Each run once, with searches opened into their trials."""
    groups = (entry.trials if isinstance(entry, SearchSummary) else [entry] for entry in entries)
    return list({run.path: run for group in groups for run in group}.values())


def ranked(runs: Sequence[RunSummary]) -> list[RunSummary]:
    """The runs that can win, best first. Nothing is ranked if their metrics differ."""
    judged_by = {(run.metric, run.smaller_is_better) for run in best_first(runs, True)}
    return best_first(runs, judged_by.pop()[1]) if len(judged_by) == 1 else []


def best_first(trials: Iterable[Any], smaller_is_better: bool) -> list[Any]:
    """Those that can win, by their `state` and `score`; of equals, the one with more `batches`."""
    sign = 1 if smaller_is_better else -1
    able = (t for t in trials if t.score is not None and t.state not in ("failed", "invalid"))
    return sorted(able, key=lambda trial: (sign * trial.score, -trial.batches))


def best_of(runs: Sequence[RunSummary]) -> RunSummary | None:
    return next(iter(ranked(runs)), None)


def labels(runs: Sequence[RunSummary]) -> list[str]:
    """Short, distinct names: each run's path below the folder that they all share."""
    if not runs:
        return []
    shared = os.path.commonpath([run.path.parent for run in runs])
    return [str(run.path.relative_to(shared)) for run in runs]


def varied_hyperparameters(runs: Sequence[RunSummary]) -> dict[str, list[Any]]:
    """Those whose value differs between `runs`, each with its values in the order of `runs`."""
    readable = [run.hyperparameters for run in runs if run.config]
    return {key: [run.hyperparameters.get(key) for run in runs] for key in differences(readable)}


def _read_run(folder: Path) -> RunSummary:
    record = RunFolder(folder).record()
    state = _state(folder, record)
    if state == "died":  # It may have finished after its record was read.
        record = RunFolder(folder).record()
        state = _state(folder, record)
    return RunSummary(folder, record, state)


def _read_or_mark(folder: Path, reader: Callable[[Path], Any]) -> Any:
    try:
        return reader(folder)
    except UsageError as error:
        return RunSummary(Path(os.path.abspath(folder)), {"error": str(error)}, "unreadable")


def _state(folder: Path, record: Mapping[str, Any]) -> str:
    state = str(record.get("state"))
    return "died" if state == "running" and not is_locked(folder) else state
