"""Checks each promise, and follows a difference up with further runs."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness.config import Experiment
from harness.errors import HarnessError, UsageError
from harness.experiment.preflight import preflight, require_entrypoint
from harness.launch.external import external_rank
from harness.launch.failure import RankDied, RankFailure
from harness.launch.ranks import Placement, check_placement
from harness.launch.trial import warm_up
from harness.training import memory
from harness.verify.causes import Cause, explain, suspects, told
from harness.verify.comparison import Comparator, Comparison
from harness.verify.outcomes import OutcomeFinding, compare_metrics, compare_resumed
from harness.verify.same_bits import compare_bits
from harness.verify.trace import RunSpec, Stretch


@dataclass
class Finding:
    """The verdict on one promise, with the causes of any difference."""

    comparison: Comparison
    suspects: list[Cause] = field(default_factory=list)
    deterministic: Comparison | None = None
    """The same comparison, with the suspects switched off."""
    cause: Cause | None = None
    """Of the difference that the suspects leave unexplained."""
    float64_failure: str | None = None

    @property
    def agrees(self) -> bool:
        return self.comparison.agrees and not self.cause


@dataclass(frozen=True)
class Unchecked:
    """Accumulation could not be tried."""

    window: int
    reason: str


def verify(
    experiment: Experiment,
    *,
    trial: Callable[..., Any] | None = None,
    ranks: int | None = None,
    steps: int = 3,
    float64: bool = True,
    weights_only: bool = False,
    on_run: Callable[[RunSpec], None] = lambda _: None,
) -> Iterator[Finding | Unchecked | OutcomeFinding]:
    """The findings on ranks and their metrics (promise A), accumulation (B) and resuming (C)."""
    config = experiment.config
    if trial is None:
        require_entrypoint(experiment)
    if external_rank() is not None:
        raise UsageError("`harness verify` starts its own ranks. Run it without a launcher.")
    warm_up(config)
    check_placement(replace(Placement.from_config(config), hosts=()))
    preflight(experiment)
    comparator = Comparator(config, experiment.project, trial, on_run)

    ranks = ranks or (2 if config.distributed.hosts else max(config.resources.slots_per_trial, 2))
    short = RunSpec(steps, ranks, float64=False, resumes=True)
    with tempfile.TemporaryDirectory(prefix="harness-verify-") as scratch:

        def stretch(folder: str, **changes: Any) -> list[Stretch]:
            return comparator.stretch(Path(scratch, folder), replace(short, **changes))

        unbroken, stays_equal = None, True
        if config.optimizations.has_fixed_pieces:
            alone = stretch("alone", ranks=1, validates=not weights_only)
            unbroken = stretch("first", validates=not weights_only)
            yield from compare_bits(alone, unbroken, partial(stretch, "alone again", ranks=1))
            frequency = alone[0].frequency
        else:
            one = RunSpec(steps, float64=float64, validates=not weights_only)
            across = _in_float64_if_possible(comparator, one, replace(one, ranks=ranks))
            yield across
            stays_equal = not across.comparison.replicas_differ
            if stays_equal and not weights_only:
                yield compare_metrics(across.comparison)
            frequency = across.comparison.reference.frequency
            float64 = across.comparison.run.float64

        yield _accumulation(comparator, RunSpec(steps, window=max(frequency, 2), float64=float64))
        if stays_equal and not weights_only:
            unbroken = unbroken or stretch("first")
            resumed = stretch("first")  # from the checkpoint that the unbroken run has left there
            yield compare_resumed(unbroken, resumed, again=partial(stretch, "second"))


def _accumulation(comparator: Comparator, run: RunSpec) -> Finding | Unchecked:
    try:
        return _in_float64_if_possible(comparator, replace(run, merged=True), run)
    except HarnessError as error:
        return Unchecked(run.window or 1, _last_line(error))


def _in_float64_if_possible(comparator: Comparator, reference: RunSpec, other: RunSpec) -> Finding:
    try:
        return _investigate(comparator, reference, other)
    except RankFailure as failure:
        # Wider numbers may exhaust the memory or break the trial's code, but cause no refusal.
        is_ours = failure.cause_type.startswith("harness.") and not isinstance(failure, RankDied)
        if is_ours or not other.float64:
            raise
        reason = _last_line(failure)
    finding = _investigate(
        comparator, replace(reference, float64=False), replace(other, float64=False)
    )
    return replace(finding, float64_failure=reason)


def _investigate(comparator: Comparator, reference: RunSpec, other: RunSpec) -> Finding:
    finding = Finding(last := comparator.compare(reference, other))
    if last.agrees:  # The run may know of weights that are not compared, in a model never wrapped.
        return replace(finding, cause=told(last.traces[0].notices))
    syncs = comparator.config.optimizations.sync_batch_norm
    finding.suspects = list(suspects(last, syncs_batch_norm=syncs))
    if finding.suspects:
        runs = (replace(run, deterministic=True, validates=False) for run in (reference, other))
        try:
            finding.deterministic = last = comparator.compare(*runs)
        except RankFailure as failure:
            if memory.ADVICE not in str(failure):
                raise
            return finding  # The re-run takes whole batches, which need not fit.
    finding.cause = None if last.agrees else explain(last)
    return finding


def _last_line(error: HarnessError) -> str:
    if memory.ADVICE in str(error):  # which would not help here
        return "A whole batch does not fit into memory."
    return str(error).strip().splitlines()[-1]
