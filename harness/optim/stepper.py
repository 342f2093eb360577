"""What `step()` means: each call contributes its gradient, and a window's last one updates."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from harness.callers import user_line
from harness.errors import HarnessError
from harness.optim import gradients
from harness.optim.call_order import CallOrder, Follows
from harness.optim.checks.optimizers import OptimizerCheck
from harness.optim.closures import Closure, HeldClosures, ReachedStep
from harness.optim.early import EarlyContribution
from harness.optim.gradients import get_grads, set_grads
from harness.optim.interface import BatchInfo, Phase
from harness.optim.multitask import TaskGradients
from harness.optim.phases import Phases
from harness.optim.precision import Precision
from harness.optim.sync import GradientSync
from harness.optim.update import ClipGrads, Update
from harness.optim.window import AccumulationSchedule, GradSum, Window, WindowPosition
from harness.torch_internals import BackwardCall, get_grad, set_grad
from optimizer_registry import OptimizerSpec, Setup, family_of


class _StepCall(NamedTuple):
    """When the trial last called `step()`, and what it passed."""

    batch: int | None
    backward_calls: int
    clip_grads: ClipGrads | None
    args: tuple[Any, ...]
    options: dict[str, Any]


class Stepper:
    """Stands behind one wrapped optimizer. Other packages see it as a `ManagedOptimizer`."""

    closures_type = HeldClosures

    def __init__(
        self,
        name: str,
        optimizer: Any,
        spec: OptimizerSpec | None,
        setup: Setup | None,
        accumulation: AccumulationSchedule,
        averages: bool,
        sync: GradientSync,
        precision: Precision,
        phases: Phases,
        check: OptimizerCheck,
    ) -> None:
        self.name, self.optimizer, self.setup = name, optimizer, setup
        self.family = family_of(optimizer)
        self._sync, self._precision, self._phases = sync, precision, phases
        self._check = check
        self._averages, self._key = averages, f"window {name}"
        self._needs_closure = self.family.needs_closure
        self._relies_on_step = bool(spec and (spec.clip or spec.schedule))
        self.window = Window(accumulation)
        clip = spec.clip if spec else None
        self.update = Update(setup, clip, sync.collectives, precision, self._emit)
        self.calls = CallOrder()
        self.closures = self.closures_type(name, sync, precision, phases)
        self.tasks = TaskGradients(name, spec.combine, sync) if spec and spec.combine else None
        self.parameters: list[Tensor] = []
        self.indices: list[int] = []
        self.has_dropped_parameters = False
        self._ids: list[int] = []
        self._last_call = _StepCall(None, 0, None, (), {})
        self._early: EarlyContribution | None = None
        self._norms_before: list[float] | None = None
        self._skipped_before = 0
        self._closes_after_backward = self._awaits_scaler = self._uses_closures = False

    @property
    def accumulation(self) -> AccumulationSchedule:
        return self.window.schedule

    @property
    def position(self) -> WindowPosition:
        return self.window.position

    @property
    def accumulates(self) -> bool:
        return self.window.position.length > 1

    @property
    def closes_now(self) -> bool:
        return self.window.ends_with(self._sync.batch.index)

    @property
    def has_stepped(self) -> bool:
        """In the current batch."""
        return self._last_call.batch == self._sync.batch.index

    @property
    def holds_closures(self) -> bool:
        return bool(self.closures)

    def live_parameters(self) -> list[Tensor]:
        return self.setup.parameters() if self.setup else self.family.parameters()

    def readings(self) -> dict[str, Any]:
        return {
            "grad_norm": self.update.grad_norm,
            "task_cosine": self.tasks and self.tasks.cosine,
            "skipped_steps": self.update.skipped or None,
        }

    def refresh(self) -> None:
        """Notice parameters that have joined or left the optimizer."""
        parameters = self.live_parameters()
        if (ids := list(map(id, parameters))) != self._ids:
            self.has_dropped_parameters |= not set(self._ids) <= set(ids)
            self.parameters, self._ids = list(parameters), ids
            self.indices = self._sync.track(self.name, parameters)

    def renumber(self) -> None:
        """After the `ParameterIndex` has changed its numbers."""
        self._ids, self.has_dropped_parameters = [], False
        self.refresh()

    def begin_batch(self, batch: BatchInfo) -> None:
        if self._sync.collectives.size > 1 or self.tasks:  # newcomers need rank 0's values now
            self.refresh()
        self.window.advance(batch.index, batch.epoch)
        if batch.is_last:
            self.window.end_with(batch.index)
        self._skipped_before, self._awaits_scaler = self.update.skipped, False
        is_new = self._last_call.batch is None and not self.position.closed
        if is_new and (self.accumulates or self._relies_on_step or self.update.is_sharded):
            self._norms_before = self._weight_norms()

    def backward(self, call: BackwardCall, run_plainly: Callable[[], None]) -> None:
        """For the only optimizer. If its `step()` is sure to follow, contribute on the way."""
        sync = self._sync
        if (follows := self.calls.expected()) is None:
            with sync.watching_backward():
                run_plainly()
            return self.calls.learn(is_hopeless=bool(sync.use_in_backward))
        if not (follows and sync.may_contribute_early) or self.has_stepped:
            return run_plainly()
        self.refresh()
        in_place = follows is Follows.ZERO_GRAD and self._may_add_in_place()
        sends = self.closes_now and sync.reducer.can_overlap(self._key)
        if not (in_place or sends):
            return run_plainly()
        self.calls.rely_on(follows if in_place else Follows.STEP)
        parameters = dict(zip(self.indices, self.parameters, strict=True))
        key = self._key if sends else None
        self._early = EarlyContribution(sync, self._sums(), parameters, in_place, key)
        self._early.backward(call)

    @torch.compiler.disable
    def step(
        self,
        closure: Closure | None,
        clip_grads: ClipGrads | None,
        args: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        sync, caller = self._sync, self._phases.current
        if caller is Phase.REPLAY:
            raise ReachedStep
        with self._phases.enter(Phase.STEP):
            uses_closure = bool(closure) or self._needs_closure
            self._check_step_is_allowed(caller, uses_closure)
            self.calls.note(Follows.ANYTHING if uses_closure else Follows.STEP)
            needs_parameters = uses_closure or self.update.reads_gradients(clip_grads)
            if (sync.is_averaging or needs_parameters) and not self._early:
                self.refresh()
            call = _StepCall(sync.batch.index, sync.backward_calls, clip_grads, args, options)
            sync.agreement.record(sync.batch.index, f"step of {self.name!r}")
            if caller is Phase.IDLE:
                return self._step_between_batches(closure, call)
            self._last_call = call
            self._check.on_step_call(self, [*args, *options.values()])
            if caller is Phase.BACKWARD and sync.collectives.size > 1:
                # `.grad` is still this rank's own, so the update waits until backward returns.
                self._closes_after_backward = self.closes_now
                return sync.contribute(self.window.sums, self.indices, local=True)

            sync.before_step(() if closure else self.indices)
            self._uses_closures = uses_closure
            if uses_closure:
                self.closures.hold(closure, self.parameters)
            if not (self.accumulates or sync.deferring):  # `.grad` is the window's mean already.
                return self._update(call) if sync.total_weight else self.closures.clear()
            if not self._early:
                sync.contribute(self._sums(), self.indices)
            if self.tasks:
                self.tasks.contribute(self.indices)
            if self.closes_now:
                return self._close_window()
            self._early = None
            return self.closures.preview() if closure else None

    def after_backward(self) -> None:
        if self._closes_after_backward:
            self._closes_after_backward = False
            with self._phases.enter(Phase.STEP):
                self._close_window()

    @torch.compiler.disable
    def zero_grad(self, *args: Any, **options: Any) -> None:
        with self._phases.enter(Phase.STEP):
            if self.update.is_sharded:
                self._zero_all_shards(partial(self.optimizer.zero_grad, *args, **options))
            elif not self._has_nothing_to_zero():
                self.optimizer.zero_grad(*args, **options)
            # Adding in place leaves None, which an optimizer tells from zeros.
            leaves_none = all((*args, *options.values()))
            leaves_none = leaves_none and (not self.calls.is_learning or self._has_no_grads())
            self.calls.note(Follows.ZERO_GRAD if leaves_none else Follows.ANYTHING)
        self._sync.note_zeroed(self.indices)
        self._discard_tasks()

    def end_batch(self, all_steppers: Iterable["Stepper"]) -> None:
        self.calls.note(Follows.ANYTHING)
        if self._norms_before is not None:
            self._check_not_bypassed(self._norms_before, all_steppers)
            self._norms_before = None
        self._discard_tasks()
        if self.closes_now:
            if self.accumulates and not self.has_stepped:
                with self._phases.enter(Phase.STEP):
                    self._close_window()
            self._count_closed()

    def flush(self) -> None:
        """End the window with the batch that has just ended, if it is still open."""
        if self.position.end > self._sync.batch.index + 1:
            self.window.end_with(self._sync.batch.index)
            with self._phases.enter(Phase.STEP):
                self._close_window()
            self._count_closed()

    def unscale(self, scale: float) -> None:
        self._sync.unscale(self.indices, 1 / scale)
        if self.tasks:
            self.tasks.unscale(scale)

    def note_foreign_scaler(self) -> None:
        self._precision.note_foreign_scaler()
        self._awaits_scaler = True
        if self.accumulates or self._sync.deferring:
            raise self._refusal(
                "is stepped by a `GradScaler` that knows nothing of accumulation",
                "Use the scaler that `context.wrap_scaler(scaler)` returns",
            )

    def _close_window(self) -> Any:
        """Update the weights on the mean of the window's contributions."""
        sync, sums = self._sync, self.window.take_sums()
        early, self._early = self._early, None
        begun = early.mean if early and early.reduction else None
        mean = sync.mean(sums, self._key, self.indices, begun=begun)
        if self.tasks and self.accumulates:
            combined = self.tasks.add_combined(self.indices, mean or [None] * len(self.indices))
            mean = mean and combined
        if mean is None:
            return self.closures.clear()
        # Afterwards `.grad` is this batch's again, as in serial code that never saw the window.
        batch_grads = get_grads(self.parameters)
        set_grads(self.parameters, map(gradients.on_graph_of, batch_grads, mean))
        del mean, early, begun
        self.closures.check_replayable(self.parameters)
        self._undo_averaging()
        result = self._update(self._last_call)
        set_grads(self.parameters, batch_grads)
        if sums.is_local or sync.deferring:
            sync.reducer.release(only_narrow=self._sums_in_buckets())
        return result

    def _sums(self) -> GradSum:
        """The window's, to contribute to."""
        sums = self.window.sums
        if not (sums.weight or sums.slots) and self._sums_in_buckets():
            self._sync.reducer.release(only_narrow=True)  # They are idle until the window's end.
            sums.slots = self._sync.reducer.slots_for_sums(self.indices)
        return sums

    def _sums_in_buckets(self) -> bool:
        """Not if another reduction is to use the buckets before the window's own."""
        return self._sync.deferring and not (self.tasks or self._uses_closures)

    def _may_add_in_place(self) -> bool:
        layout = self._sync.reducer.layout
        return bool(self._sync.weight) and self._has_no_grads() and not layout.has_foreign_hooks()

    def _has_nothing_to_zero(self) -> bool:
        """After a batch that was added in place. Any `zero_grad` but torch's may do more."""
        if not self.calls.owes_zero_grad or self.closes_now:
            return False
        return getattr(self.optimizer.zero_grad, "__func__", None) is Optimizer.zero_grad

    def _has_no_grads(self) -> bool:
        return all(grad is None for grad in get_grads(self.parameters))

    def _step_between_batches(self, closure: Closure | None, call: _StepCall) -> Any:
        """From a callback. It is a whole step by itself, and leaves the open window alone."""
        with self._sync.between_batches(self.indices):
            if closure or self._needs_closure:
                self.closures.hold(closure, self.parameters)
            return self._update(call)

    def _update(self, call: _StepCall) -> Any:
        def step(*closure: Closure) -> Any:
            return self.optimizer.step(*closure, *call.args, **call.options)

        if not self.update.is_sharded:
            self._check.before_update(self)
        evaluate = self._evaluate if self.closures else None
        try:
            return self.update.run(self.parameters, call.clip_grads, evaluate, step)
        finally:
            self.closures.clear()

    def _evaluate(self) -> Any:
        loss = self.closures.evaluate(self.indices, self.parameters)
        factor = self._undo_averaging()
        return loss if loss is None or factor == 1 else loss * factor

    def _undo_averaging(self) -> int:
        factor = 1 if self._averages else max(self.position.end - self.position.start, 1)
        if factor != 1:
            gradients.scale(self.parameters, factor)
        return factor

    def _emit(self, event: str) -> None:
        for observer in self._phases.observers:
            getattr(observer, event)(self)

    def _count_closed(self) -> None:
        # A `GradScaler` of the trial's own answers an overflow by not calling `step()`.
        was_withheld = self._awaits_scaler and not self.has_stepped
        self.window.count_closed(was_withheld or self.update.skipped > self._skipped_before)

    def _discard_tasks(self) -> None:
        if self.tasks:
            self.tasks.discard_waiting()

    def _zero_all_shards(self, zero_own: Callable[[], None]) -> None:
        """Treat the other ranks' parameters as the optimizer is seen to treat one of its own."""
        probe = self.family.parameters()[0]
        grad = get_grad(probe)
        set_grad(probe, gradients.zeros_for(probe) if grad is None else grad)
        zero_own()
        if get_grad(probe) is None:
            set_grads(self.parameters, [None] * len(self.parameters))
        else:
            set_grad(probe, grad)
            for value in gradients.values_of(self.parameters):
                value.detach_().zero_()

    def _check_step_is_allowed(self, caller: Phase, uses_closure: bool) -> None:
        sync = self._sync
        if caller is Phase.CLOSURE or (caller is Phase.IDLE and self.closures):
            raise HarnessError(
                f"{user_line()} steps optimizer {self.name!r} inside a closure, or between batches "
                "while its window holds closures. Step it in `train_batch` itself."
            )
        if caller is Phase.IDLE:
            return
        if caller is Phase.BACKWARD and (
            uses_closure
            or self._precision.own_scaler
            or self._early
            or not sync.stop_sending_early()
        ):
            raise HarnessError(
                f"{user_line()} steps optimizer {self.name!r} in a hook, during backward. That "
                "works only without a closure, without `precision: fp16`, and if it is done from "
                "the first batch on. Step it after `backward()` has returned."
            )
        if self.accumulates and self.has_stepped:
            raise self._refusal(f"was stepped twice in batch {sync.batch.index}")
        if self.tasks and self.tasks.waiting and sync.grad_was_read:
            raise self._refusal(
                "combines tasks at the window's end, so `.grad` is empty when the trial uses it",
                "Use `clip:` or `clip_grads=`, which act on the combined gradient",
            )

    def _weight_norms(self) -> list[float]:
        weights = [p.detach() for p in self.parameters if p.is_floating_point() and not is_lazy(p)]
        return [norm.item() for norm in torch._foreach_norm(weights)] if weights else []

    def _check_not_bypassed(self, before: list[float], all_steppers: Iterable["Stepper"]) -> None:
        if not self._sync.backward_calls:  # an initialisation from data, say
            return
        own = set(self.indices)
        if any(each.has_stepped and own.intersection(each.indices) for each in all_steppers):
            return
        now = self._weight_norms()
        if len(now) == len(before) and now != before:
            raise HarnessError(
                f"optimizer {self.name!r} changed its weights in batch {self._sync.batch.index} "
                "without a call to the wrapped optimizer's `step()`, which accumulation, `clip`, "
                "`schedule` and sharding all act in. Step the object that `wrap_optimizer` or "
                "`build_optimizer` returned. For SAM, use `wrappers: [sam]` or `step(closure)` in "
                "place of its two calls."
            )

    def _refusal(self, problem: str, remedy: str | None = None) -> HarnessError:
        fallback = "that optimizer `aggregation_frequency: 1`"
        advice = f"{remedy}, or give {fallback}" if remedy else f"Give {fallback}"
        return HarnessError(f"optimizer {self.name!r} accumulates, but {problem}. {advice}.")
