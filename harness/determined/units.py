"""The arguments of `Trainer.fit`."""

from collections.abc import Container
from dataclasses import dataclass


@dataclass
class TrainUnit:
    """A length; or a period, where zero means always; or a container of moments."""

    value: int | Container[int]

    def should_stop(self, step_num: int) -> bool:
        if isinstance(self.value, int):
            return self.value < 1 or (step_num > 0 and step_num % self.value == 0)
        return step_num in self.value


class Batch(TrainUnit):
    """Counts batches, whatever the accumulation."""


class Epoch(TrainUnit):
    """Counts passes over the training data."""


@dataclass(frozen=True)
class Fit:
    """What a script asks for. The experiment file fills in the rest."""

    checkpoint_period: TrainUnit | None = None
    validation_period: TrainUnit | None = None
    max_length: TrainUnit | None = None
    reporting_period: TrainUnit | None = None
    checkpoint_policy: str | None = None
    latest_checkpoint: str | None = None
    step_zero_validation: bool = False
    test_mode: bool = False

    @property
    def length(self) -> dict[str, int] | None:
        """`max_length` as an experiment file spells it."""
        if self.max_length is None or not isinstance(self.max_length.value, int):
            return None
        unit = "epochs" if isinstance(self.max_length, Epoch) else "batches"
        return {unit: self.max_length.value}
