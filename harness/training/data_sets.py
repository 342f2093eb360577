"""The data that a trial is evaluated on: one loader, or a dict of them that names several sets."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Real
from typing import Any

from torch.utils import data

from harness import randomness
from harness.collectives import Collectives
from harness.errors import UsageError
from harness.training.data.feed import AsGiven
from harness.training.own_split import made_whole
from harness.training.run_state import RunState

Loaders = dict[str | None, Any]
"""By the name of their set. A loader that came alone has none."""


def build_loaders(build: Callable[[], Any], run: RunState) -> Loaders:
    """What one of the trial's methods returns, with each loader over the whole of its data."""

    def build_again(name: str | None) -> Any:
        return build() if name is None else build()[name]

    before = randomness.get_state()
    return {
        name: made_whole(loader, partial(build_again, name), before, run)
        for name, loader in by_name(build(), run.collectives).items()
    }


def by_name(given: Any, collectives: Collectives) -> Loaders:
    """In rank 0's order. All ranks call this."""
    if not isinstance(given, Mapping):
        return {None: given}
    if not given:
        raise UsageError("the dict of data sets is empty. Give it a loader for each set, by name.")
    for name, loader in given.items():
        _check(name, loader)
    first, *others = collectives.allgather_object(list(given))
    for rank, names in enumerate(others, start=1):
        if set(names) != set(first):
            raise UsageError(
                f"rank 0 has the data sets {first}, but rank {rank} has {names}. Give every rank "
                "all of them: the harness cuts each among the ranks."
            )
    return {name: given[name] for name in first}


def qualified(name: str | None, metric: Any) -> Any:
    """`name/metric`, or `metric` alone for a set that has no name."""
    return metric if name is None else "/".join([name, str(metric)])


def mean_over_sets(metrics: Mapping[str, Any], names: Iterable[str | None], metric: str) -> Any:
    """The mean of `metric` over the sets that have it as a number, or None if none has."""
    values = (metrics.get(qualified(name, metric)) for name in names)
    numbers = [float(value) for value in values if isinstance(value, Real)]
    return sum(numbers) / len(numbers) if numbers else None


def _check(name: Any, loader: Any) -> None:
    if not (isinstance(name, str) and name.strip() and name.isprintable()) or "/" in name:
        raise UsageError(
            f"{name!r} cannot name a data set, whose metrics become `name/metric`. Use one line of "
            "text without a slash, such as 'clean'."
        )
    is_iterable = isinstance(loader, Iterable | AsGiven)
    if not is_iterable or isinstance(loader, data.Dataset | Mapping | str):
        raise UsageError(
            f"the data set {name!r} must be a data loader, but is a {type(loader).__name__}. Put "
            "its samples in a `DataLoader`."
        )
