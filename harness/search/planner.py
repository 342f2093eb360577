"""A search's decisions: which trial comes next, and which stop early.

Each decision is in the journal before it is acted on. Replaying the journal brings a killed search
back to where it was, so that no trial is lost, repeated or judged twice.
"""

from __future__ import annotations

import json
import math
import os
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config import Config, Experiment
from harness.config.amend import amend
from harness.errors import UsageError
from harness.experiment.result import TrialResult
from harness.runs.files import writing
from harness.search import asha
from harness.search.sampling import Grid, Point, Random, Tpe, derive_seed, values_at

MOST_REJECTIONS_IN_A_ROW = 50


@dataclass(frozen=True)
class PlannedTrial:
    """A trial that has been drawn: its hyperparameters, and its ASHA bracket if any."""

    number: int
    point: Point
    bracket: int | None


class Planner:
    """Safe to call from the threads that watch trials."""

    def __init__(self, experiment: Experiment, journal: Path) -> None:
        self._experiment = experiment
        self._journal = journal
        self._lock = threading.Lock()
        searcher = experiment.config.searcher
        self._sampler = _sampler(experiment)
        self._brackets = asha.brackets(searcher) if searcher.name == "adaptive_asha" else []
        self._rejected: set[int] = set()
        self._rejections_in_a_row = 0
        self.trials: list[PlannedTrial] = []
        for entry in _read_journal(journal):
            self._replay(entry)

    @property
    def size(self) -> int:
        """How many trials the search is to have. A rejected draw is replaced, except on a grid."""
        if isinstance(self._sampler, Grid):
            return self._sampler.size
        return (self._experiment.config.searcher.max_trials or 1) + len(self._rejected)

    @property
    def gave_up(self) -> bool:
        replaces = not isinstance(self._sampler, Grid)
        return replaces and self._rejections_in_a_row >= MOST_REJECTIONS_IN_A_ROW

    def next_trial(self) -> PlannedTrial | None:
        with self._lock:
            if len(self.trials) >= self.size or self.gave_up:
                return None
            number = len(self.trials) + 1
            trial = PlannedTrial(number, self._sampler.draw(number), self._bracket_with_room())
            self._record({"trial": number, "point": trial.point, "bracket": trial.bracket})
            self.trials.append(trial)
            return trial

    def values(self, trial: PlannedTrial) -> dict[tuple[str, ...], Any]:
        return values_at(trial.point, self._experiment.space)

    def config(self, trial: PlannedTrial) -> Config:
        """A trial's whole config, with a seed of its own and validations at its rungs."""
        config = self._experiment.resolve(self.values(trial))
        seed = derive_seed(config.reproducibility.experiment_seed, "trial", trial.number)
        changes: dict[str, Any] = {"reproducibility.experiment_seed": seed}
        if trial.bracket is not None and (rungs := self._brackets[trial.bracket].rungs):
            unit, own = config.searcher.max_length.unit, config.min_validation_period
            if not (own and own.value and own.unit == unit and rungs[0] % own.value == 0):
                changes["min_validation_period"] = {unit: rungs[0]}
        return amend(config, changes)

    def should_stop(self, trial: PlannedTrial, length: float, value: float) -> bool:
        """Judge a trial by its metric after `length` of training, in `max_length`'s unit."""
        if trial.bracket is None:
            return False
        bracket = self._brackets[trial.bracket]
        with self._lock:
            while (rung := bracket.next_rung(trial.number)) is not None and length >= rung:
                finite = value if math.isfinite(value) else None
                self._record({"trial": trial.number, "rung": rung, "value": finite})
                bracket.judge(trial.number, math.nan if finite is None else finite)
            return bracket.has_stopped(trial.number)

    def stop_reason(self, trial: PlannedTrial) -> str:
        """Once `should_stop` has said that it should."""
        assert trial.bracket is not None
        return self._brackets[trial.bracket].stop_reason(trial.number)

    def finish(self, result: TrialResult) -> None:
        with self._lock:
            self._sampler.tell(result.number, result.score)
            if result.state == "invalid":
                self._rejected.add(result.number)
                self._rejections_in_a_row += 1
            else:
                self._rejections_in_a_row = 0

    def _bracket_with_room(self) -> int | None:
        taken = Counter(t.bracket for t in self.trials if t.number not in self._rejected)
        return next((i for i, b in enumerate(self._brackets) if taken[i] < b.quota), None)

    def _record(self, entry: dict[str, Any]) -> None:
        with writing(self._journal), self._journal.open("a") as file:
            file.write(json.dumps(entry) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def _replay(self, entry: dict[str, Any]) -> None:
        number = entry["trial"]
        if "point" in entry:
            self.trials.append(PlannedTrial(number, entry["point"], entry["bracket"]))
            self._sampler.restore(number, entry["point"])
        else:
            bracket = self.trials[number - 1].bracket
            assert bracket is not None
            value = entry["value"]
            self._brackets[bracket].judge(number, math.nan if value is None else value)


def _sampler(experiment: Experiment) -> Random | Grid:
    config = experiment.config
    if config.searcher.name == "grid":
        return Grid(experiment.space)
    kind = Tpe if config.searcher.name == "tpe" else Random
    seed = config.reproducibility.experiment_seed
    return kind(experiment.space, seed, config.searcher.smaller_is_better)


def _read_journal(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    # What follows the last newline was cut short by a crash, and was never acted on.
    *lines, torn = path.read_bytes().split(b"\n")
    if torn:
        os.truncate(path, path.stat().st_size - len(torn))
    entries = []
    for number, line in enumerate(lines, 1):
        try:
            entries.append(json.loads(line))
        except ValueError:
            raise UsageError(
                f"{path}:{number}: this line is damaged, so the search cannot be resumed. "
                "Its trials are intact; start a new search in another folder."
            ) from None
    return entries
