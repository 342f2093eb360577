"""Notices that a script has changed the weights by itself, as by loading or pruning."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from harness.optim import Engine
from harness.training.held.summary import Summary


class WeightsSummary:
    """A summary of each parameter, as it was when this was made."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._then = engine, self._summaries(engine)

    def have_changed(self) -> bool:
        now = self._summaries(self._engine)
        return [each.digest for each in now.values()] != [s.digest for s in self._then.values()]

    def written_since(self) -> list[Tensor]:
        """Even with the values that they had, as when the best weights are the latest."""
        return [
            parameter
            for name, parameter in self._engine.named_parameters().items()
            if name in self._then and Summary(parameter).differs_from(self._then[name])
        ]

    @staticmethod
    def _summaries(engine: Engine) -> dict[str, Summary]:
        return {name: Summary(each) for name, each in engine.named_parameters().items()}


@contextmanager
def values_preserved(parameters: list[Tensor]) -> Iterator[None]:
    """Undoes whatever the block writes to these parameters."""
    values = [each.detach().clone() for each in parameters]
    yield
    with torch.no_grad():
        for parameter, value in zip(parameters, values, strict=True):
            parameter.copy_(value)
