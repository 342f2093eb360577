"""torch's learning-rate schedulers by name, for any hyperparameter of any family."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import lr_scheduler

from optimizer_registry.calls import resolve
from optimizer_registry.errors import RecipeError, suggestion, under
from optimizer_registry.importing import import_callable
from optimizer_registry.signatures import Signature, check_names, check_required

_LENGTH_ARGS = ("T_max", "total_steps", "total_iters")


@dataclass(frozen=True)
class SchedulerPlan:
    """A torch scheduler with its checked arguments, ready to be built."""

    name: str
    factory: Callable[..., Any]
    args: dict[str, Any]
    parts: list[SchedulerPlan]
    """The `schedulers` of a SequentialLR or ChainedScheduler."""

    def build(self, optimizer: torch.optim.Optimizer, length: Callable[[], int]) -> Any:
        """`length` is the run's, in this scheduler's steps; it may be unknown, and raise."""
        named, args = Signature(self.factory).named, dict(self.args)
        if self.parts:
            args["schedulers"] = [part.build(optimizer, length) for part in self.parts]
        for name in _LENGTH_ARGS:
            if name in named and name not in args and "epochs" not in args:
                args[name] = length()
        if "max_lr" in named:
            args.setdefault("max_lr", [group["lr"] for group in optimizer.param_groups])
        try:
            if self.factory is lr_scheduler.ChainedScheduler:
                return self.factory(optimizer=optimizer, **args)
            return self.factory(optimizer, **args)
        except (TypeError, ValueError) as error:
            raise RecipeError(f"{self.name} refused: {error}", ("args",)) from error


def plan_scheduler(name: str, args: Mapping[str, Any]) -> SchedulerPlan:
    with under("name"):
        factory = _find(name)
    signature, parts = Signature(factory), []
    composite = factory in (lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler)
    with under("args"):
        known = [key for key in signature.named if key != "optimizer"] + ["schedulers"] * composite
        check_names(name, args, known, open=signature.open)
        required = [key for key in signature.required if key not in (*_LENGTH_ARGS, "max_lr")]
        check_required(name, required + ["schedulers"] * composite, args)
        if composite:
            with under("schedulers"):
                parts = _plan_parts(args["schedulers"])
        return SchedulerPlan(name, factory, resolve(dict(args)), parts)


def _plan_parts(listed: Any) -> list[SchedulerPlan]:
    parts = []
    for index, item in enumerate(listed if isinstance(listed, list) and listed else [None]):
        with under(index):
            if not isinstance(item, dict) or not isinstance(item.get("name"), str):
                raise RecipeError("expected a list of {name: torch.<Scheduler>, args: ...}")
            check_names("a scheduler", list(map(str, item)), ("name", "args"))
            parts.append(plan_scheduler(item["name"], item.get("args") or {}))
    return parts


def _find(name: str) -> Callable[..., Any]:
    if ":" in name:
        return import_callable(name)
    if name == "torch.ReduceLROnPlateau":
        raise RecipeError("write 'plateau', which is the same rule and is told the metrics")
    known = {
        f"torch.{each}": getattr(lr_scheduler, each)
        for each in lr_scheduler.__all__
        if each != "LRScheduler"
    }
    if name not in known:
        raise RecipeError(f"torch has no scheduler {name!r}{suggestion(name, known)}")
    return known[name]


class DetachedScheduler:
    """Runs a scheduler on an optimizer with no parameters, whose values are then copied.

    Its state is a function of its number of steps, so a resumed run replays it.
    """

    def __init__(self, plan: SchedulerPlan, bases: Sequence[float], length: Callable[[], int]):
        self._plan, self._bases, self._length = plan, bases, length
        self._rewind()

    def _rewind(self) -> None:
        groups = [{"params": [], "lr": base} for base in self._bases]
        self._optimizer = torch.optim.SGD(groups)
        self._scheduler = self._plan.build(self._optimizer, self._length)
        self._optimizer.step()  # Or the scheduler warns that it was stepped first.
        self._steps = 0

    def advance_to(self, steps: int) -> None:
        if steps < self._steps:
            self._rewind()
        for _ in range(self._steps, steps):
            self._scheduler.step()
        self._steps = steps

    def values(self, key: str) -> list[float]:
        return [group[key] for group in self._optimizer.param_groups]
