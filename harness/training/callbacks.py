"""Hooks into a run, for trackers and for anything else that is not the training itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from harness.errors import HarnessError, UsageError
from harness.project import import_object

if TYPE_CHECKING:
    from harness.training.context import TrialContext
    from harness.training.run_state import RunState

_BUILT_IN = {
    "mlflow": "harness.training.mlflow:MLflow",
    "wandb": "harness.training.wandb:WeightsAndBiases",
}


class Callback:
    """Override any of these. They run on every rank, except where rank 0 is named."""

    context: TrialContext

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        """`checkpoint_uuid` is the location of the checkpoint that is about to be loaded."""

    def on_training_start(self) -> None: ...

    def on_training_epoch_start(self, epoch_idx: int) -> None: ...

    def on_training_epoch_end(self, epoch_idx: int) -> None: ...

    def on_optimizer_step_end(self, optimizer: Any) -> None:
        """After each real step of this wrapped optimizer: the place for an EMA teacher."""

    def on_training_workload_end(
        self, avg_metrics: dict[str, Any], batch_metrics: list[dict[str, Any]]
    ) -> None:
        """Each time that training metrics are reported."""

    def on_validation_start(self) -> None: ...

    def on_validation_epoch_start(self) -> None: ...

    def on_validation_epoch_end(self, outputs: list[dict[str, Any]]) -> None:
        """`outputs` are what `evaluate_batch` returned on this rank."""

    def on_validation_end(self, metrics: dict[str, Any]) -> None: ...

    def on_metrics(self, kind: str, batches: int, metrics: dict[str, Any]) -> None:
        """Rank 0: a row of `metrics.jsonl`, whose `kind` is "training" or "validation"."""

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        """Rank 0: what is put into `checkpoint` comes back in `on_checkpoint_load_start`."""

    def on_checkpoint_write_end(self, checkpoint_dir: str) -> None:
        """Rank 0. Defining this makes training wait for each checkpoint to be stored."""

    def on_checkpoint_upload_end(self, uuid: str) -> None:
        """As `on_checkpoint_write_end`, but on every rank. `uuid` is the checkpoint's location."""

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None: ...

    def on_trial_shutdown(self) -> None:
        """Also after an error."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class Tracker(Callback):
    """A callback of the harness's own, whose warnings are shown as the run's."""

    notify: Callable[[str], None]


class Callbacks:
    """Those of the trial and those of the experiment file, by name."""

    def __init__(
        self, context: TrialContext, of_trial: Mapping[str, Callback], run: RunState
    ) -> None:
        if not isinstance(of_trial, Mapping):
            raise HarnessError("`build_callbacks` must return a dict: names key the saved state.")
        self.by_name = dict(of_trial)
        for name, spec in run.config.callbacks.items():
            if name in self.by_name:
                raise HarnessError(f"callbacks.{name}: the trial has a callback of that name too.")
            make = import_object(_BUILT_IN.get(spec.callback, spec.callback))
            try:
                inspect.signature(make).bind(**spec.args)
            except TypeError as error:
                raise UsageError(f"callbacks.{name}.args: {spec.callback}: {error}.") from None
            self.by_name[name] = make(**spec.args)
        for name, callback in self.by_name.items():
            if not isinstance(callback, Callback):
                raise HarnessError(f"callback {name!r} must be a subclass of `harness.Callback`.")
            if not hasattr(callback, "context"):
                callback.context = context
            if isinstance(callback, Tracker):
                callback.notify = run.notify

    def call(self, hook: str, *args: Any, **kwargs: Any) -> None:
        for callback in self.by_name.values():
            getattr(callback, hook)(*args, **kwargs)

    def any_defines(self, hook: str) -> bool:
        return any(overrides(each, Callback, hook) for each in self.by_name.values())


def overrides(instance: Any, base: type, method: str) -> bool:
    """Whether it has a `method` of its own, from a subclass or by assignment."""
    found = getattr(instance, method)
    return getattr(found, "__func__", found) is not getattr(base, method)
