"""One real step of one optimizer, on whatever global gradient is in `.grad`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.collectives import Collectives
from harness.optim import gradients
from harness.optim.precision import Precision
from harness.optim.replicas import broadcast_tensors
from harness.torch_internals import get_grad
from optimizer_registry import Setup
from optimizer_registry.spec import Clip

ClipGrads = Callable[[list[Tensor]], Any]


class _Overflow(BaseException):
    """Abandons a step from inside its closure."""


class Update:
    """Checks and clips the gradient, calls the optimizer's own `step`, and advances schedules."""

    def __init__(
        self,
        optimizer: Any,
        setup: Setup | None,
        clip: Clip | None,
        collectives: Collectives,
        precision: Precision,
        on_gradient: Callable[[], None],
    ) -> None:
        self._optimizer, self._setup, self._clip = optimizer, setup, clip
        self._collectives, self._precision, self._on_gradient = collectives, precision, on_gradient
        self.is_sharded = setup is not None and len(setup.shares) > 1
        self._draws: bool | None = None
        """Whether the step uses random numbers, as SGLD's does. The first one tells."""
        self._steps = self.skipped = 0
        self.grad_norm: Tensor | None = None

    def run(
        self,
        parameters: list[Tensor],
        clip_grads: ClipGrads | None,
        evaluate: Callable[[], Any] | None,
        options: dict[str, Any],
    ) -> Any:
        scaler = self._precision.scaler
        try:
            with self._precision.autocast(enabled=False):
                if evaluate:
                    result = self._step_with_closure(parameters, clip_grads, evaluate, options)
                else:
                    self._prepare(parameters, clip_grads)
                    result = self._step(options)
        except _Overflow:
            self.skipped += 1
            if scaler:
                scaler.note_step(overflowed=True)
            return None
        self._steps += 1
        if scaler:
            scaler.note_step(overflowed=False)
        if self._setup:
            self.exchange_shards()
            self._setup.after_step()
        return result

    def reads_gradients(self, clip_grads: ClipGrads | None) -> bool:
        """Whether `run` needs to be told the parameters, or only calls the optimizer."""
        return bool(clip_grads or self._clip or self._precision.drops_non_finite)

    def exchange_shards(self, frozen_too: bool = False) -> None:
        """Give every rank the weights that the others' shards of the optimizer have changed."""
        if self._setup and self.is_sharded:
            for owner, share in enumerate(self._setup.shares):
                # A frozen parameter with a gradient of zeros is still moved by its momentum.
                moved = [p for p in share if p.requires_grad or get_grad(p) is not None]
                broadcast_tensors(self._collectives, share if frozen_too else moved, owner)

    def state_dict(self) -> dict[str, Any]:
        counts = {"steps": self._steps, "skipped": self.skipped}
        return counts | {"grad_norm": self.grad_norm, "draws": self._draws}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps, self.skipped = state["steps"], state["skipped"]
        self.grad_norm, self._draws = state["grad_norm"], state["draws"]

    def _prepare(self, parameters: list[Tensor], clip_grads: ClipGrads | None) -> None:
        """Check and clip the gradient that the optimizer is about to see."""
        self._on_gradient()
        if self._precision.drops_non_finite and not gradients.are_finite(parameters):
            raise _Overflow
        if self._clip:
            self.grad_norm = gradients.clip(parameters, self._clip)
        if clip_grads:
            clip_grads(list(parameters))

    def _step(self, options: dict[str, Any]) -> Any:
        """Step. An optimizer that draws random numbers gets rank 0's on every rank."""
        collectives = self._collectives
        if self._draws is False or collectives.size == 1 or self.is_sharded:
            return self._optimizer.step(**options)
        generators = [torch.default_generator]
        if collectives.device.type == "cuda":
            generators.append(torch.cuda.default_generators[collectives.device.index])
        own = [generator.get_state() for generator in generators]
        for generator, state in zip(generators, own, strict=True):
            collectives.broadcast(shared := state.clone())
            generator.set_state(shared)
        before = torch.cat([generator.get_state() for generator in generators])
        result = self._optimizer.step(**options)
        if self._draws is None:
            after = torch.cat([generator.get_state() for generator in generators])
            self._draws = not torch.equal(before, after)
        if collectives.rank:
            for generator, state in zip(generators, own, strict=True):
                generator.set_state(state)
        return result

    def _step_with_closure(
        self,
        parameters: list[Tensor],
        clip_grads: ClipGrads | None,
        evaluate: Callable[[], Any],
        options: dict[str, Any],
    ) -> Any:
        def closure() -> Any:
            loss = evaluate()
            self._prepare(parameters, clip_grads)
            return loss

        # By the time a closure overflows, the optimizer may have moved the weights to probe.
        before = [p.detach().clone() for p in parameters if self._precision.drops_non_finite]
        try:
            return self._optimizer.step(closure, **options)
        except _Overflow:
            restore(parameters, before)
            raise


@torch.no_grad()
def restore(parameters: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)
