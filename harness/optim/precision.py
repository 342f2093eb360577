"""Autocast, loss scaling that knows about accumulation windows, and non-finite losses."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from harness.config.models import Optimizations
from harness.errors import HarnessError
from harness.optim.non_finite import LossCheck
from harness.torch_internals import BackwardCall

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LARGEST_SCALE = torch.finfo(torch.float32).max
_NOTHING = nullcontext()

Unscale = Callable[[Any, float], None]
"""Divides the gradients of a wrapped optimizer by a scale."""


class LossScaler:
    """Stands in for a `GradScaler`, whose settings it takes and whose state format it keeps.

    Gradients are unscaled before they join a window. Overflow is judged at the real step, on the
    reduced gradient, so all ranks drop the same windows; only then does the scale change.
    """

    def __init__(self, original: torch.amp.GradScaler, unscale: Unscale) -> None:
        self._state, self._unscale = original.state_dict(), unscale
        self._unscaled: set[int] = set()
        self._overflowed: bool | None = None

    def scale(self, outputs: Tensor | Iterable[Any]) -> Any:
        if isinstance(outputs, Tensor):
            return outputs * self.get_scale()
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: Any) -> None:
        if id(optimizer) in self._unscaled:
            raise RuntimeError("unscale_() has already been called on this optimizer in this step.")
        self._unscaled.add(id(optimizer))
        self._unscale(optimizer, self.get_scale())

    def step(self, optimizer: Any, *args: Any, **options: Any) -> Any:
        self.ensure_unscaled(optimizer)
        return optimizer.step(*args, **options)

    def ensure_unscaled(self, optimizer: Any) -> None:
        """What `step` does before stepping."""
        if id(optimizer) not in self._unscaled:
            self.unscale_(optimizer)
        self._unscaled.discard(id(optimizer))

    def note_step(self, overflowed: bool) -> None:
        self._overflowed = overflowed or bool(self._overflowed)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adjust the scale if a real step was tried since the last call."""
        state = self._state
        if new_scale is not None:
            state["scale"] = float(new_scale)
        elif self._overflowed:
            state["scale"] *= state["backoff_factor"]
            state["_growth_tracker"] = 0
        elif self._overflowed is not None:
            state["_growth_tracker"] += 1
            if state["_growth_tracker"] >= state["growth_interval"]:
                grown = state["scale"] * state["growth_factor"]
                state["scale"] = grown if grown <= _LARGEST_SCALE else state["scale"]
                state["_growth_tracker"] = 0
        self._overflowed = None
        self._unscaled.clear()

    def get_scale(self) -> float:
        return self._state["scale"]

    def get_growth_factor(self) -> float:
        return self._state["growth_factor"]

    def get_backoff_factor(self) -> float:
        return self._state["backoff_factor"]

    def get_growth_interval(self) -> int:
        return self._state["growth_interval"]

    def is_enabled(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = dict(state)


class Precision:
    """What `optimizations.precision` and `non_finite_loss` ask for, and the trial's scaler."""

    def __init__(
        self, settings: Optimizations, device: torch.device, rank: int, unscale: Unscale
    ) -> None:
        self._device_type, self._half = device.type, _HALF_TYPES.get(settings.precision)
        self._skips, self._unscale = settings.non_finite_loss == "skip", unscale
        self._has_foreign_scaler = False
        self.losses = LossCheck(rank)
        self.own_scaler = None
        """Under fp16, the one that scales each backward call unseen by the trial."""
        if settings.precision == "fp16":
            self.own_scaler = LossScaler(torch.amp.GradScaler("cpu"), unscale)
        self.scaler = self.own_scaler

    @property
    def drops_non_finite(self) -> bool:
        return self.scaler is not None or self._skips

    def add_scaler(self, original: torch.amp.GradScaler) -> LossScaler:
        if self.scaler:
            raise HarnessError(
                "the trial already has a loss scaler: call `wrap_scaler` once, and not together "
                "with `optimizations.precision: fp16`, which scales by itself."
            )
        self.scaler = LossScaler(original, self._unscale)
        return self.scaler

    def note_foreign_scaler(self) -> None:
        """A `GradScaler` that was not wrapped expects overflows, and deals with them itself."""
        self._has_foreign_scaler = True

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        if self._half is None:
            return _NOTHING
        # A cached cast would outlive the step between two forward passes of one batch.
        return torch.autocast(self._device_type, self._half, enabled=enabled, cache_enabled=False)

    def check_losses(self, call: BackwardCall, batch: int, counts: bool) -> None:
        for loss in call.losses():
            if self._skips:
                # Spoil the gradient too: that is what all ranks judge, with no wait for a GPU.
                call.scale(loss.detach().reshape(()) * 0 + 1)
            elif counts and not (self.scaler or self._has_foreign_scaler):
                self.losses.submit(batch, loss)
