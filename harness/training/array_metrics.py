"""Metrics that are arrays: keeps a confusion matrix, and tells of other matrices and of pictures.

Any other array is reduced over all of its elements. Its shape cannot say that it is a matrix, since
values for each sample or token have a fixed shape too on some numbers of ranks. So a shape may
lead to a notice, but never decides a result.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from harness.collectives import Collectives

Tell = Callable[[Hashable, str], None]

_MOST_CLASSES = 1024
_SMALLEST_PICTURE = 8
_NAME_OF_A_PICTURE = re.compile("image|img|picture|photo|plot|figure|recon|grid", re.IGNORECASE)
_NAME_OF_A_MEASURE = re.compile("loss|err|mse|mae|l1|l2|nll|acc|correct|score|iou", re.IGNORECASE)
_PICTURE = (
    "the metric {name!r} looks like a picture, but metrics are numbers: validation reduces a "
    "picture to its mean pixel, and nothing shows it. To keep it, call "
    "`context.log_image({name!r}, image)` instead. If it is a measure, return it flattened."
)
_MATRIX = (
    "`evaluate_batch` returns {name!r} with the shape {shape}, and all of its elements are reduced "
    "to one number. If that is meant, return it flattened. To keep a matrix, pass each batch's to "
    "the `update` of `context.wrap_reducer(sum, {name!r})` instead. For a picture, call "
    "`context.log_image`."
)


class ArraySeen(NamedTuple):
    """A metric in one rank's share of one batch."""

    shape: tuple[int, ...]
    samples: int


def is_confusion_matrix(seen: Sequence[ArraySeen], total: float) -> bool:
    """Whether a summed metric is square, and its `total` is merely the number of samples."""
    shape = _fixed_shape(seen)
    is_square = shape is not None and shape[0] == shape[1] <= _MOST_CLASSES
    return is_square and math.isclose(total, sum(each.samples for each in seen), rel_tol=1e-6)


def sum_by_cell(own: Iterable[np.ndarray], collectives: Collectives) -> np.ndarray:
    """`own` has this rank's matrices, if any. One matrix a rank is sent."""
    zero = np.zeros(())
    return sum(collectives.allgather_object(sum(own, zero)), zero)


def tell_of_matrix(name: str, seen: Sequence[ArraySeen], tell: Tell) -> None:
    """Tell that a matrix was reduced to a number, unless it may well have a row for each sample."""
    if (shape := _fixed_shape(seen)) is None:
        return
    samples, *others = {each.samples for each in seen}
    is_by_sample = len(seen) == 1 or (not others and any(side % samples == 0 for side in shape))
    if shape[0] == shape[1] or not is_by_sample:
        tell(("array", name), _MATRIX.format(name=name, shape=list(shape)))


def _fixed_shape(seen: Sequence[ArraySeen]) -> tuple[int, ...] | None:
    """The shape that every share had, if they agree and it is a matrix's."""
    shape, *others = {each.shape for each in seen}
    return shape if not others and len(shape) == 2 and min(shape) > 1 else None


def tell_of_pictures(metrics: Mapping[str, Any], samples: int | None, tell: Tell) -> None:
    """`samples` are those of the batch that the metrics are of, if they are of one."""
    for name, value in metrics.items():
        if not isinstance(value, float) and _is_picture(name, value, samples):
            tell(("array", name), _PICTURE.format(name=name))


def _is_picture(name: object, value: Any, samples: int | None) -> bool:
    if type(value).__module__.partition(".")[0] in ("PIL", "matplotlib"):
        return True
    shape = tuple(getattr(value, "shape", ()))
    if not 2 <= len(shape) <= 4 or sorted(shape[-3:])[-2] < _SMALLEST_PICTURE:
        return False
    if _NAME_OF_A_MEASURE.search(str(name)):
        return False
    # In samples x tokens x classes, the first axis only happens to be as long as a picture's.
    channels = {shape[-1]} if len(shape) == 3 and shape[0] == samples else {*shape[-3::2]}
    has_colours = len(shape) > 2 and not channels.isdisjoint({1, 3, 4})
    return has_colours or bool(_NAME_OF_A_PICTURE.search(str(name)))
