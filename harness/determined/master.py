"""What Determined's master does for a Core API script: it keeps the metrics and the checkpoints,
and says when to stop. Every rank has one, and rank 0's writes to the run's folder.

Its methods take and give plain values, so that `workers` can offer them to other processes.
"""

from __future__ import annotations

import hashlib
import json
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.determined.origin import Origin
from harness.determined.script_store import ScriptStore
from harness.determined.translation import Translation
from harness.errors import HarnessError, InvalidHP
from harness.job import ASKED_TO_STOP, Ending, Outcome, Progress, Started, Validated
from harness.runs import RunFolder
from harness.runs.files import to_strict_json
from harness.runs.metrics import MetricsLog, read_metrics
from harness.runs.summary import SEARCH_FILE, read_search
from harness.training.run_state import RunState

Metrics = dict[str, Any]
Report = tuple[int, str, int, Metrics]
"""The rank, the group, the steps completed and the metrics."""


@dataclass
class _Stop:
    """What has asked the script to end, and whether it has heard."""

    by_signal: bool = False
    by_searcher: bool = False
    at_full_length: bool = False
    by_script: bool = False
    is_acknowledged: bool = False
    rejection: str | None = None

    @property
    def ending(self) -> Ending:
        if self.by_script or (self.is_acknowledged and self.by_searcher):
            return "stopped"
        is_cut_short = self.is_acknowledged and self.by_signal and not self.at_full_length
        return "interrupted" if is_cut_short else "completed"


