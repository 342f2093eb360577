"""Findings, as they are shown in a terminal."""

from collections.abc import Iterator
from statistics import median
from textwrap import wrap

from rich.text import Text

from harness.formatting import count, printable
from harness.verify.causes import Cause
from harness.verify.comparison import Comparison, shares
from harness.verify.outcomes import OutcomeFinding
from harness.verify.trace import RunSpec
from harness.verify.verification import Finding, Unchecked

Row = tuple[str, str]
_MARGIN = 12
_GAP: Row = ("", "")


def activity(run: RunSpec) -> str:
    if run.resumes:
        return f"Training on {count(run.ranks, 'rank')}, with a checkpoint"
    if run.jittered:
        return "Measuring rounding"
    how = f"on {count(run.ranks, 'rank')}"
    if run.window:
        how = f"on batches {run.window} times as large" if run.merged else "with accumulation"
    again = (
        ", with the suspects off" if run.deterministic else ", to rule out rounding" * run.pinned
    )
    return f"Training {how}{again}"


def render(finding: Finding | Unchecked | OutcomeFinding, width: int) -> Text:
    if isinstance(finding, Unchecked):
        verdict, style, rows = "not checked", "yellow", [("reason", finding.reason)]
        title = _accumulation(finding.window)
    elif isinstance(finding, OutcomeFinding):
        title, label = finding.title, "reason" if finding.agrees is None else "checked"
        verdict, style = {
            True: (f"same {finding.subject}", "green"),
            False: (f"different {finding.subject}", "red"),
            None: ("not checked", "yellow"),
        }[finding.agrees]
        rows = [(label, finding.summary), *(_cause(finding.cause) if finding.cause else [])]
    else:
        run, rows = finding.comparison.run, list(_rows(finding))
        title = _accumulation(run.window) if run.window else f"{run.ranks} ranks against 1"
        verdict, style = "same weights", "green"
        if not finding.agrees:
            verdict = "not exact" if finding.comparison.agrees else "different weights"
            style = "yellow" if run.window else "red"
    text = Text.assemble((f"{title}: ", "bold"), (verdict, f"bold {style}"))
    for label, words in rows:
        lines = wrap(printable(words), max(width - _MARGIN, 20), break_on_hyphens=False)
        text.append("\n")
        if lines:
            text.append(f"  {label}".ljust(_MARGIN), "dim")
            text.append(("\n" + " " * _MARGIN).join(lines))
    return text


def _accumulation(window: int) -> str:
    return f"{window} accumulated batches against 1 batch {window} times as large"


def _rows(finding: Finding) -> Iterator[Row]:
    comparison = finding.comparison
    yield "largest", _largest(comparison)
    if finding.float64_failure:
        yield "note", f"The trial does not run in float64: {finding.float64_failure}"
    if comparison.agrees and (comparison.was_pinned or not comparison.run.float64):
        yield "rounding", _rounding(comparison)
    if comparison.divergence:
        yield "parts at", _divergence(comparison)
    for cause in finding.suspects:
        yield from _cause(cause)
    if deterministic := finding.deterministic:
        yield _GAP
        yield "re-run", f"With {_switched_off(finding)}, {_outcome(deterministic)}"
        if deterministic.divergence:
            yield "parts at", _divergence(deterministic)
    if finding.cause:
        yield from _cause(finding.cause)


def _cause(cause: Cause) -> list[Row]:
    return [_GAP, ("cause", cause.what), ("evidence", cause.evidence), ("remedy", cause.remedy)]


def _largest(comparison: Comparison) -> str:
    gap = comparison.largest
    precision = "float64" if comparison.run.float64 else "the trial's own precision"
    difference = f"{gap.largest:.2g}, in {gap.name}," if gap.largest else "No difference"
    return f"{difference} over {count(comparison.traces[0].steps, 'step')} in {precision}."


def _rounding(comparison: Comparison) -> str:
    found = [
        (share, comparison.tolerance.allowed("gradient", name))
        for observed in comparison.traces[0].observations
        if observed.kind == "gradient"
        for name, share in shares(observed).items()
    ]
    worst = max((share for share, _ in found), default=0.0)
    words = f"No gradient is off by more than {_share(worst)}."
    if comparison.was_pinned:
        words = f"That is rounding, which the optimizer magnifies. At equal weights, n{words[1:]}"
    if found and not comparison.run.float64:
        words += f" A fault of less than about {_share(median(a for _, a in found))} would pass."
    return words


def _divergence(comparison: Comparison) -> str:
    observed = comparison.divergence
    assert observed
    exceeded = comparison.tolerance.exceeded(observed)
    # Rounded, so that of those which are off alike the first is named.
    name = max(exceeded, key=lambda name: float(f"{exceeded[name]:.2g}"))
    what = f"the gradient of {name}" if observed.kind == "gradient" else name
    kind = "buffers" if observed.kind == "buffers" else "parameters"
    words = f"Step {observed.step}: {what} is off by {_share(exceeded[name])}."
    if len(exceeded) > 1:
        words += f" In all, {len(exceeded):,} of {len(observed.gaps):,} {kind} differ."
    return words


def _switched_off(finding: Finding) -> str:
    comparison = finding.comparison
    trace, words = comparison.traces[0], []
    if len(finding.suspects) > bool(trace.random_draws):
        words.append("BatchNorm in eval mode" if comparison.run.window else "sync_batch_norm")
    if trace.random_draws:
        words.append("constants for the random numbers")
    return " and ".join(words)


def _outcome(deterministic: Comparison) -> str:
    if deterministic.agrees:
        return (
            f"the runs agree (to {deterministic.largest.largest:.2g}), so nothing else is at work."
        )
    return "the runs still differ, so there is more to it."


def _share(share: float) -> str:
    if share >= 10:
        return f"{share:.2g} times its size"
    if share < 1e-4:
        return f"{share:.1g} of its size"
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
