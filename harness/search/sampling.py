"""Choosing hyperparameters: Determined's ranges, drawn from by Optuna's samplers or as a grid."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from harness.config import Categorical, IntRange, LogRange, Range

Space = Mapping[tuple[str, ...], Range]
Point = list[float]
"""A number for each range of a space: a value, a log range's exponent, or a category's index."""


def values_at(point: Point, space: Space) -> dict[tuple[str, ...], Any]:
    return {path: _value(axis, x) for (path, axis), x in zip(space.items(), point, strict=True)}


def derive_seed(seed: int, purpose: str, number: int) -> int:
    """A seed that depends on no earlier draw, so that a resumed search draws what it would have."""
    digest = hashlib.sha256(f"{seed}/{purpose}/{number}".encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 1


def quiet_study(smaller_is_better: bool, **options: Any) -> optuna.Study:
    """A study in memory, made without Optuna's announcement of it."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(
            direction="minimize" if smaller_is_better else "maximize", **options
        )
    finally:
        optuna.logging.set_verbosity(verbosity)


class Sampler:
    """Chooses each trial's point with `draw`. Most have no use for earlier trials."""

    def restore(self, number: int, point: Point) -> None:
        """Learn of a draw that was made before the search was resumed."""

    def tell(self, number: int, score: float | None) -> None:
        """Learn how a trial did: None if it failed."""


class Random(Sampler):
    """Independent draws. Trial `number` is a function of the seed and the number alone."""

    def __init__(self, space: Space, seed: int, smaller_is_better: bool = True) -> None:
        self._seed = seed
        self._distributions = {str(i): _distribution(axis) for i, axis in enumerate(space.values())}
        self._study = quiet_study(smaller_is_better)
        self._asked: dict[int, optuna.Trial] = {}

    def draw(self, number: int) -> Point:
        self._study.sampler = self._sampler(derive_seed(self._seed, "draw", number))
        trial = self._asked[number] = self._study.ask(self._distributions)
        return [trial.params[name] for name in self._distributions]

    def _sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        return optuna.samplers.RandomSampler(seed)


class Tpe(Random):
    """Draws that favour the neighbourhood of the trials that did well."""

    def restore(self, number: int, point: Point) -> None:
        self._study.enqueue_trial(dict(zip(self._distributions, point, strict=True)))
        self._asked[number] = self._study.ask(self._distributions)

    def tell(self, number: int, score: float | None) -> None:
        # The sampler ignores a failed trial and would keep trying a region that diverges;
        # a pruned one with no value counts as the worst.
        state = optuna.trial.TrialState.PRUNED if score is None else None
        self._study.tell(self._asked.pop(number), score, state=state)

    def _sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        # The constant liar keeps trials that run side by side from drawing the same point.
        return optuna.samplers.TPESampler(seed=seed, constant_liar=True)


class Grid(Sampler):
    """Every combination, the last range varying fastest.

    Optuna's GridSampler cannot be driven by ask and tell: at the last point it calls `Study.stop`.
    """

    def __init__(self, space: Space) -> None:
        self._axes = [_grid_axis(axis) for axis in space.values()]
        self.size = math.prod(map(len, self._axes))

    def draw(self, number: int) -> Point:
        point, rest = [], number - 1
        for axis in reversed(self._axes):
            rest, index = divmod(rest, len(axis))
            point.append(axis[index])
        return point[::-1]


def _distribution(axis: Range) -> BaseDistribution:
    if isinstance(axis, Categorical):
        return CategoricalDistribution(range(len(axis.vals)))
    if isinstance(axis, IntRange):
        return IntDistribution(axis.minval, axis.maxval)
    return FloatDistribution(axis.minval, axis.maxval)


def _value(axis: Range, x: float) -> Any:
    if isinstance(axis, Categorical):
        return axis.vals[int(x)]
    if isinstance(axis, LogRange):
        return float(axis.base) ** x
    return int(x) if isinstance(axis, IntRange) else float(x)


def _grid_axis(axis: Range) -> list[float]:
    if isinstance(axis, Categorical):
        return list(range(len(axis.vals)))
    assert axis.count is not None, "the config requires a count under a grid"
    if not isinstance(axis, IntRange):
        return _even_steps(axis.minval, axis.maxval, axis.count)
    count = min(axis.count, axis.maxval - axis.minval + 1)
    steps = _even_steps(axis.minval, axis.maxval, count)
    return [int(math.copysign(math.floor(abs(x) + 0.5), x)) for x in steps]  # Half away from zero.


def _even_steps(low: float, high: float, count: int) -> list[float]:
    if count == 1:
        return [(low + high) / 2]
    # Rounding turns 0.30000000000000004 into the 0.3 that was meant.
    return [float(f"{(low * (count - 1 - i) + high * i) / (count - 1):.15g}") for i in range(count)]
