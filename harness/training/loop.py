"""The training loop. Every rank runs it, and all take each decision alike."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from numbers import Real
from typing import Any

from harness import randomness
from harness.collectives import Collectives
from harness.collectives.agreement import Request
from harness.config import Period
from harness.errors import HarnessError
from harness.formatting import count
from harness.job import ASKED_TO_STOP, Ending, Job, Observer, Outcome, Started, Validated
from harness.optim import BatchInfo
from harness.training.data.batches import Share
from harness.training.data.replay import ReplayInterrupted
from harness.training.label_means import LabelMeans
from harness.training.micro_batches import MicroBatches
from harness.training.periods import Recurring
from harness.training.profiling import Profiler
from harness.training.records import Records
from harness.training.reporting import Reporter
from harness.training.session import Session, open_session
from harness.training.state import start_training
from harness.training.validation import Validation

_ENDING = Request.STOP | Request.INTERRUPT


def train(job: Job, collectives: Collectives, observer: Observer) -> Outcome:
    """Train from the start, or from the latest checkpoint in the job's folder."""
    with open_session(job, collectives, observer) as session:
        return Loop(session).run()


class Loop:
    """Trains a session to its end. A subclass may override the methods without an underscore.

    A script that has a loop of its own calls those in place of `run`.
    """

    def __init__(self, session: Session) -> None:
        self.session, self.state, self.config = session, session.run, session.run.config
        self.agreement, self.progress = session.run.agreement, session.run.progress
        self.records = Records(session)
        self.reporter = Reporter(session, self.records)
        self.validation = Validation(session)
        self.micro_batches = MicroBatches.of(session)
        self.profiler = Profiler(session.run)
        searcher = self.config.searcher
        each_epoch = Period(epochs=1) if searcher.early_stopping else None
        validation_period = self.config.min_validation_period or each_epoch
        checkpoint_period = self.config.min_checkpoint_period
        if session.is_script:  # A script calls for its validations itself.
            validation_period, checkpoint_period = None, checkpoint_period or Period(epochs=1)
        self.validations = Recurring(session, validation_period, Request.VALIDATE)
        self.checkpoints = Recurring(session, checkpoint_period, Request.CHECKPOINT)
        self.owes_validation = self.owes_checkpoint = self._owes_stop = False
        self._stop_reason: str | None = ASKED_TO_STOP
        self.update_length()

    def update_length(self) -> None:
        """Work out where the run ends. A script calls this again whenever it changes its data."""
        length, is_test = self.config.searcher.max_length, self.state.job.test
        # An epoch ends when its data does, which an estimate of its length may not foresee.
        in_epochs = length.unit == "epochs" and not is_test
        self.max_epochs = length.value if in_epochs else math.inf
        self.total_batches = 1 if is_test else self.session.total_batches
        self.max_batches = math.inf if in_epochs else self.total_batches or math.inf

    def run(self) -> Outcome:
        with self.opened():
            try:
                self.resume()
                self.announce()
                return self.outcome(self.earlier_ending() or self._train())
            except ReplayInterrupted:
                return self.outcome("interrupted")

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Around the whole run. However it ends, callbacks are told and records are closed."""
        with closing(self.records), ExitStack() as stack:
            stack.callback(self.session.callbacks.call, "on_trial_shutdown")
            stack.callback(self.records.finish)
            yield

    def resume(self) -> None:
        self.records.resume()

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around all batches. Installs the engine, and calls `on_training_start`."""
        session, is_resumed = self.session, bool(self.records.checkpoint)
        with session.training(), self.profiler.running(self.total_batches):
            # What the hook draws was drawn before the checkpoint, and must not count twice.
            with randomness.preserved(session.context.device) if is_resumed else nullcontext():
                start_training(session)
            yield

    def _train(self) -> Ending:
        session, is_resumed = self.session, bool(self.records.checkpoint)
        with self.training():
            self.owes_validation = self.config.perform_initial_validation and not is_resumed
            ending = "completed" if self.has_run_its_length() else self.do_what_is_due()
            self.reporter.restart_clock()
            while not ending:
                ending = self.train_epoch()
            self._finish(ending)
        if ending == "completed" and not self.state.job.test:
            session.tell_of_unbuilt()
        return ending

    def train_epoch(self) -> Ending | None:
        for share in self.shares():
            self.train_batch(share)
            if ending := self.after_batch(share.ends_epoch):
                return ending
            if share.ends_epoch:
                return None
        raise self.missing_batch_error()

    def shares(self) -> Iterator[Share]:
        """This rank's share of each batch that is left in the epoch."""
        session = self.session
        if not self.progress.batches_in_epoch:
            session.begin_epoch()
        return self.profiler.timing_batches(session.held.epoch(session.training_feed))

    def missing_batch_error(self) -> HarnessError:
        progress = self.progress
        return HarnessError(
            f"the training data has no batch {progress.batches_in_epoch} in epoch "
            f"{progress.epoch}. Is it empty, smaller than a batch with `drop_last`, or a "
            "generator that can be read only once?"
        )

    def train_batch(self, share: Share) -> None:
        state, info = self.state, self.begin_batch(share)
        if self.micro_batches:
            call = partial(self.call_trial, epoch=info.epoch, index=info.index)
            state.training_metrics.add_pieces(self.micro_batches.train(share, info, call))
            return self.count_batch(share)
        batch = self.session.to_device(share.data)
        run_trial = partial(self.call_trial, batch, info.epoch, info.index)
        info = info._replace(replay=partial(state.reducers.replay, run_trial))
        with state.on_share(share.samples, share.total_samples) as means, state.engine.batch(info):
            metrics = run_trial()
        self.end_batch(share, metrics, means)

    def begin_batch(self, share: Share) -> BatchInfo:
        state, progress = self.state, self.progress
        progress.begin_batch(share.ends_epoch)
        index, epoch = progress.batches, progress.epoch
        state.collectives.heartbeat.mark(index, "train_batch")
        self._vote_on_signal()
        is_last = self.has_run_its_length(1, share.ends_epoch)
        return BatchInfo(index, share.samples, share.total_samples, epoch, is_last, state.job.seed)

    def end_batch(self, share: Share, metrics: Any, means: LabelMeans) -> None:
        engine = self.state.engine
        self.state.training_metrics.add(metrics, engine.weight, engine.loss_weight, means)
        self.count_batch(share)

    def count_batch(self, share: Share) -> None:
        session, state, progress = self.session, self.state, self.progress
        progress.end_batch()
        for scheduler in state.schedulers:
            scheduler.catch_up(progress, session.training_feed.batches_per_epoch)
        self.reporter.count(share.total_samples)
        if share.ends_epoch:
            session.callbacks.call("on_training_epoch_end", progress.position.epoch)

    def call_trial(self, batch: Any, epoch: int, index: int) -> Any:
        return self.session.trial.train_batch(batch, epoch, index)

    def around_user_code(self) -> AbstractContextManager[None]:
        """A subclass's hook around a script's work on a batch, as `call_trial` is a trial's."""
        return nullcontext()

    def after_batch(self, ended_epoch: bool) -> Ending | None:
        if self.has_run_its_length():
            return "completed"
        # It is now too late to withdraw a request: a rank that is alone would stop here.
        self._owes_stop |= self.state.stop_requested
        self.owes_validation |= self.validations.is_due(ended_epoch)
        self.owes_checkpoint |= self.checkpoints.is_due(ended_epoch)
        if self.progress.batches % self.config.scheduling_unit == 0:
            self.reporter.report()
        # A script has code between its epochs, so it says itself when a checkpoint can be taken.
        return None if self.session.is_script else self.do_what_is_due()

    def do_what_is_due(self) -> Ending | None:
        must_end = self.agreement.decided(_ENDING)
        if not (self.owes_validation or self.owes_checkpoint or must_end):
            return None
        # Closures cannot be stored. Validation waits too, or the best weights might go unsaved.
        if any(optimizer.holds_closures for optimizer in self.state.engine.optimizers):
            return None
        if self.owes_validation:
            self.validate()
        if self.agrees_to_stop():
            return "stopped"
        if self.agreement.take(Request.INTERRUPT):
            return "interrupted"
        if self.owes_checkpoint:
            self.checkpoint()
        self.reporter.restart_clock()
        return None

    def agrees_to_stop(self) -> bool:
        """Whether any rank wants to stop. All ranks call this."""
        self.agreement.withdraw(Request.STOP)  # The trial may have changed its mind since.
        if self._owes_stop or self.state.stop_requested:
            self.agreement.vote(Request.STOP)
        self._vote_on_signal()
        self.agreement.poll()  # so that no request is left out of a checkpoint, and lost
        if (stops := bool(self.agreement.take(Request.STOP))) and self._stop_reason:
            self.records.note_stop(self._stop_reason)
        return stops

    def _vote_on_signal(self) -> None:
        if self.state.collectives.heartbeat.stop_requested:
            self.agreement.vote(Request.INTERRUPT)

    def _finish(self, ending: Ending) -> None:
        progress = self.progress
        # An interruption adds no row of metrics, so that the resumed run's are the same.
        if ending != "interrupted":
            self.reporter.report()
            if progress.validated_at != progress.batches:
                self.validate()
        self.note_ending(ending)
        self.checkpoint()

    def note_ending(self, ending: Ending | None) -> None:
        """Have the next checkpoint say whether the run was stopped, so that a resume stays so."""
        self.progress.stopped_under = self._length_in_words() if ending == "stopped" else None

    def validate(self) -> None:
        self.reporter.report()
        self.record_validation(self.evaluate())

    def evaluate(self) -> dict[str, Any]:
        self.session.tell_of_untrained()
        return self.validation.run()

    def record_validation(self, metrics: dict[str, Any]) -> None:
        """Record a validation, and show it to the schedules and the searcher."""
        session, progress, searcher = self.session, self.progress, self.config.searcher
        # A script may validate on several sets, of which one has the searcher's metric.
        is_further = session.is_script and progress.validated_at == progress.batches
        progress.metrics = progress.metrics | metrics if is_further else metrics
        progress.validated_at = progress.batches
        value = self.searcher_metric()
        self.records.log("validation", metrics)
        self.validation.end(metrics)
        self.records.log_media()
        if session.is_script and searcher.metric not in metrics:
            return
        session.show_schedules(metrics)

        is_best = self._improves(value, progress.best_metric)
        if is_best:
            progress.best_metric = value
        policy = self.config.checkpoint_policy
        self.owes_checkpoint |= policy == "all" or (policy == "best" and is_best)
        epoch = session.context.current_train_epoch()
        event = Validated(progress.batches, epoch, metrics, best_metric=progress.best_metric)
        if self.state.emit(event):
            self._owes_stop, self._stop_reason = True, None  # The searcher has recorded its own.
        elif (rule := searcher.early_stopping) and self._is_on_plateau(value):
            reason = f"{searcher.metric} had not improved for {count(rule.patience, 'validation')}"
            self._owes_stop, self._stop_reason = True, reason
        self.owes_validation = False

    def checkpoint(self) -> None:
        progress = self.progress
        is_validated = progress.validated_at == progress.batches
        self.records.save(self.searcher_metric() if is_validated else None)
        self.owes_checkpoint = False

    def searcher_metric(self) -> float:
        name, metrics = self.config.searcher.metric, self.progress.metrics
        if self.session.is_script and name not in metrics:
            return math.nan  # Whether it never comes is known at the script's end.
        if not isinstance(value := metrics.get(name), Real):
            raise HarnessError(
                f"searcher.metric is {name!r}, but validation gave no such number. "
                f"It gave: {', '.join(map(str, metrics)) or 'nothing'}."
            )
        return float(value)

    def _improves(self, value: float, best: float | None, by: float = 0.0) -> bool:
        if best is None:
            return not math.isnan(value)
        return value < best - by if self.config.searcher.smaller_is_better else value > best + by

    def _is_on_plateau(self, value: float) -> bool:
        progress, rule = self.progress, self.config.searcher.early_stopping
        assert rule
        progress.validations_on_plateau += 1
        if self._improves(value, progress.plateau_level, rule.min_delta):
            progress.plateau_level, progress.validations_on_plateau = value, 0
        return progress.validations_on_plateau >= rule.patience

    def has_run_its_length(self, more_batches: int = 0, more_epochs: int = 0) -> bool:
        progress = self.progress
        return (
            progress.batches + more_batches >= self.max_batches
            or progress.epoch + more_epochs >= self.max_epochs
        )

    def _length_in_words(self) -> str:
        length = self.config.searcher.max_length
        return f"{length.value} {length.unit}"

    def earlier_ending(self) -> Ending | None:
        progress = self.progress
        if progress.stopped_under == self._length_in_words():
            return "stopped"
        is_validated = self.session.is_script or progress.validated_at == progress.batches
        return "completed" if self.has_run_its_length() and is_validated else None

    def announce(self, is_again: bool = False) -> None:
        session, collectives = self.session, self.state.collectives
        self.state.emit(
            Started(
                backend=collectives.name,
                ranks=collectives.size,
                device=collectives.device.type,
                batches=self.progress.batches,
                total_batches=self.total_batches,
                batches_per_epoch=session.training_feed.batches_per_epoch,
                shared_memory=collectives.local_sums is not None,
                is_again=is_again,
            )
        )

    def outcome(self, ending: Ending) -> Outcome:
        progress = self.progress
        self.records.log_media()
        outcome = Outcome(
            state=ending,
            batches=progress.batches,
            metrics=progress.metrics,
            checkpoint=self.records.checkpoint,
            best_metric=progress.best_metric,
            best_checkpoint=self.records.best_checkpoint(),
            profile=self.profiler.seconds_per_batch(),
        )
        return self.state.collectives.broadcast_object(outcome)
