"""Our session and loop, with the habits of Determined's that a trial may rely on."""

import math
from dataclasses import replace
from pathlib import Path
from sys import maxsize
from typing import Any

from harness.collectives import Collectives
from harness.config.amend import amend
from harness.determined import checkpoints
from harness.determined.adapter import adapt
from harness.determined.callbacks import AdaptedCallback
from harness.determined.context import PyTorchTrialContext
from harness.determined.origin import Origin, Use, locate, state_file
from harness.determined.project import Project
from harness.determined.units import Epoch, Fit, TrainUnit
from harness.errors import HarnessError, UsageError
from harness.job import Ending, Job, Observer, Outcome
from harness.runs import RunFolder
from harness.runs.checkpoints import open_checkpoint
from harness.training.data.batches import Share
from harness.training.loop import Loop
from harness.training.metrics import plain
from harness.training.session import Session
from harness.training.validation import Validation


class Training:
    """One rank's training of one trial, from its context to its outcome."""

    def __init__(
        self, project: Project, job: Job, collectives: Collectives, observer: Observer
    ) -> None:
        self.project = project
        self.outcome: Outcome | None = None
        self.session = _Session(job, collectives, observer)
        self.context = self.session.context = PyTorchTrialContext(self.session.context, project)
        # Trials ask for their first batch as they are built, so this cannot wait for the loop.
        latest = collectives.rank == 0 and self._own_latest()
        if own := collectives.broadcast_object(latest):
            self.context._origin = own
        elif project.origin.location:
            self.start_from(project.origin.location, project.origin.use)
        elif (weights := job.config.initial_weights) and state_file(weights):
            self.start_from(weights, "weights")

    def start_from(self, name: str, use: Use) -> None:
        session = self.session
        found: Any = None if session.collectives.rank else _inspect(locate(name, [Path.cwd()]), use)
        self.context._origin, seed = session.collectives.broadcast_object(found)
        if seed is not None:  # It decides the order of the samples.
            session.job = replace(session.job, seed=seed)

    def fit(self, trial: Any, fit: Fit) -> None:
        """Train as `harness run` does, where a checkpoint of another run is a warm start."""
        if fit.latest_checkpoint and not self.context._origin.location:
            self.start_from(fit.latest_checkpoint, "warm start")
        session = self.session
        written = session.config.searcher.max_length
        self.configure(fit)
        if self.project.length_from == "file" and session.config.searcher.max_length != written:
            session.notify(f"fit(max_length={fit.max_length}) overrules searcher.max_length.")
        if fit.length and session.collectives.rank == 0:
            self._record_length()
        self.run(trial, fit)

    def configure(self, fit: Fit) -> None:
        if self.outcome:
            raise HarnessError("`fit` was called twice, but a run is one trial, fitted once.")
        session = self.session
        changes = {
            "searcher.max_length": length_of(fit, self.project),
            "checkpoint_policy": fit.checkpoint_policy,
            "perform_initial_validation": fit.step_zero_validation,
            "scheduling_unit": fit.reporting_period and maxsize,
        }
        session.config = amend(session.config, {k: v for k, v in changes.items() if v})
        session.job = replace(session.job, test=session.job.test or fit.test_mode)

    def run(self, trial: Any, fit: Fit, needs_metric: bool = True) -> Outcome:
        session = self.session
        session.prepare(adapted := adapt(trial, self.context))
        self.context._epoch_len = session.training_feed.batches_per_epoch or maxsize
        loop = Loop(session) if adapted is trial else _Loop(session, fit, needs_metric)
        self.outcome = loop.run()
        for model in self.context.models:
            model.eval()  # as the last validation leaves them under Determined
        return self.outcome

    def _record_length(self) -> None:
        # A search compares its trials' recorded lengths with its own, to see which are finished.
        searcher = self.session.config.searcher
        if searcher.name == "single":
            folder = RunFolder(self.session.job.folder)
            config = amend(folder.config(), {"searcher": searcher.model_dump(mode="json")})
            folder.update(config=config.model_dump(mode="json"))

    def _own_latest(self) -> Origin | None:
        folder = RunFolder(self.session.job.folder)
        latest = folder.exists() and folder.checkpoints().latest(lambda damage: None)
        return Origin(latest.location, "own", latest.batches) if latest else None


