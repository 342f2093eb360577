"""Runs one trial to its end: starts its ranks, restarts them, and keeps its record up to date."""

from __future__ import annotations

import os
import sys
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.config import Config
from harness.errors import HarnessError, InvalidHP, UsageError
from harness.job import Event, Job, Notice, Observer, Outcome, Started, Validated
from harness.launch.external import external_rank
from harness.launch.failure import HostLost, RankFailure, StoppedAtRendezvous, qualified_name
from harness.launch.fork_server import request_monitors
from harness.launch.host_pool import HostPool
from harness.launch.hosts import can_start_ranks
from harness.launch.rank import Link, RankFunction
from harness.launch.ranks import Placement, launch
from harness.launch.signals import active_request
from harness.launch.torchrun import fit_to_torchrun
from harness.runs import RunFolder
from harness.runs.files import is_storage_fault
from harness.system import temporary_environment

if TYPE_CHECKING:
    from harness.collectives import Collectives
    from harness.runs.checkpoints import Checkpoint

Work = Callable[[Job, "Collectives", Observer], Outcome]
"""What each rank does for a job."""
CheckpointWork = Callable[[Job, "Checkpoint", "Collectives", Observer], Any]
"""What each rank does with a trained trial."""

_LOOP = "harness.training.loop"
# Libraries that are slow to import and safe to fork after.
_WORTH_PRELOADING = ("fastai.optimizer", "torchvision", "sklearn.datasets", "pandas")


def train(job: Job, collectives: Collectives, observer: Observer) -> Outcome:
    from harness.training import loop  # It imports torch, which only the ranks need.

    return loop.train(job, collectives, observer)


def run_trial(job: Job, placement: Placement, observer: Observer, work: Work = train) -> Outcome:
    """Train in `job.folder`, which has been created. However that ends, the record says so.

    Raises InvalidHP if the trial rejects its hyperparameters, and RankFailure if it fails once
    more than `max_restarts` allows. Going on without a lost host does not count as a restart.
    """
    folder = RunFolder(job.folder, job.start)
    environment = {**os.environ, **job.config.environment.by_name}
    answers = partial(
        can_start_ranks, placement=placement, environment=environment, shared_folder=folder.log_dir
    )
    if external_rank() is not None:
        placement = replace(placement, hosts=())  # The launcher has chosen the machines.
    with (
        recording(folder) as finish,
        closing(HostPool(fit_to_torchrun(placement), answers)) as pool,
    ):
        observer = partial(_record, folder, pool, observer)
        if job.debug:
            outcome = _in_this_process(job, placement, observer, work)
        else:
            outcome = _with_restarts(job, folder, pool, observer, work)
        finish(outcome)
    return outcome


@contextmanager
def recording(folder: RunFolder) -> Iterator[Callable[[Outcome], None]]:
    """Marks a run as running, then as ended: by the block's exception, or by the yielded call."""

    def finish(outcome: Outcome) -> None:
        folder.update(**{key: value for key, value in asdict(outcome).items() if value is not None})

    folder.update(state="running", error=None)
    try:
        yield finish
    except BaseException as error:
        fault = error.storage_fault if isinstance(error, RankFailure) else is_storage_fault(error)
        with suppress(HarnessError):  # A full disk must not hide the first cause.
            folder.update(state=_state_after(error), error=str(error) or None, storage_fault=fault)
        raise


def launch_on_checkpoint(
    job: Job,
    location: str,
    placement: Placement,
    work: CheckpointWork,
    on_event: Callable[[Any], None],
) -> Any:
    """What `work` returns on rank 0, or on this rank under an external launch."""
    on_rank = partial(_on_checkpoint, job, location, work)
    return launch_job(job, placement, on_rank, on_event=on_event)[0]


def launch_job(
    job: Job, placement: Placement, work: RankFunction, module: str = _LOOP, **options: Any
) -> list[Any]:
    """`launch`, in the job's project and environment. `module` is what `work` imports."""
    preload = [module, *filter(sys.modules.__contains__, _WORTH_PRELOADING)]
    env = job.config.environment.by_name
    return launch(work, placement, env=env, cwd=job.project, preload=preload, **options)


def warm_up(config: Config) -> None:
    """Start the ranks' imports now, while the caller is still checking the experiment."""
    if external_rank() is None:
        request_monitors(0, {**os.environ, **config.environment.by_name}, [_LOOP])


def run_external_rank(
    job: Job, placement: Placement, log_dir: Path | None, work: Work = train
) -> tuple[Path, Outcome]:
    """Under an external launch, train as a rank other than 0, in the folder that rank 0 names."""
    try:
        [(folder, outcome, _)] = launch_job(
            job, placement, partial(_on_rank, job, work), log_dir=log_dir
        )
    except StoppedAtRendezvous:
        return job.folder, Outcome("interrupted", 0)
    if isinstance(outcome, HarnessError):
        raise outcome
    return folder, outcome


