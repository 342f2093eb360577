"""What is said about training as it goes: a row per report, and progress in between."""

import time
from functools import reduce
from typing import Any

from torch import Tensor

from harness.job import Progress
from harness.optim import ManagedOptimizer, Readback
from harness.training.metrics import Weighted, plain
from harness.training.records import Records
from harness.training.session import Session

_SECONDS_BETWEEN_UPDATES = 0.25


class Reporter:
    """Counts samples, and reports the training metrics with the optimizers' own readings."""

    def __init__(self, session: Session, records: Records) -> None:
        self._run, self._callbacks, self._records = session.run, session.callbacks, records
        self._samples = 0
        self._since = self._next_update = time.perf_counter()
        self._loss, self._rate = _LatestValue(), _LatestValue()

    def count(self, samples: int) -> None:
        self._samples += samples
        if time.perf_counter() >= self._next_update:
            self._show_progress()

    def restart_clock(self) -> None:
        """So that time spent on anything but training does not count against its speed."""
        self._samples, self._since = 0, time.perf_counter()

    def report(self) -> None:
        run, reducers = self._run, self._run.reducers
        mean, batches = run.training_metrics.take()
        if not batches:
            return
        mean |= {name: plain(value) for name, value in reducers.reduce(for_training=True).items()}
        reducers.reset()
        self._callbacks.call("on_training_workload_end", avg_metrics=mean, batch_metrics=batches)
        row = mean | {"samples_per_second": self._speed()}
        for optimizer in run.engine.optimizers:
            row |= {
                f"{optimizer.name}/{name}": value for name, value in _readings(optimizer).items()
            }
        if scaler := run.engine.scaler:
            row["loss_scale"] = scaler.get_scale()
        if (cutting := run.cuttings.get("training")) and cutting.size and not cutting.is_fixed:
            row["micro_batch_size"] = cutting.size
        self._records.log_media()
        self._records.log("training", row, batches)
        run.agreement.poll()  # A callback may just have asked to stop.
        self._show_progress()
        self.restart_clock()

    def _show_progress(self) -> None:
        run = self._run
        self._next_update = time.perf_counter() + _SECONDS_BETWEEN_UPDATES
        if run.collectives.rank == 0:
            rates = (_settings(optimizer).get("lr") for optimizer in run.engine.optimizers)
            values = {
                "loss": self._loss.update(run.training_metrics.latest_loss),
                "lr": self._rate.update(next(rates, None)),
            }
            numbers = {name: value for name, value in values.items() if isinstance(value, float)}
            epoch = run.progress.position.epoch
            run.emit(Progress(run.progress.batches, epoch, self._speed(), numbers))

    def _speed(self) -> float:
        return self._samples / (time.perf_counter() - self._since)


class _LatestValue:
    """Of a number that may be on a GPU. Waiting for it there would hold up all ranks."""

    def __init__(self) -> None:
        self._known: Any = None
        self._in_transit: Readback | None = None

    def update(self, value: Any) -> Any:
        """The value, or the latest one that has reached the host."""
        value = value.value if isinstance(value, Weighted) else value
        if not isinstance(value, Tensor) or value.is_cpu:
            return plain(value)
        if self._in_transit and self._in_transit.is_ready():
            self._known, self._in_transit = plain(self._in_transit.get()), None
        self._in_transit = self._in_transit or Readback(value)
        return self._known


def _readings(optimizer: ManagedOptimizer) -> dict[str, Any]:
    readings = _settings(optimizer) | optimizer.readings()
    return {name: plain(value) for name, value in readings.items() if value is not None}


def _settings(optimizer: ManagedOptimizer) -> dict[str, Any]:
    if optimizer.setup:
        return dict(optimizer.setup.current_values())
    rates = [group["lr"] for group in optimizer.family.param_groups if group.get("lr") is not None]
    if tensors := [rate for rate in rates if isinstance(rate, Tensor)]:  # which may be on a GPU
        return {"lr": reduce(_larger, rates, tensors[0]).reshape(())}
    return {"lr": float(max(rates))} if rates else {}


def _larger(rate: Tensor, other: Tensor | float) -> Tensor:
    return rate.clamp(min=other.to(rate.device) if isinstance(other, Tensor) else other)
