"""Adaptive ASHA: Determined's brackets and rungs, judged by Optuna's successive halving."""

from __future__ import annotations

import optuna

from harness.config import Config, Searcher
from harness.formatting import count
from harness.job import Started, Validated
from harness.search.sampling import quiet_study


class Bracket:
    """Trials that compete with each other. At each rung, all but the best 1/divisor stop."""

    def __init__(self, searcher: Searcher, depth: int, quota: int) -> None:
        self.quota = quota
        self.rungs = _rungs(searcher.max_length.value, searcher.divisor, depth)
        """Where trials are judged, in `max_length`'s unit. Each is a multiple of the first."""
        self._unit = searcher.max_length.unit
        self._factor = max(round(searcher.divisor), 2)
        pruner = optuna.pruners.SuccessiveHalvingPruner(1, reduction_factor=self._factor)
        self._study = quiet_study(searcher.smaller_is_better, pruner=pruner)
        self._trials: dict[int, optuna.Trial] = {}
        self._passed: dict[int, int] = {}
        self._stopped: set[int] = set()

    def next_rung(self, number: int) -> int | None:
        """The length at which a trial is judged next; None if it has stopped or passed them all."""
        passed = self._passed.get(number, 0)
        return None if self.has_stopped(number) or passed == len(self.rungs) else self.rungs[passed]

    def has_stopped(self, number: int) -> bool:
        return number in self._stopped

    def stop_reason(self, number: int) -> str:
        """Of a trial that has stopped."""
        unit = "batch" if self._unit == "batches" else self._unit.removesuffix("s")
        length = count(self.rungs[self._passed.get(number, 0)], unit)
        return f"not in the best 1/{self._factor} after {length}"

    def judge(self, number: int, value: float) -> None:
        """Compare a trial with those that reached its next rung before it."""
        if number not in self._trials:
            self._trials[number] = self._study.ask()
        passed = self._passed.get(number, 0)
        # The pruner's own rungs lie at the powers of its factor.
        self._trials[number].report(value, step=self._factor**passed)
        if self._trials[number].should_prune():
            self._stopped.add(number)
        else:
            self._passed[number] = passed + 1


def brackets(searcher: Searcher) -> list[Bracket]:
    """The search's brackets, the one that stops trials soonest first."""
    assert searcher.max_trials is not None, "the config requires max_trials under adaptive_asha"
    depths = sorted(set(searcher.bracket_rungs or _depths(searcher, searcher.max_trials)))[::-1]
    weights = [searcher.divisor ** (depth - 1) / depth for depth in depths]
    quotas = [max(int(searcher.max_trials * weight / sum(weights)), 1) for weight in weights]
    quotas[0] = max(searcher.max_trials - sum(quotas[1:]), 1)
    return [Bracket(searcher, *bracket) for bracket in zip(depths, quotas, strict=True)]


def length_trained(config: Config, started: Started, event: Validated) -> float:
    """How far a trial has got at a validation, in `max_length`'s unit."""
    if event.length is not None:
        return event.length
    length, period = config.searcher.max_length, config.min_validation_period
    if length.unit == "batches" or not event.batches:
        return event.batches
    if length.unit == "epochs":
        return event.epoch + 1
    # A period in records is rounded down to whole batches, and must still count in full.
    size = config.hyperparameters.get("global_batch_size")
    size = size or length.value // (started.total_batches or 1)
    records = period.records if period and period.records else size
    return event.batches // max(records // size, 1) * records


def _depths(searcher: Searcher, max_trials: int) -> range:
    deepest, limit = 1, min(searcher.max_length.value, max_trials)
    while deepest < searcher.max_rungs and searcher.divisor**deepest <= limit:
        deepest += 1
    shallowest = {"aggressive": deepest, "standard": (deepest - 1) // 2 + 1, "conservative": 1}
    return range(shallowest[searcher.mode], deepest + 1)


def _rungs(max_length: int, divisor: float, depth: int) -> list[int]:
    lengths = [max(int(max_length / divisor**k), 1) for k in range(depth - 1, 0, -1)]
    # A trial validates at the multiples of one period, so each rung moves to the nearest of those.
    on_period = {round(length / lengths[0]) * lengths[0] for length in lengths}
    return sorted(length for length in on_period if length < max_length)
