"""What a trial asks of the harness."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

import optimizer_registry
from harness.collectives.agreement import Request
from harness.config import Length, Problem
from harness.errors import HarnessError, UsageError
from harness.optim import AccumulationSchedule, LossScaler, ManagedOptimizer
from harness.training.compiling import compile_in_place
from harness.training.data.batches import to_device
from harness.training.data.lengths import foresee
from harness.training.data.loader import PerSlot, set_batch_sizes
from harness.training.distributed import Ranks
from harness.training.reducers import MetricReducer
from harness.training.run_state import RunState
from harness.training.schedulers import LRScheduler, WrappedScheduler
from optimizer_registry.errors import nearest

Model = TypeVar("Model", bound=nn.Module)
T = TypeVar("T")

SHARDED_MODEL = (
    "the model's parameters are sharded, by `fully_shard` (FSDP) or as DTensors, which is not "
    "supported: every rank holds the whole model. Remove that call. To save memory, set "
    "`optimizations.shard_optimizer: true`."
)


class TrialContext:
    """Given to the trial's constructor, which wraps its models and optimizers with it."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self.device: torch.device = run.collectives.device
        self.distributed = Ranks(run)
        self.models: list[nn.Module] = run.engine.models
        self.optimizers: list[Any] = run.engine.wrapped_optimizers
        self._counted_under: int | dict[int, int] | None = None
        """The aggregation frequency that `count_steps` assumed before there was an optimizer."""
        set_batch_sizes({})
        if whole := run.config.hyperparameters.get("global_batch_size"):
            self._share_out(whole)

    def wrap_model(self, model: Model) -> Model:
        """Move it to this rank's device and include it in checkpoints. Returns the same object."""
        if any(type(parameter).__name__ == "DTensor" for parameter in model.parameters()):
            raise UsageError(SHARDED_MODEL)
        if not any(model is known for known in self.models):
            self._run.engine.add_model(model.to(self.device))
            settings = self._run.config.optimizations
            if settings.compile:
                bucket_bytes = settings.tensor_fusion_threshold * 2**20
                compile_in_place(model, bucket_bytes if self.distributed.size > 1 else math.inf)
        return model

    def build_optimizer(self, name: str, module_or_parameters: Any) -> Any:
        """Build `optimizers.<name>` of the experiment file, and wrap it."""
        specs = self._run.config.optimizers
        if name not in specs:
            raise UsageError(f"the experiment file has no optimizers.{name}{_hint(name, specs)}")
        if any(built.name == name for built in self._run.engine.optimizers):
            raise HarnessError(f"optimizers.{name} is built twice. Give each optimizer an entry.")
        ranks = self.distributed
        is_sharded = self._run.config.optimizations.shard_optimizer and ranks.size > 1
        with naming_recipe_errors(name):
            setup = optimizer_registry.build_setup(
                specs[name],
                module_or_parameters,
                shard=(ranks.rank, ranks.size) if is_sharded else None,
            )
        engine = self._run.engine
        wrapped = engine.add_optimizer(name, setup.optimizer, spec=specs[name], setup=setup)
        self._run.on_late_optimizer(engine.optimizers[-1])
        return wrapped

    def wrap_optimizer(self, optimizer: T, *, aggregation_frequency: int | None = None) -> T:
        """Wrap anything with a `step()`, and use the result in its place.

        `aggregation_frequency` overrides the experiment file's for this optimizer.
        """
        return self._wrap_optimizer(optimizer, aggregation_frequency)

    def wrap_lr_scheduler(
        self, lr_scheduler: T, step_mode: LRScheduler.StepMode, frequency: int = 1
    ) -> T:
        """Have the harness step and checkpoint it. Returns the same object."""
        is_plateau = isinstance(lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        if is_plateau and step_mode is not LRScheduler.StepMode.MANUAL_STEP:
            raise HarnessError(
                "ReduceLROnPlateau needs a metric: use MANUAL_STEP and step it in a callback's "
                "`on_validation_end`, or use a plateau `schedule:` in the experiment file."
            )
        optimizer = self._optimizer_under(lr_scheduler)
        self._run.schedulers.append(
            WrappedScheduler(lr_scheduler, step_mode, frequency, optimizer, self._run.progress)
        )
        return lr_scheduler

    def wrap_scaler(self, scaler: T) -> T:
        """Returns a stand-in for a `GradScaler` that is right under accumulation."""
        original = cast(torch.amp.GradScaler, scaler)
        return cast(T, self._run.engine.add_scaler(original)) if original.is_enabled() else scaler

    def wrap_reducer(
        self,
        reducer: MetricReducer | Callable[[list[Any]], Any],
        name: str | None = None,
        for_training: bool = True,
        for_validation: bool = True,
    ) -> Any:
        """Add a metric. A function gets all that was passed to the result's `update`.

        A `Metric` or `MetricCollection` of torchmetrics is moved to the device and returned. Only
        update it: the harness resets, synchronises, computes and checkpoints it.
        """
        return self._run.reducers.add(reducer, name, for_training, for_validation)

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
            self._run.engine.backward(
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
            self._run.engine.backward_tasks(loss, weight, retain_graph)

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
        if isinstance(scaler, LossScaler):
            scaler.ensure_unscaled(optimizer)
        elif scaler is not None and scaler.is_enabled():
            raise HarnessError("pass `step_optimizer` the scaler that `wrap_scaler` returned.")
        result = self._run.engine.step(optimizer, closure, clip_grads)
        if auto_zero_grads:
            optimizer.zero_grad()
        return result

    def log_image(self, name: str, image: Any) -> None:
        """Keep a tensor, an array, a PIL image or a matplotlib figure. A batch becomes a grid.

        Any rank may call this. A name keeps one image at each step: the first in the data's order.
        """
        self._run.media.add_image(name, image)

    def log_text(self, name: str, text: str) -> None:
        """Keep a text, by the rules of `log_image`."""
        self._run.media.add_text(name, text)

    def to_device(self, data: Any) -> Any:
        """Move tensors in any nesting, as is done for every batch."""
        return to_device(data, self.device)

    def disable_auto_to_device(self) -> None:
        """Take batches as the loader gives them: nothing is moved, and NumPy arrays stay arrays."""
        self._run.moves_batches = False

    def get_hparam(self, name: str) -> Any:
        values = self.get_hparams()
        if name not in values:
            raise ValueError(f"the experiment has no hyperparameters.{name}{_hint(name, values)}")
        return values[name]

    def get_hparams(self) -> dict[str, Any]:
        return self._run.config.hyperparameters

    def get_data_config(self) -> dict[str, Any]:
        return self._run.config.data

    def get_experiment_config(self) -> dict[str, Any]:
        return self._run.config.model_dump(mode="json")

    def get_global_batch_size(self) -> int:
        return self.get_hparam("global_batch_size")

    def get_per_slot_batch_size(self) -> int:
        """This rank's share of the global batch. Shares may differ by one."""
        share = self._share_out(self.get_global_batch_size())
        return PerSlot(share) if self._run.config.optimizations.has_fixed_pieces else share

    def count_steps(self, loader: Any, optimizer: Any = None) -> int:
        """The real optimizer steps of the whole run, if it trains on `loader`.

        Name the `optimizer` if they accumulate differently. All ranks call this for a `sharded`
        loader.
        """
        return self._count_steps(loader, optimizer, self._run.config.searcher.max_length)

    def _count_steps(self, loader: Any, optimizer: Any, length: Length) -> int:
        run, frequency = self._run, self._frequency_of(optimizer)
        extent = foresee(loader, run.collectives)
        whole = self.get_hparams().get("global_batch_size")
        batches = extent.batches_in(length.unit, length.value, whole)
        by_epoch = isinstance(frequency, dict) and len(frequency) > 1
        if batches is None or (by_epoch and extent.batches_per_epoch is None):
            remedy = "give searcher.max_length in batches or records"
            raise HarnessError(
                "`count_steps` cannot know the batches of an epoch: the data has no length, or is "
                "a stream that several workers split. Give it a `__len__` and at most one worker, "
                f"or {remedy}{' and one aggregation_frequency for all epochs' if by_epoch else ''}."
            )
        if extent.batches_per_epoch and (by_epoch or length.unit == "epochs"):
            run.foreseen_lengths.add(extent.batches_per_epoch)
        return AccumulationSchedule(frequency).windows_in(batches, extent.batches_per_epoch)

    def get_trial_seed(self) -> int:
        return self._run.job.seed

    def get_trial_id(self) -> int:
        return self._run.job.trial_id

    def get_run_folder(self) -> Path:
        """Where the trial may keep files of its own, from rank 0."""
        return self._run.job.folder

    def get_initial_batch(self) -> int:
        """The batches that were trained before this process started."""
        return self._run.initial_batch

    def current_train_batch(self) -> int:
        return self._run.progress.position.batch

    def current_train_epoch(self) -> int:
        return self._run.progress.position.epoch

    def current_data_set(self) -> str | None:
        """The name of the validation or test set that is being evaluated, if it has one."""
        return self._run.data_set

    def is_epoch_start(self) -> bool:
        return self._run.progress.position.starts_epoch

    def is_epoch_end(self) -> bool:
        return self._run.progress.position.ends_epoch

    def set_stop_requested(self, stop_requested: bool) -> None:
        """Any rank may ask, or withdraw its request. All stop, by the next report at the latest."""
        self._run.stop_requested = stop_requested
        if stop_requested:
            self._run.agreement.vote(Request.STOP)

    def get_stop_requested(self) -> bool:
        return self._run.stop_requested

    def _share_out(self, whole: int) -> int:
        """This rank's share, which loaders will know for one."""
        share, rest = divmod(whole, self.distributed.size)
        share += self.distributed.rank < rest
        set_batch_sizes({share: whole})
        return share

    @property
    def _aggregation_frequency(self) -> int | dict[int, int]:
        return self._run.config.optimizations.aggregation_frequency

    def _frequency_of(self, optimizer: Any) -> int | dict[int, int]:
        """Without an optimizer, the one that all share, the experiment file's included."""
        known, default = self._run.engine.optimizers, self._aggregation_frequency
        if optimizer is not None:
            if not (wrapped := self._wrapped(optimizer)):
                raise HarnessError("wrap the optimizer before giving it to `count_steps`.")
            return known[self.optimizers.index(wrapped)].accumulation.frequency
        specs = self._run.config.optimizers
        found = {name: spec.aggregation_frequency or default for name, spec in specs.items()}
        found |= {each.name: each.accumulation.frequency for each in known}
        first, *others = found.values() or [default]
        if any(other != first for other in others):
            raise HarnessError(
                f"the optimizers have different aggregation frequencies, {found}, and so take "
                "different numbers of steps. Name one: `count_steps(loader, optimizer)`."
            )
        if not known:
            self._counted_under = first
        return first

    def _wrap_optimizer(
        self, optimizer: Any, frequency: int | None, averages: bool | None = None
    ) -> Any:
        if wrapped := self._wrapped(optimizer):
            return wrapped
        if self._run.config.optimizations.shard_optimizer:
            raise UsageError(
                "optimizations.shard_optimizer: an optimizer that is already built cannot be "
                "sharded. Describe it under `optimizers:` and use `context.build_optimizer`."
            )
        if frequency is not None and frequency < 1:
            raise ValueError(f"aggregation_frequency must be positive, not {frequency}")
        if frequency and self._counted_under not in (None, frequency) and not self.optimizers:
            raise HarnessError(
                f"`count_steps` was called before this optimizer's aggregation_frequency of "
                f"{frequency} was known. Call it after `wrap_optimizer`."
            )
        name, engine = f"optimizer_{len(self.optimizers)}", self._run.engine
        return engine.add_optimizer(name, optimizer, frequency=frequency, averages=averages)

    def _wrapped(self, optimizer: Any) -> Any:
        """Its wrapper, if it has one or is one."""
        for wrapped, managed in zip(self.optimizers, self._run.engine.optimizers, strict=True):
            if optimizer is wrapped or optimizer is managed.optimizer:
                return wrapped
        return None

    def _optimizer_under(self, scheduler: Any) -> ManagedOptimizer:
        optimizer, known = getattr(scheduler, "optimizer", None), self._run.engine.optimizers
        if wrapped := self._wrapped(optimizer):
            return known[self.optimizers.index(wrapped)]
        if optimizer is None and len(known) == 1:
            return known[0]
        if optimizer is not None:
            own = set(map(id, optimizer_registry.family_of(optimizer).parameters()))
            for managed in known:
                if own.intersection(map(id, managed.live_parameters())):
                    return managed
        raise HarnessError("wrap the scheduler's optimizer before calling `wrap_lr_scheduler`.")


@contextmanager
def naming_recipe_errors(optimizer: str) -> Iterator[None]:
    try:
        yield
    except optimizer_registry.RecipeError as error:
        raise Problem(("optimizers", optimizer, *error.path), error.message) from None


def _hint(name: str, known: Any) -> str:
    match = nearest(name, list(known))
    return f"; did you mean {match!r}?" if match else f"; it has {', '.join(known) or 'none'}."
