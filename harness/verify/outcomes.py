"""Judges what the weights do not show: validation's metrics, and a run that is resumed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

from harness.runs.files import flatten
from harness.verify.causes import Cause, told
from harness.verify.comparison import Comparison
from harness.verify.trace import Stretch

NOT_REPEATABLE = (
    "Two unbroken runs differ too. Look for a generator that is seeded by the clock; on a GPU, "
    "call `torch.use_deterministic_algorithms(True)`."
)


@dataclass(frozen=True)
class OutcomeFinding:
    """The verdict on the metrics or on resuming. `agrees` is None if that could not be checked."""

    title: str
    subject: str
    agrees: bool | None
    summary: str
    cause: Cause | None = None


def compare_metrics(comparison: Comparison) -> OutcomeFinding:
    """Both runs have validated the reference's weights."""
    trace, tolerance = comparison.traces[0], 1e-6 if comparison.run.float64 else 5e-3
    ours, theirs = flatten(trace.metrics), flatten(comparison.reference.metrics)
    title = f"Validation on {comparison.run.ranks} ranks against 1"
    if not (ours or theirs):
        reason = "No metric was returned. Of a script, only a validation in each epoch is checked."
        return OutcomeFinding(title, "metrics", None, reason)
    differing = [n for n in theirs | ours if not _is_close(ours.get(n), theirs.get(n), tolerance)]
    if not differing:
        return OutcomeFinding(title, "metrics", True, f"{', '.join(ours)}, at equal weights.")
    name = differing[0]
    more = f" So do {', '.join(differing[1:])}." if differing[1:] else ""
    summary = (
        f"At equal weights, {name} differs: {ours.get(name)} against {theirs.get(name)}.{more}"
    )
    if trace.validation_draws:
        cause = Cause(
            "Validation draws random numbers, which depend on how the batch is cut.",
            f"{', '.join(trace.validation_draws)} drew some.",
            "Draw them in the data set, which is seeded per sample, and verify again.",
        )
    else:
        cause = told(trace.validation_notices) or Cause(
            f"{name} is reduced as a mean over samples, which it is not; or it is computed from "
            "what one rank has seen. Which of these is not known.",
            "The weights and the buffers were equal, and no random numbers were drawn.",
            "For a mean over other items, return `harness.Weighted(value, items)`. For anything "
            "else, such as F1 or a root, use `context.wrap_reducer`.",
        )
    return OutcomeFinding(title, "metrics", False, summary, cause)


def compare_resumed(
    unbroken: list[Stretch], resumed: list[Stretch], again: Callable[[], list[Stretch]]
) -> OutcomeFinding:
    """Each list is by rank. `again` trains the unbroken run once more."""
    title, start, end = "A resumed run against an unbroken one", *resumed[0][:2]
    if not start:
        return OutcomeFinding(title, "bits", None, "The run ended before it took a checkpoint.")
    span = f"Resumed after batch {start}, and trained to {end}."
    if (name := first_changed(unbroken, resumed)) is None:
        return OutcomeFinding(title, "bits", True, span)
    if first_changed(unbroken, again()):
        return OutcomeFinding(title, "bits", None, NOT_REPEATABLE)
    other_data = [
        batch
        for first, second in zip(unbroken, resumed, strict=True)
        for batch, found in second.batches.items()
        if first.batches.get(batch, found) != found
    ]
    new_notices = [
        text
        for text in unbroken[0].notices + resumed[0].notices
        if "an unbroken one" in text or "state_dict" in text
    ]
    cause = told(new_notices) or Cause(
        "The data set or its loader has state that the checkpoint lacks."
        if other_data
        else "Training depends on something that the checkpoint lacks. What that is, is not known.",
        f"Batch {min(other_data)} held other values." if other_data else "The batches were equal.",
        "Return that state from the trial's `state_dict`, and restore it in `load_state_dict`. In "
        "a script, give it to `context.track`.",
    )
    return OutcomeFinding(title, "bits", False, f"{span} Then {name} differs.", cause)


def first_changed(first: list[Stretch], second: list[Stretch]) -> str | None:
    pairs = [(a.fingerprints, b.fingerprints) for a, b in zip(first, second, strict=True)]
    return next((name for a, b in pairs for name in a if a[name] != b.get(name)), None)


def _is_close(ours: object, theirs: object, tolerance: float) -> bool:
    if hasattr(ours, "tolist") and hasattr(theirs, "tolist"):
        ours, theirs = ours.tolist(), theirs.tolist()
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return all(_is_close(a, b, tolerance) for a, b in zip(ours, theirs, strict=True))
    if isinstance(ours, Real) and isinstance(theirs, Real):
        are_nan = math.isnan(ours) and math.isnan(theirs)
        return are_nan or math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=tolerance / 1e3)
    return repr(ours) == repr(theirs)
