"""Stops a run whose loss is no longer a number, without making the host wait for a GPU."""

import math
from collections import deque

from torch import Tensor

from harness.errors import HarnessError
from harness.optim.readback import Readback


class LossCheck:
    """Looks at a loss on the CPU at once, and at one from a GPU when its copy has arrived."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._in_transit: deque[tuple[int, Readback]] = deque()

    def submit(self, batch: int, loss: Tensor) -> None:
        self._in_transit.append((batch, Readback(loss)))
        while self._in_transit and self._in_transit[0][1].is_ready():
            self._check(*self._in_transit.popleft())

    def drain(self) -> None:
        """Wait for the verdict on every loss so far, so that no ruined weights are stored."""
        while self._in_transit:
            self._check(*self._in_transit.popleft())

    def _check(self, batch: int, loss: Readback) -> None:
        if not math.isfinite(value := abs(loss.get().item())):
            raise HarnessError(
                f"the loss is {value} in batch {batch} on rank {self._rank}. Lower the learning "
                "rate, check that batch's data, or set `optimizations.non_finite_loss: skip` to "
                "drop such steps."
            )
