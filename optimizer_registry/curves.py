"""The shapes of schedules. Each gives all groups' values for a step, from their own values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from numpy import float32

from optimizer_registry.errors import RecipeError, suggestion
from optimizer_registry.spec import Schedule, Span
from optimizer_registry.timeline import SpanCounter, Timeline
from optimizer_registry.torch_schedulers import DetachedScheduler, plan_scheduler


def _cosine(start: float, end: float, position: float) -> float:
    return start + (1 + math.cos(math.pi * (1 - position))) * (end - start) / 2


def _two_cosines(start: float, middle: float, end: float, turn: float, position: float) -> float:
    """Computes the position within each half in float32, as fastai does, to give its bits."""
    at, knee = float32(position), float32(turn)
    if at < knee:
        return _cosine(start, middle, float(at / knee))
    finish = knee + float32(1 - turn)
    return _cosine(middle, end, float((at - knee) / (finish - knee)))


class Curve:
    """A constant, and the base of the other shapes. `step` is never within the warm-up."""

    def __init__(self, schedule: Schedule, bases: Sequence[float], timeline: Timeline) -> None:
        self.schedule, self.bases, self.timeline = schedule, bases, timeline
        self.warmup = timeline.steps(schedule.warmup) if schedule.warmup else 0
        self.prepare()

    def prepare(self) -> None:
        """Work out lengths, so that a mistake in them shows before the first step."""

    def values(self, step: int) -> Sequence[float]:
        return self.bases

    def momentums(self, step: int) -> Sequence[float] | None:
        """The momentum that goes with these rates, for the shapes that cycle it."""
        return None

    def on_validation(self, metrics: Mapping[str, Any], metric: str, smaller: bool) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class _Finite(Curve):
    """A curve that reaches its last value at a known step."""

    def prepare(self) -> None:
        length = self.schedule.length
        self.length = self.timeline.steps(length) if length else self.timeline.total

    def position(self, step: int) -> float:
        # A short test run may end within the warm-up.
        return min(1, (step - self.warmup) / max(1, self.length - self.warmup))

    def end(self, base: float) -> float:
        schedule = self.schedule
        return base * (schedule.end_factor or 0) if schedule.end is None else schedule.end


class Linear(_Finite):
    """A straight line to the end value."""

    def values(self, step: int) -> Sequence[float]:
        return [base + (self.end(base) - base) * self.position(step) for base in self.bases]


class Cosine(_Finite):
    """Half a cosine to the end value."""

    def values(self, step: int) -> Sequence[float]:
        return [_cosine(base, self.end(base), self.position(step)) for base in self.bases]


class OneCycle(_Finite):
    """fastai's fit_one_cycle."""

    def values(self, step: int) -> Sequence[float]:
        div, div_final = self.schedule.div or 25, self.schedule.div_final or 1e5
        return [self._at(step, peak / div, peak, peak / div_final) for peak in self.bases]

    def momentums(self, step: int) -> Sequence[float] | None:
        if self.schedule.moms is False:
            return None
        return [self._at(step, *(self.schedule.moms or (0.95, 0.85, 0.95)))] * len(self.bases)

    def _at(self, step: int, start: float, middle: float, end: float) -> float:
        turn = self.schedule.pct_start or 0.25
        return _two_cosines(start, middle, end, turn, self.position(step))


class FlatCos(_Finite):
    """fastai's fit_flat_cos."""

    def values(self, step: int) -> Sequence[float]:
        turn, div_final = self.schedule.pct_start or 0.75, self.schedule.div_final or 1e5
        position = self.position(step)
        return [_two_cosines(base, base, base / div_final, turn, position) for base in self.bases]


class StepDecay(Curve):
    """A constant that is multiplied by a factor at given times."""

    def prepare(self) -> None:
        every = self.schedule.every
        self._spans = SpanCounter(self.timeline, every) if every else None
        self._drops = [self.timeline.steps(span) for span in self.schedule.at or ()]

    def values(self, step: int) -> Sequence[float]:
        spans = self._spans
        drops = spans.count(step) if spans else sum(at <= step for at in self._drops)
        return [base * (self.schedule.factor or 0.1) ** drops for base in self.bases]


class Plateau(Curve):
    """The rule of torch's ReduceLROnPlateau."""

    def prepare(self) -> None:
        self._best: float | None = None
        self._waited = self._drops = 0

    def values(self, step: int) -> Sequence[float]:
        scale, floor = (self.schedule.factor or 0.1) ** self._drops, self.schedule.end or 0
        return [max(base * scale, min(base, floor)) for base in self.bases]

    def on_validation(self, metrics: Mapping[str, Any], metric: str, smaller: bool) -> None:
        schedule = self.schedule
        name = schedule.metric or metric
        if name not in metrics:
            raise RecipeError(
                f"validation gave no {name!r}{suggestion(name, metrics)}", ("metric",)
            )
        if schedule.smaller_is_better is not None:
            smaller = schedule.smaller_is_better
        elif name != metric:
            smaller = True
        value = float(metrics[name]) * (1 if smaller else -1)
        threshold = 1e-4 if schedule.threshold is None else schedule.threshold
        if value < (math.inf if self._best is None else self._best - abs(self._best) * threshold):
            self._best, self._waited = value, 0
            return
        self._waited += 1
        if self._waited > (10 if schedule.patience is None else schedule.patience):
            self._drops, self._waited = self._drops + 1, 0

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited, "drops": self._drops}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best = state.get("best")
        self._waited, self._drops = state.get("waited", 0), state.get("drops", 0)


class TorchCurve(Curve):
    """The values that one of torch's schedulers gives."""

    def prepare(self) -> None:
        self._spans = SpanCounter(self.timeline, self.schedule.every or Span(steps=1))
        self._skipped = self._spans.count(self.warmup)
        plan = plan_scheduler(self.schedule.name, self.schedule.args or {})
        self._scheduler = DetachedScheduler(plan, self.bases, self._length)

    def _length(self) -> int:
        return max(1, self._spans.count(self.timeline.total - 1) + 1 - self._skipped)

    def values(self, step: int) -> Sequence[float]:
        self._scheduler.advance_to(self._spans.count(step) - self._skipped)
        return self._scheduler.values("lr")

    def momentums(self, step: int) -> Sequence[float] | None:
        momentums = self._scheduler.values("momentum")
        return momentums if any(momentums) else None


CURVES: dict[str, type[Curve]] = {
    "constant": Curve,
    "linear": Linear,
    "cosine": Cosine,
    "one_cycle": OneCycle,
    "flat_cos": FlatCos,
    "step": StepDecay,
    "plateau": Plateau,
}
