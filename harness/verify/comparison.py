"""Trains in two ways, and tells a real difference from rounding."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness.config import Config
from harness.config.amend import amend
from harness.errors import HarnessError
from harness.job import Job
from harness.launch.placement import Placement
from harness.launch.trial import launch_job
from harness.runs import RunFolder
from harness.verify.trace import Gap, Kind, Observation, RunSpec, Stretch, Trace

# What always passes for rounding, as a share of a tensor's norm. Below float64 that must cover an
# activation which falls on the other side of a ReLU: too rare an event to be measured.
_FLOAT64_FLOOR: dict[Kind, float] = {"gradient": 1e-6, "buffers": 1e-6, "weights": 1e-9}
_NARROW_FLOOR: dict[Kind, float] = {"gradient": 5e-3, "buffers": 5e-3, "weights": 1e-6}
_MARGIN_OVER_NOISE = 4


def shares(observed: Observation) -> dict[str, float]:
    """Each tensor's distance from the reference's, as a share of that one's norm.

    A gradient that should be zero, as of a bias before a normalisation, is all rounding. So every
    norm is taken to be at least a hundredth of what is usual for a tensor of its size.
    """
    size = sum(gap.size for gap in observed.gaps)
    usual = sum(gap.norm**2 for gap in observed.gaps) / (size or 1)
    return {
        gap.name: gap.distance / (max(gap.norm, math.sqrt(usual * gap.size) / 100) or 1)
        for gap in observed.gaps
    }


@dataclass
class Tolerance:
    """How far each tensor may be off by rounding alone."""

    floor: dict[Kind, float]
    noise: dict[tuple[Kind, str], float] = field(default_factory=lambda: defaultdict(float))

    def calibrate(self, jittered: Trace) -> None:
        for observed in jittered.observations:
            for name, share in shares(observed).items():
                if math.isfinite(share):
                    self.noise[observed.kind, name] = max(self.noise[observed.kind, name], share)

    def allowed(self, kind: Kind, name: str) -> float:
        return self.floor[kind] + _MARGIN_OVER_NOISE * self.noise[kind, name]

    def exceeded(self, observed: Observation) -> dict[str, float]:
        found = shares(observed).items()
        return {name: share for name, share in found if share > self.allowed(observed.kind, name)}

    def first_exceeded(self, trace: Trace) -> int | None:
        return next(
            (i for i, observed in enumerate(trace.observations) if self.exceeded(observed)), None
        )


@dataclass(frozen=True)
class Comparison:
    """Two ways of training, and the first observation at which they differ."""

    run: RunSpec
    reference: Trace
    traces: list[Trace]
    """By rank, of the run that was judged."""
    tolerance: Tolerance
    largest: Gap
    """Among the weights, when both runs are left to themselves."""
    diverges_at: int | None
    was_pinned: bool
    replicas_differ: str | None
    """The error that ended either of the judged runs. Pinning may hide it."""

    @property
    def agrees(self) -> bool:
        return self.diverges_at is None and not self.replicas_differ

    @property
    def divergence(self) -> Observation | None:
        return None if self.diverges_at is None else self.traces[0].observations[self.diverges_at]


@dataclass(frozen=True)
class Comparator:
    """Launches the runs of one experiment, and compares them."""

    config: Config
    project: Path
    trial: Callable[..., Any] | None
    on_run: Callable[[RunSpec], None]

    def compare(self, reference: RunSpec, other: RunSpec) -> Comparison:
        with tempfile.TemporaryDirectory(prefix="harness-verify-") as scratch:
            train = partial(self._train, Path(scratch))
            [recorded] = train(reference, is_reference=True)
            if not recorded.gradients_seen:
                raise HarnessError(
                    "no optimizer took a step on a finite gradient, so there is nothing to "
                    "compare. If the trial steps only later, raise --steps."
                )
            traces = free = train(other)
            tolerance = Tolerance(_FLOAT64_FLOOR if other.float64 else _NARROW_FLOOR)
            if not other.float64 and tolerance.first_exceeded(free[0]) is not None:
                tolerance.calibrate(
                    train(replace(reference, pinned=True, jittered=True, validates=False))[0]
                )
            # Past the very first gradient, Adam and its like may have blown rounding up.
            if tolerance.first_exceeded(free[0]):
                traces = train(replace(other, pinned=True))
        weights = [
            gap for each in free[0].observations if each.kind == "weights" for gap in each.gaps
        ]
        largest = max(weights, key=lambda gap: gap.largest, default=None)
        if free[0].replicas_differ:  # The ranks have stopped early.
            largest = largest or Gap("the ranks' weights", math.inf, math.inf, 0.0, 0)
        if largest is None:
            raise HarnessError("the runs never end a step at the same batch: none can be compared.")
        diverges_at = tolerance.first_exceeded(traces[0])
        drift = traces[0].replicas_differ or free[0].replicas_differ
        return Comparison(
            other, recorded, traces, tolerance, largest, diverges_at, traces is not free, drift
        )

    def stretch(self, path: Path, run: RunSpec) -> list[Stretch]:
        """Train a little in the run's folder `path`, from its checkpoint if it has one."""
        job, folder = self._job(run, path), RunFolder(path)
        with folder.lock():
            folder.create(job.config, job.project, job.seed)
            return self._launch(job, run, partial(_stretch_on_rank, job, run))

    def _train(self, scratch: Path, run: RunSpec, is_reference: bool = False) -> list[Trace]:
        job = self._job(run, Path(tempfile.mkdtemp(dir=scratch)))
        return self._launch(job, run, partial(_on_rank, job, run, scratch, is_reference))

    def _job(self, run: RunSpec, folder: Path) -> Job:
        config = self._config_for(run)
        seed = config.reproducibility.experiment_seed
        return Job(config, self.project, folder, seed, trial=self.trial)

    def _launch(self, job: Job, run: RunSpec, work: Callable[..., Any]) -> list[Any]:
        self.on_run(run)
        here = replace(
            Placement.from_config(job.config), ranks=run.ranks, hosts=(), share_gpus=True
        )
        return launch_job(job, here, work, "harness.verify.traced_run")

    def _config_for(self, run: RunSpec) -> Config:
        changes: dict[str, Any] = {
            "callbacks": {},
            "checkpoint_storage": {},
            "optimizations.compile": False,
            "optimizations.gradient_compression": False,
        }
        if run.resumes:  # The one checkpoint is the check's own.
            changes |= dict.fromkeys(["min_checkpoint_period", "min_validation_period"])
            changes |= {"checkpoint_policy": "none", "perform_initial_validation": False}
        if run.float64:
            changes["optimizations.precision"] = "fp32"
        if run.deterministic:
            changes["optimizations.sync_batch_norm"] = True
        if run.deterministic or run.window:  # These are about whole batches.
            changes["optimizations.micro_batch_size"] = None
        elif self.config.optimizations.has_fixed_pieces:
            changes["resources.cpu_threads"] = self.config.resources.cpu_threads or 1
        return amend(self.config, changes)


def _on_rank(
    job: Job, run: RunSpec, store: Path, is_reference: bool, collectives: Any, _: Any
) -> Trace:
    from harness.verify.traced_run import train_traced  # It imports torch, as only ranks need to.

    return train_traced(job, run, store, is_reference, collectives)


def _stretch_on_rank(job: Job, run: RunSpec, collectives: Any, _: Any) -> Stretch:
    from harness.verify.resumed_run import train_stretch

    return train_stretch(job, run, collectives)
