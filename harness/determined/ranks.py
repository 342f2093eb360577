"""What a rank does for a project: make its trial's class, or run its script."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import Any, NoReturn

from harness import randomness
from harness.collectives import Collectives
from harness.determined import cluster, entrypoint
from harness.determined.adapter import adapt
from harness.determined.cluster import Host
from harness.determined.context import PyTorchTrialContext
from harness.determined.errors import own_loop_error
from harness.determined.launching import (
    as_under_torchrun,
    keeping_horovod,
    relaying_signals,
    run_once,
)
from harness.determined.master import Master
from harness.determined.origin import Origin
from harness.determined.training import Training, length_of
from harness.determined.translation import Translation
from harness.determined.units import Fit
from harness.errors import HarnessError
from harness.job import Job, Observer, Outcome
from harness.project import enter_project, import_object
from harness.training.context import TrialContext
from harness.training.run_state import RunState
from harness.training.trial import Trial


def train(
    translation: Translation, job: Job, collectives: Collectives, observer: Observer
) -> Outcome:
    with enter_project(job.project):
        training = Training(translation, RunState(job, collectives, observer))
        master = training.master
        if translation.has_own_loop and (earlier := master.earlier_outcome()):
            return earlier
        with closing(training.context), closing(master):
            try:
                with (
                    relaying_signals(master, collectives) if translation.is_plain else nullcontext()
                ):
                    _run_entrypoint(Host(training.context, training.fit, master), job.trial)
            finally:
                cluster.host = None
            if training.outcome:
                return training.outcome
            if translation.has_own_loop or master.is_connected:
                return master.end()
    raise _never_fitted()


def build(
    translation: Translation, native: TrialContext, trial: Callable[..., Any] | None = None
) -> tuple[Trial, dict[str, int] | None]:
    """The trial, untrained, and the length that it asks for. A script is run as far as `fit`."""

    def stop(trial: Any, fit: Fit) -> NoReturn:
        raise _ReachedFit(trial, fit)

    context = PyTorchTrialContext.beside(native, translation)
    host = Host(context, stop, _NoMaster(context.state.run, translation, Origin()))
    try:
        _run_entrypoint(host, trial)
    except _ReachedFit as reached:
        built, fit = reached.args
        return adapt(built, host.context), length_of(fit, translation)
    raise _never_fitted()


class _ReachedFit(BaseException):
    """Passes a script's `except Exception`."""


class _NoMaster(Master):
    """For a command that must not train."""

    def connect(self, storage: str | None, logs_to_tensorboard: bool) -> NoReturn:
        raise own_loop_error("build its trial")


def _run_entrypoint(host: Host, trial: Callable[..., Any] | None) -> None:
    cluster.host, context = host, host.context
    run, translation = context.state.run, context.state.translation
    if trial:
        return host.fit(trial(context), Fit())
    command = entrypoint.parse(run.config.entrypoint or "")
    if translation.runs_once:
        return run_once(command, host.master, run.collectives)
    if translation.has_own_loop:
        host.master.set_status("in the script")
        # Determined seeds nothing here, so its ranks would draw different numbers.
        randomness.seed_all((run.job.seed + run.collectives.rank) % 2**32)
    is_shared = run.collectives.size > 1
    is_torchrun = command.backend == "torch" or (
        is_shared and (translation.has_own_loop or run.config.distributed.backend == "torch")
    )
    info = cluster.get_cluster_info() if is_torchrun else None
    with as_under_torchrun(run.collectives, info.container_addrs[0]) if info else nullcontext():
        if command.trial:
            host.fit(import_object(command.trial)(context), Fit())
        else:
            with keeping_horovod(run.collectives):
                command.run()


def _never_fitted() -> HarnessError:
    return HarnessError(
        "entrypoint: the script ended without calling `pytorch.Trainer(trial, context).fit()`."
    )
