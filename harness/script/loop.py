"""Lets a script take the steps of the one training loop, each by a call of its own."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

from harness import randomness
from harness.callers import user_line
from harness.errors import HarnessError
from harness.job import Ending, Interrupted
from harness.optim import EngineObserver, ManagedOptimizer
from harness.script import notices
from harness.script.host import ScriptHost
from harness.script.loaders import for_this_rank
from harness.script.memo import KEY, Memo, ScriptPlace
from harness.script.resuming import MemoKeeper, Resumption
from harness.script.schedules import ScriptSchedules
from harness.script.variables import script_variables
from harness.script.weights import WeightsSummary
from harness.script.windows import Break, ScriptWindows
from harness.training.array_metrics import tell_of_pictures
from harness.training.context import TrialContext
from harness.training.data.batches import Share
from harness.training.data.replay import ReplayInterrupted
from harness.training.data_sets import Loaders, by_name
from harness.training.label_means import LabelMeans
from harness.training.loop import Loop
from harness.training.metrics import held, plain
from harness.training.overriding import overriding
from harness.training.reducers import Reducer
from harness.training.script_trial import ScriptTrial

_PAST_ALL_EPOCHS = sys.maxsize  # The place of a loop that is skipped, or was left by `break`.


@dataclass
class _OpenBatch:
    """A batch that the script has been handed."""

    share: Share
    means: LabelMeans
    surroundings: ExitStack
    metrics: dict[str, Any] = field(default_factory=dict)
    is_left: bool = False


@dataclass
class _Pass:
    """One call of `batches`."""

    epoch: int
    """As the run counts them: one for each pass."""
    shares: Iterator[Share] | None = None
    is_over: bool = False
    is_left: bool = False
    """Whether the script has gone out of its `for`."""
    is_between_batches: bool = False
    """Whether a validation has ended the batch that the script is still in."""
    has_trained: bool = False


class _RunIsOver(BaseException):
    """Leaves the `with` block of a script that would go on asking for batches."""


class ScriptLoop(EngineObserver):
    """One rank's place in a script's loops. All ranks make the same calls.

        for epoch in script.begin_loop(10):      # `script.epochs(10)` makes these calls
            if not script.begin_epoch(epoch):
                break
            script.begin_pass(loader)            # and `context.batches(loader)` these
            while share := script.next_batch():
                ...
            script.end_pass()
        script.end_loop()

    Each call first ends whatever the script has left open inside it.
    """

    def __init__(self, host: ScriptHost, context: TrialContext) -> None:
        self.run, self.trial, self._host, self._context = host.run, ScriptTrial(), host, context
        self._resumption = Resumption(host.run)
        self.memo = self._resumption.memo
        self.ending: Ending | None = None
        """Set once the experiment file, the searcher or a request has ended the run."""
        self.defers_checkpoints = False
        """While this is set, checkpoints and signals wait."""
        self.before_saving: list[Callable[[], None]] = []
        """Called on rank 0 at each checkpoint, for a layer to bring `memo.notes` up to date."""
        self.is_over = False
        """Whether the `with` block has been left."""
        self.per_slot_batch_size: int | None = None
        self._stack, self._place = ExitStack(), ScriptPlace()
        self._is_in_loop = self._is_in_epoch = self._is_training = False
        self._break: Break | None = None
        self._pass: _Pass | None = None
        self._batch: _OpenBatch | None = None
        self._given: dict[str, Any] = {}
        """The loaders that are in use, as the script gave them."""
        self._announced: list[int | None] = []
        self._early_rows: list[dict[str, Any]] = []
        self._validated: WeightsSummary | None = None
        self._after_loop: WeightsSummary | None = None
        """The weights that more epochs would go on from."""
        self._is_saved = True
        self._may_read_ahead = False
        """Whether a pass has begun with a batch in which nothing was trained."""
        self.trial.callbacks[KEY] = MemoKeeper(self._remember)

    @cached_property
    def loop(self) -> Loop:
        """Made at the first call that needs it, by when the script has wrapped its models."""
        run, host = self.run, self._host
        self.trial.names = {id(value): name for name, value in script_variables().items()}
        session = host.make_session(run, self._context, self.trial)
        self._stack.enter_context(session.cleanup)
        self._stack.enter_context((loop := host.make_loop(session)).opened())
        run.on_late_optimizer = self._on_late_optimizer
        run.engine.add_observer(self)
        self._resumption.read(loop.records.resumed_from)
        run.media.is_catching_up = bool(self.pending)
        if not self.pending:
            loop.resume()
            for row in self._early_rows:
                loop.records.log("training", row)
        return loop

    @cached_property
    def _schedules(self) -> ScriptSchedules:
        return ScriptSchedules(self.loop.session, self.memo.spans, self.trial.lengths)

    @cached_property
    def _windows(self) -> ScriptWindows:
        return ScriptWindows(self.loop.session)

    @property
    def pending(self) -> Memo | None:
        """The memo of the checkpoint that a resumed script has yet to reach."""
        return self._resumption.pending

    @property
    def has_begun(self) -> bool:
        return "loop" in vars(self)

    @property
    def _is_in_batch(self) -> bool:
        return bool(self._batch and not self._batch.is_left)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the script. After a failure nothing is stored: a batch may be half done."""
        with self._stack:
            try:
                with suppress(_RunIsOver):
                    yield
            except ReplayInterrupted:
                self._leave_interrupted()
            except SystemExit as exit:
                if not exit.code:
                    self._finish()
                raise
            else:
                self._finish()
            finally:
                self.is_over = True
                self.leave_batch()

    def leave(self) -> NoReturn:
        """End the `with` block now, as if the script had come to its end."""
        raise _RunIsOver

    # Loops and epochs

    def epochs(self, count: int | None) -> Iterator[int]:
        epochs, number = self.begin_loop(count), self._place.loop
        for epoch in epochs:
            if not self.begin_epoch(epoch):
                break
            try:
                yield epoch
            except GeneratorExit:
                if self._is_in_loop and self._place.loop == number:
                    generators = randomness.get_state(self._context.device)
                    self._break = Break(generators, WeightsSummary(self.run.engine))
                raise
            if self._place.loop != number or not self._is_in_loop:
                raise HarnessError(
                    f"{user_line()}: another loop of `context.epochs` began inside this one. Put "
                    "it after this one, or call `context.batches` again within the epoch."
                )
        self.end_loop(can_continue=True)

    def begin_loop(self, count: int | None) -> range:
        """Returns the epochs that are left to run. Without a `count`, the run's length ends it."""
        loop = self.loop
        self.end_loop()
        self.run.engine.track_parameters()
        self._place, self._is_in_loop = ScriptPlace(self._place.loop + 1), True
        self.trial.lengths.append(count)
        first, end = 0, _PAST_ALL_EPOCHS if count is None else count
        if stored := self.pending:
            first = (
                stored.place.epoch if stored.place.loop == self._place.loop else _PAST_ALL_EPOCHS
            )
            if stored.place.loop == self._place.loop and stored.is_after_loop:
                self._restore()
                self.ending, self._after_loop = (
                    loop.earlier_ending(),
                    WeightsSummary(self.run.engine),
                )
        self._place = self._place._replace(epoch=first)
        return range(first, end)

    def begin_epoch(self, epoch: int) -> bool:
        """False if the run has ended."""
        self._end_epoch()
        if self.ending:
            return False
        self._place, self._is_in_epoch = ScriptPlace(self._place.loop, epoch), True
        self._resumption.keep_generators("epoch")
        return True

    def end_loop(self, can_continue: bool = False) -> None:
        """Steps on the gradients of open windows.

        With `can_continue`, a resumed run that asks for more epochs goes on from here. Without it,
        as after a `break`, a resumed run skips the whole loop.
        """
        if not self._is_in_loop:
            return
        self._end_epoch()
        left, self._break, self._is_in_loop = self._break, None, False
        key = f"after loop {self._place.loop}"
        self._resumption.keep_generators(key, left.generators if left else None)
        if self.pending:
            if self.pending.place.loop <= self._place.loop:
                self._resumption.refuse_place()
            return
        if self.ending and self.memo.is_after_loop:
            return  # The run ended in an earlier loop, from which a longer one would go on.
        self._windows.flush(left)
        self.loop.reporter.report()
        self.memo.place = (
            self._place if can_continue else ScriptPlace(self._place.loop, _PAST_ALL_EPOCHS)
        )
        self.memo.is_after_loop = True
        self._after_loop = WeightsSummary(self.run.engine) if can_continue else None
        if can_continue:
            self.save()
        else:  # The script has gone on since, so this is no place to resume from.
            self.loop.owes_checkpoint |= not self._is_saved

    def _end_epoch(self) -> None:
        self.end_pass()
        if self._is_in_epoch:
            if self.pending and self.pending.place.loop == self._place.loop:
                self._resumption.refuse_place()
            self._place = ScriptPlace(self._place.loop, self._place.epoch + 1)
            self._is_in_epoch, self.memo.epoch_validations = False, []

    # Passes over the training data

    def shares(self, loader: Any) -> Generator[Share, None, None]:
        """Outside `epochs`, this is a loop of one epoch."""
        if self._is_in_batch:
            raise HarnessError(
                f"{user_line()}: `context.batches` was called inside another loop over it. Draw "
                "from one loader at a time, whose samples hold both parts."
            )
        if self._is_in_epoch and not self._break:
            return (yield from self._shares_of_pass(loader))
        if self.ending:
            self.leave()
        for _ in self.epochs(1):
            yield from self._shares_of_pass(loader)

    def _shares_of_pass(self, loader: Any) -> Iterator[Share]:
        self.begin_pass(loader)
        own = self._pass
        try:
            while self._pass is own and (share := self.next_batch()):
                yield share
        except GeneratorExit:  # A `break` or an exception: which, the script's next call shows.
            if own and self._pass is own:
                own.is_left = True
                self.leave_batch()
            raise
        if self._pass is own:
            self.end_pass()

    def begin_pass(self, loader: Any) -> None:
        loop, progress = self.loop, self.run.progress
        self.end_pass()
        place, self._place = self._place, self._place._replace(call=self._place.call + 1)
        if self.ending or (self.pending and place < self.pending.place):
            return
        if not self.run.engine.optimizers:
            raise HarnessError(
                f"{user_line()}: no optimizer is wrapped. Call `context.wrap_optimizer` or "
                "`context.build_optimizer` first, and step what it returns."
            )
        self.memo.place, self.memo.is_after_loop = place, False
        if self._given.get("training") is not loader:
            self._given["training"] = loader
            self.trial.loader = for_this_rank(loader, self.run, self.per_slot_batch_size)
            loop.session.change_data()
            loop.update_length()
        if self.pending:
            self._restore()
        self._schedules.start(here := self._schedules.span_from(place.epoch))
        if not self.run.job.test:
            loop.total_batches = self._schedules.end_of(here)
        if self._announced[-1:] != [loop.total_batches]:
            loop.announce(is_again=bool(self._announced))
            self._announced.append(loop.total_batches)
        if self.run.collectives.rank == 0:
            self._resumption.untracked.look(loop.session.held.look)
        notices.tell_of_settings(self.run)
        self._start_training()
        self.ending = "completed" if loop.has_run_its_length() else None
        self._pass = _Pass(progress.epoch)
        loop.reporter.restart_clock()

    def next_batch(self) -> Share | None:
        """End the batch that is open, and begin the next. Its `data` is on the device."""
        self.end_batch()
        loop, run, current = self.loop, self.run, self._pass
        if not current or current.is_over or self.ending:
            return None
        current.is_between_batches = False
        if not self.defers_checkpoints:
            if self._forget_outdated_validation():
                notices.tell_of_changed_weights(run)
            self.ending = loop.do_what_is_due()
        if self.ending == "interrupted":
            loop.checkpoint()
            self._leave_interrupted()
        if self.ending:
            return None
        current.shares = current.shares or loop.shares()
        if (share := next(current.shares, None)) is None:
            if run.progress.epoch == current.epoch:
                raise loop.missing_batch_error()
            return None
        info = loop.begin_batch(share)
        if share.ends_epoch and self._place.epoch + 1 == self.trial.lengths[-1]:
            info = info._replace(is_last=True)
        self._windows.last_batch = info
        share = share._replace(data=loop.session.to_device(share.data))
        with ExitStack() as stack:
            means = stack.enter_context(run.on_share(share.samples, share.total_samples))
            stack.enter_context(run.engine.batch(info))
            stack.enter_context(loop.around_user_code())
            self._batch = _OpenBatch(share, means, stack.pop_all())
        return share

    def leave_batch(self) -> None:
        """Remove the batch's hooks from torch, with no collective: this rank may be failing."""
        if (batch := self._batch) and not batch.is_left:
            batch.is_left = True
            batch.surroundings.__exit__(GeneratorExit, GeneratorExit(), None)

    def end_batch(self) -> None:
        batch, self._batch, engine, current = self._batch, None, self.run.engine, self._pass
        if not (batch and current):
            return
        if batch.is_left and not engine.has_worked:
            return  # as after `if step == limit: break`
        with self._windows.closing():
            if batch.is_left:
                engine.end_batch()
            else:
                batch.surroundings.close()
        if not current.has_trained:
            current.has_trained = engine.has_worked
            self._may_read_ahead |= not current.has_trained
        current.is_over, self._is_saved = batch.share.ends_epoch, False
        self.loop.end_batch(batch.share, batch.metrics, batch.means)
        self.ending = self.ending or self.loop.after_batch(batch.share.ends_epoch)

    def end_pass(self) -> None:
        """A pass that is cut short still counts as an epoch."""
        self.end_batch()
        current, self._pass, progress = self._pass, None, self.run.progress
        if current and current.is_over and not current.has_trained:
            notices.tell_of_idle_pass(self.run)
        if not (current and current.shares) or progress.epoch != current.epoch:
            return
        loop = self.loop
        progress.cut_epoch_short()
        loop.session.callbacks.call("on_training_epoch_end", current.epoch)
        loop.owes_checkpoint |= loop.checkpoints.is_due(ended_epoch=True)
        if self._place.epoch + 1 == self.trial.lengths[-1] or loop.has_run_its_length():
            self._windows.flush(self._break)
        self._windows.step_schedulers()
        if loop.has_run_its_length():
            self.ending = self.ending or "completed"

    def on_step(self, optimizer: ManagedOptimizer) -> None:
        self._schedules.tell_if_run_out(optimizer.name)
        if self._windows.is_closing or self._is_in_batch:
            return
        if self._pass and self._pass.is_between_batches:
            raise HarnessError(
                f"{user_line()} steps optimizer {optimizer.name!r} after `context.validate`, which "
                "has ended the batch. Validate at the end of the loop's body."
            )
        if optimizer.position.length > 1 or self._may_read_ahead:
            notices.tell_of_step_outside(self.run, optimizer.name)

    def _on_late_optimizer(self, optimizer: ManagedOptimizer) -> None:
        if self._pass:
            self._schedules.start(self._schedules.span_from(self._place.epoch))
            if optimizer.setup:
                optimizer.setup.on_epoch(self.run.progress.epoch)

    # Metrics

    def log(self, metrics: Mapping[str, Any]) -> None:
        """In a batch they are averaged. Outside one, rank 0's make a row of their own."""
        if self._batch and self._is_in_batch:
            self._batch.metrics |= held(metrics, "log")
            return
        tell_of_pictures(metrics, None, self.run.agreement.tell)
        row = {name: plain(value) for name, value in metrics.items()}
        if not self.has_begun:
            self._early_rows.append(row)
        elif not self.pending:  # Otherwise it was written before the checkpoint.
            self.loop.records.log("training", row)

    def validate(
        self,
        loader: Any,
        evaluate_batch: Callable[..., Any],
        reducer: Reducer | Mapping[str, Reducer],
        is_test: bool = False,
    ) -> dict[str, Any]:
        if (earlier := self.begin_validation(loader)) is not None:
            return earlier
        vars(self.trial)["evaluate_batch"], self.trial.reducer = evaluate_batch, reducer
        return self._test() if is_test else self.end_validation(self.loop.evaluate())

    def _test(self) -> dict[str, Any]:
        loop = self.loop
        with overriding(loop.validation, kind="test"):
            metrics = loop.validation.measure()
            loop.validation.end(dict(metrics))  # Callbacks may undo there what they began with.
        loop.records.log_test(metrics)
        loop.reporter.restart_clock()
        return self._kept(metrics)

    def begin_validation(self, loader: Any = None) -> dict[str, Any] | None:
        """On the way to a checkpoint there is nothing to do, and the earlier result is returned.

        Otherwise find the metrics, inside `loop.validation.evaluating()` or in any other way, and
        call `end_validation`.
        """
        loop = self.loop
        if self._break:
            self.end_loop()
        elif self._pass and self._pass.is_left:
            self.end_pass()
        self.end_batch()
        if self._pass:
            self._pass.is_between_batches = True
        if self.pending:
            return self._kept(self._resumption.earlier_validation())
        if loader is not None:
            self._validate_on(by_name(loader, self.run.collectives))
        loop.reporter.report()
        return None

    def _validate_on(self, given: Loaders) -> None:
        """A dict may be a new one each time, or the same one with other loaders."""
        earlier = self._given.get("validation", {})
        if list(earlier) != list(given) or any(earlier[name] is not given[name] for name in given):
            self._given["validation"], size = given, self.per_slot_batch_size
            own = {name: for_this_rank(each, self.run, size) for name, each in given.items()}
            self.loop.validation.change_data(own)

    def end_validation(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Record the metrics, which are the same on all ranks, and let the searcher judge them."""
        loop, found = self.loop, {name: plain(value) for name, value in metrics.items()}
        loop.record_validation(dict(found))
        self._is_saved, self._validated = False, WeightsSummary(self.run.engine)
        if loop.agrees_to_stop():
            self.ending = self.ending or "stopped"
        loop.reporter.restart_clock()
        return self._kept(found)

    def _forget_outdated_validation(self) -> bool:
        """A checkpoint must not get the metric of weights that the script has since changed."""
        validated, self._validated = self._validated, None
        if is_outdated := bool(validated and validated.have_changed()):
            self.run.progress.validated_at = None
        return is_outdated

    def _kept(self, metrics: dict[str, Any]) -> dict[str, Any]:
        memo = self.memo
        if not self._pass:  # A resumed script skips those among the batches.
            (memo.epoch_validations if self._is_in_epoch else memo.validations).append(metrics)
        return dict(metrics)

    # Checkpoints

    def _start_training(self) -> None:
        if not self._is_training:
            self._is_training = True
            self._stack.enter_context(self.loop.training())

    def _restore(self) -> None:
        self._resumption.require_optimizers()
        self._schedules.start(None)
        self.loop.resume()
        self._start_training()
        self._resumption.arrive(self.loop.session.held)
        self.run.media.is_catching_up = False

    def _remember(self) -> dict[str, Any]:
        for refresh in self.before_saving:
            refresh()
        return self._resumption.remember(self.loop.session.held)

    def save(self) -> None:
        """Checkpoint after a loop, if anything was trained or validated since the last time."""
        if self._is_training and not (self._is_saved or self.defers_checkpoints):
            self._forget_outdated_validation()
            self.loop.note_ending(self.ending)
            self.loop.checkpoint()
            self._is_saved = True

    def _leave_interrupted(self) -> NoReturn:
        self._host.outcome = self.loop.outcome("interrupted")
        raise Interrupted

    def _finish(self) -> None:
        run = self.run
        if self.has_begun or (run.media.any_rank_has_some() and self.loop):
            if self._break:
                self._break.is_last_call = True
            self.end_loop()
            if self.pending:
                self._resumption.refuse_place()
            if not (self._after_loop and self._after_loop.have_changed()):
                self.save()
            self._host.outcome = self.loop.outcome(self.ending or "completed")
        notices.tell_of_settings(run)
        if not run.progress.batches:
            if run.engine.optimizers and not run.progress.metrics:
                run.notify(notices.NO_BATCHES)
        elif not run.job.test and self.ending != "stopped":
            self.loop.session.tell_of_unbuilt()
            if not (self.ending or self.memo.place.epoch == _PAST_ALL_EPOCHS):
                notices.tell_of_short_run(run)
