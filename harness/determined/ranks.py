"""What a rank does for a project: make its trial's class, or run its script."""

import os
from contextlib import closing
from typing import Any, NoReturn

from harness.collectives import Collectives
from harness.determined import cluster, entrypoint
from harness.determined.adapter import adapt
from harness.determined.cluster import Host
from harness.determined.context import PyTorchTrialContext
from harness.determined.training import Training, length_of
from harness.determined.translation import Translation
from harness.determined.units import Fit
from harness.errors import HarnessError
from harness.job import Job, Observer, Outcome
from harness.project import enter_project, import_object
from harness.training.context import TrialContext
from harness.training.trial import Trial


def train(
    translation: Translation, job: Job, collectives: Collectives, observer: Observer
) -> Outcome:
    with enter_project(job.project):
        training = Training(translation, job, collectives, observer)
        try:
            with closing(training.context):
                _run_entrypoint(Host(training.context, training.fit))
        finally:
            cluster.host = None
    if training.outcome is None:
        raise _never_fitted()
    return training.outcome


def build(translation: Translation, native: TrialContext) -> tuple[Trial, dict[str, int] | None]:
    """The trial, untrained, and the length that it asks for. A script is run as far as `fit`."""

    def stop(trial: Any, fit: Fit) -> NoReturn:
        raise _ReachedFit(trial, fit)

    host = Host(PyTorchTrialContext.beside(native, translation), stop)
    try:
        _run_entrypoint(host)
    except _ReachedFit as reached:
        trial, fit = reached.args
        return adapt(trial, host.context), length_of(fit, translation)
    raise _never_fitted()


class _ReachedFit(BaseException):
    """Passes a script's `except Exception`."""


def _run_entrypoint(host: Host) -> None:
    cluster.host, context = host, host.context
    command = entrypoint.parse(context.state.run.config.entrypoint or "")
    if context.state.run.config.distributed.backend == "torch" and context.distributed.size > 1:
        _set_torchrun_variables(context)
    if command.trial:
        host.fit(import_object(command.trial)(context), Fit())
    else:
        command.run()


def _set_torchrun_variables(context: PyTorchTrialContext) -> None:
    ranks = context.distributed
    os.environ.update(RANK=str(ranks.rank), LOCAL_RANK=str(ranks.local_rank))
    os.environ.update(WORLD_SIZE=str(ranks.size), LOCAL_WORLD_SIZE=str(ranks.local_size))


def _never_fitted() -> HarnessError:
    return HarnessError(
        "entrypoint: the script ended without calling `pytorch.Trainer(trial, context).fit()`."
    )
