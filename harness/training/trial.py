"""The class that a researcher subclasses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from harness.training.data.batches import batch_length
from harness.training.reducers import Reducer

if TYPE_CHECKING:
    from torch import Tensor

    from harness.training.callbacks import Callback
    from harness.training.context import TrialContext


class Trial(ABC):
    """A model, its data, and what to do with one batch. Every rank makes one, under one seed."""

    def __init__(self, context: TrialContext) -> None:
        self.context = context

    @abstractmethod
    def build_training_data_loader(self) -> Iterable[Any]:
        """Usually `harness.DataLoader(data, batch_size=context.get_per_slot_batch_size())`."""

    @abstractmethod
    def build_validation_data_loader(self) -> Iterable[Any] | Mapping[str, Iterable[Any]]:
        """As for training. Each sample is evaluated exactly once.

        A dict of loaders names several sets, whose metrics become `name/metric`.
        """

    def build_test_data_loader(self) -> Iterable[Any] | Mapping[str, Iterable[Any]]:
        """As for validation, but built and evaluated only by `harness evaluate --on test`."""
        raise NotImplementedError

    @abstractmethod
    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Tensor | Mapping[str, Any]:
        """Train as a serial loop would, and return metrics. `batch_idx` runs on across epochs."""

    def evaluate_batch(self, batch: Any, batch_idx: int) -> Mapping[str, Any]:
        """The metrics of one batch. Define either this or `evaluate_full_dataset`."""
        raise NotImplementedError

    def evaluate_full_dataset(self, data_loader: Any) -> Mapping[str, Any]:
        """The final metrics. Runs on rank 0 alone, with batches left on the CPU."""
        raise NotImplementedError

    def evaluation_reducer(self) -> Reducer | Mapping[str, Reducer]:
        """How the batches' validation metrics are reduced: one way for all, or by name."""
        return Reducer.AVG

    def build_prediction_data_loader(self) -> Iterable[Any]:
        """The data of `harness predict`, which ignores `shuffle` and `drop_last`."""
        raise NotImplementedError

    def predict_batch(self, batch: Any) -> Any:
        """Tensors, arrays or lists with an entry for each sample, nested in any way."""
        raise NotImplementedError

    def build_callbacks(self) -> Mapping[str, Callback]:
        return {}

    def get_batch_length(self, batch: Any) -> int:
        """The samples in a batch. Asked of finished batches, and of a `collate_fn`'s."""
        return batch_length(batch)

    def state_dict(self) -> dict[str, Any]:
        """Whatever else this rank needs to resume, as tensors and plain values."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:  # noqa: B027
        """Called on resuming, before models and optimizers are loaded."""
