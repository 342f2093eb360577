"""Metrics that are not a mean over samples, such as AUC over the whole validation set."""

import copy
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from operator import itemgetter
from typing import Any

from torch import Tensor, nn

from harness.collectives import Collectives
from harness.errors import HarnessError
from harness.optim import to_host
from harness.runs.store.encoding import encode
from harness.torch_internals import tree_map, tree_map_only
from harness.torch_internals.metric_states import is_torchmetrics
from harness.training.torch_metrics import Place, WrappedMetric

State = list[list[dict[str, tuple[Any, bool]]]]
"""The flag sends a field of format 1 to the device. Later formats know where each tensor was."""

_LONGEST_COPIED = 64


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
        self.places: list[Place] = []
        """The batch and the piece that each value came from, as far as there were pieces."""

    def update(self, value: Any) -> None:
        self._values.append(value)

    def reset(self) -> None:
        self._values, self.places = [], []

    def note_place(self, place: Place) -> None:
        """Note which piece the values since the last call came from."""
        self.places += [place] * (len(self._values) - len(self.places))

    def per_slot_reduce(self) -> list[Any]:
        return self._values

    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        gap = object()
        in_batch_order = chain.from_iterable(zip_longest(*per_slot_metrics, fillvalue=gap))
        return self._function([value for value in in_batch_order if value is not gap])


@dataclass
class _Entry:
    """A reducer, and how it was wrapped."""

    reducer: MetricReducer
    name: str | None
    for_training: bool
    for_validation: bool
    inherited: list[MetricReducer] = field(default_factory=list)
    """What other ranks had collected, in a run that was resumed on a new number of them."""

    def slots(self) -> list[MetricReducer]:
        return [self.reducer, *self.inherited]


class Reducers:
    """All that a trial has wrapped."""

    def __init__(self, collectives: Collectives, tell: Callable[[str, str], None]) -> None:
        self._collectives, self._tell = collectives, tell
        self._entries: list[_Entry] = []
        self.torchmetrics: list[WrappedMetric] = []

    def add(self, reducer: Any, name: str | None, for_training: bool, for_validation: bool) -> Any:
        known = [e.reducer for e in self._entries] + [each.root for each in self.torchmetrics]
        if any(each is reducer for each in known):
            raise HarnessError("that reducer is wrapped already. Make one for each metric.")
        if is_torchmetrics(reducer):
            wrapped = WrappedMetric(reducer, name, for_training, for_validation, self._collectives)
            self.torchmetrics.append(wrapped)
            return reducer
        if not isinstance(reducer, MetricReducer):
            if not callable(reducer) or _holds_metrics(reducer):
                is_class = isinstance(reducer, type)
                got = f"the class {reducer.__name__}" if is_class else f"a {type(reducer).__name__}"
                raise HarnessError(
                    "`wrap_reducer` takes a function, a `MetricReducer`, or a `Metric` or "
                    f"`MetricCollection` of torchmetrics, but got {got}."
                )
            reducer = FunctionReducer(reducer)
        reducer.reset()
        self._entries.append(_Entry(reducer, name, for_training, for_validation))
        return reducer

    def reset(self) -> None:
        for entry in self._entries:
            entry.reducer.reset()
            entry.inherited = []
        for each in self.torchmetrics:
            each.reset()

    def reduce(self, for_training: bool) -> dict[str, Any]:
        metrics = self._reduce_entries(for_training)
        for each in self.torchmetrics:
            is_chosen = each.for_training if for_training else each.for_validation
            results = each.reduce(self._tell) if is_chosen else {}
            if taken := [name for name in results if name in metrics]:
                raise HarnessError(
                    f"two reducers give the metric {taken[0]!r}. Give each a `name` of its own in "
                    "`wrap_reducer`."
                )
            metrics |= results
        return metrics

    def _reduce_entries(self, for_training: bool) -> dict[str, Any]:
        chosen = [
            e for e in self._entries if (e.for_training if for_training else e.for_validation)
        ]
        if not chosen:
            return {}
        own = [list(map(_contribution, entry.slots())) for entry in chosen]
        by_reducer = zip(*self._collectives.allgather_object(own), strict=True)
        metrics: dict[str, Any] = {}
        for entry, by_rank in zip(chosen, by_reducer, strict=True):
            parts = _in_order(list(chain.from_iterable(by_rank)))
            if isinstance(entry.reducer, FunctionReducer) and not any(parts):
                continue  # fed in the other phase only
            result = entry.reducer.cross_slot_reduce(parts)
            if isinstance(result, Mapping) == (entry.name is not None):
                raise HarnessError(
                    f"a reducer with name={entry.name!r} returned a {type(result).__name__}. "
                    "One with a name returns one value; one without returns a dict of metrics."
                )
            metrics.update(result if entry.name is None else {entry.name: result})
        return metrics

    def note_share(self, place: Place, samples: int, total_samples: int) -> None:
        """After the trial's work on a share or a piece."""
        for each in self.torchmetrics:
            each.note_share(place, samples, total_samples)

    @contextmanager
    def at(self, place: Place) -> Iterator[None]:
        """Around a piece of a batch, so that functions get their values in the data's order."""
        functions = [e.reducer for e in self._entries if isinstance(e.reducer, FunctionReducer)]
        for reducer in functions:
            reducer.note_place(place)
        yield
        for reducer in functions:
            reducer.note_place(place)

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that brings the reducers back to where they are now."""
        kept = [(entry.reducer, copied(vars(entry.reducer))) for entry in self._entries]
        others = [each.snapshot() for each in self.torchmetrics]

        def restore() -> None:
            for reducer, fields in kept:
                reducer.__dict__ = fields
            for put_back in others:
                put_back()

        return restore

    @contextmanager
    def discarding(self) -> Iterator[None]:
        """Let copies take whatever the reducers are told, which is about a repeated sample."""
        originals = [vars(entry.reducer) for entry in self._entries]
        others = [each.snapshot() for each in self.torchmetrics]
        for entry, fields in zip(self._entries, originals, strict=True):
            entry.reducer.__dict__ = tree_map(_duplicate, fields)
        try:
            yield
        finally:
            for entry, fields in zip(self._entries, originals, strict=True):
                entry.reducer.__dict__ = fields
            for put_back in others:
                put_back()

    def replay(self, train_batch: Callable[[], Any]) -> Any:
        """For an optimizer such as SAM, which repeats samples that have been counted."""
        with self.discarding():
            return train_batch()

    def state_dict(self) -> State:
        """What this rank's training reducers have collected since the last report."""
        return [list(map(_storable_fields, entry.slots())) for entry in self._for_training()]

    def absorb(self, state: State, is_own: bool) -> None:
        """Go on from a stored rank's state: as that rank, or else on its behalf."""
        for entry, slots in zip(self._for_training(), state, strict=False):
            for place, fields in enumerate(slots):
                reducer = entry.reducer
                if place or not is_own:
                    entry.inherited.append(reducer := copy.copy(reducer))
                    reducer.__dict__ = tree_map(_duplicate, vars(reducer))
                for name, (value, was_on_gpu) in fields.items():
                    vars(reducer)[name] = self._to_device(value) if was_on_gpu else value

    def _for_training(self) -> list[_Entry]:
        return [entry for entry in self._entries if entry.for_training]

    def _to_device(self, value: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self._collectives.device), value)


