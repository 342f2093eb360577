"""Runs a trial's batches under the gradient rules, for all of its optimizers together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from harness.collectives import Collectives
from harness.config.models import Optimizations
from harness.errors import HarnessError
from harness.optim import gradients
from harness.optim.gradients import get_grads, set_grads
from harness.optim.intercept import BackwardCall, intercept_backward
from harness.optim.losses import LossCheck
from harness.optim.replicas import equalize
from harness.optim.runtime import Runtime
from harness.optim.scaler import LossScaler
from harness.optim.stepper import Stepper
from harness.optim.sync import GradientSync
from harness.optim.window import Cadence
from optimizer_registry import OptimizerSpec, Setup

T = TypeVar("T")


class Engine:
    def __init__(
        self,
        collectives: Collectives,
        settings: Optimizations,
        seed: int,
        notify: Callable[[str], None],
    ) -> None:
        self.sync = GradientSync(collectives, settings, notify)
        self.runtime = Runtime(self.sync, settings, seed)
        self.models: list[nn.Module] = []
        self.steppers: list[Stepper] = []
        self.losses = LossCheck(collectives.rank)
        self.watched_until = 0
        """The batch before which probation does not end, for a run that starts midway."""
        self._scales_by_itself = settings.precision == "fp16"
        if self._scales_by_itself:
            self.runtime.scaler = LossScaler(torch.amp.GradScaler("cpu"))
        self._weight: float | None = None
        self._keep_local = False

    def add_optimizer(
        self,
        name: str,
        optimizer: Any,
        spec: OptimizerSpec | None = None,
        setup: Setup | None = None,
        frequency: int | None = None,
    ) -> Stepper:
        stepper = Stepper(self.runtime, name, optimizer, self._name_parameters, spec, setup)
        if frequency:
            stepper.cadence = Cadence(frequency)
        self.steppers.append(stepper)
        self.runtime.optimizers += 1
        return stepper

    def add_scaler(self, original: torch.amp.GradScaler) -> LossScaler:
        if self.runtime.scaler:
            raise HarnessError(
                "the trial already has a loss scaler: call `wrap_scaler` once, and not together "
                "with `optimizations.precision: fp16`, which scales by itself."
            )
        self.runtime.scaler = LossScaler(original)
        return self.runtime.scaler

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        return [
            item
            for number, model in enumerate(self.models)
            for item in model.named_parameters(f"model_{number}")
        ]

    def adopt_parameters(self) -> None:
        """Track every parameter there is by now, with rank 0's values."""
        for stepper in self.steppers:
            stepper.refresh()
        self.sync.roster.adopt(self.named_parameters(), owner="")

    def equalize_buffers(self) -> None:
        buffers = [
            item
            for number, model in enumerate(self.models)
            for item in model.named_buffers(f"model_{number}")
        ]
        equalize(self.sync.collectives, buffers)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(intercept_backward(self._on_backward))
            stack.callback(lambda: self.sync.reducer.layout.close())
            if self.sync.collectives.size > 1 or any(stepper.tasks for stepper in self.steppers):
                stack.enter_context(self.sync.watch.installed())
            yield

    def run_batch(
        self,
        train_batch: Callable[[], T],
        *,
        batch: int,
        epoch: int,
        is_last: bool,
        samples: int,
        total_samples: int,
    ) -> T:
        runtime, sync, steppers = self.runtime, self.sync, self.steppers
        accumulating = False
        for stepper in steppers:
            stepper.begin_batch(batch, epoch, is_last)
            accumulating |= stepper.length > 1
        sync.begin_batch(batch, samples, total_samples, accumulating)
        runtime.train_batch, sync.watch.listening = train_batch, True
        try:
            with runtime.autocast():
                result = train_batch()
            sync.watch.listening = False
            if runtime.failure:
                raise runtime.failure
            has_dropped = False
            for stepper in steppers:
                stepper.end_batch(steppers)
                has_dropped |= stepper.has_dropped
        finally:
            runtime.train_batch, sync.watch.listening = None, False
        if self._scales_by_itself and runtime.scaler:
            runtime.scaler.update()
        may_trust = sync.on_probation and batch >= self.watched_until
        if may_trust and all(stepper.windows_closed for stepper in steppers):
            sync.end_probation()
        if has_dropped:
            self._release_orphans()
        return result

    @property
    def holds_closures(self) -> bool:
        return any(stepper.closures for stepper in self.steppers)

    def backward(self, loss: Tensor, weight: float | None, **options: Any) -> None:
        self._weight = weight
        try:
            loss.backward(**options)
        finally:
            self._weight = None

    @torch.compiler.disable
    def backward_tasks(
        self, losses: Sequence[Tensor], weight: float | None, retain_graph: bool
    ) -> None:
        """Keep each loss's gradient apart for optimizers that combine. Others get the sum."""
        sync = self.sync
        combining = [(stepper, stepper.tasks) for stepper in self.steppers if stepper.tasks]
        if not combining:
            return self.backward(sum(losses[1:], losses[0]), weight, retain_graph=retain_graph)
        sync.hear()
        held = [parameter for stepper, _ in combining for parameter in stepper.parameters]
        earlier = get_grads(held)
        for _, tasks in combining:
            tasks.waiting.append([])
        self._keep_local = True
        try:
            for number, loss in enumerate(losses, 1):
                set_grads(held, [None] * len(held))
                self.backward(loss, weight, retain_graph=retain_graph or number < len(losses))
                for stepper, tasks in combining:
                    tasks.waiting[-1].append(get_grads(stepper.parameters))
        finally:
            self._keep_local = False
            set_grads(held, earlier)
        if sync.collectives.size > 1 and not sync.deferring:
            sync.reduce("beside tasks")
        for stepper, tasks in combining:
            if stepper.length == 1 or self.runtime.in_closure:
                tasks.contribute(stepper.indices)
                grads = tasks.add_combined(stepper.indices, get_grads(stepper.parameters))
                set_grads(stepper.parameters, grads)

    @torch.compiler.disable
    def _on_backward(self, call: BackwardCall) -> None:
        runtime, sync = self.runtime, self.sync
        if runtime.train_batch is None:
            return call.run()
        if call.inputs and not self._concerns_parameters(call):
            return call.run()
        sync.weigh(self._weight)
        listening, sync.watch.listening = sync.watch.listening, False
        try:
            self._inspect_losses(call)
            with runtime.autocast(enabled=False):
                if self._scales_by_itself and runtime.scaler:
                    self._run_scaled(call, runtime.scaler.get_scale())
                else:
                    self._run(call)
        except HarnessError as error:
            runtime.failure = error
            raise
        finally:
            sync.watch.listening = listening

    def _release_orphans(self) -> None:
        """Forget parameters that the trial has replaced, once no window is open."""
        if all(stepper.closes_now for stepper in self.steppers):
            held = [p for stepper in self.steppers for p in stepper.parameters]
            self.sync.keep_only({*map(id, held), *(id(p) for _, p in self.named_parameters())})
            for stepper in self.steppers:
                stepper.refresh(renumbered=True)
                stepper.has_dropped = False

    def _run(self, call: BackwardCall) -> None:
        sync = self.sync
        if not (sync.deferring or self._keep_local):
            return sync.backward(call)
        alone = len(self.steppers) == 1 and not (self.runtime.scaler or self.runtime.in_closure)
        early = self.steppers[0].head_start() if alone and sync.deferring else None
        sync.backward_locally(call, early)
        if early:  # so that all ranks have sent alike, should the trial use a collective next
            early.send_while(lambda _: True)

    def _run_scaled(self, call: BackwardCall, scale: float) -> None:
        """Scale for this call alone, so that the trial only ever sees true gradients."""
        roster = self.sync.roster
        others = (leaf for leaf in call.leaves() if id(leaf) not in roster.index)
        parameters = [*roster.parameters, *others]
        gradients.scale(parameters, scale)
        call.scale(scale)
        self._run(call)
        gradients.scale(parameters, 1 / scale)

    def _concerns_parameters(self, call: BackwardCall) -> bool:
        tracked = self.sync.roster.index
        return any(not isinstance(leaf, Tensor) or id(leaf) in tracked for leaf in call.inputs)

    def _inspect_losses(self, call: BackwardCall) -> None:
        runtime = self.runtime
        for loss in call.losses():
            if runtime.replaying:
                runtime.loss = gradients.add(runtime.loss, loss.detach())
            if runtime.settings.non_finite_loss == "skip":
                # Spoil the gradient too: that is what all ranks judge, with no wait for a GPU.
                call.scale(loss.detach().reshape(()) * 0 + 1)
            elif self.sync.weight and not (runtime.scaler or runtime.has_foreign_scaler):
                self.losses.submit(self.sync.batch, loss)

    def _name_parameters(self, owner: str, parameters: list[Tensor]) -> list[tuple[str, Tensor]]:
        names = {id(parameter): name for name, parameter in reversed(self.named_parameters())}
        return [(names.get(id(p), f"{owner}[{number}]"), p) for number, p in enumerate(parameters)]
