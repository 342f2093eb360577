"""Metrics that are not a mean over samples, such as AUC over the whole validation set."""

import copy
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

from harness.collectives import Collectives
from harness.errors import HarnessError
from harness.optim.replicas import to_host


class Reducer(enum.Enum):
    """How a validation metric's batches are reduced. `AVG` weighs each by its samples."""

    AVG = 1
    SUM = 2
    MAX = 3
    MIN = 4


class MetricReducer(ABC):
    """Collects values on each rank, through a method of your own, and reduces them over all."""

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def per_slot_reduce(self) -> Any:
        """What this rank has to contribute. It is pickled."""

    @abstractmethod
    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        """The metric, or a dict of metrics, from every rank's contribution."""


class FunctionReducer(MetricReducer):
    """Hands everything that any rank passed to `update` to one function."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function
        self._values: list[Any] = []

    def update(self, value: Any) -> None:
        self._values.append(value)

    def reset(self) -> None:
        self._values = []

    def per_slot_reduce(self) -> list[Any]:
        return self._values

    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        gap = object()
        in_batch_order = chain.from_iterable(zip_longest(*per_slot_metrics, fillvalue=gap))
        return self._function([value for value in in_batch_order if value is not gap])


@dataclass
class _Entry:
    reducer: MetricReducer
    name: str | None
    for_training: bool
    for_validation: bool


class Reducers:
    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self._entries: list[_Entry] = []

    def add(
        self, reducer: Any, name: str | None, for_training: bool, for_validation: bool
    ) -> MetricReducer:
        if any(entry.reducer is reducer for entry in self._entries):
            raise HarnessError("that reducer is wrapped already. Make one for each metric.")
        if not isinstance(reducer, MetricReducer):
            if not callable(reducer):
                raise HarnessError("`wrap_reducer` takes a function or a `MetricReducer`.")
            reducer = FunctionReducer(reducer)
        self._entries.append(_Entry(reducer, name, for_training, for_validation))
        return reducer

    def reset(self) -> None:
        for entry in self._entries:
            entry.reducer.reset()

    def reduce(self, for_training: bool) -> dict[str, Any]:
        chosen = [
            e for e in self._entries if (e.for_training if for_training else e.for_validation)
        ]
        if not chosen:
            return {}
        own = [to_host(entry.reducer.per_slot_reduce()) for entry in chosen]
        by_reducer = zip(*self._collectives.allgather_object(own), strict=True)
        metrics: dict[str, Any] = {}
        for entry, parts in zip(chosen, by_reducer, strict=True):
            if isinstance(entry.reducer, FunctionReducer) and not any(parts):
                continue  # fed in the other phase only
            result = entry.reducer.cross_slot_reduce(list(parts))
            if isinstance(result, Mapping) == (entry.name is not None):
                raise HarnessError(
                    f"a reducer with name={entry.name!r} returned a {type(result).__name__}. "
                    "One with a name returns one value; one without returns a dict of metrics."
                )
            metrics.update(result if entry.name is None else {entry.name: result})
        return metrics

    @contextmanager
    def deaf(self) -> Iterator[None]:
        """Undo whatever the reducers are told meanwhile, which is about a repeated sample."""
        before = [_copy_of_fields(entry.reducer) for entry in self._entries]
        yield
        for entry, fields in zip(self._entries, before, strict=True):
            entry.reducer.__dict__ = fields


def _copy_of_fields(reducer: MetricReducer) -> dict[str, Any]:
    def shallow(value: Any) -> Any:
        return value.clone() if hasattr(value, "clone") else copy.copy(value)

    return {name: shallow(value) for name, value in vars(reducer).items()}
