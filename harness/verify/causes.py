"""Why two runs part, from what they were seen to do."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from harness.training import memory
from harness.verify.comparison import Comparison
from harness.verify.mixing import first_mixing
from harness.verify.trace import Observation, Trace

_SAME_BITS = (
    "For the same bits on any number of ranks, set `optimizations.micro_batch_size` to a number of "
    "samples."
)
_SYNC = "`optimizations.sync_batch_norm: true`"
_NO_NOISE = (
    "For equal weights, set dropout to 0, and draw other noise in the data set, which is seeded "
    "per sample."
)


@dataclass(frozen=True)
class Cause:
    """Why two runs differ, what shows that, and what to do."""

    what: str
    evidence: str
    remedy: str


def suspects(comparison: Comparison, *, syncs_batch_norm: bool) -> Iterator[Cause]:
    """What ran that is known to depend on the cut, and that a deterministic run switches off."""
    trace, across_ranks = comparison.traces[0], comparison.run.ranks > 1
    if trace.batch_norms and not (across_ranks and syncs_batch_norm):
        in_pieces = (
            f"{_SAME_BITS} Or, for the statistics of the whole batch, set {_SYNC} in its place."
        )
        yield Cause(
            f"BatchNorm takes its statistics from one {_piece(comparison)}'s samples.",
            f"{_listed(trace.batch_norms)} ran in training mode.",
            (f"Set {_SYNC}." if trace.is_script else in_pieces)
            if across_ranks
            else "Use GroupNorm or LayerNorm, or keep BatchNorm in eval mode. Or accept it, and "
            "keep each batch large enough for good statistics.",
        )
    if trace.random_draws:
        yield Cause(
            "Dropout or other noise gives a sample other random numbers when the batch is cut "
            "otherwise.",
            f"{_listed(trace.random_draws)} drew random numbers.",
            "None is needed: the runs differ as those of two seeds do. "
            + (_SAME_BITS if across_ranks and not trace.is_script else _NO_NOISE),
        )


def explain(comparison: Comparison) -> Cause:
    """The cause of a difference that no suspect accounts for, where there is evidence of one."""
    observed, trace = comparison.divergence, comparison.traces[0]
    if observed is None or trace.replicas_differ:
        return _replicas(comparison)
    tests: Sequence[Callable[[Comparison, Observation], Cause | None]] = {
        "gradient": (_samples, _told, _mixing, _data, _edits, _weighting, _order),
        "weights": (_samples, _settings, _told),
        "buffers": (_samples, _told, _buffers),
    }[observed.kind]
    found = (test(comparison, observed) for test in tests)
    if cause := next(filter(None, found), None):
        return cause
    return _replicas(comparison) if comparison.replicas_differ else _unknown(comparison, observed)


def told(notices: list[str]) -> Cause | None:
    """The first of a run's own notices, whose first sentence is the cause."""
    if not (notices := [text for text in notices if memory.RECOVERED not in text]):
        return None
    what, _, rest = notices[0].partition(". ")
    return Cause(f"{what}.", "`harness run` says so too.", rest)


def _told(comparison: Comparison, observed: Observation) -> Cause | None:
    return told(comparison.traces[0].notices)


def _samples(comparison: Comparison, observed: Observation) -> Cause | None:
    if comparison.run.ranks == 1:
        return None
    ours, theirs = _totals(comparison, observed, "samples")
    if ours != theirs:
        return Cause(
            "The global batch depends on the number of ranks.",
            f"By this step {comparison.run.ranks} ranks had seen {ours:,.0f} samples, and one "
            f"rank {theirs:,.0f}.",
            "A loader's `batch_size` is per rank: give it `context.get_per_slot_batch_size()`.",
        )
    if comparison.traces[0].shards_own_data and _data(comparison, observed):
        return Cause(
            "The loader shards the data itself, so a global batch has other samples on one rank.",
            "The batches of the two runs hold different values.",
            "Give every rank the whole data set and drop `sharded=True`. Or accept it: the runs "
            "differ as two shuffles do.",
        )
    return None


