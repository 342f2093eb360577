"""What a script is told of settings that it leaves unused, and of batches that it misuses."""

from collections.abc import Mapping
from typing import Any

from harness.callers import user_line
from harness.config.models import Optimizations
from harness.training.run_state import RunState

NO_BATCHES = (
    "the script took no batch from `context.batches`, so none was cut among ranks, counted or "
    "checkpointed. Loop over `context.batches(loader)`."
)
_CHANGED_WEIGHTS = (
    "the weights changed between the best validation and its checkpoint, which therefore does not "
    "count as the best. Validate after the change."
)
_IDLE_PASS = (
    "{}: nothing was trained in this pass over `context.batches`, whose batches count as training "
    "and are each one rank's share. To evaluate, use `context.validate`; to train, do it in the "
    "loop's body, with nothing that reads ahead."
)
_OUTSIDE = (
    "{} steps optimizer {!r} outside the body of a loop over `context.batches`, so the step is "
    "taken at once, with no accumulation and with all ranks counting alike. Move it there, and "
    "use nothing that reads ahead or repeats batches."
)
_LATE_STEP = (
    "`break` left `context.epochs` in the middle of an accumulation window, which has been stepped "
    "only now. The code in between saw the weights without that step, and those that it changed "
    "stay as it left them. Use the weights after the `with` block, or after `context.validate`."
)


def tell_of_late_step(run: RunState) -> None:
    run.agreement.tell("late step", _LATE_STEP)


def tell_of_idle_pass(run: RunState) -> None:
    run.agreement.tell("idle pass", _IDLE_PASS.format(user_line()))


def tell_of_step_outside(run: RunState, optimizer: str) -> None:
    run.agreement.tell("step outside", _OUTSIDE.format(user_line(), optimizer))


def tell_of_changed_weights(run: RunState) -> None:
    value = run.progress.metrics.get(run.config.searcher.metric)
    if value is not None and value == run.progress.best_metric:
        run.agreement.tell("changed weights", _CHANGED_WEIGHTS)


def tell_of_settings(run: RunState) -> None:
    config, progress, searcher = run.config, run.progress, run.config.searcher
    has_period = config.min_validation_period and searcher.name != "adaptive_asha"  # which sets one
    if has_period or config.perform_initial_validation:
        key = "min_validation_period" if has_period else "perform_initial_validation"
        text = f"{key} has no effect: a script calls `context.validate` itself."
        run.agreement.tell("validations", text)
    is_judged = progress.best_metric is not None or searcher.metric in progress.metrics
    if progress.metrics and not is_judged:
        text = (
            f"searcher.metric is {searcher.metric!r}, but validation has given only "
            f"{', '.join(map(str, progress.metrics))}. Without it, no checkpoint is the best."
        )
        run.agreement.tell("searcher's metric", text)


def tell_of_unread_settings(run: RunState, given: Mapping[str, Any]) -> None:
    """Those of the script's that change the arithmetic, and of which the file says nothing."""
    used, defaults = run.config.optimizations.model_dump(), Optimizations().model_dump()
    own = given.get("optimizations")
    for key, value in own.items() if isinstance(own, Mapping) else ():
        if value != used.get(key) == defaults.get(key):
            run.notify(
                f"the script gives `harness.init` optimizations.{key}={value!r}, but the "
                "experiment file replaces its settings. To keep that, set it in the file."
            )


def tell_of_short_run(run: RunState) -> None:
    if not (length := run.config.searcher.max_length).is_open:
        run.notify(
            f"the script ended before searcher.max_length, which is {length.value} {length.unit}. "
            "To train for that long, give `context.epochs()` no number."
        )
