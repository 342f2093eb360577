"""A run's best checkpoint and a search's best trial. Any substitute is announced."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path

from harness.errors import UsageError
from harness.formatting import trial_name
from harness.runs.folder import RunFolder
from harness.runs.locations import recorded_best
from harness.runs.metrics import read_metrics
from harness.runs.storage import Storage
from harness.runs.store.checkpoint import Checkpoint, DamagedCheckpoint
from harness.runs.summary import SearchSummary

Notify = Callable[[str], None]


def best_checkpoint(folder: RunFolder, notify: Notify) -> Checkpoint | None:
    """One that was lost is an error. Where none was kept, the next best is announced."""
    record, store = folder.record(), folder.recorded_checkpoints()
    searcher = record["config"]["searcher"]
    name, sign = searcher["metric"], 1 if searcher["smaller_is_better"] else -1
    found = store.best()
    if not (found or store.committed()):
        return store.latest(notify)  # It tells of those that are missing.

    if (recorded := recorded_best(record)) is not None and (loss := store.loss_of(recorded)):
        value = record.get("best_checkpoint_metric", record.get("best_metric"))
        if not found or value is None or sign * value <= sign * found[1]:
            instead = f" The next best is {found[0]}: name it to use it." if found else ""
            raise DamagedCheckpoint(f"{loss} It was the best of {folder.path}.{instead}")
    if not found:
        notify(f"No checkpoint of {folder.path} has a metric: using the latest.")
        return store.latest(notify)

    rows = (row for row in read_metrics(folder.metrics_file) if row["kind"] == "validation")
    values = ((row["metrics"].get(name), row["batches"]) for row in rows)
    numbers = [(v, at) for v, at in values if isinstance(v, int | float) and not math.isnan(v)]
    value, batches = min(numbers, key=lambda each: sign * each[0], default=(found[1], 0))
    if sign * value < sign * found[1]:
        notify(
            f"The best validation, {name} {value:.6g} at batch {batches}, has no whole checkpoint. "
            f"Using {found[0]}, with {name} {found[1]:.6g}."
        )
    return Checkpoint(Storage(found[0]))


def best_trial(search: SearchSummary, notify: Notify) -> Path:
    best, number = search.best_trial, search.record.get("best_trial")
    readable = {trial.path.name for trial in search.trials if trial.config}
    if isinstance(number, int) and trial_name(number) not in readable:
        instead = f" The next best is {best.path}: name it to use it." if best else ""
        folder = search.path / "trials" / trial_name(number)
        raise UsageError(f"The best trial, {folder}, is missing or damaged.{instead}")
    if best is None:
        raise UsageError(f"No trial of the search in {search.path} has been validated yet.")
    for folder in sorted((search.path / "trials").glob("[0-9]*/")):
        if folder.name not in readable:
            notify(f"{folder} cannot be read, so the best is chosen without it.")
    if search.state != "completed":
        notify(f"The search has not finished: using the best trial so far, {best.path}.")
    return best.path
