"""What is said about training as it goes: a row per report, and a glimpse in between."""

import time
from typing import Any

from harness.job import Progress
from harness.optim.stepper import Stepper
from harness.training.metrics import plain
from harness.training.records import Records
from harness.training.session import Session

_SECONDS_BETWEEN_GLIMPSES = 0.25


class Reporter:
    def __init__(self, session: Session, records: Records) -> None:
        self._session, self._records = session, records
        self._samples = 0
        self._since = self._next_glimpse = time.perf_counter()

    def count(self, samples: int) -> None:
        self._samples += samples
        if time.perf_counter() >= self._next_glimpse:
            self._glimpse()

    def restart_clock(self) -> None:
        """So that time spent on anything but training does not count against its speed."""
        self._samples, self._since = 0, time.perf_counter()

    def report(self) -> None:
        session, reducers = self._session, self._session.context._reducers
        mean, batches = session.training_metrics.take()
        if not batches:
            return
        mean |= {name: plain(value) for name, value in reducers.reduce(for_training=True).items()}
        reducers.reset()
        session.callbacks.call("on_training_workload_end", avg_metrics=mean, batch_metrics=batches)
        row = mean | {"samples_per_second": self._speed()}
        for stepper in session.engine.steppers:
            row |= {f"{stepper.name}/{name}": value for name, value in _readings(stepper).items()}
        if scaler := session.engine.runtime.scaler:
            row["loss_scale"] = scaler.get_scale()
        self._records.log("training", row)
        session.engine.sync.agreement.poll()  # A callback may just have asked to stop.
        self._glimpse()
        self.restart_clock()

    def _glimpse(self) -> None:
        session = self._session
        self._next_glimpse = time.perf_counter() + _SECONDS_BETWEEN_GLIMPSES
        if session.collectives.rank == 0:
            values = {
                "loss": plain(session.training_metrics.latest_loss),
                "lr": _settings(session.engine.steppers[0]).get("lr"),
            }
            numbers = {name: value for name, value in values.items() if isinstance(value, float)}
            epoch = session.context.current_train_epoch()
            session.tell(Progress(session.milestones.batches, epoch, self._speed(), numbers))

    def _speed(self) -> float:
        return self._samples / (time.perf_counter() - self._since)


def _readings(stepper: Stepper) -> dict[str, Any]:
    readings = _settings(stepper) | {
        "grad_norm": plain(stepper.update.grad_norm),
        "task_cosine": stepper.tasks and stepper.tasks.cosine,
        "skipped_steps": stepper.update.skipped or None,
    }
    return {name: value for name, value in readings.items() if value is not None}


def _settings(stepper: Stepper) -> dict[str, Any]:
    if stepper.setup:
        return dict(stepper.setup.current_values())
    rates = [group["lr"] for group in stepper.family.param_groups if group.get("lr") is not None]
    return {"lr": float(max(rates))} if rates else {}
