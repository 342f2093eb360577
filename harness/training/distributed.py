"""`context.distributed`: who this rank is, and collectives for the trial's own use."""

from typing import TypeVar

from torch import Tensor

from harness.training.run_state import RunState

T = TypeVar("T")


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

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's rows, in the global batch's order. Gradients flow back to their owners.

        A loss computed from the result is the serial one, as a contrastive loss needs.
        """
        if self.size == 1:
            return tensor
        self._run.collectives_for_trial()
        return self._run.engine.all_gather(tensor[:0] if self._run.is_idle else tensor)
