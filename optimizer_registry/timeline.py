"""Lengths in a run's own units, as numbers of optimizer steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from optimizer_registry.errors import RecipeError
from optimizer_registry.spec import Span

StepsAt = Callable[[str, int], int]


@dataclass(frozen=True)
class Timeline:
    """Converts lengths to optimizer steps, from what the loop knows of its run."""

    total_steps: int | None
    steps_at: StepsAt | None

    @property
    def total(self) -> int:
        if self.total_steps is None:
            raise RecipeError("the run's length is unknown; give this schedule a length in steps")
        return self.total_steps

    def steps(self, span: Span, times: int = 1) -> int:
        """The steps done after `times` such spans."""
        unit, value = next((unit, value) for unit, value in span if value is not None)
        if unit == "steps":
            return value * times
        if unit == "fraction":
            return round(value * times * self.total)
        if self.steps_at is None:
            raise RecipeError(f"a length in {unit} needs start(total_steps, steps_at)")
        return self.steps_at(unit, value * times)


class SpanCounter:
    """Counts whole spans. Steps per epoch can change during a run, so this cannot divide."""

    def __init__(self, timeline: Timeline, every: Span) -> None:
        self._timeline, self._every = timeline, every
        self._count, self._since, self._until = 0, 0, timeline.steps(every)

    def count(self, step: int) -> int:
        """How many spans have ended once `step` steps are done."""
        if self._every.steps:
            return step // self._every.steps
        if step < self._since:
            self._count, self._since, self._until = 0, 0, self._timeline.steps(self._every)
        end = self._timeline.total_steps or math.inf  # steps_at may go no further than this.
        while self._until <= step and self._since < end:
            self._count += 1
            self._since = self._until
            self._until = self._timeline.steps(self._every, self._count + 1)
        return self._count