def copied(state: Any) -> Any:
    """A copy that updates leave alone. A long list is taken to grow, and its items to stay."""
    if type(state) is dict:
        return {key: copied(value) for key, value in state.items()}
    if type(state) is list:
        return list(map(copied, state) if len(state) <= _LONGEST_COPIED else state)
    return _duplicate(state)


def _holds_metrics(value: Any) -> bool:
    """Such as a `ModuleDict` of them, or their class, which would pass for a function."""
    if isinstance(value, type):
        return value.__module__.startswith("torchmetrics")
    return isinstance(value, nn.Module) and any(map(is_torchmetrics, value.modules()))


def _contribution(reducer: MetricReducer) -> tuple[Any, list[Place] | None]:
    places = reducer.places if isinstance(reducer, FunctionReducer) else None
    return to_host(reducer.per_slot_reduce()), places


def _in_order(contributions: list[tuple[Any, Any]]) -> list[Any]:
    """Values that all came from pieces become one slot's, as they would be on one rank."""
    if any(places is None or len(places) != len(part) for part, places in contributions):
        return [part for part, _ in contributions]
    placed = (each for part, places in contributions for each in zip(places, part, strict=True))
    return [[value for _, value in sorted(placed, key=itemgetter(0))]]


def _storable_fields(reducer: MetricReducer) -> dict[str, tuple[Any, bool]]:
    """Those that are data. The rest, such as a function or the context, are taken for settings."""
    fields = {}
    for name, value in vars(reducer).items():
        with suppress(HarnessError):
            encode(value, name)
            fields[name] = value, False
    return fields


def _duplicate(value: Any) -> Any:
    try:
        return value.clone() if hasattr(value, "clone") else copy.copy(value)
    except TypeError:  # a lock or a file, say, which collects no values
        return value
