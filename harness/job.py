"""What the ranks of a trial are given, what they tell their observer, and what they return."""

from __future__ import annotations

import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from harness.config.fields import is_command

if TYPE_CHECKING:
    from harness.config import Config


@dataclass(frozen=True)
class Job:
    """One trial to train. It is pickled to every rank."""

    config: Config
    project: Path
    """The folder that the entrypoint is imported from, and the working directory."""
    folder: Path
    """The run's folder. Training continues from its latest checkpoint, if it has one."""
    seed: int
    trial_id: int = 1
    trial: Callable[..., Any] | None = None
    """Makes the trial from its context, in place of `config.entrypoint`."""
    test: bool = False
    profile: bool = False
    debug: bool = False
    """Whether the one rank is the calling process, which also loads the samples if it can."""
    start: str | None = None
    """From `RunFolder.create`: the job writes to `folder` only while that is its last start."""
    hosts: tuple[str, ...] = ()
    """The entries of `distributed.hosts` that are left for this launch. Empty is all of them."""

    @property
    def is_script(self) -> bool:
        return self.trial is None and is_command(self.config.entrypoint)


@dataclass(frozen=True)
class Started:
    """The ranks have built the trial, and are about to train."""

    backend: str
    ranks: int
    device: str
    batches: int
    """Batches already trained: above zero when the run was resumed."""
    total_batches: int | None
    """None when the length is in epochs of a data set that has no length."""
    batches_per_epoch: int | None
    shared_memory: bool = False
    """Whether CPU tensors are summed through it, and not by the back end."""
    is_again: bool = False
    """Whether it only brings another `total_batches`, as a script's next loop does."""


@dataclass(frozen=True)
class Progress:
    """Sent a few times a second at most."""

    batches: int
    epoch: int
    samples_per_second: float
    metrics: dict[str, float]
    """The latest `loss` and `lr`, where there are such."""


@dataclass(frozen=True)
class Validated:
    """The observer ends the trial early, with a checkpoint, by returning True for this."""

    batches: int
    epoch: int
    metrics: dict[str, Any]
    length: float | None = None
    """How far the trial has got, in `max_length`'s unit, where a script counts that itself."""
    best_metric: float | None = None

    def results(self) -> dict[str, Any]:
        """For the run's record, which is read while it trains and after it has failed."""
        best = {} if self.best_metric is None else {"best_metric": self.best_metric}
        return {"batches": self.batches, "metrics": self.metrics, **best}


@dataclass(frozen=True)
class Notice:
    """A warning or a remark for the user, sent once for all ranks."""

    text: str


Event = Started | Progress | Validated | Notice
Observer = Callable[[Event], bool | None]
Ending = Literal["completed", "stopped", "interrupted"]
"""`stopped` is an early end by choice; `interrupted` is by a signal, and can be resumed."""
ASKED_TO_STOP = "the trial asked to stop"
"""One `stop_reason`. Whoever decides on a stop puts the reason in the run's record, beforehand."""


@dataclass(frozen=True)
class Outcome:
    """How a job ended. All ranks return the same."""

    state: Ending
    batches: int
    metrics: dict[str, Any] = field(default_factory=dict)
    """The last validation's."""
    checkpoint: str | None = None
    best_metric: float | None = None
    best_checkpoint: str | None = None
    profile: dict[str, float] | None = None
    """Mean seconds per batch in each part of a step, if the job asked for them."""


class Interrupted(SystemExit):
    """Ends a script whose ranks have all agreed to stop, though only one may have had a signal."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGINT)
