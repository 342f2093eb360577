"""Tells a metric that is a matrix or a picture from one that holds values for each sample."""

import enum
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from harness.collectives import Collectives
from harness.training.reducers import Reducer

Tell = Callable[[Hashable, str], None]

_LARGEST_MATRIX = 1024
_SMALLEST_PICTURE = 8
_NAME_OF_A_PICTURE = re.compile("image|img|picture|photo|plot|figure|recon|grid", re.IGNORECASE)
_NAME_OF_A_MEASURE = re.compile("loss|err|mse|mae|l1|l2|acc|correct|score|iou", re.IGNORECASE)
_PICTURE = (
    "the metric {name!r} looks like a picture, but metrics are numbers: validation reduces a "
    "picture to its mean pixel, and nothing shows it. To keep it, call "
    "`context.log_image({name!r}, image)` instead. If it is a measure, return its `.mean()`."
)
_UNSURE = (
    "`evaluate_batch` returns {name!r} with the shape {shape}, and all of its elements are reduced "
    "to one number. If that is meant, return it flattened. To keep a matrix, pass each batch's to "
    "the `update` of `context.wrap_reducer(sum, {name!r})` instead."
)
_CELL_BY_CELL = {Reducer.MAX: np.maximum, Reducer.MIN: np.minimum}


class ArraySeen(NamedTuple):
    """A metric with two axes, in one rank's share of one batch."""

    shape: tuple[int, ...]
    samples: int
    counts_samples: bool
    """Whether its cells add up to the samples, as a confusion matrix's do."""


class _Reading(enum.Enum):
    """What a metric with two axes is taken for."""

    MATRIX = enum.auto()
    VALUES = enum.auto()
    UNSURE = enum.auto()


def is_matrix(name: str, found: Sequence[ArraySeen | None], way: Reducer, tell: Tell) -> bool:
    """Whether to reduce it cell by cell. `found` has None where it did not have two axes."""
    if len(seen := list(filter(None, found))) < len(found):
        return False
    if (reading := _reading(seen, way is Reducer.SUM)) is _Reading.UNSURE:
        tell(("array", name), _UNSURE.format(name=name, shape=list(seen[0].shape)))
    return reading is _Reading.MATRIX


def _reading(seen: Sequence[ArraySeen], is_summed: bool) -> _Reading:
    rows, columns = shape = seen[0].shape
    if min(shape) < 2 or any(each.shape != shape for each in seen):
        return _Reading.VALUES
    if any(all(side == each.samples for each in seen) for side in shape):
        if rows != columns:
            return _Reading.VALUES
        is_confusion = is_summed and all(each.counts_samples for each in seen)
        return _Reading.MATRIX if is_confusion else _Reading.UNSURE
    if rows == columns or is_summed:
        return _Reading.MATRIX if max(shape) <= _LARGEST_MATRIX else _Reading.UNSURE
    # Such as a row for each token, or for each of the samples that a mask has chosen.
    has_several_a_sample = any(all(side % each.samples == 0 for each in seen) for side in shape)
    return _Reading.VALUES if has_several_a_sample or len(seen) == 1 else _Reading.UNSURE


def reduce_matrix(
    own: Sequence[tuple[np.ndarray, float]], way: Reducer, collectives: Collectives
) -> np.ndarray:
    """`own` has this rank's matrices, each with its weight. One matrix a rank is sent."""
    combine = _CELL_BY_CELL.get(way, np.add)
    terms = (np.float64(weight if way is Reducer.AVG else 1) * matrix for matrix, weight in own)
    part = (reduce(combine, terms), sum(weight for _, weight in own)) if own else None
    matrices, weights = zip(*filter(None, collectives.allgather_object(part)), strict=True)
    return reduce(combine, matrices) / (sum(weights) if way is Reducer.AVG else 1)


def tell_of_pictures(metrics: Mapping[str, Any], samples: int | None, tell: Tell) -> None:
    """`samples` are those of the batch that the metrics are of, if they are of one."""
    for name, value in metrics.items():
        if not isinstance(value, float) and is_picture(name, value, samples):
            tell(("array", name), _PICTURE.format(name=name))


def is_picture(name: object, value: Any, samples: int | None) -> bool:
    if type(value).__module__.partition(".")[0] in ("PIL", "matplotlib"):
        return True
    shape = tuple(getattr(value, "shape", ()))
    if not 2 <= len(shape) <= 4 or sorted(shape[-3:])[-2] < _SMALLEST_PICTURE:
        return False
    if _NAME_OF_A_MEASURE.search(str(name)):
        return False
    # One for each sample may as well hold each pixel's error, so only its name can tell.
    has_colours = len(shape) > 2 and {shape[-3], shape[-1]} & {1, 3, 4}
    return bool(_NAME_OF_A_PICTURE.search(str(name)) or (has_colours and shape[0] != samples))
