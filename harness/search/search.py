"""An experiment of many trials, side by side on the machine's slots."""

from __future__ import annotations

import shlex
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from harness.config import Config, ConfigError, Experiment, dump_yaml
from harness.config.amend import as_single
from harness.errors import HarnessError, InvalidHP, UsageError
from harness.experiment import recap
from harness.experiment.result import Result, State, TrialResult
from harness.experiment.resume import changes, fixed_settings, refuse_changes
from harness.experiment.runner import Runner, has_more_to_do, recorded
from harness.experiment.trial_table import TrialTable
from harness.formatting import count, nearby, pairs, trial_name
from harness.job import Event, Observer, Started, Validated
from harness.runs import RunFolder
from harness.runs.files import read_document, write_document, write_file
from harness.runs.folder import RECORD_FILE
from harness.runs.locations import may_share_store
from harness.runs.lock import check_still_held
from harness.runs.summary import SEARCH_FILE, SEARCH_FORMAT, best_first
from harness.search import asha
from harness.search.planner import MOST_REJECTIONS_IN_A_ROW, PlannedTrial, Planner
from harness.search.slots import SlotGroup, slot_groups

JOURNAL_FILE = "journal.jsonl"
BEST_FILE = "best.yaml"

# Keys under "fixed" in search.json. Messages show them, but rewording one changes the format.
_STORED_ORDER = "order of the ranges"
_STORED_RUNGS = "the searcher's rungs"


