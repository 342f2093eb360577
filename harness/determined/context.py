"""`PyTorchTrialContext`: our context, and what Determined's has besides."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from sys import maxsize
from typing import Any, TypeVar

import torch
from torch import Tensor

from harness.determined import amp, tensorboard
from harness.determined.errors import Unsupported
from harness.determined.origin import Origin
from harness.determined.project import Project
from harness.errors import HarnessError
from harness.training import distributed
from harness.training.context import Model, TrialContext
from harness.training.metrics import plain
from harness.training.schedulers import LRScheduler

T = TypeVar("T")


class DistributedContext(distributed.DistributedContext):
    """The `_local` collectives concern one machine, but the ranks of all must call them."""

    def allgather_local(self, stuff: T) -> list[T]:
        found = self.allgather((self.cross_rank, stuff))
        return [each for machine, each in found if machine == self.cross_rank]

    def gather_local(self, stuff: T) -> list[T] | None:
        found = self.allgather_local(stuff)
        return None if self.local_rank else found

    def broadcast_local(self, stuff: Any = None) -> Any:
        return self.allgather_local(None if self.local_rank else stuff)[0]


class PyTorchTrialContext(TrialContext):
    distributed: DistributedContext

    def __init__(self, context: TrialContext, project: Project) -> None:
        self.__dict__ = context.__dict__  # One state under two classes: the loop holds the other.
        self.distributed = DistributedContext(self._engine.sync)
        self.experimental = Experimental(self)
        self.profiler: torch.profiler.profile | None = None
        self._project, self._origin = project, Origin()
        self._notify = self._engine.sync.notify
        self._exp_conf: dict[str, Any] | None = None
        self._aggregation_frequency = self._config.optimizations.aggregation_frequency
        self._averages = self._config.optimizations.average_aggregated_gradients
        self._epoch_len = maxsize
        self._scaler: Any = None
        self._uses_amp = self._takes_loaders_as_given = self._gave_initial_batch = False

    @property
    def lr_schedulers(self) -> list[LRScheduler]:
        return [scheduler for scheduler, _ in self._schedulers]

    def wrap_model(self, model: Model) -> Model:
        model = super().wrap_model(model)
        return self.autocast_forward_pass(model) if self._uses_amp else model

    def wrap_optimizer(
        self,
        optimizer: T,
        backward_passes_per_step: int = 1,
        fp16_compression: bool | None = None,
        average_aggregated_gradients: bool | None = None,
        *,
        aggregation_frequency: int | None = None,
    ) -> T:
        """`backward_passes_per_step` is not needed: nothing here counts backward passes."""
        if aggregation_frequency is None and isinstance(self._aggregation_frequency, int):
            aggregation_frequency = self._aggregation_frequency
        wrapped: Any = super().wrap_optimizer(
            optimizer, aggregation_frequency=aggregation_frequency
        )
        averages = average_aggregated_gradients
        wrapped._stepper.averages = self._averages if averages is None else averages
        compresses = self._config.optimizations.gradient_compression
        if fp16_compression not in (None, compresses) and self.distributed.size > 1:
            self._notify(
                f"fp16_compression={fp16_compression} has no effect: "
                "optimizations.gradient_compression decides that for all optimizers."
            )
        return wrapped

    def wrap_scaler(self, scaler: T) -> T:
        self._scaler = super().wrap_scaler(scaler)
        return self._scaler

    def autocast_forward_pass(self, to_wrap: Model) -> Model:
        return amp.autocasting(to_wrap, self.device)

    def configure_apex_amp(
        self, models: Any, optimizers: Any, enabled: bool = True, *args: Any, **options: Any
    ) -> tuple[Any, Any]:
        if enabled:
            raise Unsupported("Apex (`configure_apex_amp`)", "set optimizations.precision instead")
        return models, optimizers

    def backward(self, loss: Tensor | Sequence[Tensor], *args: Any, **options: Any) -> None:
        super().backward(self._scaler.scale(loss) if self._uses_amp else loss, *args, **options)

    def step_optimizer(
        self,
        optimizer: Any,
        clip_grads: Callable[[list[Tensor]], Any] | None = None,
        auto_zero_grads: bool = True,
        scaler: Any = None,
        **options: Any,
    ) -> Any:
        # On one slot Determined returns the optimizer itself, so trials may have kept that.
        own = (each for each in self.optimizers if each._stepper.optimizer is optimizer)
        scaler = self._scaler if scaler is None and self._uses_amp else scaler
        return super().step_optimizer(
            next(own, optimizer), clip_grads, auto_zero_grads, scaler, **options
        )

    def reset_reducers(self) -> None:
        self._reducers.reset()

    def reduce_metrics(self, for_training: bool) -> dict[str, Any]:
        return {name: plain(value) for name, value in self._reducers.reduce(for_training).items()}

    def get_experiment_config(self) -> dict[str, Any]:
        if self._exp_conf is not None:
            return self._exp_conf
        config = self._job.config.model_dump(mode="json")
        config.update(bind_mounts=[], debug=False, records_per_epoch=0)
        for key, value in self._project.ignored.items():
            section, _, name = key.rpartition(".")
            (config[section] if section else config)[name] = value
        return config

    def get_experiment_id(self) -> int:
        return 1

    def get_initial_batch(self) -> int:
        self._gave_initial_batch = True
        return self._origin.batches

    def set_stop_requested(self, stop_requested: bool) -> None:
        if not isinstance(stop_requested, bool):
            raise TypeError(f"stop_requested must be True or False, not {stop_requested!r}")
        super().set_stop_requested(stop_requested)

    def get_tensorboard_path(self) -> Path:
        rank = self.distributed.rank
        path = self.get_run_folder() / "tensorboard" / (f"rank-{rank}" if rank else "trial")
        path.mkdir(parents=True, exist_ok=True)
        return path

    def get_tensorboard_writer(self) -> Any:
        return self._writer

    def get_enable_tensorboard_logging(self) -> bool:
        return self._logs_to_tensorboard

    def set_enable_tensorboard_logging(self, enable_tensorboard_logging: bool) -> None:
        self._logs_to_tensorboard = enable_tensorboard_logging

    def set_profiler(self, *args: Any, **options: Any) -> None:
        """Takes the arguments of `torch.profiler.profile`."""
        handler = torch.profiler.tensorboard_trace_handler(str(self.get_tensorboard_path()))
        self.profiler = torch.profiler.profile(*args, **{"on_trace_ready": handler} | options)

    def close(self) -> None:
        if writer := vars(self).pop("_writer", None):
            writer.close()

    @cached_property
    def _writer(self) -> Any:
        return tensorboard.summary_writer(self.get_tensorboard_path())

    def _use_hparams(self, hparams: dict[str, Any]) -> None:
        """A script's own, which may be any objects, and so are not validated."""
        self._config = self._config.model_copy(update={"hyperparameters": hparams})


class Experimental:
    def __init__(self, context: PyTorchTrialContext) -> None:
        self._context = context

    def use_amp(self) -> None:
        """Run wrapped models in float16, and scale the loss, with no change to `train_batch`."""
        context = self._context
        if context.models:
            raise HarnessError("call `experimental.use_amp()` before `wrap_model`.")
        context.wrap_scaler(torch.amp.GradScaler(context.device.type))
        context._uses_amp = True

    def disable_dataset_reproducibility_checks(self) -> None:
        """Use plain torch loaders as they are: each rank's batches are the trial's business."""
        self._context._takes_loaders_as_given = True

    def disable_auto_to_device(self) -> None:
        self._context._moves_batches = False