def length_of(fit: Fit, project: Project) -> dict[str, int] | None:
    """The length that replaces the config's, if any does."""
    if project.length_from == "script" and not fit.length:
        raise UsageError("fit: give a length, as in `max_length=pytorch.Epoch(10)`.")
    return None if project.length_from == "flag" else fit.length


def _inspect(location: str, use: Use) -> tuple[Origin, int | None]:
    """The origin, and the seed to go on under if that must be the checkpoint's."""
    if file := state_file(location):
        return Origin(location, use, checkpoints.batches_in(file) if use == "resume" else 0), None
    checkpoint = open_checkpoint(location)
    if use == "resume":
        return Origin(checkpoint.location, use, checkpoint.batches), checkpoint.info["seed"]
    return Origin(checkpoint.location, use), None


class _Session(Session):
    context: PyTorchTrialContext

    def load_initial_weights(self) -> None:
        if self.context._origin.location:
            checkpoints.restore(self, self.context._origin)
        else:
            super().load_initial_weights()


class _Moments:
    def __init__(self, session: Session, unit: TrainUnit) -> None:
        self._session, self._unit = session, unit

    def is_due(self, ended_epoch: bool) -> bool:
        milestones = self._session.milestones
        if isinstance(self._unit, Epoch):
            return ended_epoch and self._unit.should_stop(milestones.epoch)
        return self._unit.should_stop(milestones.batches)


class _Validation(Validation):
    """Callbacks may add to the metrics before they are recorded."""

    def run(self, switch_weights: bool = True) -> dict[str, Any]:
        metrics = super().run(switch_weights)
        for callback in self._session.callbacks.by_name.values():
            if isinstance(callback, AdaptedCallback):
                callback.end_validation(metrics)
        return {name: plain(value) for name, value in metrics.items()}


class _Loop(Loop):
    """A workload is the batches up to a report. Each begins with `train()` on every model."""

    validations: Any
    checkpoints: Any

    def __init__(self, session: Session, fit: Fit, needs_metric: bool) -> None:
        super().__init__(session)
        self.validation = _Validation(session)
        if fit.validation_period:
            self.validations = _Moments(session, fit.validation_period)
        if fit.checkpoint_period:
            self.checkpoints = _Moments(session, fit.checkpoint_period)
        self._reports = fit.reporting_period and _Moments(session, fit.reporting_period)
        self._needs_metric = needs_metric
        self._rows_before_workload = -1

    def _train_epoch(self) -> Ending | None:
        position, milestones = self.session.context._position, self.session.milestones
        position.batch, position.starts_epoch = milestones.batches, not milestones.batches_in_epoch
        self._begin_workload()
        return super()._train_epoch()

    def _train_batch(self, share: Share) -> None:
        self._begin_workload()
        super()._train_batch(share)

    def _after_batch(self, ended_epoch: bool) -> Ending | None:
        self.owes_checkpoint |= self.checkpoints.is_due(ended_epoch)
        if self.owes_checkpoint or (self._reports and self._reports.is_due(ended_epoch)):
            self.reporter.report()
        return super()._after_batch(ended_epoch)

    def _begin_workload(self) -> None:
        if (rows := self.session.milestones.metric_rows) != self._rows_before_workload:
            self._rows_before_workload = rows
            for model in self.session.context.models:
                model.train()

    def _searcher_metric(self) -> float:
        if self._needs_metric or self.config.searcher.metric in self.session.milestones.metrics:
            return super()._searcher_metric()
        return math.nan
