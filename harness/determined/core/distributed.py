"""`core_context.distributed`: who this worker is, and collectives for Python objects."""

from __future__ import annotations

import os
import pickle
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from harness.determined import cluster, workers
from harness.determined.errors import Unsupported
from harness.determined.local_collectives import LocalCollectives
from harness.errors import UsageError

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedContext(LocalCollectives):
    """A worker's place. It opens no connections, so the address and the ports are not used."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int = 0
    cross_size: int = 1
    chief_ip: str | None = None
    pub_port: int | None = None
    pull_port: int | None = None
    port_offset: int = 0
    force_tcp: bool = False

    @classmethod
    def from_torch_distributed(cls, chief_ip: str | None = None) -> DistributedContext:
        from torch import distributed

        if cluster.host:
            return cls.of(cluster.host.collectives)
        if distributed.is_initialized():
            rank, size = distributed.get_rank(), distributed.get_world_size()
        else:
            rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        local_rank = int(os.environ.get("LOCAL_RANK", rank))
        return cls(rank, size, local_rank, local_size, rank // local_size, size // local_size)

    @classmethod
    def from_horovod(cls, hvd: Any, chief_ip: str | None = None) -> DistributedContext:
        machine = hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()
        return cls(hvd.rank(), hvd.size(), *machine)

    @classmethod
    def from_deepspeed(cls, chief_ip: str | None = None) -> NoReturn:
        raise Unsupported("DeepSpeed (DistributedContext.from_deepspeed)")

    @classmethod
    def from_tf_config(cls) -> NoReturn:
        raise Unsupported("Keras (DistributedContext.from_tf_config)")

    @classmethod
    def of(cls, ranks: Any) -> DistributedContext:
        machine = ranks.local_rank, ranks.local_size, ranks.cross_rank, ranks.cross_size
        return cls(ranks.rank, ranks.size, *machine)

    def get_rank(self) -> int:
        return self.rank

    def get_size(self) -> int:
        return self.size

    def get_local_rank(self) -> int:
        return self.local_rank

    def get_num_agents(self) -> int:
        return self.cross_size

    def allgather(self, stuff: T) -> list[T]:
        return self._collectives().allgather_object(stuff) if self.size > 1 else [stuff]

    def gather(self, stuff: T) -> list[T] | None:
        return self._collectives().gather_object(stuff) if self.size > 1 else [stuff]

    def broadcast(self, stuff: T) -> T:
        return self._collectives().broadcast_object(stuff) if self.size > 1 else stuff

    def close(self) -> None:
        """There is nothing to close."""

    def _collectives(self) -> Any:
        if cluster.host:
            return cluster.host.collectives
        if master := workers.remote_master():
            return _ThroughMaster(master, self.rank, self.size)
        raise UsageError("DistributedContext: call its collectives inside `with core.init(...)`.")


class DummyDistributedContext(DistributedContext):
    """A worker that is alone."""

    def __init__(self) -> None:
        super().__init__(rank=0, size=1, local_rank=0, local_size=1)


@dataclass(frozen=True)
class _ThroughMaster:
    """The collectives of workers that a script has started. Only they unpickle what they send."""

    master: Any
    rank: int
    size: int

    def allgather_object(self, stuff: T) -> list[T]:
        found = self.master.exchange(self.rank, self.size, pickle.dumps(stuff))
        return list(map(pickle.loads, found))

    def gather_object(self, stuff: T) -> list[T] | None:
        found = self.allgather_object(stuff)
        return None if self.rank else found

    def broadcast_object(self, stuff: T) -> T | None:
        return self.allgather_object(None if self.rank else stuff)[0]
