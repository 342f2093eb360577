"""What a run needs of its process when torchrun may start it again, on other machines too.

After a loss, torchrun waits 15 seconds for the lost node and 30 for new ones.
`--rdzv-conf last_call_timeout=10` shortens the latter; with much less, a busy node can miss every
round. A new rank 0 waits for the old one's lock on the folder, up to `distributed.timeout`.
"""

import os
import re
import signal
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from harness.errors import UsageError
from harness.formatting import nearby
from harness.launch.external import external_rank
from harness.launch.placement import Placement
from harness.launch.processes import signal_at_parents_death
from harness.launch.waiting import wait_until
from harness.runs.lock import holder_of

_NO_RESUME = (
    "torchrun starts this command again whenever a node leaves or joins. Add --output DIR "
    "--resume (to `harness.init`, `output=` and `resume=True`), or it will not go on from its "
    "checkpoint."
)
_NO_RESTARTS = "The run will end when a node leaves, unless torchrun is given --max-restarts."
_SHARED_STORE = (
    "After a node leaves or joins, torchrun may give the ranks an old address to meet at. Start it "
    "with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 on every node."
)


def prepare_for_restarts(placement: Placement, resumed_folder: Path | None) -> None:
    """Every process of a run calls this first. `resumed_folder` is `--output`, given `--resume`."""
    if not _is_under_torchrun():
        return
    is_elastic = _has_range_of_nodes()
    has_restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if not (is_elastic or has_restarts):
        return
    # Else the ranks of a killed torchrun would train on, and keep the folder from the next ones.
    signal_at_parents_death(signal.SIGTERM)
    if is_elastic and placement.min_ranks and resumed_folder is None:
        raise UsageError(_NO_RESUME)
    if external_rank():
        return
    if is_elastic:
        if resumed_folder is None:
            warnings.warn(_NO_RESUME, stacklevel=1)
        if not has_restarts:
            warnings.warn(_NO_RESTARTS, stacklevel=1)
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            warnings.warn(_SHARED_STORE, stacklevel=1)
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


def _has_range_of_nodes() -> bool:
    """torchrun does not tell its workers of `--nnodes`, so it is read where torchrun read it."""
    nodes = os.environ.get("PET_NNODES", "")
    with suppress(psutil.Error):
        commands = (" ".join(each.cmdline()) for each in psutil.Process().parents())
        given = filter(None, (re.search(r"--nnodes[= ](\S+)", each) for each in commands))
        nodes = next((found[1] for found in given), nodes)
    return len(set(nodes.split(":"))) > 1


def _await_release(folder: Path, timeout: float) -> None:
    """A rank 0 that was cut off holds it until it finds out, or until its lease on NFS ends."""

    def waiting() -> str:
        return f"The run is waiting for {holder_of(folder)} to let go of {nearby(folder)}"

    try:
        wait_until(lambda: not holder_of(folder), waiting, timeout)
    except TimeoutError as error:
        raise UsageError(f"{error} End that process, or choose another --output.") from None
