"""Our session and loop, with the habits of Determined's that a trial may rely on."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from sys import maxsize
from typing import Any

from harness.config.amend import amend
from harness.determined import checkpoints
from harness.determined.adapter import adapt
from harness.determined.callbacks import AdaptedCallback
from harness.determined.context import DeterminedState, PyTorchTrialContext
from harness.determined.detection import state_file
from harness.determined.master import Master
from harness.determined.origin import Origin, Use, locate
from harness.determined.script_store import is_determined_checkpoint, read_metadata
from harness.determined.translation import Translation
from harness.determined.trial import PyTorchTrial
from harness.determined.units import Epoch, Fit, TrainUnit
from harness.errors import HarnessError, UsageError
from harness.job import Ending, Outcome
from harness.runs import RunFolder
from harness.runs.best import Notify
from harness.runs.checkpoints import open_checkpoint
from harness.runs.script_checkpoints import ScriptCheckpoints
from harness.training.callbacks import overrides
from harness.training.data.batches import Share
from harness.training.loop import Loop
from harness.training.metrics import plain
from harness.training.run_state import RunState
from harness.training.session import Session
from harness.training.train_state import TrainState
from harness.training.validation import Validation

_OTHER_TRIALS = 1_000_001
"""Added to a trial's id, it gives one that no trial of the checkpoint's own experiment had."""


class Training:
    """One rank's training of one trial, from its context to its outcome."""

    def __init__(self, translation: Translation, run: RunState) -> None:
        job, collectives = run.job, run.collectives
        self.outcome: Outcome | None = None
        self.run_state = run
        self._state = DeterminedState(self.run_state, translation)
        self.context = PyTorchTrialContext(self._state)
        # Trials ask for their first batch as they are built, so this cannot wait for the loop.
        latest = collectives.rank == 0 and self._own_latest()
        if own := collectives.broadcast_object(latest):
            self._state.origin = own
        elif translation.origin.location:
            self.start_from(translation.origin.location, translation.origin.use)
        elif (weights := job.config.initial_weights) and state_file(weights):
            self.start_from(weights, "weights")
        self.master = Master(self.run_state, translation, self._state.origin)

    def start_from(self, name: str, use: Use) -> None:
        run = self.run_state
        inspect = _inspect_for_script if self._state.translation.has_own_loop else _inspect
        found: Any = (
            None if run.collectives.rank else inspect(locate(name, [Path.cwd()]), use, run.notify)
        )
        origin, seed = run.collectives.broadcast_object(found)
        if origin.trial_id:  # A search's trials stay apart.
            origin = replace(origin, trial_id=origin.trial_id + run.job.trial_id - 1)
        self._state.origin = origin
        if seed is not None:  # It decides the order of the samples.
            run.amend_job(seed=seed)

    def fit(self, trial: Any, fit: Fit) -> None:
        """Train as `harness run` does, where a checkpoint of another run is a warm start."""
        if fit.latest_checkpoint and not self._state.origin.location:
            self.start_from(fit.latest_checkpoint, "warm start")
        run = self.run_state
        written = run.config.searcher.max_length
        self.configure(fit)
        is_written = self._state.translation.length_from == "file"
        if is_written and run.config.searcher.max_length != written:
            run.notify(f"fit(max_length={fit.max_length}) overrules searcher.max_length.")
        if fit.length and run.collectives.rank == 0:
            self._record_length()
        self.run(trial, fit)

    def configure(self, fit: Fit) -> None:
        if self.outcome:
            raise HarnessError("`fit` was called twice, but a run is one trial, fitted once.")
        if self.master.has_recorded:
            raise HarnessError("The Core API has recorded this run, so `Trainer.fit` cannot.")
        self.master.is_superseded = True
        run = self.run_state
        changes = {
            "searcher.max_length": length_of(fit, self._state.translation),
            "checkpoint_policy": fit.checkpoint_policy,
            "perform_initial_validation": fit.step_zero_validation,
            "scheduling_unit": fit.reporting_period and maxsize,
        }
        # The trial may hold these, and may have put in them what JSON would not keep.
        own = {"hyperparameters": run.config.hyperparameters, "data": run.config.data}
        config = run.config.model_copy(update={key: {} for key in own})
        config = amend(config, {key: value for key, value in changes.items() if value})
        run.amend_job(config=config.model_copy(update=own), test=run.job.test or fit.test_mode)

    def run(self, trial: Any, fit: Fit, needs_metric: bool = True) -> Outcome:
        session = _DeterminedSession(
            self.run_state, self.context, adapted := adapt(trial, self.context)
        )
        self._state.batches_per_epoch = session.training_feed.batches_per_epoch
        loop = Loop(session) if adapted is trial else _DeterminedLoop(session, fit, needs_metric)
        self.outcome = loop.run()
        for model in self.context.models:
            model.eval()  # as the last validation leaves them under Determined
        return self.outcome

    def _record_length(self) -> None:
        # A search compares its trials' recorded lengths with its own, to see which are finished.
        searcher = self.run_state.config.searcher
        if searcher.name == "single":
            folder = RunFolder(self.run_state.job.folder, self.run_state.job.start)
            config = amend(folder.config(), {"searcher": searcher.model_dump(mode="json")})
            folder.update(config=config.model_dump(mode="json"))

    def _own_latest(self) -> Origin | None:
        run = self.run_state
        folder = RunFolder(run.job.folder, run.job.start)
        if not (latest := folder.exists() and folder.checkpoints().latest(lambda damage: None)):
            return None
        if not (own := not latest.parts and ScriptCheckpoints.of(folder).newest(run.notify)):
            return Origin(latest.location, "own", latest.batches)
        stored = own.checkpoint
        trial_id, rows = stored.info["trial_id"], stored.info["rows"]
        return Origin(stored.location, "own", stored.batches, own.id, trial_id, rows)


