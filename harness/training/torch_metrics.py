"""A `Metric` or `MetricCollection` of torchmetrics that was given to `wrap_reducer`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from harness import randomness
from harness.collectives import Collectives
from harness.optim import to_host
from harness.runs.files import flatten
from harness.torch_internals import metric_states, tree_map_only
from harness.torch_internals.metric_states import States, is_torchmetrics

Place = tuple[int, int]
"""Sorts calls of the trial into the data's order. The ranks' shares of one batch have the same."""

_MEAN_OF_MEANS = (
    "{name} is given one value for each rank's share or piece of a batch, but those differ in "
    "size, so the mean is not what one rank gives. Give it each sample's value, or "
    "`update(value, weight=len(batch))`."
)
_WINDOW = (
    "{name} is over the last calls of `update`, which need not be the last batches when those are "
    "cut. Wrap its base metric instead: training metrics cover `scheduling_unit` batches."
)
_NOT_REDUCED = (
    "{name}: the state `{state}` has no `dist_reduce_fx`, so `compute` gets a row for each rank. "
    'Unless it expects that, give `add_state` one, such as `dist_reduce_fx="sum"`.'
)
_NOT_A_STATE = (
    "{name}: `{attribute}` changes, but is not a state, so `compute` sees only rank 0's. If it "
    "depends on the samples, make it with `add_state`."
)


class _Updated(TypedDict):
    """What one rank has put into one `Metric` since it was reset."""

    states: States
    updates: int
    places: dict[str, list[Place]]
    """Where the items of each list came from."""


class WrappedMetric:
    """Each rank updates its own. Rank 0 computes it, from the states of all."""

    def __init__(
        self,
        root: nn.Module,
        name: str | None,
        for_training: bool,
        for_validation: bool,
        collectives: Collectives,
    ) -> None:
        self.for_training, self.for_validation = for_training, for_validation
        self.root: Any = root.to(collectives.device)
        self._name, self._collectives = name, collectives
        self.metrics: list[Any] = [m for m in root.modules() if is_torchmetrics(m, "Metric")]
        """The root, its members and whatever they wrap: all that may have states."""
        metric_states.separate_members(root)
        self._places: list[dict[str, list[Place]]] = []
        self._inherited: list[list[_Updated]] = []
        """Those of other ranks, in a run that was resumed on a new number of them."""
        self._shares: set[tuple[int, int]] = set()
        """The sizes of share or piece since it was reset, each with that of its batch."""
        self.reset()
        self._as_built = [_summaries(metric_states.other_attributes(m)) for m in self.metrics]

    def reset(self) -> None:
        if self._inherited:
            self._reset_inherited()
        self.root.reset()
        self._places, self._shares = [{} for _ in self.metrics], set()

    def note_share(self, place: Place, samples: int, total_samples: int) -> None:
        """Note which share or piece the updates since the last call came from."""
        self._shares.add((samples, total_samples))
        for metric, places in zip(self.metrics, self._places, strict=True):
            for name, state in metric.metric_state.items():
                if isinstance(state, list):
                    known = places.setdefault(name, [])
                    del known[len(state) :]  # The trial may have reset it.
                    known += [place] * (len(state) - len(known))

    def reduce(self, tell: Callable[[str, str], None]) -> dict[str, Any]:
        """Its results by name, on all ranks. There are none if no rank has updated it."""
        collectives, results = self._collectives, {}
        own = to_host([self._collected(), *self._inherited]), self._shares
        if by_rank := collectives.gather_object(own):
            columns = list(zip(*chain.from_iterable(each for each, _ in by_rank), strict=True))
            if any(each["updates"] for column in columns for each in column):
                for text in self._caveats(columns, [s for _, shares in by_rank for s in shares]):
                    tell(text, text)
                results = self._named(self._compute(columns))
        # Not computed on each rank: some draw random numbers, and all ranks must decide alike.
        return collectives.broadcast_object(results)

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that brings it back to where it is now."""
        kept = [vars(each) | metric_states.copy_of_states(each) for each in self.metrics]
        places = [{name: [*known] for name, known in each.items()} for each in self._places]
        shares = set(self._shares)

        def restore() -> None:
            for metric, fields in zip(self.metrics, kept, strict=True):
                vars(metric).update(fields)
            self._places, self._shares = places, shares

        return restore

    def state_dict(self) -> dict[str, Any]:
        return {
            "outline": self.outline(),
            "collected": [self._collected(), *self._inherited],
            "attributes": self._changed_attributes(),
            "shares": sorted(self._shares),
        }

    def outline(self) -> list[Any]:
        """Tells whether a stored state is this metric's."""
        return [self._name, *([type(each).__name__, *each.metric_state] for each in self.metrics)]

    def load_state_dicts(self, by_rank: Sequence[Mapping[str, Any]]) -> None:
        """Go on as the first of these stored ranks, and on behalf of the others."""
        self.reset()  # Persistent states have come with rank 0's model.
        if not by_rank:
            return
        own, *self._inherited = chain.from_iterable(each["collected"] for each in by_rank)
        self._put_in(own)
        self._shares = {share for each in by_rank for share in each["shares"]}
        for metric, attributes in zip(self.metrics, by_rank[0]["attributes"], strict=True):
            vars(metric).update(attributes)

    def _collected(self) -> list[_Updated]:
        return [
            _Updated(
                states=metric_states.copy_of_states(metric),
                updates=metric_states.updates_of(metric),
                places=places,
            )
            for metric, places in zip(self.metrics, self._places, strict=True)
        ]

    def _put_in(self, collected: Sequence[_Updated]) -> None:
        for metric, each in zip(self.metrics, collected, strict=True):
            metric_states.set_states(metric, _on_device_of(metric, each["states"]), each["updates"])
        self._places = [each["places"] for each in collected]

    def _reset_inherited(self) -> None:
        """A `reset` may keep something, as FID's keeps the features of the real images."""
        own, left = self._collected(), []
        for collected in self._inherited:
            self._put_in(collected)
            self.root.reset()
            left.append(self._collected())
        self._put_in(own)
        self._inherited = [each for each in left if any(map(_has_contributed, self.metrics, each))]

    def _compute(self, columns: Sequence[Sequence[_Updated]]) -> Any:
        own, device = self._collected(), self._collectives.device
        self._put_in(list(map(_merged, self.metrics, columns)))
        with (
            metric_states.unsynchronised(self.metrics),
            self._collectives.group.alone(),
            randomness.preserved(device),
            torch.autocast(device.type, enabled=False),
        ):
            result = self.root.compute()
        self._put_in(own)
        return result

    def _named(self, result: Any) -> dict[str, Any]:
        if self._name is not None or not isinstance(result, Mapping):
            result = {self._name or type(self.root).__name__: result}
        return {name: _for_record(value) for name, value in flatten(result, "/").items()}

    def _changed_attributes(self) -> list[dict[str, Any]]:
        found = [metric_states.other_attributes(metric) for metric in self.metrics]
        return [
            {name: now[name] for name, text in _summaries(now).items() if text != was.get(name)}
            for now, was in zip(found, self._as_built, strict=True)
        ]

    def _caveats(
        self, columns: Sequence[Sequence[_Updated]], shares: Sequence[tuple[int, int]]
    ) -> Iterator[str]:
        """Why the result may not be that of whole batches on one rank."""
        fractions = {samples / total for samples, total in shares if samples}
        is_uneven = len(fractions) > 1 and any(samples > 1 for samples, _ in shares)
        rows = zip(self.metrics, columns, self._changed_attributes(), strict=True)
        for metric, column, changed in rows:
            name = f"the {type(metric).__name__} given to `wrap_reducer`"
            if is_torchmetrics(metric, "wrappers.Running") and fractions - {1}:
                yield _WINDOW.format(name=name)
            elif is_torchmetrics(metric, "MeanMetric"):
                weights = [(each["states"]["weight"], each["updates"]) for each in column]
                if is_uneven and all(weight == updates for weight, updates in weights):
                    yield _MEAN_OF_MEANS.format(name=name)
            elif len(column) > 1 and not type(metric).compute.__module__.startswith("torchmetrics"):
                for state in metric_states.stacked_states(metric)[:1]:
                    yield _NOT_REDUCED.format(name=name, state=state)
                for attribute in list(changed)[:1]:
                    yield _NOT_A_STATE.format(name=name, attribute=attribute)


