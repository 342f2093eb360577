"""`context.distributed`: who this rank is, and collectives for the trial's own use."""

from typing import TypeVar

import torch
from torch import Tensor

from harness.optim import Phase
from harness.training.run_state import RunState

T = TypeVar("T")
Number = TypeVar("Number", float, Tensor)


class Ranks:
    """Every rank must make the same calls to the collectives, in the same order."""

    def __init__(self, run: RunState) -> None:
        self._run, collectives = run, run.collectives
        self.rank, self.size = collectives.rank, collectives.size
        self.local_rank, self.local_size = collectives.local_rank, collectives.local_size
        self.cross_rank, self.cross_size = collectives.cross_rank, collectives.cross_size

    def get_rank(self) -> int:
        return self.rank

    def get_size(self) -> int:
        return self.size

    def get_local_rank(self) -> int:
        return self.local_rank

    def get_num_agents(self) -> int:
        """The number of machines."""
        return self.cross_size

    def gather(self, stuff: T) -> list[T] | None:
        """Every rank's object on rank 0, and None elsewhere."""
        return self._run.collectives_for_trial().gather_object(stuff)

    def allgather(self, stuff: T) -> list[T]:
        return self._run.collectives_for_trial().allgather_object(stuff)

    def broadcast(self, stuff: T) -> T:
        """Rank 0's object."""
        return self._run.collectives_for_trial().broadcast_object(stuff)

    def mean(self, value: Number) -> Number:
        """The mean over the ranks, which is the same on all: for a decision that they must share.

        In a batch each rank counts by its samples, or by the `weight=` of its last backward call.
        """
        run = self._run
        run.libraries.refuse_in_piece()
        if self.size == 1:
            return value.detach() if isinstance(value, Tensor) else value
        weight: float = 1 if run.samples is None else run.samples
        weight = weight if run.engine.phase is Phase.IDLE else run.engine.weight
        own = torch.as_tensor(value, dtype=torch.float64).detach().flatten()
        totals = torch.cat(
            [own * weight if weight else torch.zeros_like(own), own.new_full([1], weight)]
        )
        run.collectives_for_trial().allreduce(totals)
        mean = totals[:-1] / totals[-1]
        if not isinstance(value, Tensor):
            return mean.item()
        return mean.view(value.shape).to(value.dtype if value.is_floating_point() else mean.dtype)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's rows, in the global batch's order. Gradients flow back to their owners.

        A loss computed from the result is the serial one, as a contrastive loss needs.
        """
        self._run.collectives_for_trial()
        if self.size == 1:
            return tensor
        return self._run.engine.all_gather(tensor[:0] if self._run.is_idle else tensor)