def length_of(fit: Fit, translation: Translation) -> dict[str, int] | None:
    """The length that replaces the config's, if any does."""
    if translation.length_from == "script" and not fit.length:
        raise UsageError("fit: give a length, as in `max_length=pytorch.Epoch(10)`.")
    return None if translation.length_from == "flag" else fit.length


def _inspect(location: str, use: Use, notify: Notify) -> tuple[Origin, int | None]:
    """The origin, and the seed to go on under if that must be the checkpoint's."""
    if file := state_file(location):
        return Origin(location, use, checkpoints.batches_in(file) if use == "resume" else 0), None
    checkpoint = open_checkpoint(location, notify=notify)
    if use == "resume":
        return Origin(checkpoint.location, use, checkpoint.batches), checkpoint.info["seed"]
    return Origin(checkpoint.location, use), None


def _inspect_for_script(location: str, use: Use, notify: Notify) -> tuple[Origin, int | None]:
    """A script goes on from a checkpoint with its trial's id, and from any other starts anew."""
    if is_determined_checkpoint(location):
        known = read_metadata(location)
        batches = next((known[key] for key in checkpoints.PROGRESS_KEYS if key in known), 0)
    else:
        checkpoint = open_checkpoint(location, notify=notify)
        location, batches, known = checkpoint.location, checkpoint.batches, checkpoint.info
    trial_id = known["trial_id"] if type(known.get("trial_id")) is int else None
    if use == "resume":
        return Origin(location, use, batches, trial_id=trial_id), None
    return Origin(location, use, trial_id=(trial_id or 0) + _OTHER_TRIALS), None


class _DeterminedSession(Session):
    """Starts from the trial's origin, where it has one."""

    context: PyTorchTrialContext

    @property
    def batch_length(self) -> Callable[[Any], int] | None:
        original = getattr(self.trial, "original", None)
        inherits = original and not overrides(original, PyTorchTrial, "get_batch_length")
        return None if inherits else super().batch_length

    def load_initial_weights(self) -> None:
        if self.context.state.origin.location:
            checkpoints.restore(self, self.context.state.origin)
        else:
            super().load_initial_weights()


class _ScriptPeriod:
    """A period that a script has given to `fit`."""

    def __init__(self, progress: TrainState, unit: TrainUnit) -> None:
        self._progress, self._unit = progress, unit

    def is_due(self, ended_epoch: bool) -> bool:
        if isinstance(self._unit, Epoch):
            return ended_epoch and self._unit.should_stop(self._progress.epoch)
        return self._unit.should_stop(self._progress.batches)


class _DeterminedValidation(Validation):
    """Callbacks may add to the metrics before they are recorded."""

    def run(self, switch_weights: bool = True) -> dict[str, Any]:
        metrics = super().run(switch_weights)
        for callback in self._session.callbacks.by_name.values():
            if isinstance(callback, AdaptedCallback):
                with self.buffers.on_purpose(), self._run.media.under("validation"):
                    callback.end_validation(metrics)
        return {name: plain(value) for name, value in metrics.items()}


class _DeterminedLoop(Loop):
    """A workload is the batches up to a report. Each begins with `train()` on every model."""

    validations: Any
    checkpoints: Any

    def __init__(self, session: Session, fit: Fit, needs_metric: bool) -> None:
        super().__init__(session)
        self.validation = _DeterminedValidation(session)
        if fit.validation_period:
            self.validations = _ScriptPeriod(self.progress, fit.validation_period)
        if fit.checkpoint_period:
            self.checkpoints = _ScriptPeriod(self.progress, fit.checkpoint_period)
        self._reports = fit.reporting_period and _ScriptPeriod(self.progress, fit.reporting_period)
        self._needs_metric = needs_metric
        self._rows_before_workload = -1

    def train_epoch(self) -> Ending | None:
        # Determined shows `on_training_epoch_start` the batch that is about to be trained.
        self.progress.begin_batch(self.progress.position.ends_epoch)
        self._begin_workload()
        return super().train_epoch()

    def train_batch(self, share: Share) -> None:
        self._begin_workload()
        super().train_batch(share)

    def after_batch(self, ended_epoch: bool) -> Ending | None:
        self.owes_checkpoint |= self.checkpoints.is_due(ended_epoch)
        if self.owes_checkpoint or (self._reports and self._reports.is_due(ended_epoch)):
            self.reporter.report()
        return super().after_batch(ended_epoch)

    def _begin_workload(self) -> None:
        if (rows := self.progress.metric_rows) != self._rows_before_workload:
            self._rows_before_workload = rows
            for model in self.session.context.models:
                model.train()

    def searcher_metric(self) -> float:
        if self._needs_metric or self.config.searcher.metric in self.progress.metrics:
            return super().searcher_metric()
        return math.nan