def _order(comparison: Comparison, observed: Observation) -> Cause | None:
    if comparison.run.ranks > 1 or not observed.follows:
        return None
    return Cause(
        "This gradient depends on an update made earlier in the same batch, as in a GAN. Under "
        "accumulation that update waits for the window's last batch.",
        f"Optimizer {observed.follows!r} had stepped just before, on a gradient that agreed.",
        "Compute all gradients before stepping any optimizer. Or accept it: it is a slightly "
        "different algorithm, not a wrong one.",
    )


def _weighting(comparison: Comparison, observed: Observation) -> Cause | None:
    """If the right gradient can be made of the pieces' own, they were only weighed wrongly."""
    if observed.ours is None or observed.theirs is None:
        return None
    tolerance, piece = _tolerance(comparison, observed), _piece(comparison)
    parts, counted = _parts(comparison)
    [factor], misfit = _fit([observed.theirs], observed.ours)
    is_sum = len(parts) > 1 and math.isclose(factor * len(parts), 1, rel_tol=0.2) and misfit < 0.3
    if not is_sum and misfit < tolerance < abs(factor - 1):
        return Cause(
            f"The loss or the gradient is scaled by something that depends on the {piece}'s size "
            "or number.",
            f"The gradient is {factor:.3g} times the reference's, in the same direction.",
            "Leave the loss a plain mean. The harness averages over ranks and batches itself.",
        )
    if is_sum:
        return Cause(
            f"The loss is a sum over the {piece}'s samples, where a mean is assumed; or it is "
            "divided once more than it should be.",
            f"Cut in {len(parts)}, the gradient is {factor:.3g} times the reference's.",
            "Make the loss a mean over the samples that `train_batch` was given, and do not "
            "divide it by the number of ranks or accumulated batches.",
        )
    if len(parts) < 2 or len(observed.theirs) <= 2 * len(parts):
        return None
    needed, misfit = _fit(parts, observed.theirs)
    if (
        misfit > min(tolerance, _fit([observed.ours], observed.theirs)[1] / 3)
        or min(needed) < -1e-3
    ):
        return None
    return Cause(
        "The loss is a mean over tokens, or other items of which samples have unequal numbers, "
        "and the harness is not told how many.",
        f"The {len(parts)} parts of this step counted for {_percentages(counted)}, by samples. At "
        f"{_percentages(needed)} they would give the right gradient.",
        "Pass the number that the mean is over: `context.backward(loss, weight=tokens)`.",
    )


def _data(comparison: Comparison, observed: Observation) -> Cause | None:
    ours, theirs = _totals(comparison, observed, "checksum")
    if math.isclose(ours, theirs, rel_tol=1e-9):
        return None
    return Cause(
        "A sample's data depends on the batch that it is in.",
        "The batches of the two runs hold different values, for the same samples.",
        "If `collate_fn` draws random numbers (masking, mixup), none is needed; for equal weights, "
        "draw them in the data set. If it pads, keep the padding out of the model and the loss.",
    )


def _edits(comparison: Comparison, observed: Observation) -> Cause | None:
    parts, counted = _parts(comparison)
    # On several ranks the trial sees the global gradient, so any work on it is exact.
    if observed.ours is None or comparison.run.ranks > 1:
        return None
    if not any(part.any() for part in parts):  # It was assigned, with no backward call.
        return None
    mean = np.average(parts, axis=0, weights=counted)
    if _fit([mean], observed.ours)[1] <= _tolerance(comparison, observed):
        return None
    return Cause(
        "The trial does non-linear work on one batch's gradient, such as clipping or PCGrad.",
        "What reached the optimizer is not the mean of what the backward calls produced.",
        "Leave it to the harness, which does it once per step: `clip:` or `combine:` on the "
        "optimizer, or `context.step_optimizer(optimizer, clip_grads=...)`.",
    )


def _mixing(comparison: Comparison, observed: Observation) -> Cause | None:
    ours, theirs = comparison.traces[0], comparison.reference
    found = first_mixing(
        ours.forward, theirs.forward, (ours.forward_samples, theirs.forward_samples)
    )
    if found is None:
        return None
    return Cause(
        f"The loss mixes the samples of a batch, and sees only one {_piece(comparison)}'s.",
        f"{found}.",
        "Compute it from `context.distributed.all_gather(tensor)`, which is differentiable."
        if comparison.run.ranks > 1
        else "Accumulation cannot stand in for a larger batch here. Raise `global_batch_size`, "
        "over more ranks if need be, with `context.distributed.all_gather`.",
    )


