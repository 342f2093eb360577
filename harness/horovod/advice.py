"""What a script is told: the parts of Horovod that we lack, and the engine's messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from harness.callers import user_line
from harness.errors import HarnessError, UsageError

_PROCESS_SETS = "process sets", "Train one model on all ranks"
LACKING = {
    "ProcessSet": _PROCESS_SETS,
    "add_process_set": _PROCESS_SETS,
    "remove_process_set": _PROCESS_SETS,
    "elastic": (
        "elastic training (`hvd.elastic`)",
        "Restart from a checkpoint of the script's own",
    ),
}

# The engine speaks to a `Trial`. These are the remedies that a script has under another name.
_IN_A_SCRIPT = {
    r"`context\.distributed\.mean\((\w+)\)`": r"`hvd.allreduce(\1)`",
    r"`context\.distributed`": "`hvd.allreduce` or `hvd.broadcast`",
    r"`context\.wrap_optimizer\(": "`hvd.DistributedOptimizer(",
    r"a metric in `on_validation_end`, or ": "",
    r", and give that optimizer `aggregation_frequency: 1`": "",
    r"in a callback's `on_optimizer_step_end`": "after `step()`",
    r"Set `resources\.slots_per_trial: 1` and `aggregation_frequency: 1`": "Train on one rank",
    r"in `context\.step_optimizer\(.*?gradient\.": "after `optimizer.synchronize()`.",
    r"`train_batch` can be replayed.*": "Pass one: `optimizer.step(closure)`.",
    r"Step it in `train_batch` itself": "Step it outside the closure",
    r"Otherwise call (.*), without accumulation": r"Call \1",
}
_FOR_A_TRIAL = re.compile(r"`(context\.|optimizations\.|resources\.|train_batch|combine:)")


def unsupported(name: str) -> UsageError:
    return refusal(*LACKING[name])


def refusal(feature: str, remedy: str) -> UsageError:
    return UsageError(
        f"{user_line()}: harness.horovod does not support {feature}. {remedy}, or import "
        "horovod.torch."
    )


@contextmanager
def reworded_errors() -> Iterator[None]:
    try:
        yield
    except HarnessError as error:
        error.args = (for_a_script(str(error)),)
        raise


def for_a_script(text: str) -> str:
    """One of the engine's messages, without the remedies that only a `Trial` has."""
    for pattern, replacement in _IN_A_SCRIPT.items():
        text = re.sub(pattern, replacement, text)
    cause, *rest = re.split(r"(?<=\.) ", text)
    return " ".join([cause, *(each for each in rest if not _FOR_A_TRIAL.search(each))])
