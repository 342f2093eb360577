"""One trial in its folder: what a single run and a search's trials have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from harness.config import Config, Experiment
from harness.errors import HarnessError, UsageError
from harness.experiment.display import Display
from harness.experiment.result import TrialResult
from harness.job import Job, Observer
from harness.launch.ranks import Placement
from harness.launch.trial import Work, run_trial
from harness.runs import RunFolder


@dataclass(frozen=True)
class Runner:
    """Starts trials the way that the user asked for."""

    experiment: Experiment
    display: Display
    work: Work
    trial: Callable[..., Any] | None
    test: bool
    profile: bool
    debug: bool = False

    def job(self, config: Config, folder: Path, number: int = 1) -> Job:
        return Job(
            config=config,
            project=self.experiment.project,
            folder=folder,
            seed=config.reproducibility.experiment_seed,
            trial_id=number,
            trial=self.trial,
            test=self.test,
            profile=self.profile,
            debug=self.debug,
        )

    def claim_checkpoints(self, folder: RunFolder, config: Config, *, is_finished: bool) -> None:
        """Find a resumed trial's checkpoints. Only one that has finished may do without them."""
        try:
            remarks = folder.claim_checkpoints(
                folder.config() if is_finished else config, self.experiment.project
            )
        except HarnessError as error:
            if not is_finished:
                raise UsageError(str(error)) from None  # No work has started.
            remarks = [str(error)]
        for remark in remarks:
            self.display.warn(remark)

    def train(self, job: Job, placement: Placement, observer: Observer) -> TrialResult:
        job = replace(job, start=RunFolder(job.folder).create(job.config, job.project, job.seed))
        folder = RunFolder(job.folder, job.start)
        if self.test:
            folder.update(test=True)
        outcome = run_trial(job, placement, observer, self.work)
        return TrialResult(
            job.trial_id,
            hyperparameters=job.config.hyperparameters,
            folder=folder.path,
            **asdict(outcome),
        )


def recorded(folder: RunFolder, number: int = 1) -> TrialResult:
    """A trial's result as its folder has it."""
    record = folder.record()
    results = ("batches", "metrics", "checkpoint", "best_metric", "best_checkpoint", "error")
    return TrialResult(
        number,
        "interrupted" if record["state"] == "running" else record["state"],
        record["config"]["hyperparameters"],
        folder.path,
        **{key: record[key] for key in results if record.get(key) is not None},
    )


def has_more_to_do(folder: RunFolder, config: Config) -> bool:
    """Whether a trial that came to an end has since been given a greater length."""
    record = folder.record()
    new = config.searcher.max_length
    old = record["config"]["searcher"]["max_length"].get(new.unit)
    # Lengths in two units can only be compared with the data at hand, so the loop decides.
    return record["state"] in ("completed", "stopped") and (old is None or new.value > old)
