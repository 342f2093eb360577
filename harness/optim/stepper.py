"""What `step()` means: each call contributes its gradient, and a window's last one updates."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from harness.errors import HarnessError
from harness.optim import gradients
from harness.optim.closures import Closure, HeldClosures, ReachedStep
from harness.optim.deferred import HeadStart, window_mean
from harness.optim.gradients import get_grads, set_grads
from harness.optim.multitask import TaskWindows
from harness.optim.reducer import Reduction
from harness.optim.runtime import Runtime
from harness.optim.update import ClipGrads, Update
from harness.optim.window import Cadence, Window
from optimizer_registry import OptimizerSpec, Setup, family_of

Namer = Callable[[str, list[Tensor]], Iterable[tuple[str, Tensor]]]


class Stepper:
    def __init__(
        self,
        runtime: Runtime,
        name: str,
        optimizer: Any,
        namer: Namer,
        spec: OptimizerSpec | None = None,
        setup: Setup | None = None,
    ) -> None:
        self._runtime, self._sync, self._namer = runtime, runtime.sync, namer
        self.name, self.optimizer, self.setup = name, optimizer, setup
        self.family = family_of(optimizer)
        self.cadence = Cadence(
            (spec and spec.aggregation_frequency) or runtime.settings.aggregation_frequency
        )
        self.averages = runtime.settings.average_aggregated_gradients
        self.update = Update(runtime, optimizer, setup, spec.clip if spec else None)
        self.window = Window()
        self.closures = HeldClosures(runtime, name)
        self.tasks = TaskWindows(runtime, name, spec.combine) if spec and spec.combine else None
        self.parameters: list[Tensor] = []
        self.indices: list[int] = []
        self.window_start = self.window_end = self.windows_closed = 0
        self.length = 1
        self.closes_now = self.has_dropped = False
        self._needs_closure = self.family.needs_closure
        self._relies_on_step = bool(spec and (spec.clip or spec.schedule))
        self._key = f"window {name}"
        self._ids: list[int] = []
        self._stepped_in = -1
        self._backward_calls_before_step = 0
        self._arguments: tuple[ClipGrads | None, dict[str, Any]] = None, {}
        self._head_start: HeadStart | None = None
        self._norms_before: list[float] | None = None

    def live_parameters(self) -> list[Tensor]:
        if self.setup and self.update.is_sharded:
            return self.setup.parameters()
        return self.family.parameters()

    def refresh(self, renumbered: bool = False) -> None:
        """Notice parameters that have joined or left the optimizer."""
        parameters = self.live_parameters()
        ids = list(map(id, parameters))
        if renumbered or ids != self._ids:
            known = len(self._sync.roster.parameters)
            self._sync.roster.adopt(self._namer(self.name, parameters), self.name)
            self.has_dropped |= not set(self._ids) <= set(ids)
            self.parameters, self._ids = list(parameters), ids
            self.indices = self._sync.roster.indices(parameters)
            self._sync.note_newcomers(range(known, len(self._sync.roster.parameters)))

    def begin_batch(self, batch: int, epoch: int, is_last: bool) -> None:
        if self._sync.collectives.size > 1 or self.tasks:  # newcomers need rank 0's values now
            self.refresh()
        if batch >= self.window_end:
            self.length = self.cadence.length_at(epoch)
            self.window_start, self.window_end = batch, batch + self.length
        if is_last:
            self.window_end = batch + 1
        self.closes_now = batch + 1 == self.window_end
        if self._stepped_in < 0 and not self.windows_closed and self._must_use_step():
            self._norms_before = self._weight_norms()

    @torch.compiler.disable
    def step(
        self, closure: Closure | None, clip_grads: ClipGrads | None, options: dict[str, Any]
    ) -> Any:
        try:
            return self._step(closure, clip_grads, options)
        except HarnessError as error:
            self._runtime.failure = error
            raise

    def _step(
        self, closure: Closure | None, clip_grads: ClipGrads | None, options: dict[str, Any]
    ) -> Any:
        runtime, sync = self._runtime, self._sync
        if runtime.replaying:
            raise ReachedStep
        self._check_step_is_allowed()
        uses_closure = bool(closure) or self._needs_closure
        averages = self.length > 1 or sync.collectives.size > 1
        if averages or uses_closure or self.update.reads_gradients(clip_grads):
            self.refresh()
        self._stepped_in, self._backward_calls_before_step = sync.batch, sync.backward_calls
        self._arguments = clip_grads, options
        sync.agreement.note(sync.batch, "step")
        sync.before_step(() if closure else self.indices)
        if uses_closure:
            self.closures.hold(closure, self.parameters)
        if self.length == 1 and not sync.deferring:
            return self._update() if sync.total_weight else self.closures.clear()

        self.window.is_local |= sync.deferring
        self.window.add(self.indices, get_grads(self.parameters), sync.window_weight())
        if self.tasks:
            self.tasks.contribute(self.indices)
        if self.closes_now:
            return self._close_window()
        return self.closures.preview() if closure else None

    def end_batch(self, others: Iterable["Stepper"]) -> None:
        sync = self._sync
        if self._norms_before is not None:
            self._check_not_bypassed(self._norms_before, others)
            self._norms_before = None
        if self.tasks:
            self.tasks.waiting = []
        if self.length > 1:
            self.window.is_local |= sync.deferring
            if self.closes_now and self._stepped_in != sync.batch:
                self._close_window()
        self.windows_closed += self.closes_now

    @torch.compiler.disable
    def zero_grad(self, *args: Any, **options: Any) -> None:
        watch = self._sync.watch
        listening, watch.listening = watch.listening, False
        try:
            if self.update.is_sharded:
                self._zero_all_shards(partial(self.optimizer.zero_grad, *args, **options))
            else:
                self.optimizer.zero_grad(*args, **options)
        finally:
            watch.listening = listening
        self._sync.forget(self.indices)
        if self.tasks:
            self.tasks.waiting = []

    def unscale(self, scale: float) -> None:
        self._sync.before_step()
        gradients.scale(self.parameters, 1 / scale)
        for call in self.tasks.waiting if self.tasks else ():
            for grads in call:
                grads[:] = [None if grad is None else grad / scale for grad in grads]

    def note_foreign_scaler(self) -> None:
        self._runtime.has_foreign_scaler = True
        if self.length > 1 or self._sync.deferring:
            raise self._refusal(
                "is stepped by a `GradScaler` that knows nothing of accumulation",
                "Use the scaler that `context.wrap_scaler(scaler)` returns",
            )

    def head_start(self) -> Reduction | None:
        """The window's reduction, if the backward that is starting should be its last."""
        sync = self._sync
        is_due = self.closes_now and sync.backward_calls == self._backward_calls_before_step
        is_open = self._stepped_in != sync.batch and not self._head_start
        if is_due and is_open and not self.tasks and sync.reducer.can_overlap(self._key):
            self._head_start = HeadStart(sync, self.window, self._key, self.indices)
            return self._head_start.reduction
        return None

    def _close_window(self) -> Any:
        sync = self._sync
        window, self.window = self.window, Window()
        head_start, self._head_start = self._head_start, None
        if head_start:
            mean = head_start.mean()
        else:
            mean = window_mean(sync, window, self._key, self.indices)
        if self.tasks and self.length > 1:
            combined = self.tasks.add_combined(self.indices, mean or [None] * len(self.indices))
            mean = mean and combined
        if mean is None:
            return self.closures.clear()
        # Afterwards `.grad` is this batch's again, as in serial code that never saw the window.
        batch_grads = get_grads(self.parameters)
        set_grads(self.parameters, mean)
        del mean, head_start
        self.closures.check_replayable(self.parameters)
        self._undo_averaging()
        result = self._update()
        set_grads(self.parameters, batch_grads)
        if window.is_local:
            sync.reducer.release()
        return result

    def _update(self) -> Any:
        clip_grads, options = self._arguments
        if not self.closures:
            return self.update.run(self.parameters, clip_grads, None, options)
        try:
            return self.update.run(self.parameters, clip_grads, self._evaluate, options)
        finally:
            self.closures.clear()

    def _evaluate(self) -> Any:
        loss = self.closures.evaluate(self.indices, self.parameters)
        factor = self._undo_averaging()
        return loss if loss is None or factor == 1 else loss * factor

    def _undo_averaging(self) -> int:
        factor = 1 if self.averages else self.window_end - self.window_start
        if factor != 1:
            gradients.scale(self.parameters, factor)
        return factor

    def _zero_all_shards(self, zero_own: Callable[[], None]) -> None:
        """Treat the other ranks' parameters as the optimizer is seen to treat one of its own."""
        probe = self.family.parameters()[0]
        grad = gradients.get_grad(probe)
        gradients.set_grad(probe, torch.zeros_like(probe) if grad is None else grad)
        zero_own()
        if gradients.get_grad(probe) is None:
            set_grads(self.parameters, [None] * len(self.parameters))
        else:
            gradients.set_grad(probe, grad)
            for value in gradients.values_of(self.parameters):
                value.detach_().zero_()

    def _check_step_is_allowed(self) -> None:
        runtime, sync = self._runtime, self._sync
        if runtime.train_batch is None or runtime.in_closure:
            raise HarnessError(
                f"optimizer {self.name!r} was stepped outside `train_batch`, or inside a closure."
            )
        if self.length > 1 and self._stepped_in == sync.batch:
            raise self._refusal(f"was stepped twice in batch {sync.batch}")
        if len(sync.weights_before_step) > 1 and (self.length > 1 or sync.deferring):
            raise self._refusal(
                f"got backward calls with different `weight=` for one step, in batch {sync.batch}",
                "Add the losses and call `context.backward` once",
            )
        if self.tasks and self.tasks.waiting and sync.watch.was_read:
            raise self._refusal(
                "combines tasks at the window's end, so `.grad` is empty when the trial uses it",
                "Use `clip:` or `clip_grads=`, which act on the combined gradient",
            )

    def _must_use_step(self) -> bool:
        return self.length > 1 or self._relies_on_step or self.update.is_sharded

    def _weight_norms(self) -> list[float]:
        weights = [p.detach() for p in self.parameters if p.is_floating_point() and not is_lazy(p)]
        return [norm.item() for norm in torch._foreach_norm(weights)] if weights else []

    def _check_not_bypassed(self, before: list[float], others: Iterable["Stepper"]) -> None:
        if not self._sync.backward_calls:  # an initialisation from data, say
            return
        own = set(self.indices)
        if any(s._stepped_in == self._sync.batch and own.intersection(s.indices) for s in others):
            return
        now = self._weight_norms()
        if len(now) == len(before) and now != before:
            raise HarnessError(
                f"optimizer {self.name!r} changed its weights in batch {self._sync.batch} without "
                "a call to the wrapped optimizer's `step()`, which accumulation, `clip`, "
                "`schedule` and sharding all act in. Step the object that `wrap_optimizer` or "
                "`build_optimizer` returned. For SAM, use `wrappers: [sam]` or `step(closure)` in "
                "place of its two calls."
            )

    def _refusal(self, problem: str, remedy: str | None = None) -> HarnessError:
        fallback = "that optimizer `aggregation_frequency: 1`"
        advice = f"{remedy}, or give {fallback}" if remedy else f"Give {fallback}"
        return HarnessError(f"optimizer {self.name!r} accumulates, but {problem}. {advice}.")
