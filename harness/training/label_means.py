"""Finds the metrics that are mean cross entropies, and so are means over labels, not samples.

A metric is recognised by its value, since it may have been through `item()` or `detach()`.
"""

import math
from contextlib import AbstractContextManager
from functools import cached_property

from torch import Tensor

from harness.torch_internals import watch_cross_entropy


class LabelMeans:
    """The mean cross entropies that this rank has computed on its share of one batch."""

    def __init__(self, samples: int) -> None:
        self.samples = samples
        self._seen: list[tuple[Tensor | float, Tensor]] = []

    def watching(self) -> AbstractContextManager[None]:
        return watch_cross_entropy(self._note)

    @cached_property
    def found(self) -> list[tuple[float, float]]:
        """Each one's value and denominator, once the batch is over. This waits for the device."""
        return [(float(value), float(denominator)) for value, denominator in self._seen]

    def denominators(self, metric: object) -> dict[int, float]:
        """Of those that have the metric's value, by their order. Two may agree by chance."""
        if not isinstance(metric, float):
            return {}
        return {
            number: denominator
            for number, (value, denominator) in enumerate(self.found)
            if value == metric or (math.isnan(value) and math.isnan(metric))
        }

    def labels_per_sample(self) -> list[float]:
        """Nothing if there is one for each sample, since their mean is then a mean over samples."""
        if len(self.found) == self.samples > 1:
            return []
        return [denominator / self.samples for _, denominator in self.found]

    def _note(self, value: Tensor, denominator: Tensor) -> None:
        self._seen.append((value.item() if value.is_cpu else value.detach().clone(), denominator))
