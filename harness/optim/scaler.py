"""Loss scaling for float16 that knows about accumulation windows."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from harness.errors import HarnessError


class LossScaler:
    """Stands in for a `GradScaler`, whose settings it takes and whose state format it keeps.

    Gradients are unscaled before they join a window. Overflow is judged at the real step, on the
    reduced gradient, so all ranks drop the same windows; only then does the scale change.
    """

    def __init__(self, original: torch.amp.GradScaler) -> None:
        self._state = original.state_dict()
        self._unscaled: set[int] = set()
        self._overflowed: bool | None = None

    def scale(self, outputs: Tensor | Iterable[Any]) -> Any:
        if isinstance(outputs, Tensor):
            return outputs * self.get_scale()
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: Any) -> None:
        stepper = getattr(optimizer, "_stepper", None)
        if stepper is None:
            raise HarnessError(
                "a wrapped scaler needs the optimizer that `wrap_optimizer` or `build_optimizer` "
                f"returned, but was given a bare {type(optimizer).__name__}."
            )
        if id(optimizer) in self._unscaled:
            raise RuntimeError("unscale_() has already been called on this optimizer in this step.")
        self._unscaled.add(id(optimizer))
        stepper.unscale(self.get_scale())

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


_LARGEST_SCALE = torch.finfo(torch.float32).max
