"""An experiment of one trial."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness.config import Config
from harness.errors import HarnessError, InvalidHP
from harness.experiment import recap
from harness.experiment.result import Result, TrialResult
from harness.experiment.resume import review_changes
from harness.experiment.runner import Runner, has_more_to_do, recorded
from harness.job import Outcome
from harness.launch.ranks import Placement
from harness.launch.trial import dismiss_external_ranks, run_external_rank
from harness.runs import RunFolder
from harness.runs.lock import check_still_held


def run_single(runner: Runner, config: Config, path: Path, *, resuming: bool, keep: bool) -> Result:
    """Train in `path`, which the caller holds. Unless `keep`, the folder is about to be removed."""
    folder, display = RunFolder(path), runner.display
    job, placement = runner.job(config, folder.path), Placement.from_config(config)
    if resuming and not _prepare_to_resume(runner, folder, config):
        trial = recorded(folder)
        state: Any = trial.state
        dismiss_external_ranks(job, placement, Outcome(state, trial.batches, trial.metrics))
    else:
        check_still_held(path)
        try:
            with display.live():
                trial = runner.train(job, placement, partial(display.observe, 1))
        except (HarnessError, InvalidHP) as error:
            with suppress(HarnessError):  # A folder that is lost or damaged gets no report.
                check_still_held(path)
                if keep and folder.record().get("batches"):
                    recap.write_report(path, display)
            if isinstance(error, InvalidHP):
                raise HarnessError(f"The trial rejected its hyperparameters: {error}") from None
            raise
    if not keep:
        trial = replace(trial, folder=None, checkpoint=None, best_checkpoint=None)
    report = recap.write_report(path, display) if keep else None
    recap.show_trial(display, trial, config.searcher.metric, report)
    return Result(trial.state, trial.folder, [trial], trial)


def follow_single(runner: Runner, config: Config, output: Path | None) -> Result:
    """Be a rank other than 0 under an external launcher: rank 0 writes the folder and prints."""
    job = runner.job(config, Path())
    log_dir = RunFolder(output).log_dir if output else None
    folder, outcome = run_external_rank(job, Placement.from_config(config), log_dir, runner.work)
    trial = TrialResult(1, hyperparameters=config.hyperparameters, folder=folder, **asdict(outcome))
    return Result(trial.state, folder, [trial], trial)


def _prepare_to_resume(runner: Runner, folder: RunFolder, config: Config) -> bool:
    """List the changes to the config, refuse those that cannot be, and say if there is work."""
    record, display = folder.record(), runner.display
    review_changes(folder, config, display)
    is_finished = record["state"] in ("completed", "stopped") and not has_more_to_do(folder, config)
    runner.claim_checkpoints(folder, config, is_finished=is_finished)
    if is_finished:
        display.say("This run has finished: nothing to do. A larger max_length continues it.")
        return False
    return True
