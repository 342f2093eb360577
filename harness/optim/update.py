"""One real step of one optimizer, on whatever global gradient is in `.grad`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness import randomness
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
        setup: Setup | None,
        clip: Clip | None,
        collectives: Collectives,
        precision: Precision,
        emit: Callable[[str], None],
    ) -> None:
        """`emit` calls a method of the engine's observers, by its name."""
        self._setup, self._clip = setup, clip
        self._collectives, self._precision, self._emit = collectives, precision, emit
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
        step: Callable[..., Any],
    ) -> Any:
        """`step` is the optimizer's own, with whatever else the trial passed to it."""
        scaler = self._precision.scaler
        try:
            with self._precision.autocast(enabled=False):
                if evaluate:
                    result = self._step_with_closure(parameters, clip_grads, evaluate, step)
                else:
                    self._prepare(parameters, clip_grads)
                    result = self._step(step)
        except _Overflow:
            self.skipped += 1
            if scaler:
                scaler.note_step(overflowed=True)
            return None
        self._steps += 1
        if scaler:
            scaler.note_step(overflowed=False)
        if self._setup:
            self._exchange_shards()
            self._setup.after_step()
        self._emit("on_step")
        return result

    def reads_gradients(self, clip_grads: ClipGrads | None) -> bool:
        """Whether `run` needs to be told the parameters, or only calls the optimizer."""
        return bool(clip_grads or self._clip or self._precision.drops_non_finite)

    def _exchange_shards(self) -> None:
        """Give every rank the weights that the others' shards of the optimizer have changed."""
        if self._setup and self.is_sharded:
            for owner, share in enumerate(self._setup.shares):
                # A frozen parameter with a gradient of zeros is still moved by its momentum.
                moved = [p for p in share if p.requires_grad or get_grad(p) is not None]
                broadcast_tensors(self._collectives, moved, owner)

    def state_dict(self) -> dict[str, Any]:
        counts = {"steps": self._steps, "skipped": self.skipped}
        return counts | {"grad_norm": self.grad_norm, "draws": self._draws}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps, self.skipped = state["steps"], state["skipped"]
        self.grad_norm, self._draws = state["grad_norm"], state["draws"]

    def _prepare(self, parameters: list[Tensor], clip_grads: ClipGrads | None) -> None:
        """Check and clip the gradient that the optimizer is about to see."""
        self._emit("on_gradient")
        if self._precision.drops_non_finite and not gradients.are_finite(parameters):
            raise _Overflow
        if self._clip:
            self.grad_norm = gradients.clip(parameters, self._clip)
        if clip_grads:
            clip_grads(list(parameters))

    def _step(self, step: Callable[..., Any]) -> Any:
        """Step. An optimizer that draws random numbers gets rank 0's on every rank."""
        collectives = self._collectives
        if self._draws is False or collectives.size == 1 or self.is_sharded:
            return step()
        device = collectives.device
        own, shared = randomness.get_torch_state(device), randomness.get_torch_state(device)
        for state in shared.values():
            collectives.broadcast(state)
        randomness.set_torch_state(shared, device)
        before = randomness.get_torch_state(device)
        result = step()
        if self._draws is None:
            after = randomness.get_torch_state(device)
            self._draws = not all(torch.equal(before[name], after[name]) for name in before)
        if collectives.rank:
            randomness.set_torch_state(own, device)
        return result

    def _step_with_closure(
        self,
        parameters: list[Tensor],
        clip_grads: ClipGrads | None,
        evaluate: Callable[[], Any],
        step: Callable[..., Any],
    ) -> Any:
        def closure() -> Any:
            loss = evaluate()
            self._prepare(parameters, clip_grads)
            return loss

        # By the time a closure overflows, the optimizer may have moved the weights to probe.
        before = [p.detach().clone() for p in parameters if self._precision.drops_non_finite]
        try:
            return step(closure)
        except _Overflow:
            restore(parameters, before)
            raise


@torch.no_grad()
def restore(parameters: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)
