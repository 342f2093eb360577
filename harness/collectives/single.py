"""The collectives of a rank that is alone."""

import torch
from torch import Tensor

from harness.collectives.base import Collectives, Pending
from harness.collectives.heartbeat import Heartbeat
from harness.collectives.rank_info import RankInfo


class SingleProcess(Collectives):
    """Every operation returns at once, with no back end."""

    name = "single"

    def __init__(
        self, device: torch.device | str = "cpu", heartbeat: Heartbeat | None = None
    ) -> None:
        super().__init__(RankInfo(), torch.device(device), heartbeat or Heartbeat())

    def _allreduce(self, tensor: Tensor) -> Pending:
        return Pending()

    def _broadcast(self, data: Tensor, root: int) -> None:
        pass

    def _allgather(self, data: Tensor) -> list[Tensor]:
        return [data]

    def _all_to_all(self, data: Tensor, lengths: list[int]) -> Tensor:
        return data

    def _gather(self, data: Tensor) -> list[Tensor]:
        return [data]
