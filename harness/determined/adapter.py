"""Presents a `PyTorchTrial` to our loop as a `harness.Trial`."""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from harness.determined import checkpoints, data
from harness.determined.callbacks import AdaptedCallback
from harness.determined.context import PyTorchTrialContext
from harness.determined.errors import InvalidExperimentException, refuse_build_model
from harness.determined.trial import PyTorchCallback, PyTorchTrial
from harness.errors import UsageError
from harness.training.callbacks import Callback, overrides
from harness.training.reducers import Reducer
from harness.training.trial import Trial


def adapt(trial: Any, context: PyTorchTrialContext) -> Trial:
    if isinstance(trial, Trial):
        return trial
    name = type(trial).__name__
    if not isinstance(trial, PyTorchTrial):
        raise UsageError(f"entrypoint: {name} is not a subclass of `pytorch.PyTorchTrial`.")
    refuse_build_model(trial, context.models)
    if not context.optimizers:
        raise InvalidExperimentException(
            f"{name} has no optimizer. Call `context.wrap_optimizer` in its constructor."
        )
    by_batch = overrides(trial, PyTorchTrial, "evaluate_batch")
    if by_batch == overrides(trial, PyTorchTrial, "evaluate_full_dataset"):
        raise InvalidExperimentException(
            f"{name} must define one of `evaluate_batch`, `evaluate_full_dataset`."
        )
    return (_ByBatch if by_batch else _AllAtOnce)(trial, context)


def original_of(trial: Trial) -> Trial | PyTorchTrial:
    """What `adapt` was given."""
    return trial.original if isinstance(trial, _Adapted) else trial


class _Adapted(Trial):
    """Calls the original's methods as Determined does."""

    context: PyTorchTrialContext

    def __init__(self, trial: PyTorchTrial, context: PyTorchTrialContext) -> None:
        self.original, self.context = trial, context
        # Determined has none of these, but a project may add them, to predict and to be tested.
        if predict := getattr(trial, "predict_batch", None):
            vars(self)["predict_batch"] = predict
        if build := getattr(trial, "build_prediction_data_loader", None):
            vars(self)["build_prediction_data_loader"] = lambda: data.for_prediction(build())
        if for_test := getattr(trial, "build_test_data_loader", None):
            vars(self)["build_test_data_loader"] = lambda: self._for_evaluation(for_test())

    def build_callbacks(self) -> Mapping[str, Callback]:
        callbacks = dict(self.original.build_callbacks())
        for name, callback in callbacks.items():
            if isinstance(callback, PyTorchCallback):
                callbacks[name] = AdaptedCallback(callback, self.context)
                # Determined calls this before it builds the loaders.
                origin = self.context.state.origin
                callback.on_trial_startup(origin.batches, origin.location)
        return callbacks

    def build_training_data_loader(self) -> Any:
        return data.for_training(self.original.build_training_data_loader(), self.context)

    def build_validation_data_loader(self) -> Any:
        return self._for_evaluation(self.original.build_validation_data_loader())

    def _for_evaluation(self, given: Any) -> Any:
        """A loader, or a dict of them."""
        adapt = partial(data.for_validation, is_sharded=isinstance(self, _ByBatch))
        if isinstance(given, Mapping):
            return {name: adapt(loader, self.context) for name, loader in given.items()}
        return adapt(given, self.context)

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        context = self.context
        with context.profiler or nullcontext():
            metrics = self.original.train_batch(
                batch=batch, epoch_idx=epoch_idx, batch_idx=batch_idx
            )
            if context.profiler:
                context.profiler.step()
        if scaler := context.state.amp_scaler:
            scaler.update()
        return metrics

    def evaluation_reducer(self) -> Reducer | Mapping[str, Reducer]:
        return self.original.evaluation_reducer()

    def get_batch_length(self, batch: Any) -> int:
        return self.original.get_batch_length(batch)

    def state_dict(self) -> dict[str, Any]:
        return checkpoints.memo(type(self.original), self.context.state.translation)


class _ByBatch(_Adapted):
    """For a trial that defines `evaluate_batch`."""

    def evaluate_batch(self, batch: Any, batch_idx: int) -> Mapping[str, Any]:
        evaluate: Any = self.original.evaluate_batch
        parameters = inspect.signature(evaluate).parameters
        if "batch_idx" in parameters:
            return evaluate(batch=batch, batch_idx=batch_idx)
        return evaluate(batch=batch)


class _AllAtOnce(_Adapted):
    """For a trial that defines `evaluate_full_dataset`."""

    def evaluate_full_dataset(self, data_loader: Any) -> Mapping[str, Any]:
        return self.original.evaluate_full_dataset(data_loader=data_loader)
