"""Reduces the metrics that batches return, over batches and ranks, with no message per batch."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from numbers import Number
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from harness.collectives import Collectives
from harness.errors import HarnessError
from harness.training import array_metrics
from harness.training.array_metrics import ArraySeen, Tell
from harness.training.label_means import LabelMeans
from harness.training.reducers import Reducer

_Row = dict[str, tuple[Any, float]]
"""Values and their weights, by name."""

_NAME_OF_A_LOSS = re.compile("loss|ppl|perplexity", re.IGNORECASE)
_FROM_CROSS_ENTROPY = (
    "`evaluate_batch` computes a cross entropy whose labels count for more on some ranks than on "
    "others, and its metric {name!r} is averaged by samples. If that is made from the cross "
    "entropy, it is not what one rank gives. Return each cross entropy as a metric of its own, and "
    "any other mean as `harness.Weighted(value, count)`."
)


@dataclass(frozen=True)
class Weighted:
    """A metric that is a mean over `weight` items, such as tokens, rather than over the samples.

    With a `weight` of 0 it is left out, so its value may then be NaN.
    """

    value: Any
    weight: float | Tensor

    def __post_init__(self) -> None:
        shape = getattr(self.weight, "shape", ())
        is_number = isinstance(self.weight, Number | Tensor | np.ndarray) and math.prod(shape) == 1
        if not is_number:
            raise ValueError(
                f"the weight of `harness.Weighted` is one number, such as `mask.sum()`, but got a "
                f"{type(self.weight).__name__}{f' of shape {list(shape)}' if shape else ''}"
            )


class CallMetrics(NamedTuple):
    """The metrics of one call of the trial's, with what is needed to weigh them."""

    metrics: dict[str, Any]
    means: LabelMeans
    start: int = 0
    """A piece's place in its batch."""
    weight: float = 0
    loss_weight: float | None = None
    """What the metric `loss` counts for among the ranks, if not `weight`."""

    @classmethod
    def of_training(
        cls, returned: Any, means: LabelMeans, start: int, weight: float, loss_weight: float | None
    ) -> "CallMetrics":
        if isinstance(returned, Tensor | Weighted):
            returned = {"loss": returned}
        return cls(held(returned, "train_batch"), means, start, weight, loss_weight)

    @classmethod
    def of_validation(cls, returned: Any, means: LabelMeans, start: int = 0) -> "CallMetrics":
        return cls(held(returned, "evaluate_batch"), means, start)


class _MetricPart(NamedTuple):
    """One metric of one rank's share of a batch."""

    value: Any
    weight: float
    labels: Mapping[int, float] = {}
    """The denominators of the cross entropies that it may be."""


