"""Runs a function on every rank of a trial."""

import io
import marshal
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

import cloudpickle

from harness.collectives.choice import choose_backend
from harness.collectives.network import is_this_machine
from harness.collectives.rank_info import RankInfo
from harness.errors import UsageError
from harness.launch.external import external_launch
from harness.launch.failure import RankFailure
from harness.launch.fork_server import request_monitors
from harness.launch.hosts import remote_group
from harness.launch.judge import Judge
from harness.launch.messages import Assignment
from harness.launch.output import RankOutput
from harness.launch.placement import Placement
from harness.launch.processes import absolute_path
from harness.launch.rank import Link, RankFunction
from harness.launch.signals import graceful_stop, heeded_signals
from harness.launch.supervisor import Supervisor, WorkerGroup
from harness.launch.torchrun import fit_to_torchrun
from harness.system import temporary_environment

__all__ = ["Link", "Placement", "RankFailure", "check_placement", "launch"]


def launch(
    work: RankFunction,
    placement: Placement,
    *,
    log_dir: Path | None = None,
    on_event: Callable[[Any], Any] | None = None,
    env: Mapping[str, str] = {},
    cwd: Path | None = None,
    preload: Sequence[str] = (),
    should_stop: Callable[[], bool] = lambda: False,
) -> list[Any]:
    """Calls `work(collectives, link)` in a process per rank, and returns the results by rank.

    Ranks get the caller's `sys.path`, and its environment with `env` on top. `on_event` is called
    in this thread; several threads may launch at once. `preload` names installed modules to import
    once for this and all later launches. The first failure ends all ranks and raises `RankFailure`.
    Once `should_stop` returns true, the ranks are asked to stop, as by a signal.

    Under an external launch this process is itself a rank, and the list holds its result alone.
    """
    check_placement(placement)
    directory, log_dir = os.path.abspath(cwd or os.curdir), log_dir and log_dir.absolute()
    with ExitStack() as stack:
        if external_launch():
            from harness.launch.this_process import as_rank, heeding_signals  # Imports torch.

            stack.enter_context(temporary_environment(env))
            stack.callback(os.chdir, os.getcwd())
            os.chdir(directory)
            call = on_event or (lambda event: None)
            stack.enter_context(graceful_stop())  # Already while it waits for the others.
            rank = as_rank(placement, log_dir=log_dir, wrap_errors=True)
            with rank as collectives, heeding_signals(collectives):
                return [work(collectives, SimpleNamespace(send=call, ask=call))]

        pickled, path, environment = _pickled(work), absolute_path(), dict(os.environ)
        if remote := not all(map(is_this_machine, placement.slots_by_host())):
            environment.pop("CUDA_VISIBLE_DEVICES", None)  # It names this machine's GPUs.
        environment.update(env)
        ranks = range(placement.ranks)
        outputs = [stack.enter_context(closing(RankOutput(rank, log_dir))) for rank in ranks]
        if placement.ranks > 1:
            backend = choose_backend(placement.backend, on_gpu=False).backend
            preload = [f"harness.collectives.{backend}_backend", *preload]
        group = stack.enter_context(
            remote_group(placement, environment, log_dir or Path(directory), preload)
            if remote
            else _local_group(placement, environment, preload)
        )
        signals = heeded_signals()
        assignments = [
            Assignment(pickled, info, group.peer, placement, environment, path, directory, signals)
            for info in (RankInfo.among(group.machines, rank) for rank in ranks)
        ]
        return Supervisor(group, outputs, on_event).run(assignments, Judge(placement), should_stop)


def check_placement(placement: Placement) -> None:
    """Raises UsageError for what can be known to fail before any rank starts."""
    if placement.backend == "horovod":
        choose_backend("horovod", on_gpu=False)
    if (external := external_launch()) is None:
        fit_to_torchrun(placement).slots_by_host()
    else:
        placement.check_size(external.launcher, external.size)


@contextmanager
def _local_group(
    placement: Placement, environment: Mapping[str, str], preload: Sequence[str]
) -> Iterator[WorkerGroup]:
    count = placement.ranks
    server, monitors = request_monitors(count, environment, preload)
    try:
        yield WorkerGroup(monitors, [server] * count, ["localhost"] * count)
    finally:
        for monitor in monitors:
            monitor.close()


class _CodePickler(cloudpickle.Pickler):
    """Keeps the file names in code objects, which cloudpickle drops and tracebacks need."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def _pickled(work: RankFunction) -> bytes:
    buffer = io.BytesIO()
    try:
        _CodePickler(buffer).dump(work)
    except Exception as error:
        raise UsageError(
            f"The trial cannot be sent to its ranks: {error}. Create such objects inside the "
            "trial, or define it in a module that the ranks can import."
        ) from None
    return buffer.getvalue()
