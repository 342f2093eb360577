"""The classes that a Determined project subclasses."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from harness.determined.context import PyTorchTrialContext
from harness.training.callbacks import Callback
from harness.training.data.batches import batch_length
from harness.training.reducers import Reducer


class PyTorchCallback(Callback):
    """The hooks of `harness.Callback`, given what Determined gives them."""

    def on_checkpoint_end(self, checkpoint_dir: str) -> None:
        """The older name of `on_checkpoint_write_end`."""


class PyTorchTrial(ABC):
    """As `harness.Trial`, but its methods are called by keyword."""

    def __init__(self, context: PyTorchTrialContext) -> None:  # noqa: B027
        """Wrap the models and optimizers here."""

    @abstractmethod
    def build_training_data_loader(self) -> Any: ...

    @abstractmethod
    def build_validation_data_loader(self) -> Any: ...

    @abstractmethod
    def train_batch(
        self, batch: Any, epoch_idx: int, batch_idx: int
    ) -> Tensor | dict[str, Any]: ...

    def evaluate_batch(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Define this, with or without `batch_idx`, or else `evaluate_full_dataset`."""
        raise NotImplementedError

    def evaluate_full_dataset(self, data_loader: Any) -> dict[str, Any]:
        raise NotImplementedError

    def evaluation_reducer(self) -> Reducer | Mapping[str, Reducer]:
        return Reducer.AVG

    def build_callbacks(self) -> Mapping[str, Callback]:
        return {}

    def get_batch_length(self, batch: Any) -> int:
        return batch_length(batch)
