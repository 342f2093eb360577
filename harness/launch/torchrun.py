"""What a run needs of its process when torchrun may start it again, on other machines too."""

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

from harness.errors import UsageError
from harness.formatting import nearby
from harness.launch.external import external_rank
from harness.launch.placement import Placement
from harness.launch.processes import signal_at_parents_death
from harness.launch.waiting import wait_until
from harness.runs.lock import holder_of

_SHARED_STORE = (
    "A node that joins later will not find the others: torchrun tells where its store is only "
    "once. Start torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 on every node."
)
_NO_RESTARTS = "The run will end when a node leaves, unless torchrun is given --max-restarts."


def prepare_for_restarts(placement: Placement, resumed_folder: Path | None) -> None:
    """Every process of a run calls this first. `resumed_folder` is `--output`, given `--resume`."""
    may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if not _is_under_torchrun() or not (may_restart or placement.min_ranks):
        return
    # Else the ranks of a killed torchrun would train on, and keep the folder from the next ones.
    signal_at_parents_death(signal.SIGTERM)
    if placement.min_ranks and resumed_folder is None:
        raise UsageError(
            "With resources.min_slots, torchrun starts this command again whenever a node leaves "
            "or joins. Add --output DIR --resume, so that it goes on from its checkpoint."
        )
    if external_rank():
        return
    if placement.min_ranks and not may_restart:
        print(_NO_RESTARTS, file=sys.stderr)
    if placement.min_ranks and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        print(_SHARED_STORE, file=sys.stderr)
    if resumed_folder:
        _await_release(resumed_folder, placement.start_timeout)


def fit_to_torchrun(placement: Placement) -> Placement:
    """A process that is left alone trains alone, and does not start the lost ranks beside it."""
    is_alone = _is_under_torchrun() and external_rank() is None
    if not is_alone or not placement.min_ranks or placement.hosts:
        return placement
    placement.check_size("torchrun", 1)
    return replace(placement, ranks=1)


def _is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _await_release(folder: Path, timeout: float) -> None:
    """A rank 0 that was cut off holds it until it finds out, or until its lease on NFS ends."""

    def waiting() -> str:
        return f"The run is waiting for {holder_of(folder)} to let go of {nearby(folder)}"

    try:
        wait_until(lambda: not holder_of(folder), waiting, timeout)
    except TimeoutError as error:
        raise UsageError(f"{error} End that process, or choose another --output.") from None