class Search:
    """Runs a search in `folder`, which the caller holds, from wherever it has got to."""

    def __init__(self, runner: Runner, folder: Path, *, resuming: bool) -> None:
        self._runner, self._display, self._folder = runner, runner.display, folder
        self._config = runner.experiment.config
        self._record = _new_record(runner.experiment)
        earlier = self._check_resumable() if resuming else {}
        self._record["created"] = earlier.get("created", time.time())
        self._planner = Planner(runner.experiment, folder / JOURNAL_FILE)
        self._table = TrialTable(self._display, self._config.searcher, runner.experiment.space)
        self._results: dict[int, TrialResult] = {}
        self._unfinished: deque[PlannedTrial] = deque()
        self._held_up: set[int] = set()
        """The trials that the storage has failed since this start. They are not finished."""
        self._check_journal()
        for trial in self._planner.trials:
            # When nothing worked, the user has probably mended the code since.
            self._restore_trial(trial, retry_failed=earlier.get("state") == "failed")
        self._claim_checkpoints()

    def run(self, stop_requested: Callable[[], bool]) -> Result:
        if self._unfinished or len(self._planner.trials) < self._planner.size:
            self._save(state="running")
            try:
                with self._display.live():
                    self._run_trials(stop_requested)
            except KeyboardInterrupt:
                self._save(state="interrupted")
                raise
        else:
            self._display.say("This search has finished, so there is nothing to do.")
            self._list_earlier_trials()
        return self._close()

    def _run_trials(self, stop_requested: Callable[[], bool]) -> None:
        free = slot_groups(self._config, self._planner.size - len(self._results))
        done = f", of which {len(self._results):,} are done" if self._results else ""
        self._display.say(
            f"Searching by {self._config.searcher.name}: "
            f"{count(self._planner.size, 'trial')}{done}, {len(free)} at a time"
        )
        self._list_earlier_trials()
        running: dict[Future[TrialResult], SlotGroup] = {}
        with ThreadPoolExecutor(len(free), thread_name_prefix="trial") as threads:
            while True:
                self._display.count_trials(len(self._results), self._planner.size)
                while free and not stop_requested() and (trial := self._next_trial()):
                    group = free.pop(0)
                    running[threads.submit(self._run_trial, trial, group)] = group
                if not running:
                    return
                for ended in wait(running, return_when=FIRST_COMPLETED).done:
                    free.append(running.pop(ended))
                    self._finish(result := ended.result())
                    self._table.add(result, self._searched(result.number))

    def _list_earlier_trials(self) -> None:
        for number, result in self._results.items():
            self._table.add(result, self._searched(number))

    def _next_trial(self) -> PlannedTrial | None:
        check_still_held(self._folder)
        return self._unfinished.popleft() if self._unfinished else self._planner.next_trial()

    def _run_trial(self, trial: PlannedTrial, group: SlotGroup) -> TrialResult:
        folder = self._folder_of(trial)
        try:
            config = self._planner.config(trial)
        except ConfigError as error:  # The file was checked at its ranges' ends, not in between.
            return TrialResult(trial.number, "invalid", {}, error=str(error))
        job = self._runner.job(config, folder.path, trial.number)
        try:
            with folder.lock():
                return self._runner.train(job, group.place(config), self._observer(trial, config))
        except (HarnessError, InvalidHP) as error:
            check_still_held(self._folder)
            if not folder.exists():
                raise  # The storage is at fault, and would fail every trial.
            result = recorded(folder, trial.number)
            is_recorded = result.error == (str(error) or None)
            if not is_recorded or _failed_for_storage(folder.record()):
                self._held_up.add(trial.number)
            return result if is_recorded else replace(result, state="failed", error=str(error))

    def _observer(self, trial: PlannedTrial, config: Config) -> Observer:
        started: Started | None = None

        def observe(event: Event) -> bool:
            nonlocal started
            self._display.observe(trial.number, event)
            if isinstance(event, Started):
                started = event
            if not isinstance(event, Validated) or started is None:
                return False
            length = asha.length_trained(config, started, event)
            value = float(event.metrics[config.searcher.metric])
            if stops := self._planner.should_stop(trial, length, value):
                self._folder_of(trial).update(stop_reason=self._planner.stop_reason(trial))
            return stops

        return observe

    def _restore_trial(self, trial: PlannedTrial, *, retry_failed: bool) -> None:
        folder = self._folder_of(trial)
        result = recorded(folder, trial.number) if folder.exists() else None
        if (
            result is None
            or result.state == "interrupted"
            or _failed_for_storage(folder.record())
            or (retry_failed and result.state in ("failed", "invalid"))
            or has_more_to_do(folder, self._config)
        ):
            self._unfinished.append(trial)
        else:
            self._finish(result)

    def _check_journal(self) -> None:
        """A trial that was drawn again might get another's hyperparameters, and its checkpoints."""
        unknown = self._folder / "trials" / trial_name(len(self._planner.trials) + 1)
        if RunFolder(unknown).exists():
            raise UsageError(
                f"{self._folder / JOURNAL_FILE} has no record of {nearby(unknown)}, so the search "
                "cannot be resumed. Restore the file, or start a new search in another folder."
            )

    def _claim_checkpoints(self) -> None:
        """Before any trial trains, so that all whose checkpoints are missing are named at once."""
        problems = []
        for trial in self._planner.trials:
            folder, is_finished = self._folder_of(trial), trial.number in self._results
            if not folder.exists():
                if folder.metrics_file.exists():
                    remedy = "Restore it, or remove the folder to start that trial over."
                    problems.append(f"{folder.path} has lost its {RECORD_FILE}. {remedy}")
                continue
            if is_finished and not may_share_store(folder.path, folder.record()):
                continue
            try:
                config = self._planner.config(trial)
                self._runner.claim_checkpoints(folder, config, is_finished=is_finished)
            except UsageError as error:
                problems.append(str(error))
        if problems:
            raise UsageError("\n".join(problems))

    def _finish(self, result: TrialResult) -> None:
        self._results[result.number] = result
        if result.state != "interrupted" and result.number not in self._held_up:
            self._planner.finish(result)

    def _close(self) -> Result:
        searcher, display = self._config.searcher, self._display
        trials = [self._results[number] for number in sorted(self._results)]
        best = next(iter(best_first(trials, searcher.smaller_is_better)), None)
        state, error = self._final_state(trials, best)
        self._save(state=state, error=error, best_trial=best and best.number)
        recap.show_tally(display, trials)
        facts = self._write_best(best) if best else {}
        report = recap.write_report(self._folder, display)
        recap.show_facts(display, facts | {"folder": self._folder, "report": report})
        if best:
            recap.show_profile(display, best)
        if error:
            raise HarnessError(error)
        return Result(state, self._folder, trials, best)

    def _final_state(
        self, trials: list[TrialResult], best: TrialResult | None
    ) -> tuple[State, str | None]:
        if self._planner.gave_up:
            return "failed", (
                f"The search gave up: {MOST_REJECTIONS_IN_A_ROW} trials in a row rejected their "
                "hyperparameters. Narrow the ranges to values that the trial accepts."
            )
        if held_up := ", ".join(map(trial_name, sorted(self._held_up))):
            return "interrupted", (
                f"The search is not finished: the storage failed trial {held_up}. "
                "Mend that, and --resume goes on from there."
            )
        if sum(each.state != "interrupted" for each in trials) < self._planner.size:
            return "interrupted", None
        if best is None:
            return "failed", (
                f"No trial ended with a finite {self._config.searcher.metric!r}. Their output is "
                f"in {nearby(self._folder / 'trials')}; --resume tries the failed ones again."
            )
        return "completed", None

    def _write_best(self, best: TrialResult) -> dict[str, Any]:
        """Write the file that repeats the best trial, and return what to say of it."""
        assert best.folder is not None
        name = trial_name(best.number)
        heading = f"# Trial {name} of the search in this folder: `harness run` repeats it.\n"
        config = (folder := RunFolder(best.folder)).config()
        self._runner.claim_checkpoints(folder, config, is_finished=True)  # Warns of lost ones.
        text = heading + dump_yaml(as_single(config))
        write_file(self._folder / BEST_FILE, text.encode())
        file, metric = nearby(self._folder / BEST_FILE), self._config.searcher.metric
        checkpoint = best.checkpoint and nearby(best.checkpoint)
        if best.best_checkpoint:
            checkpoint = recap.best_checkpoint_text(best, metric)
        return {
            "best": f"trial {name}, {pairs({metric: best.score})}",
            "with": pairs(self._searched(best.number)),
            "checkpoint": checkpoint,
            "repeat it": file if self._runner.trial else shlex.join(["harness", "run", file]),
        }

    def _check_resumable(self) -> dict[str, Any]:
        shape = {"fixed": dict, "config": dict}
        earlier = read_document(self._folder / SEARCH_FILE, SEARCH_FORMAT, shape)
        refuse_changes(self._folder, earlier["fixed"], self._record["fixed"])
        config = earlier["config"]
        with suppress(ValidationError):  # Keys that a later release has added get their defaults.
            config = Config.model_validate(config).model_dump(mode="json")
        if found := changes(config, self._record["config"]):
            self._display.say("\n".join(["Changed since the search last ran:", *map(str, found)]))
        return earlier

    def _save(self, **fields: Any) -> None:
        check_still_held(self._folder)
        write_document(self._folder / SEARCH_FILE, self._record | fields | {"updated": time.time()})

    def _folder_of(self, trial: PlannedTrial) -> RunFolder:
        return RunFolder(self._folder / "trials" / trial_name(trial.number))

    def _searched(self, number: int) -> dict[str, Any]:
        values = self._planner.values(self._planner.trials[number - 1])
        return {".".join(path): value for path, value in values.items()}


