"""What stands in a session for a script that has a loop of its own."""

from collections.abc import Generator, Mapping
from types import SimpleNamespace
from typing import Any

from harness.training.callbacks import Callback
from harness.training.data.base import Feed
from harness.training.data.batches import Share
from harness.training.reducers import Reducer
from harness.training.trial import Trial


class ScriptTrial(Trial):
    """Holds what the script has handed over so far. `evaluate_batch` is assigned."""

    def __init__(self) -> None:
        self.tracked = SimpleNamespace()
        self.callbacks: dict[str, Callback] = {}
        self.names: dict[int, str] = {}
        """What the script's variables call its objects, by their ids."""
        self.lengths: list[int | None] = []
        """The epochs that each of its loops has asked for."""
        self.loader: Any = None
        self.reducer: Reducer | Mapping[str, Reducer] = Reducer.AVG

    def build_training_data_loader(self) -> Any:
        return self.loader

    def build_validation_data_loader(self) -> Any:
        raise NotImplementedError("a script gives each validation its data")

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        raise NotImplementedError("a script trains on its batches itself")

    def evaluation_reducer(self) -> Reducer | Mapping[str, Reducer]:
        return self.reducer

    def build_callbacks(self) -> Mapping[str, Callback]:
        return self.callbacks


class AwaitedFeed(Feed):
    """Until a script gives its data. It keeps a checkpoint's state for the feed that follows."""

    batch_size = batches_per_epoch = None
    _state: dict[str, Any] | None = None

    def _epoch_from(self, epoch: int, skip: int) -> Generator[Share, None, None]:
        yield from ()

    def state_dict(self) -> dict[str, Any] | None:
        return self._state

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._state = state
