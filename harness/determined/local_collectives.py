"""Collectives among the ranks of one machine."""

from typing import Any, TypeVar

T = TypeVar("T")


class LocalCollectives:
    """The `_local` collectives concern one machine, but the ranks of all must call them."""

    local_rank: int
    cross_rank: int

    def allgather(self, stuff: T) -> list[T]:
        raise NotImplementedError

    def allgather_local(self, stuff: T) -> list[T]:
        found = self.allgather((self.cross_rank, stuff))
        return [each for machine, each in found if machine == self.cross_rank]

    def gather_local(self, stuff: T) -> list[T] | None:
        found = self.allgather_local(stuff)
        return None if self.local_rank else found

    def broadcast_local(self, stuff: Any = None) -> Any:
        return self.allgather_local(None if self.local_rank else stuff)[0]