def _failed_for_storage(record: dict[str, Any]) -> bool:
    # The first release recorded only the message.
    is_by_message = (record.get("error") or "").startswith(("Cannot write ", "Cannot list "))
    return record["state"] == "failed" and record.get("storage_fault", is_by_message)


def _new_record(experiment: Experiment) -> dict[str, Any]:
    config, searcher = experiment.config, experiment.config.searcher
    space = {".".join(path): axis.model_dump() for path, axis in experiment.space.items()}
    # The journal's draws and decisions hold only for the same ranges and rungs.
    fixed = fixed_settings(config) | {
        "hyperparameters": space,
        _STORED_ORDER: list(space),
        "searcher.name": searcher.name,
    }
    if searcher.name == "adaptive_asha":
        fixed["searcher.max_length"] = searcher.max_length.model_dump()
        fixed["searcher.divisor"] = searcher.divisor
        fixed[_STORED_RUNGS] = [bracket.rungs for bracket in asha.brackets(searcher)]
    return {
        "format": SEARCH_FORMAT,
        "name": config.name,
        "searcher": searcher.name,
        "metric": searcher.metric,
        "smaller_is_better": searcher.smaller_is_better,
        "project": str(experiment.project),
        "config": config.model_dump(mode="json"),
        "fixed": fixed,
    }
