"""`determined.core`: the one class of it that PyTorchTrial scripts use."""

import os
from dataclasses import dataclass
from typing import Any

from harness.determined.errors import Absent


@dataclass(frozen=True)
class DistributedContext:
    """Tells `pytorch.init` that the script has started the ranks' back end by itself."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int = 0
    cross_size: int = 1

    @classmethod
    def from_torch_distributed(cls, chief_ip: str | None = None) -> "DistributedContext":
        from torch import distributed

        rank, size = distributed.get_rank(), distributed.get_world_size()
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        local_rank = int(os.environ.get("LOCAL_RANK", rank))
        return cls(rank, size, local_rank, local_size, rank // local_size, size // local_size)

    @classmethod
    def from_horovod(cls, hvd: Any, chief_ip: str | None = None) -> "DistributedContext":
        machine = hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()
        return cls(hvd.rank(), hvd.size(), *machine)

    def get_rank(self) -> int:
        return self.rank

    def get_size(self) -> int:
        return self.size

    def get_local_rank(self) -> int:
        return self.local_rank


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return Absent(f"determined.core.{name}", "of Determined's APIs, only PyTorchTrial is")
