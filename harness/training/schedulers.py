"""Steps the trial's learning-rate schedulers, at the ends of their optimizers' windows."""

import enum
import inspect
from contextlib import suppress
from typing import Any

from harness.errors import HarnessError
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
        self._scheduler, self._step_mode, self._frequency = scheduler, step_mode, frequency

    def step(self, *args: Any, **kwargs: Any) -> None:
        self._scheduler.step(*args, **kwargs)

    def get_last_lr(self) -> list[float]:
        return self._scheduler.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        return self._scheduler.state_dict() if has_state_dict(self._scheduler) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if has_state_dict(self._scheduler):
            self._scheduler.load_state_dict(state_dict)


def has_state_dict(scheduler: Any) -> bool:
    """Without one, its attributes are checkpointed, as a trial's are."""
    return hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")


def _check_steps_by_itself(scheduler: Any) -> None:
    try:
        with suppress(ValueError):  # Not everything that can be called has a signature.
            inspect.signature(scheduler.step).bind()
    except (AttributeError, TypeError):
        raise HarnessError(
            f"the harness cannot step {type(scheduler).__name__}, which has no `step()` that takes "
            "no arguments. Use MANUAL_STEP, and step it in `train_batch`."
        ) from None


class WrappedScheduler(LRScheduler):
    """Is stepped as often as its mode has come due, whenever a window of its optimizer ends."""

    def __init__(
        self,
        scheduler: Any,
        step_mode: LRScheduler.StepMode,
        frequency: int,
        optimizer: ManagedOptimizer,
        progress: TrainState,
    ) -> None:
        super().__init__(scheduler, step_mode, frequency)
        if step_mode is not LRScheduler.StepMode.MANUAL_STEP:
            _check_steps_by_itself(scheduler)
        self.scheduler, self._optimizer = scheduler, optimizer
        so_far = {
            LRScheduler.StepMode.STEP_EVERY_BATCH: progress.batches,
            LRScheduler.StepMode.STEP_EVERY_EPOCH: progress.epoch,
            LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP: self._steps,
        }
        self.counted = so_far.get(step_mode, 0)
        """The batches, steps or epochs that it has been stepped for, or that came before it."""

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

    @property
    def _steps(self) -> int:
        return self._optimizer.position.closed - self._optimizer.position.dropped

    def _count(self, progress: TrainState, batches_per_epoch: int | None) -> int:
        match self._step_mode:
            case LRScheduler.StepMode.MANUAL_STEP:
                return 0
            case LRScheduler.StepMode.STEP_EVERY_BATCH:
                return progress.batches
            case LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP:
                return self._steps
        if not batches_per_epoch:
            return progress.epoch
        # An update takes the rate of the epoch that it happens in, wherever its window opened.
        place = min(progress.batches_in_epoch, batches_per_epoch - 1)  # Streams may outlast `len`.
        next_update = place + self._optimizer.accumulation.length_at(progress.epoch) - 1
        return progress.epoch + next_update // batches_per_epoch