def restore_metrics(
    wrapped: Sequence[WrappedMetric], by_rank: Sequence[Sequence[Mapping[str, Any]]]
) -> None:
    """From the ranks that this one stands for. A metric that is new to the trial starts afresh."""
    stored = list(zip(*by_rank, strict=True))
    for metric in wrapped:
        fitting = (n for n, each in enumerate(stored) if each[0]["outline"] == metric.outline())
        place = next(fitting, None)
        metric.load_state_dicts(() if place is None else stored.pop(place))


def _has_contributed(metric: Any, collected: _Updated) -> bool:
    return bool(collected["updates"]) or not metric_states.are_defaults(metric, collected["states"])


def _merged(metric: Any, by_rank: Sequence[_Updated]) -> _Updated:
    counted = [each for each in by_rank if _has_contributed(metric, each)] or by_rank[:1]
    states = {
        name: _in_order(name, counted)
        if isinstance(first, list)
        else metric_states.merged_tensor(metric, name, [each["states"][name] for each in counted])
        for name, first in counted[0]["states"].items()
    }
    return _Updated(states=states, updates=sum(each["updates"] for each in counted), places={})


def _in_order(name: str, by_rank: Sequence[_Updated]) -> list[Any]:
    """The items of a list state as one rank would have them. Those from no batch come last."""
    placed: list[tuple[Place, Any]] = []
    rest = []
    for each in by_rank:
        items, places = each["states"][name], each["places"].get(name, [])
        placed += zip(places, items, strict=False)
        rest += items[len(places) :]
    return [item for _, item in sorted(placed, key=itemgetter(0))] + rest


def _on_device_of(metric: Any, states: States) -> States:
    def moved(state: Any) -> Any:
        device = "cpu" if metric.compute_on_cpu and isinstance(state, list) else metric.device
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), state)

    return {name: moved(state) for name, state in states.items()}


def _summaries(attributes: Mapping[str, Any]) -> dict[str, str]:
    """Enough of each value to see that it has changed."""
    return {
        name: repr(len(value) if isinstance(value, list) else value)
        for name, value in attributes.items()
    }


def _for_record(value: Any) -> Any:
    """Several tensors, such as a curve's axes, become lists."""
    if isinstance(value, list | tuple):
        return [each.tolist() if isinstance(each, Tensor) else _for_record(each) for each in value]
    return to_host(value)
