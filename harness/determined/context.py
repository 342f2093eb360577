"""`PyTorchTrialContext`: our context, and what Determined's has besides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from sys import maxsize
from typing import Any, TypeVar

import torch
from torch import Tensor

from harness.determined import amp
from harness.determined.errors import Unsupported
from harness.determined.local_collectives import LocalCollectives
from harness.determined.origin import Origin
from harness.determined.translation import Translation
from harness.errors import HarnessError
from harness.torch_internals.metric_states import is_torchmetrics
from harness.training.context import Model, TrialContext
from harness.training.data.feed import AsGiven
from harness.training.data.loader import DataLoader, DealingLoader, from_torch
from harness.training.distributed import Ranks
from harness.training.metrics import plain
from harness.training.reducers import FunctionReducer, MetricReducer
from harness.training.run_state import RunState
from harness.training.schedulers import LRScheduler

T = TypeVar("T")


@dataclass
class DeterminedState:
    """What the context knows beyond the run's state. It shares this with the trial's adapters."""

    run: RunState
    translation: Translation
    origin: Origin = field(default_factory=Origin)
    hparams: dict[str, Any] | None = None
    """A script's own, which may be any objects, and so are not validated."""
    exp_conf: dict[str, Any] | None = None
    script_frequency: int | None = None
    """That of `pytorch.init`. A script's accumulation ignores the experiment file."""
    batches_per_epoch: int | None = None
    amp_scaler: Any = None
    """Set by `experimental.use_amp`."""
    takes_loaders_as_given: bool = False
    gave_initial_batch: bool = False


class DeterminedRanks(Ranks, LocalCollectives):
    """`context.distributed`."""


class SimpleReducer(MetricReducer):
    """What `wrap_reducer` makes of a function. As in Determined, that is called with no values too.

    If it then fails, it was meant for the other phase, and gives no metric.
    """

    def __init__(self, function: Callable[[list[Any]], Any], name: str | None) -> None:
        self._function, self._name = function, name
        self._values: list[Any] = []

    def update(self, value: Any) -> None:
        self._values.append(value)

    def reset(self) -> None:
        self._values = []

    def per_slot_reduce(self) -> list[Any]:
        return self._values

    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        try:
            result = FunctionReducer(self._function).cross_slot_reduce(per_slot_metrics)
        except Exception:
            if any(per_slot_metrics):
                raise
            return {}
        if self._name is not None and isinstance(result, Mapping):
            raise HarnessError(
                f"the reducer named {self._name!r} must return one value, not a dict."
            )
        return result if self._name is None else {self._name: result}


