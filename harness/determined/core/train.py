"""`core_context.train`: metrics, which go to the run's `metrics.jsonl`, TensorBoard and report."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from operator import index
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.determined.core.distributed import DistributedContext
from harness.runs.files import from_strict_json, to_strict_json

if TYPE_CHECKING:
    from harness.determined.master import Master


class EarlyExitReason(enum.Enum):
    """Why a script ends before its length."""

    INVALID_HP = "EXITED_REASON_INVALID_HP"
    USER_REQUESTED_STOP = "EXITED_REASON_USER_REQUESTED_STOP"


def as_steps(steps_completed: Any) -> int:
    try:
        steps = int(steps_completed) if steps_completed % 1 == 0 else index(steps_completed)
    except TypeError:
        steps = -1
    if steps < 0:
        raise ValueError(f"steps_completed must be a whole number, not {steps_completed!r}.")
    return steps


class TrainContext:
    """`steps_completed` is what the harness shows as the batch."""

    def __init__(self, master: Master, distributed: DistributedContext) -> None:
        self._master, self._rank = master, distributed.rank

    def report_training_metrics(
        self, steps_completed: int, metrics: Mapping[str, Any], batch_metrics: Any = None
    ) -> None:
        """`batch_metrics` are not kept."""
        self.report_metrics("training", steps_completed, metrics)

    def report_validation_metrics(self, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        self.report_metrics("validation", steps_completed, metrics)

    def report_metrics(self, group: str, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        if not (isinstance(group, str) and group) or "." in group:
            raise ValueError(f"a group of metrics needs a name without a dot, not {group!r}.")
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must be a dict by name, not a {type(metrics).__name__}.")
        if group == "validation" and (empty := [k for k, v in metrics.items() if v is None]):
            raise RuntimeError(f"the validation metric {empty[0]!r} is None.")
        kept = {k: v for k, v in metrics.items() if not isinstance(v, bytes | bytearray)}
        values = from_strict_json(to_strict_json(kept))
        self._master.report(self._rank, group, as_steps(steps_completed), values)

    def report_progress(self, progress: float) -> None:
        """Progress is shown by the steps of the metrics instead."""
        if not 0 <= progress <= 1:
            raise ValueError(f"progress must be between 0 and 1, not {progress}.")

    def report_early_exit(self, reason: EarlyExitReason) -> None:
        is_invalid = EarlyExitReason(reason) is EarlyExitReason.INVALID_HP
        self._master.exit_early("it reported INVALID_HP" if is_invalid else None)

    def set_status(self, status: str) -> None:
        """A report of a hang or a crash names it as what the rank was doing."""
        self._master.set_status(status)

    def set_metadata(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        self._master.set_metadata(values := to_strict_json(metadata))
        return from_strict_json(values)

    def get_metadata(self) -> dict[str, Any] | None:
        return from_strict_json(self._master.metadata())

    def get_experiment_best_validation(self) -> float | None:
        return self._master.best_validation()

    def get_tensorboard_path(self) -> Path:
        return self._master.tensorboard_path(self._rank)

    def upload_tensorboard_files(self, selector: Any = None, mangler: Any = None) -> None:
        """They are in the run's folder already."""
