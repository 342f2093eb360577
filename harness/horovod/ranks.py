"""The ranks of a script: the engine's way to them, and how they agree on what comes next."""

from typing import NamedTuple

import horovod.torch as hvd
import torch

from harness.collectives import Collectives, SingleProcess
from harness.collectives.horovod_backend import HorovodCollectives
from harness.collectives.rank_info import RankInfo
from harness.horovod.advice import refusal
from harness.horovod.run import enclosing_run


def collectives_on(device: torch.device) -> Collectives:
    """Over the Horovod that is running, whoever has started it."""
    if hvd.size() == 1:
        return SingleProcess(device)
    on_machine, of_machine = (
        (hvd.local_rank(), hvd.local_size()),
        (hvd.cross_rank(), hvd.cross_size()),
    )
    place = RankInfo(hvd.rank(), hvd.size(), *on_machine, *of_machine)
    return HorovodCollectives(place, device, enclosing_run.heartbeat, rendezvous=None)


class Intent(NamedTuple):
    """What a rank says before gradients are sent. Summed, it counts the ranks that say so."""

    in_backward: int = 0
    at_step: int = 0
    has_passes: int = 0
    has_own_gradients: int = 0
    reads_tasks: int = 0
    stops: int = 0


def tally(collectives: Collectives, own: Intent) -> Intent:
    """Horovod lets a rank reach `step()` after fewer passes than others, so they have to ask."""
    own = own._replace(stops=enclosing_run.is_asked_to_stop)
    counts = torch.tensor(own, dtype=torch.int32, device="cpu")
    collectives.allreduce(counts)
    found = Intent(*counts.tolist())
    if found.in_backward + found.at_step < collectives.size:  # One that has joined adds zeros.
        raise refusal(
            "`hvd.join()` while other ranks still train",
            "Let a rank that has no data left go on calling `optimizer.zero_grad()` and "
            "`optimizer.step()`, with no backward pass",
        )
    if found.stops:
        enclosing_run.stop()
    return found