def _unknown(comparison: Comparison, observed: Observation) -> Cause:
    leads = [
        "the rank, or a share's size"
        if comparison.run.ranks > 1
        else "`batch_idx`, or on earlier calls"
    ]
    if comparison.traces[0].draws_outside_torch:
        leads.append("the numbers that `train_batch` draws from `random` or numpy")
    agreed = (
        "The data is the same"
        if observed.kind == "gradient"
        else "The gradients and the optimizers' settings agreed"
    )
    return Cause(
        "The cause is not known.",
        f"{agreed}, and none of the known causes was seen.",
        f"Look for code that depends on {'; or on '.join(leads)}.",
    )


def _settings(comparison: Comparison, observed: Observation) -> Cause | None:
    ours, theirs = (
        trace.settings.get(observed.batch, {})
        for trace in (comparison.traces[0], comparison.reference)
    )
    name = next((name for name in ours if ours[name] != theirs.get(name, ours[name])), None)
    if name is None:
        return None
    evidence = f"The {name} is {ours[name]:.4g}, and {theirs[name]:.4g} in the reference."
    if comparison.run.ranks > 1:
        return Cause(
            "The optimizer's settings depend on the number of ranks.",
            evidence,
            "Do not scale them by it: the global batch is the same on any number of ranks. Size a "
            "schedule by `context.count_steps(loader)`, not by a torch loader's length.",
        )
    return Cause(
        "The optimizer's settings change on every batch, not on every real step.",
        evidence,
        "Give a scheduler to `context.wrap_lr_scheduler` with `STEP_EVERY_OPTIMIZER_STEP`, or use "
        "`schedule:` on the optimizer.",
    )


def _buffers(comparison: Comparison, observed: Observation) -> Cause:
    return Cause(
        f"A buffer is updated from each {_piece(comparison)}'s own samples or forward pass.",
        "The gradients and the parameters agreed.",
        "Update it from `context.distributed.all_gather(tensor)`. Checkpoints hold rank 0's."
        if comparison.run.ranks > 1
        else "Update it once per real step. Or accept it, if it only tracks a statistic.",
    )


def _replicas(comparison: Comparison) -> Cause:
    evidence, _, remedy = (comparison.replicas_differ or "").partition(". ")
    return Cause("The ranks' weights drift apart.", f"A{evidence[1:]}.", remedy)


def _parts(comparison: Comparison) -> tuple[list[np.ndarray], list[float]]:
    """The gradient of each rank's each batch in the step where the runs part, and its weight."""
    assert comparison.diverges_at is not None
    observations = [trace.observations[comparison.diverges_at] for trace in comparison.traces]
    parts = [part for observed in observations for part in observed.parts if part.weight]
    return [part.values for part in parts], [part.weight for part in parts]


def _fit(terms: Sequence[np.ndarray], target: np.ndarray) -> tuple[list[float], float]:
    """The multiples of `terms` whose sum is nearest to `target`, and the share of it left over."""
    matrix = np.stack(terms, axis=1)
    if not (np.isfinite(matrix).all() and np.isfinite(target).all() and target.any()):
        return [math.nan] * len(terms), math.inf
    factors = np.linalg.lstsq(matrix, target, rcond=None)[0]
    misfit = np.linalg.norm(matrix @ factors - target) / np.linalg.norm(target)
    return factors.tolist(), float(misfit)


def _tolerance(comparison: Comparison, observed: Observation) -> float:
    return median(comparison.tolerance.allowed(observed.kind, gap.name) for gap in observed.gaps)


def _totals(comparison: Comparison, observed: Observation, field: str) -> tuple[float, float]:
    def total(traces: list[Trace]) -> float:
        batches = (batch for trace in traces for batch in trace.batches[: observed.batch + 1])
        return sum(getattr(batch, field) for batch in batches)

    return total(comparison.traces), total([comparison.reference])


def _piece(comparison: Comparison) -> str:
    return "rank" if comparison.run.ranks > 1 else "batch"


def _listed(names: list[str]) -> str:
    if len(names) > 3:
        return f"{', '.join(names[:2])} and {len(names) - 2} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _percentages(weights: list[float]) -> str:
    return _listed([f"{weight / sum(weights):.1%}" for weight in weights])
