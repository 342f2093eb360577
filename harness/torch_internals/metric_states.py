"""The private parts of torchmetrics, which is imported only by a trial that uses it.

Its own synchronisation puts samples in the order of the ranks, fails when a rank has none, and
cannot take in the states of ranks that are gone. So states are read, merged and written here.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

States = dict[str, Any]
"""Those that one `Metric` has added with `add_state`: tensors and lists."""

_BOOKKEEPING = {"training", "_computed", "_forward_cache", "_update_count"}


def is_torchmetrics(value: Any, *classes: str) -> bool:
    """Whether it is of one of these classes, such as `wrappers.Running`, or else of any metric."""
    found = (_class_named(name) for name in classes or ("Metric", "MetricCollection"))
    return "torchmetrics" in sys.modules and isinstance(value, tuple(found))


def separate_members(root: nn.Module) -> None:
    """Turns compute groups off.

    A collection joins, for good, the members whose states are equal after its first update. On
    one rank's few samples that is often chance, and those members would then be wrong.
    """
    module: Any
    for module in root.modules():
        if is_torchmetrics(module, "MetricCollection"):
            module._enable_compute_groups = module._groups_checked = False
            module._init_compute_groups()
        elif is_torchmetrics(module):
            vars(module).update(copy_of_states(module))


def copy_of_states(metric: Any) -> States:
    """A copy that later updates leave alone. The items of a list are taken to stay as they are."""
    states = metric.metric_state.items()
    return {name: each.clone() if isinstance(each, Tensor) else [*each] for name, each in states}


def updates_of(metric: Any) -> int:
    return metric.update_count or getattr(metric, "_num_vals_seen", 0)  # `Running` counts apart.


def set_states(metric: Any, states: States, updates: int) -> None:
    vars(metric).update(states, _update_count=updates, _computed=None)


def are_defaults(metric: Any, states: States) -> bool:
    return all(
        each.cpu().equal(metric._defaults[name].cpu()) if isinstance(each, Tensor) else not each
        for name, each in states.items()
    )


def other_attributes(metric: Any) -> dict[str, Any]:
    """Its numbers, tensors and lists that are not states."""
    return {
        name: value
        for name, value in vars(metric).items()
        if isinstance(value, int | float | Tensor | list)
        and name not in _BOOKKEEPING
        and name not in metric._defaults
    }


def stacked_states(metric: Any) -> list[str]:
    """The tensors without a `dist_reduce_fx`, which `compute` gets with a row for each rank."""
    tensors = (name for name, each in metric._defaults.items() if isinstance(each, Tensor))
    return [name for name in tensors if metric._reductions[name] is None]


def merged_tensor(metric: Any, name: str, by_rank: Sequence[Tensor]) -> Tensor:
    """One tensor state, by its `dist_reduce_fx`."""
    from torchmetrics.utilities import data

    reduction = metric._reductions[name]
    if len(by_rank) == 1:
        return by_rank[0]
    if reduction is data.dim_zero_cat:
        return torch.cat(list(by_rank))
    if reduction is data.dim_zero_sum:  # A sum that starts above zero has started on each rank.
        start = metric._defaults[name].to(by_rank[0].device)
        return sum((each - start for each in by_rank[1:]), by_rank[0])
    stacked = torch.stack(torch.broadcast_tensors(*by_rank))
    return reduction(stacked) if reduction else stacked


@contextmanager
def unsynchronised(metrics: Sequence[Any]) -> Iterator[None]:
    """Inside, `compute` takes the states as they are."""
    for metric in metrics:
        metric._to_sync = False
    try:
        yield
    finally:
        for metric in metrics:
            metric._to_sync = metric.sync_on_compute


def _class_named(name: str) -> Any:
    found: Any = sys.modules["torchmetrics"]
    for part in name.split("."):
        found = getattr(found, part)
    return found
