"""Takes a Learner's fits through the script's loop. Each call of `fit` is one loop of epochs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from enum import Enum, auto
from typing import Any

import torch
from fastai.callback.core import (
    CancelEpochException,
    CancelFitException,
    CancelTrainException,
    CancelValidException,
)
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.progress import CSVLogger
from fastai.callback.schedule import LRFinder
from fastai.callback.tracker import TerminateOnNaNCallback
from fastai.callback.training import GradientClip

from harness import randomness
from harness.errors import HarnessError
from harness.learner.feed import EndOfData, LearnerFeed, equalize_generators
from harness.learner.forward import SharedForward
from harness.learner.optimizers import LearnerOptimizers
from harness.learner.state import LearnerState, history_of, load_history
from harness.learner.validation import LearnerValidation
from harness.script.loop import ScriptLoop
from harness.training.context import TrialContext
from harness.training.data.from_fastai import samples_in, whole_batches
from harness.training.overriding import overriding
from optimizer_registry.families.state import plain

_CANCELS = CancelTrainException, CancelValidException, CancelEpochException, CancelFitException
_EXPECT_NON_FINITE = LRFinder, TerminateOnNaNCallback, MixedPrecision

_LOST = (
    "the checkpoint has not brought back `{}`. If training depends on that, this run differs from "
    "an unbroken one. Keep a callback's state in numbers, tensors or objects with a `state_dict`, "
    "and make those in its constructor."
)
_TOO_EARLY = (
    "the Learner is evaluated before the fit in which the run resumes. Earlier fits are "
    "skipped, so the weights are not those that they gave. `learn.recorder` has their metrics."
)


class Purpose(Enum):
    """What the Learner's batches are for."""

    ALONE = auto()
    """Anything but a fit's own passes. The rank sends no message."""
    TRAINING = auto()
    VALIDATION = auto()


