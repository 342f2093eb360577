"""What `step()` means: each call contributes its gradient, and a window's last one updates."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from harness.errors import HarnessError
from harness.optim import gradients
from harness.optim.closures import Closure, HeldClosures, ReachedStep
from harness.optim.early import EarlyReduction
from harness.optim.gradients import get_grads, set_grads
from harness.optim.interface import BatchInfo, Phase
from harness.optim.multitask import TaskGradients
from harness.optim.phases import Phases
from harness.optim.precision import Precision
from harness.optim.reducer import Reduction
from harness.optim.sync import GradientSync
from harness.optim.update import ClipGrads, Update
from harness.optim.window import AccumulationSchedule, Window, WindowPosition
from harness.torch_internals import get_grad, set_grad
from optimizer_registry import OptimizerSpec, Setup, family_of


class _StepCall(NamedTuple):
    """When the trial last called `step()`, and what it passed."""

    batch: int | None
    backward_calls: int
    clip_grads: ClipGrads | None
    options: dict[str, Any]


class Stepper:
    """Stands behind one wrapped optimizer. Other packages see it as a `ManagedOptimizer`."""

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
    ) -> None:
        self.name, self.optimizer, self.setup = name, optimizer, setup
        self.family = family_of(optimizer)
        self._sync, self._precision, self._phases = sync, precision, phases
        self._averages, self._key = averages, f"window {name}"
        self._needs_closure = self.family.needs_closure
        self._relies_on_step = bool(spec and (spec.clip or spec.schedule))
        self.window = Window(accumulation)
        clip = spec.clip if spec else None
        self.update = Update(
            optimizer, setup, clip, sync.collectives, precision, self._show_gradient
        )
        self.closures = HeldClosures(name, sync, precision, phases)
        self.tasks = TaskGradients(name, spec.combine, sync) if spec and spec.combine else None
        self.parameters: list[Tensor] = []
        self.indices: list[int] = []
        self.has_dropped_parameters = False
        self._ids: list[int] = []
        self._last_call = _StepCall(None, 0, None, {})
        self._early: EarlyReduction | None = None
        self._norms_before: list[float] | None = None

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
        is_new = self._last_call.batch is None and not self.position.closed
        if is_new and (self.accumulates or self._relies_on_step or self.update.is_sharded):
            self._norms_before = self._weight_norms()

    def early_reduction(self) -> Reduction | None:
        """The window's reduction, if the backward call that is starting should be its last."""
        sync = self._sync
        is_due = self.closes_now and sync.backward_calls == self._last_call.backward_calls
        is_open = not (self.has_stepped or self._early)
        if is_due and is_open and not self.tasks and sync.reducer.can_overlap(self._key):
            self._early = EarlyReduction(sync, self.window.sums, self._key, self.indices)
            return self._early.reduction
        return None

    @torch.compiler.disable
    def step(
        self, closure: Closure | None, clip_grads: ClipGrads | None, options: dict[str, Any]
    ) -> Any:
        sync, caller = self._sync, self._phases.current
        if caller is Phase.REPLAY:
            raise ReachedStep
        with self._phases.enter(Phase.STEP):
            self._check_step_is_allowed(caller)
            uses_closure = bool(closure) or self._needs_closure
            averages = self.accumulates or sync.collectives.size > 1
            if averages or uses_closure or self.update.reads_gradients(clip_grads):
                self.refresh()
            self._last_call = _StepCall(sync.batch.index, sync.backward_calls, clip_grads, options)
            sync.agreement.record(sync.batch.index, "step")
            sync.before_step(() if closure else self.indices)
            if uses_closure:
                self.closures.hold(closure, self.parameters)
            if not (self.accumulates or sync.deferring):  # `.grad` is the window's mean already.
                return self._update() if sync.total_weight else self.closures.clear()

            grads = get_grads(self.parameters)
            self.window.sums.add(self.indices, grads, sync.window_weight(), local=sync.deferring)
            del grads  # A bucket tells by the references whether its memory is in use.
            if self.tasks:
                self.tasks.contribute(self.indices)
            if self.closes_now:
                return self._close_window()
            return self.closures.preview() if closure else None

    @torch.compiler.disable
    def zero_grad(self, *args: Any, **options: Any) -> None:
        with self._phases.enter(Phase.STEP):
            if self.update.is_sharded:
                self._zero_all_shards(partial(self.optimizer.zero_grad, *args, **options))
            else:
                self.optimizer.zero_grad(*args, **options)
        self._sync.note_zeroed(self.indices)
        self._discard_tasks()

    def end_batch(self, all_steppers: Iterable["Stepper"]) -> None:
        if self._norms_before is not None:
            self._check_not_bypassed(self._norms_before, all_steppers)
            self._norms_before = None
        self._discard_tasks()
        if self.closes_now:
            if self.accumulates and not self.has_stepped:
                with self._phases.enter(Phase.STEP):
                    self._close_window()
            self.window.count_closed()

    def flush(self) -> None:
        """End the window with the batch that has just ended, if it is still open."""
        if self.position.end > self._sync.batch.index + 1:
            self.window.end_with(self._sync.batch.index)
            with self._phases.enter(Phase.STEP):
                self._close_window()
            self.window.count_closed()

    def abort_batch(self) -> None:
        if self._early:  # Ranks may have sent different numbers of its buckets.
            self._early.reduction.finish(())
            self._early = None
        self._discard_tasks()

    def unscale(self, scale: float) -> None:
        self._sync.before_step()
        gradients.scale(self.parameters, 1 / scale)
        if self.tasks:
            self.tasks.unscale(scale)

    def note_foreign_scaler(self) -> None:
        self._precision.note_foreign_scaler()
        if self.accumulates or self._sync.deferring:
            raise self._refusal(
                "is stepped by a `GradScaler` that knows nothing of accumulation",
                "Use the scaler that `context.wrap_scaler(scaler)` returns",
            )

    def _close_window(self) -> Any:
        """Update the weights on the mean of the window's contributions."""
        sync, sums = self._sync, self.window.take_sums()
        early, self._early = self._early, None
        mean = early.mean() if early else sync.mean(sums, self._key, self.indices)
        if self.tasks and self.accumulates:
            combined = self.tasks.add_combined(self.indices, mean or [None] * len(self.indices))
            mean = mean and combined
        if mean is None:
            return self.closures.clear()
        # Afterwards `.grad` is this batch's again, as in serial code that never saw the window.
        batch_grads = get_grads(self.parameters)
        set_grads(self.parameters, mean)
        del mean, early
        self.closures.check_replayable(self.parameters)
        self._undo_averaging()
        result = self._update()
        set_grads(self.parameters, batch_grads)
        if sums.is_local or sync.deferring:
            sync.reducer.release()
        return result

    def _update(self) -> Any:
        call, evaluate = self._last_call, self._evaluate if self.closures else None
        try:
            return self.update.run(self.parameters, call.clip_grads, evaluate, call.options)
        finally:
            self.closures.clear()

    def _evaluate(self) -> Any:
        loss = self.closures.evaluate(self.indices, self.parameters)
        factor = self._undo_averaging()
        return loss if loss is None or factor == 1 else loss * factor

    def _undo_averaging(self) -> int:
        factor = 1 if self._averages else self.position.end - self.position.start
        if factor != 1:
            gradients.scale(self.parameters, factor)
        return factor

    def _show_gradient(self) -> None:
        for observer in self._phases.observers:
            observer.on_gradient(self)

    def _discard_tasks(self) -> None:
        if self.tasks:
            self.tasks.discard_waiting()

    def _zero_all_shards(self, zero_own: Callable[[], None]) -> None:
        """Treat the other ranks' parameters as the optimizer is seen to treat one of its own."""
        probe = self.family.parameters()[0]
        grad = get_grad(probe)
        set_grad(probe, torch.zeros_like(probe) if grad is None else grad)
        zero_own()
        if get_grad(probe) is None:
            set_grads(self.parameters, [None] * len(self.parameters))
        else:
            set_grad(probe, grad)
            for value in gradients.values_of(self.parameters):
                value.detach_().zero_()

    def _check_step_is_allowed(self, caller: Phase) -> None:
        sync = self._sync
        if caller in (Phase.IDLE, Phase.CLOSURE):
            raise HarnessError(
                f"optimizer {self.name!r} was stepped outside `train_batch`, or inside a closure."
            )
        if self.accumulates and self.has_stepped:
            raise self._refusal(f"was stepped twice in batch {sync.batch.index}")
        if len(sync.weights_of_step) > 1 and (self.accumulates or sync.deferring):
            raise self._refusal(
                "got backward calls with different `weight=` for one step, in batch "
                f"{sync.batch.index}",
                "Add the losses and call `context.backward` once",
            )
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
