"""`pytorch.init` and `pytorch.Trainer`, for projects whose entrypoint is a script."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from harness import randomness
from harness.determined import cluster, workers
from harness.determined.context import PyTorchTrialContext
from harness.determined.core import DistributedContext
from harness.determined.standalone import standalone_trainer
from harness.determined.units import Batch, Epoch, Fit, TrainUnit
from harness.errors import HarnessError, UsageError


@contextmanager
def init(
    *,
    hparams: dict[str, Any] | None = None,
    exp_conf: dict[str, Any] | None = None,
    distributed: DistributedContext | None = None,
    aggregation_frequency: int = 1,
    enable_tensorboard_logging: bool = True,
) -> Iterator[PyTorchTrialContext]:
    """The trial's context. Under `harness run`, the file replaces `exp_conf` and `distributed`."""
    if workers.remote_master():
        raise UsageError(
            "pytorch.init() needs the harness to start its ranks. In the entrypoint, put "
            "`python3 -m determined.launch.torch_distributed` before the script that calls it."
        )
    with ExitStack() as stack:
        host = cluster.host or stack.enter_context(
            standalone_trainer(hparams, exp_conf, distributed)
        )
        context = host.context
        if host.is_managed:
            _warn_of_unread_keys(context, aggregation_frequency)
            randomness.seed_all(context.get_trial_seed())
        context.state.hparams, context.state.script_frequency = hparams, aggregation_frequency
        context.set_enable_tensorboard_logging(enable_tensorboard_logging)
        yield context


class Trainer:
    """Trains a trial that a script has built."""

    def __init__(self, trial: Any, context: PyTorchTrialContext) -> None:
        self._trial, self._context = trial, context

    def configure_profiler(self, *args: Any, **options: Any) -> None:
        self._context.state.run.notify(_NO_PROFILER.format("configure_profiler"))

    def fit(
        self,
        checkpoint_period: TrainUnit | None = None,
        validation_period: TrainUnit | None = None,
        max_length: TrainUnit | None = None,
        reporting_period: TrainUnit | None = None,
        checkpoint_policy: str | None = None,
        latest_checkpoint: str | os.PathLike[str] | None = None,
        step_zero_validation: bool = False,
        test_mode: bool = False,
        profiling_enabled: bool = False,
    ) -> None:
        """Train the trial. What is not given here is taken from the experiment file, if any."""
        fit = Fit(
            checkpoint_period,
            validation_period,
            max_length,
            reporting_period,
            checkpoint_policy,
            os.fspath(latest_checkpoint) if latest_checkpoint else None,
            step_zero_validation,
            test_mode,
        )
        _check(fit)
        if cluster.host is None or cluster.host.context is not self._context:
            raise HarnessError("call `fit` inside the `with pytorch.init()` that made its context.")
        if profiling_enabled:
            self._context.state.run.notify(_NO_PROFILER.format("profiling_enabled"))
        cluster.host.fit(self._trial, fit)


_NO_PROFILER = "`{}` has no effect: use `harness run --profile`, or `context.set_profiler`."


def _check(fit: Fit) -> None:
    for name in ("checkpoint_period", "validation_period", "max_length", "reporting_period"):
        if not isinstance(value := getattr(fit, name), Batch | Epoch | None):
            raise HarnessError(f"fit: {name} must be a `pytorch.Batch` or `Epoch`, not {value!r}.")
    if fit.max_length and not (fit.length and min(fit.length.values()) > 0):
        raise HarnessError(f"fit: max_length must hold a positive integer, not {fit.max_length}.")
    if (policy := fit.checkpoint_policy) not in (None, "best", "all", "none"):
        raise HarnessError(f"fit: checkpoint_policy must be best, all or none, not {policy!r}.")


def _warn_of_unread_keys(context: PyTorchTrialContext, frequency: int) -> None:
    settings, notify = context.state.run.config.optimizations, context.state.run.notify
    if settings.aggregation_frequency not in (1, frequency):
        notify(
            f"optimizations.aggregation_frequency is not read: as in Determined, a script's is "
            f"that of `pytorch.init(aggregation_frequency=)`, which is {frequency}."
        )
    if not settings.average_aggregated_gradients:
        notify(
            "optimizations.average_aggregated_gradients is not read: as in Determined, a script "
            "passes that to `wrap_optimizer`."
        )
