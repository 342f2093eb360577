"""What an experiment returns."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

State = Literal["completed", "stopped", "interrupted", "failed", "invalid"]


@dataclass(frozen=True)
class TrialResult:
    """How one trial ended."""

    number: int
    state: State
    hyperparameters: dict[str, Any]
    folder: Path | None = None
    batches: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)
    """The last validation's."""
    checkpoint: str | None = None
    best_metric: float | None = None
    """The best value that the searcher's metric had in any validation."""
    best_checkpoint: str | None = None
    profile: dict[str, float] | None = None
    error: str | None = None

    @property
    def score(self) -> float | None:
        """What trials are ranked by. A trial that broke or diverged has none."""
        if self.state in ("failed", "invalid") or self.best_metric is None:
            return None
        return self.best_metric if math.isfinite(self.best_metric) else None


@dataclass(frozen=True)
class Result:
    """How an experiment ended. Its metrics and checkpoints are those of its best trial."""

    state: State
    folder: Path | None
    """None after a test run that was given no output folder."""
    trials: list[TrialResult]
    best: TrialResult | None

    @property
    def metrics(self) -> dict[str, Any]:
        return self.best.metrics if self.best else {}

    @property
    def checkpoint(self) -> str | None:
        return self.best.checkpoint if self.best else None

    @property
    def best_checkpoint(self) -> str | None:
        return self.best.best_checkpoint if self.best else None


class Aborted(KeyboardInterrupt):
    """A second Ctrl-C, which waited for no checkpoint. `folder` can still be resumed."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
