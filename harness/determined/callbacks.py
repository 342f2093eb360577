"""Calls a `PyTorchCallback` with what Determined would give it."""

import inspect
from typing import Any

import numpy as np
import torch

from harness.determined import checkpoints
from harness.determined.context import PyTorchTrialContext
from harness.determined.trial import PyTorchCallback
from harness.torch_internals import tree_leaves
from harness.training.callbacks import Callback, overrides
from harness.training.metrics import plain


class AdaptedCallback(Callback):
    """Stands in the loop's list for one of the trial's callbacks."""

    context: PyTorchTrialContext

    def __init__(self, callback: PyTorchCallback, context: PyTorchTrialContext) -> None:
        self.original, self.context = callback, context
        for hook in _UNCHANGED:
            setattr(self, hook, getattr(callback, hook))

    def on_training_epoch_start(self, epoch_idx: int) -> None:
        hook: Any = self.original.on_training_epoch_start
        hook(*([epoch_idx] if inspect.signature(hook).parameters else []))

    def on_training_workload_end(
        self, avg_metrics: dict[str, Any], batch_metrics: list[dict[str, Any]]
    ) -> None:
        self.original.on_training_workload_end(
            avg_metrics=_as_numpy(avg_metrics), batch_metrics=list(map(_as_numpy, batch_metrics))
        )

    def on_validation_epoch_end(self, outputs: list[dict[str, Any]]) -> None:
        self.original.on_validation_epoch_end(list(map(_as_numpy, outputs)))

    def end_validation(self, metrics: dict[str, Any]) -> None:
        """Determined's `on_validation_end` is still part of the validation."""
        for model in self.context.models:
            model.eval()
        metrics.update(_as_numpy(metrics))
        with torch.no_grad():
            self.original.on_validation_end(metrics)

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        if not overrides(self.original, PyTorchCallback, "on_checkpoint_save_start"):
            return
        standard = checkpoints.current_state(self.context)
        before = tree_leaves(standard)
        shown = standard | checkpoint
        self.original.on_checkpoint_save_start(shown)
        checkpoint.clear()
        checkpoint.update({key: value for key, value in shown.items() if key not in standard})
        after = tree_leaves({key: shown.get(key) for key in standard})
        if list(map(id, after)) != list(map(id, before)):
            self.context.state.run.notify(
                f"{type(self.original).__name__}.on_checkpoint_save_start edits the state of "
                "models or optimizers. That is stored as it was; only added keys are kept."
            )

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        if not overrides(self.original, PyTorchCallback, "on_checkpoint_load_start"):
            return
        if "models_state_dict" not in checkpoint:  # One of ours, which shows only what was added.
            checkpoint.update(checkpoints.read_on_all_ranks(self.context))
        self.original.on_checkpoint_load_start(checkpoint)

    def on_checkpoint_write_end(self, checkpoint_dir: str) -> None:
        self.original.on_checkpoint_end(checkpoint_dir)
        self.original.on_checkpoint_write_end(checkpoint_dir)

    def on_checkpoint_upload_end(self, uuid: str) -> None:
        self.original.on_checkpoint_upload_end(uuid=uuid)


_UNCHANGED = (
    *("on_training_start", "on_training_epoch_end", "on_trial_shutdown", "on_metrics"),
    *("on_validation_start", "on_validation_epoch_start", "state_dict", "load_state_dict"),
)


def _as_numpy(metrics: dict[str, Any]) -> dict[str, Any]:
    """Numbers have numpy's methods, such as `item`, and arrays keep their shape."""

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            is_known = value.dtype is not torch.bfloat16
            return value.numpy(force=True) if is_known else np.asarray(plain(value))
        return np.array(value)[()] if type(value) in (float, int) else value

    return {name: convert(value) for name, value in metrics.items()}