class TrainingMetrics:
    """The batches since the last report. A metric need not be in every batch."""

    def __init__(self, collectives: Collectives, tell: Tell) -> None:
        self._collectives, self._tell = collectives, tell
        self._own: list[list[CallMetrics]] = []
        self.merged: list[_Row] = []
        self.latest_loss: Any = None

    def add(
        self, returned: Any, weight: float, loss_weight: float | None, means: LabelMeans
    ) -> None:
        self.add_pieces([CallMetrics.of_training(returned, means, 0, weight, loss_weight)])

    def add_pieces(self, pieces: list[CallMetrics]) -> None:
        """Add one batch, as the calls that this rank has made on it."""
        self._own.append(pieces)
        array_metrics.tell_of_pictures(pieces[0].metrics, pieces[0].means.samples, self._tell)
        if (last := pieces[-1]).weight and last.loss_weight != 0:
            self.latest_loss = last.metrics.get("loss", self.latest_loss)

    def merge(self) -> None:
        """Average each batch over the ranks."""
        own = [[(each.start, _training_parts(each)) for each in batch] for batch in self._own]
        self._own = []
        for by_rank in zip(*self._collectives.allgather_object(own), strict=True):
            shares = sorted(chain.from_iterable(by_rank), key=itemgetter(0))
            columns = _by_name(parts for _, parts in shares).items()
            self.merged.append({name: _over_ranks(parts, None) for name, parts in columns})

    def take(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The mean of the batches, and each of them."""
        self.merge()
        batches, self.merged = self.merged, []
        return _values(_mean(batches)), list(map(_values, batches))


class _ValidatedShare(NamedTuple):
    """What a rank tells the others of its share of one batch."""

    parts: dict[str, _MetricPart]
    sizes: dict[str, int]
    """Of the metrics that are arrays."""
    labels_per_sample: list[float]
    suspects: list[str]
    """The metrics that may have been made from a cross entropy."""
    shapes: dict[str, ArraySeen]


class ValidationMetrics:
    """The batches of one validation. Reduces over every element of every batch's value."""

    def __init__(self, collectives: Collectives, how: Reducer | Mapping[str, Reducer]) -> None:
        ways = how.values() if isinstance(how, Mapping) else [how]
        if not all(isinstance(way, Reducer) for way in ways):
            raise HarnessError("`evaluation_reducer` must return a `Reducer`, or a dict of them.")
        self._collectives, self._how = collectives, how
        self.named_by_reducer = list(how) if isinstance(how, Mapping) else []
        self.names: list[str] = []
        """Those that any rank returned, once they are reduced."""
        self.outputs: list[dict[str, Any]] = []
        self._means: dict[tuple[int, int], LabelMeans] = {}

    def add(self, index: int, returned: CallMetrics) -> None:
        self.outputs.append(returned.metrics)
        self._means[index, returned.start] = returned.means

    def reduce(self, tell: Tell) -> dict[str, Any]:
        own = dict(
            zip(self._means, map(self._share, self.outputs, self._means.values()), strict=True)
        )
        batches: dict[int, list[_ValidatedShare]] = defaultdict(list)
        by_rank = self._collectives.allgather_object([*own.items()])
        for (index, _), share in sorted(chain.from_iterable(by_rank), key=itemgetter(0)):
            batches[index].append(share)
        varying = _varying(share for shares in batches.values() for share in shares)
        columns: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for _, shares in sorted(batches.items()):
            if name := _suspect_among(shares):
                tell("from cross entropy", _FROM_CROSS_ENTROPY.format(name=name))
            for name, parts in _by_name(_by_elements(share, varying) for share in shares).items():
                if self._way(name) is not Reducer.AVG:
                    columns[name] += [(part.value, part.weight) for part in parts]
                else:
                    columns[name].append(_over_ranks(parts, math.nan))
        self.names = [name for shares in batches.values() for s in shares for name in s.parts]
        reduced = {name: self._reduced(name, column) for name, column in columns.items()}
        return self._with_matrices(reduced, [*chain.from_iterable(batches.values())], tell)

    def _with_matrices(
        self, reduced: dict[str, Any], shares: list[_ValidatedShare], tell: Tell
    ) -> dict[str, Any]:
        """Puts confusion matrices in place of their totals. `shares` are every rank's."""
        seen = {name: [s.shapes[name] for s in shares if name in s.shapes] for name in reduced}
        matrices = {
            name: array_metrics.sum_by_cell(self._own_arrays(name), self._collectives)
            for name, total in reduced.items()
            if self._way(name) is Reducer.SUM
            and array_metrics.is_confusion_matrix(seen[name], total)
        }
        lost = [name for name in reduced if name not in matrices]
        for metrics, means in zip(self.outputs, self._means.values(), strict=True):
            array_metrics.tell_of_pictures({n: metrics.get(n) for n in lost}, means.samples, tell)
        for name in lost:
            array_metrics.tell_of_matrix(name, seen[name], tell)
        return reduced | matrices

    def _own_arrays(self, name: str) -> Iterator[np.ndarray]:
        return (_numbers(name, each[name]) for each in self.outputs if each.get(name) is not None)

    def _way(self, name: str) -> Reducer:
        return self._how.get(name, Reducer.AVG) if isinstance(self._how, Mapping) else self._how

    def _share(self, metrics: dict[str, Any], means: LabelMeans) -> _ValidatedShare:
        parts, sizes, others, shapes = {}, {}, {}, {}
        for name, value in metrics.items():
            if value is None:
                continue
            array, way = _numbers(name, value), self._way(name)
            number = _WITHIN_BATCH[way](array).item() if array.size else None
            shape = () if isinstance(value, Weighted) else array.shape  # which is meant as a mean
            shapes[name] = ArraySeen(shape, means.samples)
            if isinstance(value, Weighted):
                parts[name] = _MetricPart(number, _weight_of(name, value))
            elif isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
                # Truth values are no means over the samples, even if they are always as many.
                weight = array.size if array.dtype.kind == "b" else means.samples
                parts[name], sizes[name] = _MetricPart(number, weight), array.size
            else:
                parts[name] = _MetricPart(number, means.samples, means.denominators(number))
                if way is Reducer.AVG and array.dtype.kind == "f" and not parts[name].labels:
                    others[name] = array.item()
        # Once every cross entropy is accounted for, only a larger loss is likely to contain one.
        returned = {number for part in parts.values() for number in part.labels}
        counts_itself = Reducer.SUM in map(self._way, parts) or any(
            isinstance(value, Weighted) for value in metrics.values()
        )
        least = min((value for value, _ in means.found), default=math.inf)
        suspects = [
            name
            for name, value in others.items()
            if not (counts_itself or len(returned) == len(means.found))
            or (_NAME_OF_A_LOSS.search(name) and value > least)
        ]
        return _ValidatedShare(parts, sizes, means.labels_per_sample(), suspects, shapes)

    def _reduced(self, name: str, column: list[tuple[float, float]]) -> Any:
        values, weights = map(np.array, zip(*column, strict=True))
        if (way := self._way(name)) is Reducer.AVG:
            return np.average(values, weights=weights).item()
        return _WITHIN_BATCH[way](values).item()


def check_reduced_names(by_set: Sequence[ValidationMetrics]) -> None:
    """A metric that `evaluation_reducer` names need only be in one of the data sets."""
    returned = dict.fromkeys(name for each in by_set for name in each.names)
    named = (name for each in by_set for name in each.named_by_reducer)
    if unknown := [name for name in named if name not in returned]:
        raise HarnessError(
            f"`evaluation_reducer` names {unknown[0]!r}, which `evaluate_batch` never "
            f"returned. It returned: {', '.join(map(str, returned)) or 'nothing'}."
        )


def held(returned: Any, method: str) -> dict[str, Any]:
    """Metrics that keep no graph alive. Those on a GPU stay there, so that nothing waits."""
    if not isinstance(returned, dict | Mapping):
        raise HarnessError(
            f"`{method}` must return a dict of metrics, such as {{'loss': loss}}, but returned "
            f"{type(returned).__name__}."
        )
    return {name: _detached(value) for name, value in returned.items()}


def plain(value: Any) -> Any:
    """A tensor as a Python number or a numpy array."""
    if isinstance(value, Weighted):
        value = value.value
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        return value.item() if value.numel() == 1 else value.double().numpy()
    return value.item() if isinstance(value, np.generic) else value


_WITHIN_BATCH: dict[Reducer, Any] = {
    Reducer.AVG: np.mean,
    Reducer.SUM: np.sum,
    Reducer.MAX: np.max,
    Reducer.MIN: np.min,
}


def _detached(value: Any) -> Any:
    if isinstance(value, Weighted):
        return Weighted(_detached(value.value), _detached(value.weight))
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.is_cpu and not value.ndim else value.detach().clone()


def _weight_of(name: str, metric: Weighted) -> float:
    if not 0 <= (weight := float(np.asarray(plain(metric.weight)).item())) < math.inf:
        raise HarnessError(f"the weight of the metric {name!r} must be a count, not {weight}.")
    return weight


def _training_parts(call: CallMetrics) -> dict[str, _MetricPart]:
    metrics, means, _, weight, loss_weight = call
    parts = {}
    for name, returned in metrics.items():
        # Anything else has no mean, and may not survive the trip to another rank.
        value = value if isinstance(value := plain(returned), Number | np.ndarray) else None
        if isinstance(returned, Weighted):
            parts[name] = _MetricPart(value, _weight_of(name, returned) if means.samples else 0)
        elif name == "loss" and loss_weight is not None:
            parts[name] = _MetricPart(value, weight, {0: loss_weight})
        else:
            parts[name] = _MetricPart(value, weight, means.denominators(value))
    return parts


def _by_name(shares: Iterable[dict[str, _MetricPart]]) -> dict[str, list[_MetricPart]]:
    """The parts that count."""
    columns = defaultdict(list)
    for share in shares:
        for name, part in share.items():
            if part.weight and part.value is not None:
                columns[name].append(part)
    return columns


def _over_ranks(parts: list[_MetricPart], without_labels: float | None) -> tuple[Any, float]:
    """The value that one rank would have found for the whole batch, and that batch's weight."""
    # A share with no label may have been given a loss of 0, in place of NaN.
    unlabelled = [part.value for part in parts if not part.labels]
    if len(unlabelled) == len(parts) or any(np.any(value) for value in unlabelled):
        return _weighted_mean([(part.value, part.weight) for part in parts])
    labelled = [part for part in parts if part.labels]
    common = set.intersection(*(set(part.labels) for part in labelled))
    counts = [part.labels[min(common or part.labels)] for part in labelled]
    counted = [(part.value, count) for part, count in zip(labelled, counts, strict=True) if count]
    mean = _weighted_mean(counted)[0] if counted else 0.0 if unlabelled else without_labels
    return mean, sum(part.weight for part in parts)


def _varying(shares: Iterable[_ValidatedShare]) -> set[str]:
    """The arrays whose size varies. One of fixed size holds means over the samples, as by class."""
    sizes = defaultdict(set)
    for share in shares:
        for name, size in share.sizes.items():
            sizes[name].add(size)
    return {name for name, found in sizes.items() if len(found) > 1}


def _by_elements(share: _ValidatedShare, names: set[str]) -> dict[str, _MetricPart]:
    sizes = {name: size for name, size in share.sizes.items() if name in names}
    return share.parts | {n: _MetricPart(share.parts[n].value, size) for n, size in sizes.items()}


def _suspect_among(shares: Sequence[_ValidatedShare]) -> str | None:
    columns = zip_longest(*(share.labels_per_sample for share in shares), fillvalue=0.0)
    if all(math.isclose(min(column), max(column), rel_tol=1e-5) for column in columns):
        return None
    return next((name for share in shares for name in share.suspects), None)


def _numbers(name: str, value: Any) -> np.ndarray:
    array = np.asarray(plain(value))
    if array.dtype.kind not in "biuf":
        raise HarnessError(
            f"`evaluate_batch` returned {name!r} as a {type(value).__name__}, which cannot be "
            "reduced. Return numbers or tensors, or use `context.wrap_reducer`. To keep a text or "
            "a figure, call `context.log_text` or `context.log_image`."
        )
    return array


def _mean(rows: Iterable[_Row]) -> _Row:
    columns = defaultdict(list)
    for row in rows:
        for name, (value, weight) in row.items():
            if weight and value is not None:
                columns[name].append((value, weight))
    return {name: _weighted_mean(column) for name, column in columns.items()}


def _weighted_mean(column: list[tuple[Any, float]]) -> tuple[Any, float]:
    if len(column) == 1 and isinstance(column[0][0], float):
        return column[0]
    total = sum(weight for _, weight in column)
    try:
        return sum(value * float(weight) for value, weight in column) / total, total
    except (TypeError, ValueError):  # arrays of text, or of unequal shape
        return None, total


def _values(row: _Row) -> dict[str, Any]:
    return {name: value for name, (value, _) in row.items()}