class Fitting:
    """One Learner's part in a run."""

    def __init__(self, context: TrialContext, script: ScriptLoop, learn: Any) -> None:
        self._context, self._learn = context, learn
        self.script, self.run = script, script.run
        self.rank = self.run.collectives.rank
        self.optimizers = LearnerOptimizers(context, self.run, learn)
        self.purpose = Purpose.ALONE
        self._state = LearnerState(learn)
        self._key = f"learner {len(self.script.before_saving)}"
        self._fits = 0
        self._epochs = range(0)
        self._rows: list[Any] = []
        """What the current fit has logged after each epoch."""
        self._feed: LearnerFeed | None = None
        self._samples = 0
        """Of the current batch, on all ranks together."""
        self._is_fitting = self._is_loaded = self._is_cut_short = False
        self._clips: list[GradientClip] = []
        self._take_model()
        self.script.before_saving.append(self._take_notes)

    @property
    def is_in_lr_find(self) -> bool:
        return self._has(LRFinder)

    # Fits and epochs

    def fit(self, run_with_events: Callable[[], None]) -> None:
        learn, script = self._learn, self.script
        if script.is_over:
            raise HarnessError("fit the Learner inside `with harness.init()`.")
        self._take_model()
        if (optimizer := self.optimizers.managed()).family.needs_closure:
            raise HarnessError(
                f"optimizer {optimizer.name!r} needs a closure, as SAM and LBFGS do, which a "
                "Learner never passes. Choose another, or train it in a `harness.Trial`."
            )
        self._state.meet_callbacks()
        self._epochs, self._rows = script.begin_loop(learn.n_epoch), []
        self._fits += 1
        goes_on = self._notes.get("fit") == self._fits
        if not goes_on:
            self._load_once_reached()
        if self._fits in self._notes["ended"]:
            load_history(learn, self._notes["ended"][self._fits])
            return script.end_loop()
        self._is_cut_short = bool(script.ending)
        if goes_on or not script.ending:
            equalize_generators(None, self.run.collectives)
            # `lr_find` undoes its steps at the end, from a file of its own.
            deferring = overriding(script, defers_checkpoints=self.is_in_lr_find)
            with deferring, overriding(self, _is_fitting=True):
                run_with_events()
        script.end_loop()
        if not self._is_cut_short:
            self._notes["ended"][self._fits] = history_of(learn)
        script.save()  # only now, since callbacks may load other weights after the fit
        if script.ending and self.is_in_lr_find:
            script.leave()  # Too few rates have been tried to suggest one.

    @contextmanager
    def epochs(self) -> Iterator[Iterator[int]]:
        """Yields the epochs that are left. An open window is stepped before `after_fit`."""
        self._log_earlier_epochs()
        self._load_once_reached()
        self._is_cut_short = False
        try:
            yield self._begun(self._epochs)
        except CancelFitException:
            self.script.end_loop()
            raise
        # A fit that the run's length or the searcher has ended may be allowed more later.
        self.script.end_loop(can_continue=self._is_cut_short and not self.is_in_lr_find)

    def _begun(self, epochs: range) -> Iterator[int]:
        for epoch in epochs:
            if not self.script.begin_epoch(epoch):
                self._is_cut_short = True
                return
            yield epoch
            if recorder := vars(self._learn).get("recorder"):
                self._rows.append(plain(recorder.log))

    def _log_earlier_epochs(self) -> None:
        """The table starts afresh in a resumed fit, and so does the file of a `CSVLogger`."""
        learn = self._learn
        self._rows = self._notes["rows"] if self._notes.get("fit") == self._fits else []
        if bar := getattr(vars(learn).get("progress"), "mbar", None):
            bar.update(0)  # It starts its clock at epoch 0.
        appends = any(isinstance(each, CSVLogger) and each.append for each in learn.cbs)
        for row in () if self.rank or appends else self._rows:
            learn.logger(row)

    # Passes

    def with_purpose(self, purpose: Purpose) -> AbstractContextManager[None]:
        return overriding(self, purpose=purpose if self._is_fitting else Purpose.ALONE)

    def validate(self, run_with_events: Callable[[], None], is_of_fit: bool) -> None:
        script = self.script
        if not (is_of_fit and self._is_fitting) or self.is_in_lr_find:
            if script.pending and not self._is_fitting:
                self.run.agreement.tell("too early", _TOO_EARLY)
            with self.with_purpose(Purpose.ALONE):
                return run_with_events()
        script.begin_validation()
        own = LearnerValidation(script.loop.session, self._learn, run_with_events)
        with overriding(script.loop, validation=own):
            with self.with_purpose(Purpose.VALIDATION):
                metrics = script.loop.evaluate()
            if metrics:
                script.end_validation(metrics)

    def all_batches(self) -> None:
        if self.purpose is Purpose.TRAINING:
            self._train()
        else:
            self._evaluate()

    def _train(self) -> None:
        learn, script, run = self._learn, self.script, self.run
        if not self._feed or self._feed.source is not learn.dl:
            self._feed = LearnerFeed(learn.dl, run.collectives)
        feed = self._feed
        feed.batches_per_epoch = len(learn.dl)
        script.begin_pass(feed)
        self._load_once_reached()
        try:
            with suppress(EndOfData):
                while share := script.next_batch():
                    self._train_on(share.data, share.total_samples)
                    if share.ends_epoch:
                        feed.finish()
        except _CANCELS:
            script.end_pass()
            raise
        else:
            script.end_pass()
        finally:
            script.leave_batch()
            feed.close()

    def _train_on(self, batch: Any, samples: int) -> None:
        learn, run, self._samples = self._learn, self.run, samples
        # Under the experiment file's accumulation they clip once, at the real step.
        clips = (each for each in learn.cbs if isinstance(each, GradientClip) and each.run)
        self._clips = list(clips) if self.optimizers.managed().position.length > 1 else []
        with ExitStack() as stack:
            for clip in self._clips:
                stack.enter_context(overriding(clip, run=False))
            learn.one_batch(run.progress.batches_in_epoch, batch)
        if learn.loss is not None and not self.is_in_lr_find:
            self.script.log({"loss": learn.loss.detach().mean()})

    def _evaluate(self) -> None:
        learn, run = self._learn, self.run
        equalize_generators(learn.dl, run.collectives)
        for number, batch in enumerate(whole_batches(learn.dl, run.collectives)):
            run.collectives.heartbeat.mark(run.progress.batches, "validation")
            self._samples = samples_in(batch, learn.dl)
            learn.one_batch(number, self.script.loop.session.to_device(batch))
            if run.job.test:
                break

    # A batch

    def shared_forward(self) -> SharedForward | None:
        run = self.run
        if self.purpose is Purpose.ALONE or run.collectives.size == 1:
            return None
        place = run.progress.batches, self.purpose.name, self._learn.iter
        seed, ndims = randomness.derive(run.job.seed, *place), self._notes.setdefault("ndims", [])
        return SharedForward(run, self._samples, seed, ndims)

    def agree_on_loss(self) -> None:
        learn = self._learn
        if len(learn.yb) and (shared := self.shared_forward()):
            learn.loss = shared.agreed_loss(learn.loss, learn.loss_grad)

    def backward(self) -> None:
        """Every rank has the whole batch's loss, so no mean needs a weight of its own."""
        loss, seed = self._learn.loss_grad, None
        if loss.dtype is torch.float64 and (recorder := vars(self._learn).get("recorder")):
            # `harness verify` trains in float64, which the Recorder cannot add to its float32 zero.
            recorder.smooth_loss.val = recorder.smooth_loss.val.double()
        if self._has(_EXPECT_NON_FINITE) and loss.ndim == 0:
            # The engine stops the run for a number that is not finite, but leaves a vector alone.
            loss, seed = loss.expand(2), loss.new_full([2], 0.5)
        # Activation checkpointing runs parts of the forward pass again.
        is_shared = self.run.collectives.size > 1
        with self.run.libraries.sharing_statistics() if is_shared else nullcontext():
            self._context.backward(loss, seed, weight=self.run.samples)

    def step(self) -> None:
        clips = self._clips

        def clip(_: Any) -> None:
            for each in clips:
                each.before_step()

        wrapped = self.optimizers.wrapped()
        self._context.step_optimizer(wrapped, clip if clips else None, auto_zero_grads=False)

    # Checkpoints

    @property
    def _notes(self) -> dict[str, Any]:
        return self.script.memo.notes.setdefault(self._key, {"ended": {}})

    def _take_notes(self) -> None:
        notes = self._notes
        if not self._is_loaded and "state" in notes:
            return  # The script has yet to come back to this Learner.
        self._is_loaded = True
        notes |= {
            "state": self._state.state_dict(),
            "fit": self._fits if self._is_fitting else None,
            "recorder": history_of(self._learn) if self._is_fitting else {},
            "rows": self._rows,
            "pass": self._feed and self._feed.at_start,
        }

    def _load_once_reached(self) -> None:
        """The loop has loaded the checkpoint's weights at this very place, or before."""
        notes = self._notes
        if self._is_loaded or self.script.pending:
            return
        self._is_loaded = True
        if "state" not in notes:
            return
        if lost := self._state.load_state_dict(notes["state"]):
            self.run.agreement.tell("callbacks", _LOST.format("`, `".join(lost[:4])))
        load_history(self._learn, notes["recorder"])
        if self._feed:
            self._feed.at_start = notes["pass"]

    def _take_model(self) -> None:
        learn, device = self._learn, self._context.device
        self._context.wrap_model(learn.model)
        if all(hasattr(loader, "to") for loader in learn.dls.loaders):
            learn.dls.to(device)

    def _has(self, kind: Any) -> bool:
        return any(isinstance(each, kind) for each in self._learn.cbs)
