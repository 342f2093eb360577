"""Stops a run whose loss is no longer a number, without making the host wait for a GPU."""

import math
from collections import deque

import torch
from torch import Tensor

from harness.errors import HarnessError


class LossCheck:
    """Looks at a loss on the CPU at once, and at one from a GPU when its copy has arrived."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._in_transit: deque[tuple[int, Tensor, torch.cuda.Event]] = deque()

    def submit(self, batch: int, loss: Tensor) -> None:
        if not loss.is_cuda:
            return self._check(batch, loss)
        while self._in_transit and self._in_transit[0][2].query():
            self._check(*self._in_transit.popleft()[:2])
        copy = loss.detach().to("cpu", non_blocking=True)
        copied = torch.cuda.Event()
        copied.record()
        self._in_transit.append((batch, copy, copied))

    def drain(self) -> None:
        """Wait for the verdict on every loss so far, so that no ruined weights are stored."""
        while self._in_transit:
            batch, loss, copied = self._in_transit.popleft()
            copied.synchronize()
            self._check(batch, loss)

    def _check(self, batch: int, loss: Tensor) -> None:
        if not math.isfinite(value := abs(loss.item())):
            raise HarnessError(
                f"the loss is {value} in batch {batch} on rank {self._rank}. Lower the learning "
                "rate, check that batch's data, or set `optimizations.non_finite_loss: skip` to "
                "drop such steps."
            )
