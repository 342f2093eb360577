"""The table of a search's trials, which grows by a row as each one ends."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from textwrap import indent
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from harness.config import Categorical, IntRange, Range, Searcher
from harness.experiment.display import Display
from harness.experiment.recap import why_trial_ended
from harness.experiment.result import TrialResult
from harness.formatting import brief, printable, trial_name
from harness.runs.summary import best_first
from harness.runs.text import NOTHING

_STATE_STYLES = {
    "completed": "green",
    "failed": "red",
    "invalid": "yellow",
    "interrupted": "yellow",
}
_WIDEST_VALUE = 30
_WIDEST_FLOAT = len("1.234e-05")
_INDENT = " " * len("TRIAL  ")


class TrialTable:
    """Printed rows cannot be widened, so the columns are measured before any trial has ended."""

    def __init__(
        self, display: Display, searcher: Searcher, space: Mapping[tuple[str, ...], Range]
    ) -> None:
        self._display, self._searcher = display, searcher
        self._heading = ["TRIAL", "STATE", "BATCHES", brief(searcher.metric), *_short_names(space)]
        least = [0, len("completed"), 0, _WIDEST_FLOAT, *map(_width, space.values())]
        self._widths = list(map(max, map(cell_len, self._heading), least))
        self._has_heading = False
        self._best: list[TrialResult] = []
        self._causes_shown: set[str] = set()

    def add(self, trial: TrialResult, searched: Mapping[str, Any]) -> None:
        self._display.trial_ended(trial.number)
        self._best = best_first([*self._best, trial], self._searcher.smaller_is_better)[:1]
        is_best = any(best is trial for best in self._best)
        if not self._has_heading:
            self._has_heading = True
            self._display.say("\n" + "".join(self._padded(self._heading)).rstrip(), "bold")
        why = why_trial_ended(trial, self._searcher.metric)
        error = self._error_to_show(trial, why)
        self._print_row(trial, searched, ["best so far" if is_best else "", "" if error else why])
        if error:
            self._display.say(indent(error, _INDENT), "dim")

    def _print_row(self, trial: TrialResult, searched: Mapping[str, Any], notes: list[str]) -> None:
        batches = f"{trial.batches:,}" if trial.batches else NOTHING
        score = NOTHING if trial.score is None else brief(trial.score)
        values = (brief(value, _WIDEST_VALUE) for value in searched.values())
        cells = [trial_name(trial.number), trial.state, batches, score, *values]
        name, state, *rest = self._padded(cells)
        row = Text.assemble(name, (state, _STATE_STYLES.get(trial.state, "")), *rest)
        note, console = printable("; ".join(filter(None, notes)), keep=""), self._display.console
        if note and console.is_terminal and row.cell_len + cell_len(note) > console.width:
            row.rstrip()
            row.append("\n" + _INDENT)
        row.append(note, "dim")
        row.rstrip()
        console.print(row, soft_wrap=True)

    def _error_to_show(self, trial: TrialResult, why: str) -> str | None:
        """Only the first failure of each kind is told in full. The others are in their folders."""
        cause = re.sub(r"\d+|:.*", "", why)
        if trial.state != "failed" or not trial.error or cause in self._causes_shown:
            return None
        self._causes_shown.add(cause)
        return trial.error.strip()

    def _padded(self, cells: Sequence[str]) -> list[str]:
        columns = zip(cells, self._widths, strict=True)
        return [cell + " " * max(width + 2 - cell_len(cell), 1) for cell, width in columns]


def _short_names(paths: Collection[tuple[str, ...]]) -> list[str]:
    """`model.width` is `width`, unless another name ends so too."""
    ends = Counter(path[-1] for path in paths)
    return [brief(path[-1] if ends[path[-1]] == 1 else ".".join(path)) for path in paths]


def _width(axis: Range) -> int:
    if isinstance(axis, Categorical):
        return max(cell_len(brief(value, _WIDEST_VALUE)) for value in axis.vals)
    if isinstance(axis, IntRange):
        return max(len(str(axis.minval)), len(str(axis.maxval)))
    return _WIDEST_FLOAT