class PyTorchTrialContext(TrialContext):
    """Given to a `PyTorchTrial`. `state` is for the harness, and not for the trial."""

    distributed: DeterminedRanks

    def __init__(self, state: DeterminedState) -> None:
        super().__init__(state.run)
        self.state = state
        self.distributed = DeterminedRanks(state.run)
        self.experimental = Experimental(self)
        self.profiler: torch.profiler.profile | None = None

    @classmethod
    def beside(cls, native: TrialContext, translation: Translation) -> "PyTorchTrialContext":
        """Another view of the same run."""
        return cls(DeterminedState(native._run, translation))  # noqa: SLF001

    @property
    def lr_schedulers(self) -> list[LRScheduler]:
        return list(self._run.schedulers)

    # These two are private in Determined, but real projects read them.

    @property
    def _epoch_len(self) -> int:
        return self.state.batches_per_epoch or maxsize

    @property
    def _aggregation_frequency(self) -> int | dict[int, int]:
        return self.state.script_frequency or self._run.config.optimizations.aggregation_frequency

    def wrap_model(self, model: Model) -> Model:
        model = super().wrap_model(model)
        return self.autocast_forward_pass(model) if self.state.amp_scaler else model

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
        averages = average_aggregated_gradients
        if (frequency := self.state.script_frequency) is not None:
            aggregation_frequency = aggregation_frequency or frequency
            averages = averages is not False
        wrapped = self._wrap_optimizer(optimizer, aggregation_frequency, averages)
        compresses = self._run.config.optimizations.gradient_compression
        if fp16_compression not in (None, compresses) and self.distributed.size > 1:
            self._run.notify(
                f"fp16_compression={fp16_compression} has no effect: "
                "optimizations.gradient_compression decides that for all optimizers."
            )
        return wrapped

    def autocast_forward_pass(self, to_wrap: Model) -> Model:
        return amp.autocasting(to_wrap, self.device)

    def configure_apex_amp(
        self, models: Any, optimizers: Any, enabled: bool = True, *args: Any, **options: Any
    ) -> tuple[Any, Any]:
        if enabled:
            raise Unsupported("Apex (`configure_apex_amp`)", "set optimizations.precision instead")
        return models, optimizers

    def backward(self, loss: Tensor | Sequence[Tensor], *args: Any, **options: Any) -> None:
        scaler = self.state.amp_scaler
        super().backward(scaler.scale(loss) if scaler else loss, *args, **options)

    def step_optimizer(
        self,
        optimizer: Any,
        clip_grads: Callable[[list[Tensor]], Any] | None = None,
        auto_zero_grads: bool = True,
        scaler: Any = None,
        **options: Any,
    ) -> Any:
        # On one slot Determined returns the optimizer itself, so trials may have kept that.
        optimizer = self._wrapped(optimizer) or optimizer
        scaler = scaler or self.state.amp_scaler
        return super().step_optimizer(optimizer, clip_grads, auto_zero_grads, scaler, **options)

    def wrap_reducer(
        self,
        reducer: Any,
        name: str | None = None,
        for_training: bool = True,
        for_validation: bool = True,
    ) -> Any:
        if callable(reducer) and not (
            isinstance(reducer, MetricReducer) or is_torchmetrics(reducer)
        ):
            reducer, name = SimpleReducer(reducer, name), None
        return super().wrap_reducer(reducer, name, for_training, for_validation)

    def reset_reducers(self) -> None:
        self._run.reducers.reset()

    def reduce_metrics(self, for_training: bool) -> dict[str, Any]:
        return {
            name: plain(value) for name, value in self._run.reducers.reduce(for_training).items()
        }

    def get_hparams(self) -> dict[str, Any]:
        return super().get_hparams() if self.state.hparams is None else self.state.hparams

    def get_experiment_config(self) -> dict[str, Any]:
        if self.state.exp_conf is not None:
            return self.state.exp_conf
        config = self._run.config.model_dump(mode="json")
        config.update(bind_mounts=[], debug=False, records_per_epoch=0)
        searcher, length = config["searcher"], self._run.config.searcher.max_length
        if length.is_open:
            del searcher["max_length"]
        elif searcher["name"] == "adaptive_asha" or self.state.translation.time_metric:
            time_metric = self.state.translation.time_metric or length.unit
            searcher.update(time_metric=time_metric, max_time=length.value)
        for key, value in self.state.translation.ignored.items():
            section, _, name = key.rpartition(".")
            (config[section] if section else config)[name] = value
        return config

    def count_steps(self, loader: Any, optimizer: Any = None) -> int:
        if self.state.translation.length_from == "script":
            raise HarnessError(
                "`count_steps` cannot know the length that `fit` will be given. Set "
                "searcher.max_length in the experiment file."
            )
        if hasattr(loader, "get_data_loader"):
            loader = from_torch(loader, DealingLoader)
        elif self.state.takes_loaders_as_given and not isinstance(loader, DataLoader):
            loader = AsGiven(loader)
        return super().count_steps(loader, optimizer)

    def get_experiment_id(self) -> int:
        return 1

    def get_initial_batch(self) -> int:
        self.state.gave_initial_batch = True
        return self.state.origin.batches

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
        return self._run.logs_to_tensorboard

    def set_enable_tensorboard_logging(self, enable_tensorboard_logging: bool) -> None:
        self._run.logs_to_tensorboard = enable_tensorboard_logging

    def set_profiler(self, *args: Any, **options: Any) -> None:
        """Takes the arguments of `torch.profiler.profile`."""
        handler = torch.profiler.tensorboard_trace_handler(str(self.get_tensorboard_path()))
        self.profiler = torch.profiler.profile(*args, **{"on_trace_ready": handler} | options)

    def close(self) -> None:
        if writer := vars(self).pop("_writer", None):
            writer.close()

    @cached_property
    def _writer(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter  # Slow to import, and seldom needed.

        return SummaryWriter(str(self.get_tensorboard_path()))


class Experimental:
    """`context.experimental`."""

    def __init__(self, context: PyTorchTrialContext) -> None:
        self._context = context

    def use_amp(self) -> None:
        """Run wrapped models in float16, and scale the loss, with no change to `train_batch`."""
        context = self._context
        if context.models:
            raise HarnessError("call `experimental.use_amp()` before `wrap_model`.")
        context.state.amp_scaler = context.wrap_scaler(torch.amp.GradScaler(context.device.type))

    def disable_dataset_reproducibility_checks(self) -> None:
        """Use plain torch loaders as they are: each rank's batches are the trial's business."""
        self._context.state.takes_loaders_as_given = True

    def disable_auto_to_device(self) -> None:
        self._context.disable_auto_to_device()
