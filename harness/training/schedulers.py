"""Steps the trial's learning-rate schedulers, at the ends of their optimizers' windows."""

import enum
from typing import Any

from harness.optim import ManagedOptimizer
from harness.training.train_state import TrainState


class LRScheduler:
    """A scheduler, and when the harness should step it."""

    class StepMode(enum.Enum):
        """What a step is taken for."""

        STEP_EVERY_EPOCH = 1
        STEP_EVERY_BATCH = 2
        MANUAL_STEP = 3
        STEP_EVERY_OPTIMIZER_STEP = 4

    def __init__(self, scheduler: Any, step_mode: StepMode, frequency: int = 1) -> None:
        if not isinstance(step_mode, LRScheduler.StepMode):
            raise TypeError(f"step_mode must be an LRScheduler.StepMode, not {step_mode!r}")
        if frequency < 1:
            raise ValueError(f"frequency must be at least 1, not {frequency}")
        if not hasattr(scheduler, "state_dict"):
            raise TypeError(f"{type(scheduler).__name__} needs a state_dict() to be checkpointed")
        self._scheduler, self._step_mode, self._frequency = scheduler, step_mode, frequency

    def step(self, *args: Any, **kwargs: Any) -> None:
        self._scheduler.step(*args, **kwargs)

    def get_last_lr(self) -> list[float]:
        return self._scheduler.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        return self._scheduler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._scheduler.load_state_dict(state_dict)


class WrappedScheduler(LRScheduler):
    """Is stepped as often as its mode has come due, whenever a window of its optimizer ends."""

    def __init__(
        self,
        scheduler: Any,
        step_mode: LRScheduler.StepMode,
        frequency: int,
        optimizer: ManagedOptimizer,
    ) -> None:
        super().__init__(scheduler, step_mode, frequency)
        self.scheduler, self._optimizer = scheduler, optimizer
        self.counted = 0
        """The batches, steps or epochs that it has been stepped for."""

    def catch_up(self, progress: TrainState, batches_per_epoch: int | None) -> None:
        """After a batch."""
        if self._optimizer.position.end != progress.batches:
            return
        count = self._count(progress, batches_per_epoch)
        for _ in range(self.counted // self._frequency, count // self._frequency):
            self.step()
        self.counted = max(count, self.counted)

    def seek(self, batches: int, batches_per_epoch: int | None) -> None:
        """Count as stepped for `batches`, for a checkpoint that has no count of its own."""
        window, modes = self._optimizer.position, LRScheduler.StepMode
        next_update = window.start + window.length - 1
        epochs = next_update // batches_per_epoch if batches_per_epoch and batches else 0
        self.counted = {
            modes.STEP_EVERY_BATCH: window.start,
            modes.STEP_EVERY_OPTIMIZER_STEP: window.closed,
            modes.STEP_EVERY_EPOCH: epochs,
        }.get(self._step_mode, 0)

    def _count(self, progress: TrainState, batches_per_epoch: int | None) -> int:
        match self._step_mode:
            case LRScheduler.StepMode.MANUAL_STEP:
                return 0
            case LRScheduler.StepMode.STEP_EVERY_BATCH:
                return progress.batches
            case LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP:
                return self._optimizer.position.closed
        if not batches_per_epoch:
            return progress.epoch
        # An update takes the rate of the epoch that it happens in, wherever its window opened.
        place = min(progress.batches_in_epoch, batches_per_epoch - 1)  # Streams may outlast `len`.
        next_update = place + self._optimizer.accumulation.length_at(progress.epoch) - 1
        return progress.epoch + next_update // batches_per_epoch
