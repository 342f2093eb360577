"""Finds the state in a script's variables that it has not given to `context.track`."""

import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data

from harness.training.held.summary import Summary
from harness.training.held.walk import Walk, has_state, is_library, is_library_module, state_of

_CHANGES = (
    "changes during training and is not in the checkpoint. If training depends on it, a resumed "
    "run will differ from an unbroken one."
)
_DIFFERS = (
    "is not as it was at the checkpoint. If training depends on it, this run differs from an "
    "unbroken one."
)
_NUMBERS = (
    "{}. If training depends on that, this run differs from an unbroken one. Count batches with "
    "`context.current_train_batch()`, and keep any other number in a dict that is given to "
    "`context.track`."
)
_MOST_NAMED = 4

Number = float | None
"""None counts too, because scripts begin with `best_loss = None`."""


def script_variables() -> dict[str, Any]:
    """The locals and globals of the user's frames on the stack, and the attributes of a `self`."""
    found: dict[str, Any] = {}
    for frame in _users_frames():
        own = dict(frame.f_locals)
        if "self" in own and not is_library(type(own["self"])):
            own |= {f"self.{k}": v for k, v in getattr(own["self"], "__dict__", {}).items()}
        found |= {
            name: value for name, value in (frame.f_globals | own).items() if name not in found
        }
    return {name: value for name, value in found.items() if not name.startswith("_")}


class UntrackedState:
    """Names what is changing at a checkpoint, and what is lost on resuming. Rank 0 uses it."""

    def __init__(self, tell: Callable[[Any, str], None]) -> None:
        self._tell = tell
        self._digests: dict[tuple[str, int], str] = {}
        """Of each object's state when it was first seen."""
        self._numbers: dict[str, Number] | None = None
        self._began = _clocks()
        self._notices_due: list[tuple[Any, str]] = []
        """What resuming has lost. It matters only to a script that goes on to train."""

    def look(self, held: Callable[[], Walk]) -> None:
        """Before a pass over the data: give the notices that are due, and note new objects."""
        while self._notices_due:
            self._tell(*self._notices_due.pop(0))
        variables = script_variables()
        if self._numbers is None:
            self._numbers = _numbers(variables)
        new = {n: v for n, v in _stateful(variables).items() if (n, id(v)) not in self._digests}
        if new:
            walk = held()
            self._digests |= {(name, id(each)): _digest(each, walk) for name, each in new.items()}

    def at_checkpoint(self, walk: Walk, batches_in_epoch: int) -> dict[str, Number | str]:
        """Returns the changing numbers' values and the objects' digests, for `at_resume`."""
        variables, stored = script_variables(), set(map(id, walk.objects.values()))
        found: dict[str, Number | str] = {}
        for name, value in _stateful(variables).items():
            if id(value) not in stored and (first := self._digests.get((name, id(value)))):
                found[name] = _digest(value, walk)
                if found[name] != first:
                    self._tell(*_notice(name, _CHANGES))
        before = self._numbers or {}
        # One that did not exist before the first batch may be what `enumerate` gives.
        indices = (batches_in_epoch - 1, batches_in_epoch) if batches_in_epoch > 1 else ()
        for name, value in _numbers(variables).items():
            is_index = type(value) is int and value in indices
            has_changed = _differ(value, before[name]) if name in before else is_index
            if has_changed and not self._is_a_time(value):
                found[name] = value
        return found

    def at_resume(self, stored: dict[str, Number | str], walk: Walk, is_in_epoch: bool) -> None:
        variables = script_variables()
        for name, value in _stateful(variables).items():
            if name in stored and stored[name] != _digest(value, walk):
                self._notices_due.append(_notice(name, _DIFFERS))
        numbers, lost = _numbers(variables), []
        for name, then in _numbers(stored).items():
            if _differ(numbers[name], then) if name in numbers else is_in_epoch:
                now = f"is {_shown(numbers[name])} now" if name in numbers else "starts again now"
                lost.append(f"`{name}` was {_shown(then)} at the checkpoint, and {now}")
        if lost:
            self._notices_due.append(("numbers", _NUMBERS.format("; ".join(lost[:_MOST_NAMED]))))

    def _is_a_time(self, value: Number) -> bool:
        """As `start = time.time()`, which no run has twice."""
        spans = zip(self._began, _clocks(), strict=True)
        return isinstance(value, float) and any(first <= value <= now for first, now in spans)


def _notice(name: str, text: str) -> tuple[Any, str]:
    remedy = f"Add `context.track({name.removeprefix('self.')}={name})`."
    return ("untracked", name), f"`{name}` {text} {remedy}"


def _clocks() -> tuple[float, ...]:
    return time.time(), time.perf_counter()


def _users_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not is_library_module(frame.f_globals.get("__name__"), frame.f_globals.get("__file__")):
            yield frame
        frame = frame.f_back


def _numbers(variables: dict[str, Any]) -> dict[str, Number]:
    found = {}
    for name, value in variables.items():
        is_scalar = type(value) is Tensor and value.ndim == 0 and not value.is_meta
        number = value.item() if is_scalar or issubclass(type(value), np.number) else value
        if number is None or type(number) in (bool, int, float):
            found[name] = number
    return found


def _differ(first: Number, second: Number) -> bool:
    return first != second and str(first) != str(second)  # NaN is unequal to itself.


def _shown(number: Number) -> str:
    return f"{number:.6g}" if isinstance(number, float) else str(number)


def _stateful(variables: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in variables.items()
        if (has_state(value) or issubclass(type(value), nn.Module))
        and not (value is torch.default_generator or isinstance(value, data.DataLoader))
    }


def _digest(value: Any, walk: Walk) -> str:
    """Of the part of its state that is not stored already."""
    if not isinstance(value, nn.Module):
        return Summary(state_of(value)).digest
    tensors: list[Tensor] = [*value.parameters(), *value.buffers()]
    kept = value.state_dict(keep_vars=True).values()
    ids = set(map(id, kept)) - walk.managed
    return Summary([each.data for each in tensors if id(each) in ids]).digest
