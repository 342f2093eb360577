"""Under a fixed `micro_batch_size`, ranks are compared by their bits, with nothing switched off."""

from collections.abc import Callable, Iterator

from harness.formatting import count
from harness.runs.files import flatten
from harness.verify.causes import Cause, told
from harness.verify.outcomes import NOT_REPEATABLE, OutcomeFinding, first_changed
from harness.verify.trace import Stretch


def compare_bits(
    alone: list[Stretch], ranks: list[Stretch], again: Callable[[], list[Stretch]]
) -> Iterator[OutcomeFinding]:
    """Each list is by rank. `again` trains on one rank once more."""
    title, one = f"{len(ranks)} ranks against 1", alone[0]
    span = f"{count(one.ended_at, 'batch')} in the trial's own precision"
    span += f", with {count(one.threads, 'CPU thread')} a rank."
    if name := first_changed(alone * len(ranks), ranks):
        if first_changed(alone, again()):
            yield OutcomeFinding(title, "bits", False, NOT_REPEATABLE)
        else:
            yield OutcomeFinding(title, "bits", False, f"{span} {name} differs.", _why(one, ranks))
        return
    yield OutcomeFinding(title, "bits", True, span)
    if not one.metrics:
        return
    title, ours, theirs = f"Validation on {title}", flatten(ranks[0].metrics), flatten(one.metrics)
    if name := next((n for n in theirs | ours if _bits(ours.get(n)) != _bits(theirs.get(n))), None):
        summary = f"{name} differs: {ours.get(name)} against {theirs.get(name)}."
        cause = Cause(
            f"{name} is added up by rank, as torchmetrics does, or validation's batches depend on "
            "the ranks.",
            "The weights and the buffers were equal.",
            "Return it from `evaluate_batch`, or give `context.wrap_reducer` a function. Give the "
            "validation loader `context.get_per_slot_batch_size()`.",
        )
        yield OutcomeFinding(title, "metrics", False, summary, cause)
    else:
        yield OutcomeFinding(title, "metrics", True, f"{', '.join(ours)}, to the bit.")


def _why(one: Stretch, ranks: list[Stretch]) -> Cause:
    for batch, pieces in one.batches.items():
        if sorted(pieces) != sorted(each for rank in ranks for each in rank.batches.get(batch, ())):
            return Cause(
                "The pieces of a batch depend on the number of ranks.",
                f"Those of batch {batch} held other values.",
                "Give every rank the whole data set, without `sharded=True`, and give the loader "
                "`context.get_per_slot_batch_size()`. Draw random numbers from the global "
                "generators, which are seeded for each sample.",
            )
    return told(one.notices) or Cause(
        "The cause is not known.",
        "The pieces held the same values.",
        "Look for code that depends on the rank, or on what earlier calls of `train_batch` left.",
    )


def _bits(metric: object) -> str:
    return repr(metric.tolist() if hasattr(metric, "tolist") else metric)
