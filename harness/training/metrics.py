"""Reduces the metrics that batches return, over batches and ranks, with no message per batch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from harness.collectives import Collectives
from harness.errors import HarnessError
from harness.training.reducers import Reducer

Weighted = dict[str, tuple[Any, float]]


class TrainingMetrics:
    """The batches since the last report. A metric need not be in every batch."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self._own: list[tuple[dict[str, Any], float, float | None]] = []
        self.merged: list[Weighted] = []
        self.latest_loss: Any = None

    def add(self, returned: Any, weight: float, loss_weight: float | None = None) -> None:
        """`loss_weight` is what the metric `loss` counts for among the ranks, if not `weight`."""
        if isinstance(returned, Tensor):
            returned = {"loss": returned}
        metrics = held(returned, "train_batch")
        self._own.append((metrics, weight, loss_weight))
        if weight and loss_weight != 0:
            self.latest_loss = metrics.get("loss", self.latest_loss)

    def merge(self) -> None:
        """Average each batch over the ranks."""
        own = [
            (
                {name: (_if_numeric(plain(value)), weight) for name, value in metrics.items()},
                of_loss,
            )
            for metrics, weight, of_loss in self._own
        ]
        self._own = []
        for batch in zip(*self._collectives.allgather_object(own), strict=True):
            self.merged.append(mean := _mean(row for row, _ in batch))
            if "loss" in mean and any(of_loss is not None for _, of_loss in batch):
                losses = [(*row["loss"], of_loss) for row, of_loss in batch if "loss" in row]
                exact = _mean({"": (x, w if of is None else of)} for x, w, of in losses)
                mean["loss"] = exact.get("", (None,))[0], mean["loss"][1]

    def take(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The mean of the batches, and each of them."""
        self.merge()
        batches, self.merged = self.merged, []
        return _values(_mean(batches)), list(map(_values, batches))


def reduce_validation(
    collectives: Collectives,
    outputs: list[tuple[dict[str, Any], int]],
    how: Reducer | Mapping[str, Reducer],
) -> dict[str, Any]:
    """Over every element of every batch's value. `outputs` has each batch's samples too."""
    ways = how.values() if isinstance(how, Mapping) else [how]
    if not all(isinstance(way, Reducer) for way in ways):
        raise HarnessError("`evaluation_reducer` must return a `Reducer`, or a dict of them.")
    columns = defaultdict(list)
    for metrics, samples in outputs:
        for name, value in metrics.items():
            way = how.get(name, Reducer.AVG) if isinstance(how, Mapping) else how
            if value is not None and (array := _numbers(name, value)).size:
                columns[name, way].append((_WITHIN_BATCH[way](array).item(), samples))
    merged: dict[tuple[str, Reducer], list[tuple[float, int]]] = defaultdict(list)
    for of_rank in collectives.allgather_object(dict(columns)):
        for key, column in of_rank.items():
            merged[key] += column
    reduced = {}
    for (name, way), column in merged.items():
        values, weights = map(np.array, zip(*column, strict=True))
        is_mean = way is Reducer.AVG
        result = np.average(values, weights=weights) if is_mean else _WITHIN_BATCH[way](values)
        reduced[name] = result.item()
    if isinstance(how, Mapping) and (unknown := [name for name in how if name not in reduced]):
        raise HarnessError(
            f"`evaluation_reducer` names {unknown[0]!r}, which `evaluate_batch` never returned. "
            f"It returned: {', '.join(map(str, reduced)) or 'nothing'}."
        )
    return reduced


def held(returned: Any, method: str) -> dict[str, Any]:
    """Metrics that keep no graph alive. Those on a GPU stay there, so that nothing waits."""
    if not isinstance(returned, dict | Mapping):
        raise HarnessError(
            f"`{method}` must return a dict of metrics, such as {{'loss': loss}}, but returned "
            f"{type(returned).__name__}."
        )
    return {
        name: value
        if not isinstance(value, Tensor)
        else (value.item() if value.is_cpu and not value.ndim else value.detach().clone())
        for name, value in returned.items()
    }


def plain(value: Any) -> Any:
    """A tensor as a Python number or a numpy array."""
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


def _if_numeric(value: Any) -> Any:
    """Anything else has no mean, and may not survive the trip to another rank."""
    return value if isinstance(value, Number | np.ndarray) else None


def _numbers(name: str, value: Any) -> np.ndarray:
    array = np.asarray(plain(value))
    if array.dtype.kind not in "biuf":
        raise HarnessError(
            f"`evaluate_batch` returned {name!r} as a {type(value).__name__}, which cannot be "
            "reduced. Return numbers or tensors, or use `context.wrap_reducer`."
        )
    return array


def _mean(rows: Iterable[Weighted]) -> Weighted:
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


def _values(row: Weighted) -> dict[str, Any]:
    return {name: value for name, (value, _) in row.items()}