class Master:
    """Stands in for the master on one rank. Reports reach the chief's in `synchronize`."""

    def __init__(self, run: RunState, translation: Translation, origin: Origin) -> None:
        self._run, self._translation, self._origin = run, translation, origin
        self._searcher = run.config.searcher
        self._is_chief = run.collectives.rank == 0
        self._folder = RunFolder(run.job.folder, run.job.start)
        self._scratch = self._folder.path / ".scratch"
        self._stop = _Stop()
        self._unsent: list[Report] = []
        self._log: MetricsLog | None = None
        self._rows = 0
        self._validations: dict[int, Metrics] = {}
        self._steps = origin.batches
        self._gives_operations = False
        self.is_connected = self.has_recorded = False
        self.is_superseded = False
        """Set once `Trainer.fit` records the run."""
        self.serves_workers = False
        """Whether the script runs in other processes, while the ranks only wait for it."""

    def earlier_outcome(self) -> Outcome | None:
        """All ranks call it. Without a length in the file, only this tells that a run is done."""
        record = self._folder.record() if self._is_chief else {}
        ending = record.get("script_ending") or {}
        outcome = None
        if ending.get("settings") == self._settings and self._searcher.max_length.is_open:
            self.notify(
                "A trial has finished already, so its script is not run again. To go on, change "
                "its arguments, hyperparameters or `data`."
            )
            known = ("batches", "metrics", "checkpoint", "best_metric", "best_checkpoint")
            outcome = Outcome(
                ending["state"], **{key: record[key] for key in known if key in record}
            )
        elif ending:
            self._folder.update(script_ending=None)
        return self._run.collectives.broadcast_object(outcome)

    def connect(self, storage: str | None, logs_to_tensorboard: bool) -> None:
        """`core.init` was called with these."""
        self._run.logs_to_tensorboard = logs_to_tensorboard
        self._store.mirror = storage or self._store.mirror
        if self._is_chief and not self.is_connected:
            self._begin()
        self.is_connected = True

    def _begin(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._keep_earlier_rows(None, 0)
        ranks, length = self._run.collectives, self._length
        total = length if self.configured_unit() == "batches" and not self._run.job.test else None
        size, name = (1, "single") if self.serves_workers else (ranks.size, ranks.name)
        self._run.emit(Started(name, size, ranks.device.type, self._steps, total, None))

    def end(self) -> Outcome:
        """All ranks call it, once the script has returned."""
        self.serves_workers = False
        self.synchronize()
        outcome = self._conclude() if self._is_chief else None
        outcome, rejection = self._run.collectives.broadcast_object((outcome, self._stop.rejection))
        if rejection:
            raise InvalidHP(rejection)
        assert outcome
        return outcome

    def close(self) -> None:
        if self._log:
            self._log.close()
        if self._is_chief:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def notify(self, text: str) -> None:
        self._run.notify(text)

    def set_status(self, status: str) -> None:
        self._run.collectives.heartbeat.mark(self._steps, str(status))

    # Metrics

    def report(self, rank: int, group: str, steps: int, metrics: Metrics) -> None:
        self._run.collectives.heartbeat.mark(steps, "in the script")
        if not self._is_chief:
            self._unsent.append((rank, group, steps, metrics))
            return
        if rank:  # All ranks may report one name, and the searcher must know which is meant.
            metrics = {f"rank-{rank}/{name}": value for name, value in metrics.items()}
        self._append(group, steps, metrics)
        if group == "validation":
            self._validate(steps, metrics, self._time_of)
        elif group == "training":
            shown = {name: value for name, value in metrics.items() if name.endswith("loss")}
            self._run.emit(Progress(self._steps, _epoch(metrics), 0.0, _numbers(shown)))

    def best_validation(self) -> float | None:
        """The best value of the searcher's metric. In a search, that of all its trials."""
        search = self._folder.path.parent.parent
        if self._searcher.name != "single" and (search / SEARCH_FILE).is_file():
            return best.score if (best := read_search(search).best_trial) else None
        return self._folder.record().get("best_metric")

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        self._folder.update(metadata=metadata)

    def metadata(self) -> dict[str, Any] | None:
        return self._folder.record().get("metadata")

    def tensorboard_path(self, rank: int) -> Path:
        path = self._folder.tensorboard_dir / (f"rank-{rank}" if rank else "trial")
        path.mkdir(parents=True, exist_ok=True)
        return path

    def _append(self, group: str, steps: int, metrics: Metrics) -> None:
        self._claim()
        if self._log is None:
            self._keep_earlier_rows(group, steps)
            self._log = self._folder.metrics_log(keep_rows=self._rows)
        self._log.tensorboard = self._run.logs_to_tensorboard
        self._log.append(group, steps, _epoch(metrics), metrics)
        self._rows += 1
        if group in ("training", "validation"):
            self._steps = max(self._steps, steps)

    def _keep_earlier_rows(self, group: str | None, steps: int) -> None:
        """On resuming, keep the rows of metrics that the script will not report again.

        Its first report, of `group` at `steps`, shows where it goes on. A report at step 0 shows
        nothing, since scripts give a baseline whenever they start.
        """
        origin = self._origin
        self._rows, self._validations = 0, {}
        for row in read_metrics(self._folder.metrics_file) if origin.storage_id else ():
            is_later = self._rows >= origin.rows and row["batches"] > origin.batches
            if row["batches"] >= steps and (is_later or (steps and row["kind"] == group)):
                break
            self._rows += 1
            if row["kind"] == "validation":
                self._validations.setdefault(row["batches"], {}).update(row["metrics"])

    def _validate(
        self, steps: int, reported: Metrics, time_of: Callable[[int, Metrics], float]
    ) -> None:
        """Reports for one step are parts of one validation."""
        name = self._searcher.metric
        metrics = self._validations[steps] = self._validations.pop(steps, {}) | reported
        if name not in reported:
            self._folder.update(batches=self._steps, metrics=metrics)
            return
        if name not in _numbers(reported):
            raise HarnessError(f"searcher.metric is {name!r}, but that is not a number.")
        self._store.score(steps, float(reported[name]))
        self._folder.update(best_metric=self._best_metric())
        time = time_of(steps, metrics)
        if self._run.emit(Validated(steps, _epoch(metrics), metrics, length=time)):
            self._stop.by_searcher = True
        elif self._is_asha and time >= (self._length or math.inf):
            self._stop.at_full_length = True
        else:
            return
        (self.scratch() / "stop").touch()  # for ranks that do not ask the chief

    def _time_of(self, steps: int, metrics: Metrics) -> float:
        """How far a validation is on ASHA's way. Operations are judged as they are completed."""
        name = self._translation.time_metric
        if not self._is_asha or (self._gives_operations and not name):
            return 0
        name = name or self.configured_unit() or "batches"
        time = _numbers({"batches": steps} | metrics).get(name)
        if time is None:
            raise HarnessError(
                f"adaptive_asha measures training in {name!r}, but the validation metrics have no "
                f"such number. Report it with {self._searcher.metric!r}, or name another as "
                "searcher.time_metric."
            )
        return time

    def _best_metric(self) -> float | None:
        found = (_numbers(each).get(self._searcher.metric) for each in self._validations.values())
        values = [value for value in found if value is not None and not math.isnan(value)]
        return (min if self._searcher.smaller_is_better else max)(values, default=None)

    # Checkpoints

    def store_checkpoint(
        self, storage_id: str, steps: int, files: dict[str, str], metadata: dict[str, Any]
    ) -> str:
        self._claim()
        self._run.collectives.heartbeat.mark(steps, "checkpoint")
        if self._log:
            self._log.sync()
        metrics = self._validations.get(steps, {})
        metric = _numbers(metrics).get(self._searcher.metric)
        location = self._store.add(
            storage_id, steps, files, metadata, metric, metrics=metrics, rows=self._rows
        )
        self._steps = max(self._steps, steps)
        self._folder.update(batches=self._steps)
        self._run.collectives.heartbeat.mark(steps, "in the script")
        return location

    def fetch_checkpoint(self, storage_id: str) -> tuple[Path, list[str]]:
        return self._store.fetch(storage_id)

    def checkpoint_metadata(self, storage_id: str) -> dict[str, Any]:
        return self._store.metadata(storage_id)

    def delete_checkpoint(self, storage_id: str) -> None:
        self._store.delete(storage_id)

    def scratch(self) -> Path:
        """On the run's disk, because a checkpoint may be too large for the temporary one."""
        self._scratch.mkdir(exist_ok=True)
        return self._scratch

    @cached_property
    def _store(self) -> ScriptStore:
        trial_id = self._origin.trial_id or self._run.job.trial_id
        return ScriptStore(self._run, self._folder, self.scratch, trial_id)

    def _claim(self) -> None:
        if self.is_superseded:
            raise HarnessError("`Trainer.fit` has recorded this run, so the Core API cannot.")
        self.has_recorded = True

    # The searcher, and stopping

    def configured_unit(self) -> str | None:
        is_named = self._length and not self._translation.has_own_unit
        return self._searcher.max_length.unit if is_named else None

    def next_operation(self, after: int) -> int | None:
        self._gives_operations = True
        if self._stop.by_searcher:
            self.acknowledge()
            return None
        if self._run.job.test or not self._translation.is_managed:
            return None if after else 1
        if not (length := self._length):
            raise HarnessError(
                "`searcher.operations()` needs a length. Set searcher.max_length in the "
                "experiment file, as in `max_length: 100`."
            )
        # A resumed script has no metric at hand for a rung that it has passed.
        passed = self._folder.record().get("completed_operation", 0) if self._origin.batches else 0
        rungs = [rung for rung in self._rungs() if rung > passed]
        return next((each for each in [*rungs, length] if each > after), None)

    def complete_operation(self, length: int, value: float) -> None:
        name, steps = self._searcher.metric, self._steps or length
        if name not in self._validations.get(steps, ()):
            self._append("validation", steps, {name: value})
        self._validate(steps, {name: value}, lambda *_: length)
        self._folder.update(completed_operation=length)

    def synchronize(self) -> None:
        """All ranks call it. The chief learns of their reports, and of signals that they got."""
        if self.serves_workers:
            return
        self._stop.by_signal |= self._run.collectives.heartbeat.stop_requested
        own, self._unsent = (self._steps, self._unsent, self._stop), []
        (self._steps, *_), *others = self._run.collectives.allgather_object(own)
        self.set_status("in the script")
        for _, reports, stop in others if self._is_chief else ():
            for report in reports:
                self.report(*report)
            for name in ("by_signal", "by_script", "rejection"):
                setattr(self._stop, name, getattr(self._stop, name) or getattr(stop, name))

    def wants_to_stop(self) -> bool:
        stop, heartbeat = self._stop, self._run.collectives.heartbeat
        heartbeat.mark(self._steps, "in the script")
        stop.by_signal |= heartbeat.stop_requested
        is_tested = self._run.job.test and self.has_recorded
        return stop.by_signal or is_tested or (self._scratch / "stop").exists()

    def acknowledge(self) -> None:
        self._stop.is_acknowledged = True

    def interrupt(self) -> None:
        """For a script that a signal ends without its having called `should_preempt`."""
        self._stop.by_signal = self._stop.is_acknowledged = True

    def exit_early(self, rejection: str | None) -> None:
        self._stop.by_script, self._stop.rejection = True, rejection

    @property
    def _is_asha(self) -> bool:
        return self._searcher.name == "adaptive_asha"

    @property
    def _length(self) -> int | None:
        length = self._searcher.max_length
        return None if length.is_open or self._translation.length_from == "script" else length.value

    def _rungs(self) -> list[int]:
        """This trial's rungs. The search has set the period of validation to divide the first."""
        if not (self._is_asha and (period := self._run.config.min_validation_period)):
            return []
        from harness.search.asha import brackets  # Optuna is slow to import.

        rungs = {rung for bracket in brackets(self._searcher) for rung in bracket.rungs}
        return sorted(rung for rung in rungs if rung >= period.value)

    def _conclude(self) -> Outcome:
        ending, metrics = self._stop.ending, next(reversed(self._validations.values()), {})
        if ending != "interrupted":
            self._store.prune()
        if self._stop.by_script and not self._stop.by_searcher:
            self._folder.update(stop_reason=ASKED_TO_STOP)
        if ending != "interrupted" and not self._stop.rejection:
            done = {"state": ending, "settings": self._settings}
            self._folder.update(script_ending=done, batches=self._steps, metrics=metrics)
        if self._validations and self._best_metric() is None and self._translation.is_managed:
            self._tell_of_missing_metric()
        record = self._folder.record()
        return Outcome(
            state=ending,
            batches=self._steps,
            metrics=metrics,
            checkpoint=record.get("checkpoint"),
            best_metric=self._best_metric(),
            best_checkpoint=record.get("best_checkpoint"),
        )

    @cached_property
    def _settings(self) -> str:
        """A digest of the script's inputs, first taken before it can change them in place."""
        config = self._run.config
        settings = to_strict_json([config.entrypoint, config.hyperparameters, config.data])
        return hashlib.sha256(json.dumps(settings).encode()).hexdigest()

    def _tell_of_missing_metric(self) -> None:
        names = dict.fromkeys(name for each in self._validations.values() for name in each)
        if self._searcher.metric not in names:
            self.notify(
                f"searcher.metric is {self._searcher.metric!r}, but the script's validation "
                f"metrics were {', '.join(names)}. So nothing is known to be best."
            )


def _numbers(metrics: Metrics) -> dict[str, float]:
    return {name: float(x) for name, x in metrics.items() if isinstance(x, int | float)}


def _epoch(metrics: Metrics) -> int:
    """The one that is being trained, if the script reports how many it has completed."""
    epochs = _numbers(metrics).get("epochs", 0)
    return max(math.ceil(epochs) - 1, 0) if math.isfinite(epochs) else 0
