"""Runs a function on every rank of a trial."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import cloudpickle

from harness.collectives.choice import choose_backend
from harness.collectives.seat import Seat
from harness.errors import UsageError
from harness.launch.failure import RankFailure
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
    """
    check_placement(placement)
    pickled = _pickled(work)
    environment = {**os.environ, **env}
    with ExitStack() as stack:
        crew = stack.enter_context(_local_crew(placement, environment, preload))
        ranks = []
        for rank, keeper in enumerate(crew.keepers):
            output = stack.enter_context(closing(RankOutput(rank, log_dir)))
            ranks.append(RankState(rank, keeper, output))
        for state in ranks:
            seat = Seat.among(crew.machines, state.rank)
            directory = os.path.abspath(cwd or os.curdir)
            state.tell(
                Assignment(pickled, seat, placement, environment, absolute_path(), directory)
            )
        return Supervisor(ranks, placement.timeout, on_event, crew.output).run()


def check_placement(placement: Placement) -> None:
    """Raises UsageError for what can be known to fail before any rank starts."""
    if placement.backend == "horovod":
        choose_backend("horovod", on_gpu=False)


def warm_up(preload: Sequence[str] = (), env: Mapping[str, str] = {}) -> None:
    """Starts in the background the imports that the first launch would wait for."""
    request_keepers(0, {**os.environ, **env}, preload)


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


def _pickled(work: Work) -> bytes:
    try:
        return cloudpickle.dumps(work)
    except Exception as error:
        raise UsageError(
            f"The trial cannot be sent to its ranks: {error}. Create such objects inside the "
            "trial, or define it in a module that the ranks can import."
        ) from None
