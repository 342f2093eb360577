"""What a trial asks of the harness."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

import optimizer_registry
from harness.errors import HarnessError, UsageError
from harness.job import Job
from harness.optim.agreement import Vote
from harness.optim.engine import Engine
from harness.optim.scaler import LossScaler
from harness.optim.stepper import Stepper
from harness.optim.wrapper import WrappedOptimizer
from harness.training.compiling import compile_in_place
from harness.training.data.batches import to_device
from harness.training.distributed import DistributedContext
from harness.training.reducers import MetricReducer, Reducers
from harness.training.schedulers import LRScheduler
from optimizer_registry.errors import nearest

Model = TypeVar("Model", bound=nn.Module)
T = TypeVar("T")


@dataclass
class Position:
    """The batch that is being trained, or between batches the one that was."""

    batch: int = 0
    epoch: int = 0
    starts_epoch: bool = True
    ends_epoch: bool = False
    initial_batch: int = 0


class TrialContext:
    """Given to the trial's constructor, which wraps its models and optimizers with it."""

    def __init__(self, job: Job, engine: Engine) -> None:
        self._job, self._config, self._engine = job, job.config, engine
        self._position = Position()
        self._reducers = Reducers(engine.sync.collectives)
        self._schedulers: list[tuple[LRScheduler, Stepper]] = []
        self._moves_batches = True
        self._logs_to_tensorboard = True
        self._stop_requested = False
        self.device: torch.device = engine.sync.collectives.device
        self.distributed = DistributedContext(engine.sync)
        self.models: list[nn.Module] = engine.models
        self.optimizers: list[Any] = []

    def wrap_model(self, model: Model) -> Model:
        """Move it to this rank's device and include it in checkpoints. Returns the same object."""
        if not any(model is known for known in self.models):
            self.models.append(model.to(self.device))
            settings = self._config.optimizations
            if settings.compile:
                bucket_bytes = settings.tensor_fusion_threshold * 2**20
                compile_in_place(model, bucket_bytes if self.distributed.size > 1 else math.inf)
        return model

    def build_optimizer(self, name: str, module_or_parameters: Any) -> Any:
        """Build `optimizers.<name>` of the experiment file, and wrap it."""
        specs = self._config.optimizers
        if name not in specs:
            raise UsageError(f"the experiment file has no optimizers.{name}{_hint(name, specs)}")
        if any(stepper.name == name for stepper in self._engine.steppers):
            raise HarnessError(f"optimizers.{name} is built twice. Give each optimizer an entry.")
        ranks = self.distributed
        is_sharded = self._config.optimizations.shard_optimizer and ranks.size > 1
        with naming_recipe_errors(name):
            setup = optimizer_registry.build_setup(
                specs[name],
                module_or_parameters,
                shard=(ranks.rank, ranks.size) if is_sharded else None,
            )
        stepper = self._engine.add_optimizer(name, setup.optimizer, specs[name], setup)
        stepper.update.is_sharded = is_sharded
        return self._wrap(stepper)

    def wrap_optimizer(self, optimizer: T, *, aggregation_frequency: int | None = None) -> T:
        """Wrap anything with a `step()`, and use the result in its place.

        `aggregation_frequency` overrides the experiment file's for this optimizer.
        """
        for wrapped in self.optimizers:
            if optimizer is wrapped or optimizer is wrapped._stepper.optimizer:
                return wrapped
        if self._config.optimizations.shard_optimizer:
            raise UsageError(
                "optimizations.shard_optimizer: an optimizer that is already built cannot be "
                "sharded. Describe it under `optimizers:` and use `context.build_optimizer`."
            )
        if aggregation_frequency is not None and aggregation_frequency < 1:
            raise ValueError(f"aggregation_frequency must be positive, not {aggregation_frequency}")
        name = f"optimizer_{len(self.optimizers)}"
        stepper = self._engine.add_optimizer(name, optimizer, frequency=aggregation_frequency)
        return cast(T, self._wrap(stepper))

    def wrap_lr_scheduler(
        self, lr_scheduler: T, step_mode: LRScheduler.StepMode, frequency: int = 1
    ) -> T:
        """Have the harness step and checkpoint it. Returns the same object."""
        wrapped = LRScheduler(lr_scheduler, step_mode, frequency)
        is_plateau = isinstance(lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        if is_plateau and step_mode is not LRScheduler.StepMode.MANUAL_STEP:
            raise HarnessError(
                "ReduceLROnPlateau needs a metric: use MANUAL_STEP and step it in a callback's "
                "`on_validation_end`, or use a plateau `schedule:` in the experiment file."
            )
        self._schedulers.append((wrapped, self._stepper_under(lr_scheduler)))
        return lr_scheduler

    def wrap_scaler(self, scaler: T) -> T:
        """Returns a stand-in for a `GradScaler` that is right under accumulation."""
        original = cast(torch.amp.GradScaler, scaler)
        return cast(T, self._engine.add_scaler(original)) if original.is_enabled() else scaler

    def wrap_reducer(
        self,
        reducer: MetricReducer | Callable[[list[Any]], Any],
        name: str | None = None,
        for_training: bool = True,
        for_validation: bool = True,
    ) -> Any:
        """Add a metric. A function gets all that was passed to the result's `update`."""
        return self._reducers.add(reducer, name, for_training, for_validation)

    def backward(
        self,
        loss: Tensor | Sequence[Tensor],
        gradient: Tensor | None = None,
        retain_graph: bool = False,
        create_graph: bool = False,
        *,
        weight: float | Tensor | None = None,
    ) -> None:
        """As `loss.backward()`.

        `weight` is how many items, such as tokens, the loss is a mean over on this rank. Several
        losses are several tasks, which an optimizer's `combine` keeps apart.
        """
        weight = None if weight is None else float(weight)
        if weight is not None and not 0 <= weight < math.inf:
            raise ValueError(f"weight must be a count of items, not {weight}")
        if isinstance(loss, Tensor):
            self._engine.backward(
                loss,
                weight,
                gradient=gradient,
                retain_graph=retain_graph or create_graph,
                create_graph=create_graph,
            )
        elif not isinstance(loss, Sequence) or not loss or gradient is not None or create_graph:
            raise ValueError(
                "backward takes a tensor; or a list of losses, without `gradient` or `create_graph`"
            )
        else:
            self._engine.backward_tasks(loss, weight, retain_graph)

    def step_optimizer(
        self,
        optimizer: Any,
        clip_grads: Callable[[list[Tensor]], Any] | None = None,
        auto_zero_grads: bool = True,
        scaler: Any = None,
        *,
        closure: Callable[[], Any] | None = None,
    ) -> Any:
        """`step()`, then `zero_grad()`. `clip_grads` is called once per real step."""
        if not isinstance(optimizer, WrappedOptimizer):
            raise HarnessError(
                "`step_optimizer` needs what `wrap_optimizer` or `build_optimizer` returned, but "
                f"was given a bare {type(optimizer).__name__}."
            )
        if isinstance(scaler, LossScaler):
            scaler.ensure_unscaled(optimizer)
        elif scaler is not None and scaler.is_enabled():
            raise HarnessError("pass `step_optimizer` the scaler that `wrap_scaler` returned.")
        optimizer._opt_called = True  # or schedulers warn that they were stepped first
        result = optimizer._stepper.step(closure, clip_grads, {})
        if auto_zero_grads:
            optimizer.zero_grad()
        return result

    def to_device(self, data: Any) -> Any:
        """Move tensors in any nesting, as is done for every batch."""
        return to_device(data, self.device)

    def get_hparam(self, name: str) -> Any:
        values = self._config.hyperparameters
        if name not in values:
            raise ValueError(f"the experiment has no hyperparameters.{name}{_hint(name, values)}")
        return values[name]

    def get_hparams(self) -> dict[str, Any]:
        return self._config.hyperparameters

    def get_data_config(self) -> dict[str, Any]:
        return self._config.data

    def get_experiment_config(self) -> dict[str, Any]:
        return self._config.model_dump(mode="json")

    def get_global_batch_size(self) -> int:
        return self.get_hparam("global_batch_size")

    def get_per_slot_batch_size(self) -> int:
        """This rank's share of the global batch. Shares may differ by one."""
        share, rest = divmod(self.get_global_batch_size(), self.distributed.size)
        return share + (self.distributed.rank < rest)

    def get_trial_seed(self) -> int:
        return self._job.seed

    def get_trial_id(self) -> int:
        return self._job.trial_id

    def get_run_folder(self) -> Path:
        """Where the trial may keep files of its own, from rank 0."""
        return self._job.folder

    def get_initial_batch(self) -> int:
        """The batches that were trained before this process started."""
        return self._position.initial_batch

    def current_train_batch(self) -> int:
        return self._position.batch

    def current_train_epoch(self) -> int:
        return self._position.epoch

    def is_epoch_start(self) -> bool:
        return self._position.starts_epoch

    def is_epoch_end(self) -> bool:
        return self._position.ends_epoch

    def set_stop_requested(self, stop_requested: bool) -> None:
        """Any rank may ask. All then checkpoint and stop, by the next report at the latest."""
        self._stop_requested = stop_requested
        if stop_requested:
            self._engine.sync.agreement.vote(Vote.STOP)

    def get_stop_requested(self) -> bool:
        return self._stop_requested

    def _wrap(self, stepper: Stepper) -> WrappedOptimizer:
        self.optimizers.append(wrapped := WrappedOptimizer(stepper))
        return wrapped

    def _stepper_under(self, scheduler: Any) -> Stepper:
        optimizer, steppers = getattr(scheduler, "optimizer", None), self._engine.steppers
        if isinstance(optimizer, WrappedOptimizer):
            return optimizer._stepper
        if optimizer is None and len(steppers) == 1:
            return steppers[0]
        if optimizer is not None:
            own = set(map(id, optimizer_registry.family_of(optimizer).parameters()))
            for stepper in steppers:
                if own.intersection(map(id, stepper.live_parameters())):
                    return stepper
        raise HarnessError("wrap the scheduler's optimizer before calling `wrap_lr_scheduler`.")


@contextmanager
def naming_recipe_errors(optimizer: str) -> Iterator[None]:
    try:
        yield
    except optimizer_registry.RecipeError as error:
        key = ".".join(map(str, ("optimizers", optimizer, *error.path)))
        raise UsageError(f"{key}: {error.message}") from None


def _hint(name: str, known: Any) -> str:
    match = nearest(name, list(known))
    return f"; did you mean {match!r}?" if match else f"; it has {', '.join(known) or 'none'}."
