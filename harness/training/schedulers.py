"""Steps the trial's learning-rate schedulers, at the ends of their optimizers' windows."""

import enum
from typing import Any

from harness.optim.stepper import Stepper


class LRScheduler:
    """A scheduler, and when the harness should step it."""

    class StepMode(enum.Enum):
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
        self._counted = 0

    def step(self, *args: Any, **kwargs: Any) -> None:
        self._scheduler.step(*args, **kwargs)

    def get_last_lr(self) -> list[float]:
        return self._scheduler.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        return self._scheduler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._scheduler.load_state_dict(state_dict)


def catch_up(
    scheduler: LRScheduler,
    stepper: Stepper,
    epochs_done: int,
    batches_in_epoch: int,
    batches_per_epoch: int | None,
) -> None:
    """After a batch: take the steps that have come due, if the batch ended a window."""
    mode, modes = scheduler._step_mode, LRScheduler.StepMode
    if not stepper.closes_now or mode is modes.MANUAL_STEP:
        return
    if mode is modes.STEP_EVERY_BATCH:
        count = stepper.window_end
    elif mode is modes.STEP_EVERY_OPTIMIZER_STEP:
        count = stepper.windows_closed
    elif batches_per_epoch:
        # An update takes the rate of the epoch that it happens in, wherever its window opened.
        place = min(batches_in_epoch, batches_per_epoch - 1)  # A stream may outlast its `len`.
        next_update = place + stepper.cadence.length_at(epochs_done) - 1
        count = epochs_done + next_update // batches_per_epoch
    else:
        count = epochs_done
    for _ in range(scheduler._counted // scheduler._frequency, count // scheduler._frequency):
        scheduler.step()
    scheduler._counted = max(count, scheduler._counted)
