"""Runs a function on every rank of a trial."""

import io
import marshal
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from harness.collectives.choice import choose_backend
from harness.collectives.horovod_status import horovod_status
from harness.collectives.network import is_this_machine
from harness.collectives.rank_info import RankInfo
from harness.errors import UsageError
from harness.launch.external import external_job
from harness.launch.failure import RankFailure
from harness.launch.hosts import remote_crew
from harness.launch.messages import Assignment
from harness.launch.output import RankOutput
from harness.launch.placement import Placement
from harness.launch.rank import Link, Work
from harness.launch.supervisor import Crew, RankState, Supervisor
from harness.launch.template import absolute_path, request_keepers

__all__ = ["Link", "Placement", "RankFailure", "check_placement", "launch", "warm_up"]


def launch(
    work: Work,
    placement: Placement,
    *,
    log_dir: Path | None = None,
    on_event: Callable[[Any], Any] | None = None,
    env: Mapping[str, str] = {},
    cwd: Path | None = None,
    preload: Sequence[str] = (),
) -> list[Any]:
    """Calls `work(collectives, link)` in a process per rank, and returns the results by rank.

    Ranks get the caller's `sys.path`, and its environment with `env` on top. `on_event` is called
    in this thread; several threads may launch at once. `preload` names installed modules to import
    once for this and all later launches. The first failure ends all ranks and raises `RankFailure`.

    If horovodrun, torchrun or srun started this process, it is itself one of the ranks.
    """
    check_placement(placement)
    if job := external_job():
        from harness.launch.guest import run_as_guest  # Imports torch.

        return run_as_guest(job, work, placement, log_dir, on_event, env, cwd)

    pickled, path, directory = _pickled(work), absolute_path(), os.path.abspath(cwd or os.curdir)
    environment = dict(os.environ)
    if remote := _is_remote(placement):
        environment.pop("CUDA_VISIBLE_DEVICES", None)  # It speaks of this machine alone.
    environment.update(env)
    with ExitStack() as stack:
        outputs = [
            stack.enter_context(closing(RankOutput(rank, log_dir)))
            for rank in range(placement.ranks)
        ]
        crew = stack.enter_context(
            remote_crew(placement, environment, log_dir or Path(directory))
            if remote
            else _local_crew(placement, environment, preload)
        )
        ranks = [RankState(rank, crew.keepers[rank], output) for rank, output in enumerate(outputs)]
        for state in ranks:
            rank_info = RankInfo.among(crew.machines, state.rank)
            state.tell(Assignment(pickled, rank_info, placement, environment, path, directory))
        return Supervisor(ranks, placement, on_event, crew.output).run()


def check_placement(placement: Placement) -> None:
    """Raises UsageError for what can be known to fail before any rank starts."""
    if placement.backend == "horovod":
        choose_backend("horovod", on_gpu=False)
    if job := external_job():
        if placement.ranks not in (1, job.size):
            raise UsageError(
                f"{job.launcher} started {job.size} ranks, but resources.slots_per_trial is "
                f"{placement.ranks}. Start one process per slot, or pass "
                f"--set resources.slots_per_trial={job.size}."
            )
    elif _is_remote(placement) and (problem := horovod_status().problem):
        raise UsageError(f"distributed.hosts needs Horovod's launcher. {problem}")


def warm_up(preload: Sequence[str] = (), env: Mapping[str, str] = {}) -> None:
    """Starts in the background the imports that the first launch would wait for."""
    if external_job() is None:
        request_keepers(0, {**os.environ, **env}, preload)


def _is_remote(placement: Placement) -> bool:
    return not all(map(is_this_machine, placement.slots_by_host()))


@contextmanager
def _local_crew(
    placement: Placement, environment: Mapping[str, str], preload: Sequence[str]
) -> Iterator[Crew]:
    if placement.ranks > 1:
        backend = choose_backend(placement.backend, on_gpu=False).backend
        preload = [f"harness.collectives.{backend}_backend", *preload]
    template, keepers = request_keepers(placement.ranks, environment, preload)
    try:
        yield Crew(keepers, ["localhost"] * placement.ranks, template.output)
    finally:
        for keeper in keepers:
            keeper.close()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def _pickled(work: Work) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(work)
    except Exception as error:
        raise UsageError(
            f"The trial cannot be sent to its ranks: {error}. Create such objects inside the "
            "trial, or define it in a module that the ranks can import."
        ) from None
    return buffer.getvalue()
