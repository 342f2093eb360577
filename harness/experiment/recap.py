"""What an experiment shows when it ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from harness.config import Config
from harness.errors import HarnessError
from harness.experiment.display import Display
from harness.experiment.result import TrialResult
from harness.formatting import count, nearby, pairs
from harness.job import Outcome
from harness.runs import RunFolder
from harness.runs.text import metric_facts, why_it_ended

REPORT_FILE = "report.html"
TRACE_FILE = "trace.json"


def write_report(folder: Path, display: Display) -> Path | None:
    """A report that cannot be written is no reason to fail a run that has trained."""
    from harness.runs import report

    try:
        return report.write_report([folder], folder / REPORT_FILE)
    except (HarnessError, OSError) as error:
        display.warn(f"No report was written: {error}")
        return None


def show_trial(display: Display, trial: TrialResult, metric: str, report: Path | None) -> None:
    heading = {"stopped": "Stopped early"}.get(trial.state, trial.state.capitalize())
    heading += f" after {count(trial.batches, 'batch')}"
    if trial.state == "stopped" and (why := why_trial_ended(trial, metric)):
        heading += f": {why}"
    display.say(f"\n{heading}", "bold")
    facts: dict[str, Any] = {"validation": pairs(metric_facts(trial.metrics))}
    if trial.folder:
        facts |= {
            "folder": trial.folder,
            "checkpoint": trial.checkpoint and nearby(trial.checkpoint),
        }
        if trial.best_checkpoint and trial.best_checkpoint != trial.checkpoint:
            facts["best"] = best_checkpoint_text(trial, metric)
    show_facts(display, facts | {"report": report})
    show_profile(display, trial)


def report_and_show(display: Display, config: Config, folder: Path, outcome: Outcome) -> None:
    """End a run that a script has made for itself as `harness run` would end it."""
    trial = TrialResult(1, hyperparameters=config.hyperparameters, folder=folder, **asdict(outcome))
    show_trial(display, trial, config.searcher.metric, write_report(folder, display))


def why_trial_ended(trial: TrialResult, metric: str) -> str:
    record = dict(vars(trial))
    if trial.state == "stopped" and trial.folder:
        with suppress(HarnessError):  # The trial's result stands, whatever became of its folder.
            record = RunFolder(trial.folder).record()
    return why_it_ended(trial.state, record, metric)


def best_checkpoint_text(trial: TrialResult, metric: str) -> str:
    """With the checkpoint's own metric: the best validation may have no checkpoint."""
    assert trial.folder and trial.best_checkpoint
    value = RunFolder(trial.folder).record().get("best_checkpoint_metric", trial.best_metric)
    return f"{nearby(trial.best_checkpoint)} ({pairs({metric: value})})"


def show_tally(display: Display, trials: Sequence[TrialResult]) -> None:
    if not trials:
        return
    states = Counter(trial.state for trial in trials)
    tally = ", ".join(f"{number} {state}" for state, number in sorted(states.items()))
    batches = count(sum(trial.batches for trial in trials), "batch")
    display.say(f"\n{count(len(trials), 'trial')} ({tally}), {batches} in all", "bold")


def show_facts(display: Display, facts: Mapping[str, Any]) -> None:
    # Not a table, which would break a long path in two.
    for name, value in facts.items():
        if value:
            display.say(f"  {name:<11} {nearby(value) if isinstance(value, Path) else value}")


def show_profile(display: Display, trial: TrialResult) -> None:
    if not trial.profile:
        return
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("part of a batch")
    table.add_column("ms", justify="right")
    table.add_column("share", justify="right")
    total = sum(trial.profile.values())
    for part, seconds in [*trial.profile.items(), ("total", total)]:
        table.add_row(Text(part), f"{seconds * 1000:.3f}", f"{seconds / (total or 1):.0%}")
    display.say("")
    display.table(table)
    if trial.folder and (trace := trial.folder / TRACE_FILE).exists():
        display.say(f"\nThe trace is {nearby(trace)}; Perfetto or chrome://tracing opens it.")
