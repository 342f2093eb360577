"""The training loop. Every rank runs it, and all take each decision alike."""

import math
from contextlib import closing, nullcontext
from functools import partial
from numbers import Real

from harness.collectives import Collectives
from harness.config import Period
from harness.errors import HarnessError
from harness.job import Ending, Job, Observer, Outcome, Started, Validated
from harness.optim.agreement import Vote
from harness.training import randomness
from harness.training.data.batches import Share
from harness.training.periods import Recurring
from harness.training.profiling import Profiler
from harness.training.records import Records
from harness.training.reporting import Reporter
from harness.training.schedulers import catch_up
from harness.training.session import Session, open_session
from harness.training.validation import Validation


def train(job: Job, collectives: Collectives, observer: Observer) -> Outcome:
    """Train from the start, or from the latest checkpoint in the job's folder."""
    with open_session(job, collectives, observer) as session:
        return Loop(session).run()


class Loop:
    def __init__(self, session: Session) -> None:
        self.session, self.config = session, session.config
        self.agreement = session.engine.sync.agreement
        self.records = Records(session)
        self.reporter = Reporter(session, self.records)
        self.validation = Validation(session)
        self.profiler = Profiler(session)
        searcher = self.config.searcher
        each_epoch = Period(epochs=1) if searcher.early_stopping else None
        validation_period = self.config.min_validation_period or each_epoch
        self.validations = Recurring(session, validation_period, Vote.VALIDATE)
        self.checkpoints = Recurring(session, self.config.min_checkpoint_period, Vote.CHECKPOINT)
        # An epoch ends when its data does, which an estimate of its length may not foresee.
        in_epochs = searcher.max_length.unit == "epochs" and not session.job.test
        self.max_epochs = searcher.max_length.value if in_epochs else math.inf
        self.total_batches = 1 if session.job.test else session.total_batches
        self.max_batches = math.inf if in_epochs else self.total_batches or 0
        self.owes_validation = self.owes_checkpoint = False

    def run(self) -> Outcome:
        session = self.session
        try:
            with closing(self.records):
                self.records.resume()
                self._announce()
                ending = self._earlier_ending() or self._train()
                return self._outcome(ending)
        finally:
            session.callbacks.call("on_trial_shutdown")

    def _train(self) -> Ending:
        session, is_resumed = self.session, bool(self.records.checkpoint)
        with session.training(), self.profiler.running(self.total_batches):
            # What the hook draws was drawn before the checkpoint, and must not count twice.
            with randomness.preserved(session.context.device) if is_resumed else nullcontext():
                session.callbacks.call("on_training_start")
            self.owes_validation = self.config.perform_initial_validation and not is_resumed
            ending = "completed" if self._has_run_its_length() else self._do_what_is_due()
            self.reporter.restart_clock()
            while not ending:
                ending = self._train_epoch()
            self._finish(ending)
        return ending

    def _train_epoch(self) -> Ending | None:
        session, milestones = self.session, self.session.milestones
        if not milestones.batches_in_epoch:
            session.begin_epoch()
        shares = session.training_feed.epoch(milestones.epoch, skip=milestones.batches_in_epoch)
        for share in self.profiler.timing_data(shares):
            self._train_batch(share)
            if ending := self._after_batch(share.ends_epoch):
                return ending
            if share.ends_epoch:
                return None
        raise HarnessError(
            f"the training data has no batch {milestones.batches_in_epoch} in epoch "
            f"{milestones.epoch}. Is it empty, smaller than a batch with `drop_last`, or a "
            "generator that can be read only once?"
        )

    def _train_batch(self, share: Share) -> None:
        session, milestones = self.session, self.session.milestones
        context, engine, position = session.context, session.engine, session.context._position
        position.batch, position.epoch = milestones.batches, milestones.epoch
        position.starts_epoch = not milestones.batches_in_epoch
        position.ends_epoch = share.ends_epoch
        session.collectives.heartbeat.mark(position.batch, "train_batch")
        if session.collectives.heartbeat.stop_requested:
            self.agreement.vote(Vote.INTERRUPT)

        batch = context.to_device(share.data) if context._moves_batches else share.data
        with session.idle_unless(share.samples):
            metrics = engine.run_batch(
                partial(session.trial.train_batch, batch, position.epoch, position.batch),
                batch=position.batch,
                epoch=position.epoch,
                is_last=self._has_run_its_length(1, share.ends_epoch),
                samples=share.samples,
                total_samples=share.total_samples,
            )

        milestones.batches += 1
        milestones.epoch += share.ends_epoch
        milestones.batches_in_epoch = 0 if share.ends_epoch else milestones.batches_in_epoch + 1
        for scheduler, stepper in context._schedulers:
            per_epoch = session.training_feed.batches_per_epoch
            catch_up(scheduler, stepper, milestones.epoch, milestones.batches_in_epoch, per_epoch)
        session.training_metrics.add(metrics, engine.sync.weight)
        self.reporter.count(share.total_samples)
        if share.ends_epoch:
            session.callbacks.call("on_training_epoch_end", position.epoch)

    def _after_batch(self, ended_epoch: bool) -> Ending | None:
        if self._has_run_its_length():
            return "completed"
        self.owes_validation |= self.validations.is_due(ended_epoch)
        self.owes_checkpoint |= self.checkpoints.is_due(ended_epoch)
        if self.session.milestones.batches % self.config.scheduling_unit == 0:
            self.reporter.report()
        return self._do_what_is_due()

    def _do_what_is_due(self) -> Ending | None:
        must_end = self.agreement.decided & (Vote.STOP | Vote.INTERRUPT)
        if not (self.owes_validation or self.owes_checkpoint or must_end):
            return None
        # Closures cannot be stored. Validation waits too, or the best weights might go unsaved.
        if self.session.engine.holds_closures:
            return None
        if self.owes_validation:
            self.reporter.report()
            self._validate()
        if self.session.collectives.heartbeat.stop_requested:
            self.agreement.vote(Vote.INTERRUPT)
        self.agreement.poll()  # so that no request is left out of the checkpoint, and lost
        if self.agreement.take(Vote.STOP):
            return "stopped"
        if self.agreement.take(Vote.INTERRUPT):
            return "interrupted"
        if self.owes_checkpoint:
            self._checkpoint()
        self.reporter.restart_clock()
        return None

    def _finish(self, ending: Ending) -> None:
        milestones = self.session.milestones
        # An interruption adds no row of metrics, so that the resumed run's are the same.
        if ending != "interrupted":
            self.reporter.report()
            if milestones.validated_at != milestones.batches:
                self._validate()
        milestones.stopped_under = self._length_in_words() if ending == "stopped" else None
        self._checkpoint()

    def _validate(self) -> None:
        session, milestones, searcher = self.session, self.session.milestones, self.config.searcher
        session.engine.losses.drain()
        milestones.metrics, milestones.validated_at = self.validation.run(), milestones.batches
        metrics, value = milestones.metrics, self._searcher_metric()
        self.records.log("validation", metrics)
        session.callbacks.call("on_validation_end", metrics)
        session.tell_schedules(metrics)

        is_best = self._improves(value, milestones.best_metric)
        if is_best:
            milestones.best_metric = value
        policy = self.config.checkpoint_policy
        self.owes_checkpoint |= policy == "all" or (policy == "best" and is_best)
        event = Validated(milestones.batches, session.context.current_train_epoch(), metrics)
        if session.tell(event) or (searcher.early_stopping and self._is_on_plateau(value)):
            self.agreement.vote(Vote.STOP)
        self.owes_validation = False

    def _checkpoint(self) -> None:
        milestones = self.session.milestones
        is_validated = milestones.validated_at == milestones.batches
        self.records.save(self._searcher_metric() if is_validated else None)
        self.owes_checkpoint = False

    def _searcher_metric(self) -> float:
        name, metrics = self.config.searcher.metric, self.session.milestones.metrics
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
        milestones, rule = self.session.milestones, self.config.searcher.early_stopping
        assert rule
        milestones.validations_on_plateau += 1
        if self._improves(value, milestones.plateau_level, rule.min_delta):
            milestones.plateau_level, milestones.validations_on_plateau = value, 0
        return milestones.validations_on_plateau >= rule.patience

    def _has_run_its_length(self, more_batches: int = 0, more_epochs: int = 0) -> bool:
        milestones = self.session.milestones
        return (
            milestones.batches + more_batches >= self.max_batches
            or milestones.epoch + more_epochs >= self.max_epochs
        )

    def _length_in_words(self) -> str:
        length = self.config.searcher.max_length
        return f"{length.value} {length.unit}"

    def _earlier_ending(self) -> Ending | None:
        milestones = self.session.milestones
        if milestones.stopped_under == self._length_in_words():
            return "stopped"
        is_done = self._has_run_its_length() and milestones.validated_at == milestones.batches
        return "completed" if is_done else None

    def _announce(self) -> None:
        session, collectives = self.session, self.session.collectives
        session.tell(
            Started(
                backend=collectives.name,
                ranks=collectives.size,
                device=collectives.device.type,
                batches=session.milestones.batches,
                total_batches=self.total_batches,
                batches_per_epoch=session.training_feed.batches_per_epoch,
            )
        )

    def _outcome(self, ending: Ending) -> Outcome:
        milestones = self.session.milestones
        outcome = Outcome(
            state=ending,
            batches=milestones.batches,
            metrics=milestones.metrics,
            checkpoint=self.records.checkpoint,
            best_metric=milestones.best_metric,
            best_checkpoint=self.records.best_checkpoint(),
            profile=self.profiler.seconds_per_batch(),
        )
        return self.session.collectives.broadcast_object(outcome)
