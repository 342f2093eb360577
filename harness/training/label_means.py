"""Finds the metrics that are mean cross entropies, and so are means over labels, not samples.

A metric is recognised by its value, since it may have been through `item()` or `detach()`.
"""

from contextlib import AbstractContextManager

from torch import Tensor

from harness.torch_internals import watch_cross_entropy


class LabelMeans:
    """The mean cross entropies that this rank has computed on its share of one batch."""

    def __init__(self, samples: int) -> None:
        self.samples = samples
        self._found: list[tuple[Tensor | float, Tensor]] = []

    def watching(self) -> AbstractContextManager[None]:
        return watch_cross_entropy(self._note)

    def denominators(self) -> dict[str, float]:
        """By the `repr` of each value, so that a NaN is found too. This waits for the device."""
        return {repr(float(value)): float(denominator) for value, denominator in self._found}

    def labels_per_sample(self) -> list[float]:
        return [float(denominator) / self.samples for _, denominator in self._found]

    def _note(self, value: Tensor, denominator: Tensor) -> None:
        self._found.append((value.item() if value.is_cpu else value.detach().clone(), denominator))
