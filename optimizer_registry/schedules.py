"""Applying a spec's schedules to an optimizer, step by step."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from optimizer_registry.curves import CURVES, Curve, TorchCurve
from optimizer_registry.errors import RecipeError, under
from optimizer_registry.families import Family, hypers
from optimizer_registry.signatures import is_number
from optimizer_registry.spec import Schedule
from optimizer_registry.timeline import Timeline

_FORMAT = 1


class Schedules:
    """Values are a function of the step and of each group's own value at the start."""

    def __init__(
        self, schedules: Mapping[str, Schedule], family: Family, undecayed: Collection[int]
    ) -> None:
        self._schedules, self._family = schedules, family
        self._places = {name: self._groups_to_move(name, undecayed) for name in schedules}
        self._bases: dict[str, list[float]] = {}
        self._curves: dict[str, Curve] = {}
        self._last_step: int | None = None
        self._cycles_momentum = not any("mom" in hypers.spellings(name) for name in schedules)
        self.names = list(schedules)
        """The hyperparameters that move."""
        self.step = 0

    def _groups_to_move(self, name: str, undecayed: Collection[int]) -> list[int]:
        with under("schedule", name):
            values = self._family.get_hyper(name)
            if not any(map(is_number, values)):
                raise RecipeError(
                    f"{name!r} is {values[0]!r}, and only a number can follow a schedule; "
                    f"name one part of a pair as '{name}[0]'"
                )
        exempt = undecayed if "wd" in hypers.spellings(name) else ()
        return [i for i, value in enumerate(values) if value is not None and i not in exempt]

    def start(self, timeline: Timeline) -> None:
        self._last_step = max(0, timeline.total_steps - 1) if timeline.total_steps else None
        for name, schedule in self._schedules.items():
            values = self._family.get_hyper(name)
            bases = self._bases.setdefault(name, [values[place] for place in self._places[name]])
            with under("schedule", name):
                shape = CURVES.get(schedule.name, TorchCurve)
                self._curves[name] = shape(schedule, bases, timeline)
        self._apply()

    def advance(self) -> None:
        self.step += 1
        if self._schedules:
            self._apply()

    def on_validation(self, metrics: Mapping[str, Any], metric: str, smaller: bool) -> None:
        for name, curve in self._started().items():
            with under("schedule", name):
                curve.on_validation(metrics, metric, smaller)
        self._apply()

    def state_dict(self) -> dict[str, Any]:
        curves = {name: curve.state_dict() for name, curve in self._curves.items()}
        return {"format": _FORMAT, "step": self.step, "curves": curves}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format") != _FORMAT:
            raise RecipeError(f"cannot read schedules saved in format {state.get('format')!r}")
        self.step = state["step"]
        for name, curve in self._started().items():
            curve.load_state_dict(state["curves"].get(name, {}))
        self._apply()

    def _started(self) -> dict[str, Curve]:
        if len(self._curves) < len(self._schedules):
            raise RecipeError("call start(total_steps) first: the schedules need the run's length")
        return self._curves

    def _apply(self) -> None:
        step = self.step if self._last_step is None else min(self.step, self._last_step)
        for name, curve in self._started().items():
            on_curve = max(step, curve.warmup)
            values = curve.values(on_curve)
            self._write(name, name, _warmed(values, step, curve) if step < curve.warmup else values)
            if name == "lr" and self._cycles_momentum and (moms := curve.momentums(on_curve)):
                self._write("mom", name, moms)

    def _write(self, name: str, scheduled: str, values: Sequence[float]) -> None:
        groups = self._family.param_groups
        for place, value in zip(self._places[scheduled], values, strict=True):
            hypers.write(groups[place], name, value)
        if name not in self.names:
            self.names.append(name)


def _warmed(targets: Sequence[float], step: int, curve: Curve) -> list[float]:
    if (start := curve.schedule.warmup_from) is None:  # Start above zero, or a step is wasted.
        return [target * (step + 1) / curve.warmup for target in targets]
    return [start + (target - start) * step / curve.warmup for target in targets]
