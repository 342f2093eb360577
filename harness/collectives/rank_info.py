"""A rank's place among the others."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    """A rank's number among all ranks, on its machine (`local`), and its machine's (`cross`)."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    cross_rank: int = 0
    cross_size: int = 1
    column_rank: int = 0
    column_size: int = 1
    """Among the ranks with this local rank. It differs from `cross` on machines of unequal size."""

    @classmethod
    def among(cls, machines: list[str], rank: int) -> "RankInfo":
        """The place of `rank`, given the machine of every rank."""
        here = machines[rank]
        distinct = list(dict.fromkeys(machines))
        local_rank = machines[:rank].count(here)
        column = [machine for machine in distinct if machines.count(machine) > local_rank]
        return cls(
            rank=rank,
            size=len(machines),
            local_rank=local_rank,
            local_size=machines.count(here),
            cross_rank=distinct.index(here),
            cross_size=len(distinct),
            column_rank=column.index(here),
            column_size=len(column),
        )
