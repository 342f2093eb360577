"""The ranks of a script: the engine's way to them, and how they agree on what comes next."""

from functools import cached_property
from typing import NamedTuple

import horovod.torch as hvd
import torch

from harness.callers import user_line
from harness.collectives import Collectives, SingleProcess
from harness.collectives.horovod_backend import HorovodCollectives
from harness.collectives.rank_info import RankInfo
from harness.collectives.shared_memory import SharedSums
from harness.errors import HarnessError
from harness.horovod.advice import refusal
from harness.horovod.run import enclosing_run
from harness.script.host import current_host

_OTHER_OPTIMIZERS = (
    "{line}: the ranks disagree. Only some have made a `DistributedOptimizer`, or changed the "
    "parameters of one. Do so on all ranks alike."
)
_OTHER_ORDER = (
    "{line}: the ranks disagree. Some have called a collective, while others have come to `step()` "
    "or `synchronize()`. All ranks must call these in the same order."
)


class Intent(NamedTuple):
    """What a rank says before it waits for the others. Summed, it counts the ranks that say so.

    It gives one of the first four, or none if it is in `hvd.join()`.
    """

    starts: int = 0
    in_backward: int = 0
    at_step: int = 0
    in_collective: int = 0
    has_passes: int = 0
    has_gradients: int = 0
    has_own_gradients: int = 0
    reads_tasks: int = 0
    stops: int = 0


class ScriptRanks:
    """Over the Horovod that is running, whoever has started it."""

    def __init__(self) -> None:
        self.some_have_joined = False
        """Whether any rank waits in `hvd.join()`, and so answers only Horovod's own collectives."""

    def collectives_on(self, device: torch.device) -> Collectives:
        if hvd.size() == 1:
            return SingleProcess(device)
        collectives = _over_horovod(device)
        collectives.local_sums = self._on_cpu.local_sums
        return collectives

    def tally(self, own: Intent) -> Intent:
        """Sum the ranks' intents, and refuse those that cannot go together.

        Horovod lets a rank step after fewer passes than others, so no rank knows by itself which
        collective comes next.
        """
        found = Intent() if self.some_have_joined else self._sum(own)
        if sum(found[:4]) < hvd.size():
            self.some_have_joined = True
            if own.starts or own.in_backward or own.at_step:
                raise refusal(
                    "`hvd.join()` while other ranks still train",
                    "Let a rank that has no data left go on calling `optimizer.zero_grad()` and "
                    "`optimizer.step()`, with no backward pass",
                )
            return Intent()
        is_training = found.in_backward or found.at_step
        if is_training and found.stops:
            enclosing_run.stop()
        if is_training and found.starts:
            raise HarnessError(_OTHER_OPTIMIZERS.format(line=user_line()))
        if found.at_step and found.in_collective and not found.in_backward:
            raise HarnessError(_OTHER_ORDER.format(line=user_line()))
        return found

    def _sum(self, own: Intent) -> Intent:
        own = own._replace(stops=enclosing_run.is_asked_to_stop)
        if hvd.size() == 1:
            return own
        counts = torch.tensor(own, dtype=torch.int32, device="cpu")
        self._on_cpu.allreduce(counts)
        return Intent(*counts.tolist())

    @cached_property
    def _on_cpu(self) -> Collectives:
        collectives = _over_horovod(torch.device("cpu"))
        if host := current_host():
            collectives.local_sums = host.run.collectives.local_sums
        elif hvd.local_size() == hvd.size():
            collectives.local_sums = SharedSums.connect(collectives)
        return collectives


def _over_horovod(device: torch.device) -> Collectives:
    place = RankInfo(
        hvd.rank(),
        hvd.size(),
        hvd.local_rank(),
        hvd.local_size(),
        hvd.cross_rank(),
        hvd.cross_size(),
    )
    return HorovodCollectives(place, device, enclosing_run.heartbeat, rendezvous=None)


ranks = ScriptRanks()