def dismiss_external_ranks(job: Job, placement: Placement, reason: Outcome | HarnessError) -> None:
    """Under an external launch, tell the other ranks, which are waiting, that none will train."""
    if external_rank() is not None:
        message = (job.folder, reason)
        with suppress(StoppedAtRendezvous):  # The reason is still to be told.
            launch_job(job, placement, lambda collectives, _: collectives.broadcast_object(message))


def _in_this_process(job: Job, placement: Placement, observer: Observer, work: Work) -> Outcome:
    with temporary_environment(job.config.environment.by_name):
        from harness.launch.debugging import as_only_rank  # Imports torch, which reads variables.

        with as_only_rank(placement) as collectives:
            return work(job, collectives, observer)


def _with_restarts(
    job: Job, folder: RunFolder, pool: HostPool, observer: Observer, work: Work
) -> Outcome:
    # An external launcher's ranks are not ours to start again.
    allowed = job.config.max_restarts if external_rank() is None else 0
    restarts, stop = 0, active_request()
    run = partial(launch_job, log_dir=folder.log_dir, on_event=observer, should_stop=pool.can_grow)
    while True:
        placement = pool.next_launch()
        job = replace(job, hosts=placement.hosts)
        try:
            results = run(job, placement, partial(_on_rank, job, work))
        except StoppedAtRendezvous:
            return _as_before(folder)
        except RankFailure as failure:
            if failure.cause_type == qualified_name(_Rejected):
                raise InvalidHP(str(failure)) from None
            if stop.requested or not folder.exists():
                raise
            try:
                remark = pool.after_failure(failure, folder.record().get("checkpoint"))
            except HostLost as loss:
                failure, remark = loss, None
            if remark is None:
                if restarts == allowed or failure.exit_code == UsageError.exit_code:
                    raise failure
                restarts += 1
                remark = f"{failure}\nRestarting ({restarts} of {allowed})."
            folder.update(restarts=folder.record().get("restarts", 0) + 1)
        else:
            outcome = results[0].outcome
            if outcome.state != "interrupted" or stop.requested:
                return outcome
            signalled = [rank for rank, each in enumerate(results) if each.was_signalled]
            if (remark := pool.after_interruption(signalled, outcome.batches)) is None:
                return outcome
        observer(Notice(remark))
        if placement.hosts:  # Behind a dead link, the last launch's rank 0 may still be writing.
            job = replace(job, start=folder.start_anew())


def _as_before(folder: RunFolder) -> Outcome:
    """The outcome of a launch that was interrupted before it could train."""
    record = folder.record()
    results = ("metrics", "checkpoint", "best_metric", "best_checkpoint")
    known = {key: record[key] for key in results if record.get(key) is not None}
    return Outcome("interrupted", record.get("batches") or 0, **known)


class _Rejected(HarnessError):
    """Carries InvalidHP, or any subclass of it, out of a rank without a traceback."""


class _RankResult(NamedTuple):
    """How a job ended on one rank, and in which folder."""

    folder: Path
    outcome: Outcome | HarnessError
    was_signalled: bool = False


def _on_rank(job: Job, work: Work, collectives: Collectives, link: Link) -> _RankResult:
    # Under an external launch, only rank 0 knows the folder, and whether there is work to do.
    folder, dismissal = collectives.broadcast_object((job.folder, None))
    if dismissal is not None:
        return _RankResult(folder, dismissal)

    def observer(event: Event) -> bool | None:
        if isinstance(event, Validated):
            return link.ask(event)
        link.send(event)
        return None

    try:
        outcome = work(replace(job, folder=folder), collectives, observer)
    except InvalidHP as error:
        raise _Rejected(str(error) or "it gave no reason") from None
    return _RankResult(folder, outcome, collectives.heartbeat.stop_requested)


def _on_checkpoint(
    job: Job, location: str, work: CheckpointWork, collectives: Collectives, link: Link
) -> Any:
    from harness.runs.checkpoints import open_checkpoint

    return work(job, open_checkpoint(location), collectives, link.send)


def _record(folder: RunFolder, pool: HostPool, observer: Observer, event: Event) -> bool | None:
    if isinstance(event, Started):
        pool.note_training()
        folder.update(backend=event.backend, ranks=event.ranks, device=event.device)
    elif isinstance(event, Validated):
        folder.update(**event.results())
    return observer(event)


def _state_after(error: BaseException) -> str:
    if isinstance(error, InvalidHP):
        return "invalid"
    # A scheduler's signal reaches every process of a job, and may kill a loader's workers.
    if isinstance(error, KeyboardInterrupt | BdbQuit) or active_request().requested:
        return "interrupted"
    return "failed"
