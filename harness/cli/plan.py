"""The plan that `harness check` prints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from harness.config import Categorical, Config, Experiment, LogRange, Range
from harness.formatting import brief, count, printable, table
from optimizer_registry.errors import dotted

if TYPE_CHECKING:
    from harness.training.offline import OptimizerPlan, Plan

_SINGULAR = {"batches": "batch", "records": "record", "epochs": "epoch"}


def plan_lines(experiment: Experiment, config: Config, plan: Plan) -> Iterator[str]:
    yield table([*_overview(config, plan), *_search(experiment, config)])
    for name, optimizer in plan.optimizers.items():
        yield ""
        yield f"optimizer {brief(name)}: {_steps(optimizer, plan.global_batch_size)}"
        if optimizer.groups:
            yield table(("", *row) for row in _groups(optimizer))
    for notice in plan.notices:
        yield f"\nwarning: {printable(notice)}"


def _overview(config: Config, plan: Plan) -> Iterator[tuple[str, str]]:
    ranks = count(max(config.resources.slots_per_trial, 1), "rank")
    size = plan.global_batch_size
    yield "trial", f"{brief(config.name)} ({brief(config.entrypoint)})"
    yield "batch", f"{count(size, 'sample')} on {ranks}" if size else f"on {ranks}"
    length = config.searcher.max_length
    parts = ["the script's" if length.is_open else count(length.value, _SINGULAR[length.unit])]
    if plan.total_batches is not None and length.unit != "batches":
        parts.append(count(plan.total_batches, "batch"))
    epoch = f" ({plan.batches_per_epoch:,} per epoch)" if plan.batches_per_epoch else ""
    yield "length", " = ".join(parts) + epoch
    if plan.validation_sets:
        yield "validation", ", ".join(map(brief, plan.validation_sets))
    best = "lowest" if config.searcher.smaller_is_better else "highest"
    yield "best", f"{best} {brief(config.searcher.metric)}"


def _search(experiment: Experiment, config: Config) -> Iterator[tuple[str, str]]:
    searcher = config.searcher
    if searcher.name != "single":
        trials = None if searcher.name == "grid" else searcher.max_trials
        yield "search", f"{searcher.name}, {count(trials, 'trial')}" if trials else searcher.name
    for path, each in experiment.space.items():
        value: Any = config.hyperparameters
        for key in path:
            value = value[key]
        yield "range", f"{dotted(path)}: {_range(each)}; this plan is for {brief(value)}"


def _range(each: Range) -> str:
    if isinstance(each, Categorical):
        return count(len(each.vals), "choice")
    scale = " on a log scale" if isinstance(each, LogRange) else ""
    return " to ".join(map(brief, each.values_to_check)) + scale


def _steps(optimizer: OptimizerPlan, batch_size: int | None) -> str:
    def window(batches: int) -> str:
        samples = f" ({count(batches * batch_size, 'sample')})" if batch_size else ""
        return count(batches, "batch") + samples

    frequency = optimizer.frequency
    if isinstance(frequency, Mapping):
        each = ", ".join(f"{window(n)} from epoch {epoch}" for epoch, n in frequency.items())
    else:
        each = window(frequency)
    steps = "steps" if optimizer.steps is None else count(optimizer.steps, "step")
    return f"{steps} of {each}"


def _groups(optimizer: OptimizerPlan) -> Iterator[tuple[str, ...]]:
    yield "group", "recipe", "tensors", "parameters", "arguments"
    for group in optimizer.groups:
        arguments = " ".join(f"{name}={brief(value)}" for name, value in group.arguments.items())
        sizes = f"{group.tensors:>7,}", f"{group.parameters:>10,}"
        yield brief(group.name), brief(group.recipe), *sizes, arguments
