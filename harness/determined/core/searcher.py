"""`core_context.searcher`: the lengths to train for, as Determined gave them before 0.38."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from harness.determined.core.distributed import DistributedContext

if TYPE_CHECKING:
    from harness.determined.master import Master


class Unit(enum.Enum):
    """The unit of `searcher.max_length`."""

    EPOCHS = "EPOCHS"
    RECORDS = "RECORDS"
    BATCHES = "BATCHES"


class SearcherMode(enum.Enum):
    """Who goes through the operations: all workers in step, or the chief alone."""

    WorkersAskChief = "WORKERS_ASK_CHIEF"
    ChiefOnly = "CHEIF_ONLY"  # as Determined spells it


class SearcherOperation:
    """Asks the script to train until it has reached `length` in all, and to report its metric."""

    def __init__(self, master: Master, length: int, rank: int) -> None:
        self._master, self._rank = master, rank
        self.length = length
        self.is_completed = False

    def report_progress(self, length: float) -> None:
        self._require_chief("report_progress")

    def report_completed(self, searcher_metric: Any) -> None:
        self._require_chief("report_completed")
        if self.is_completed:
            raise RuntimeError("op.report_completed() was called twice for one operation.")
        try:
            value = float(searcher_metric)
        except (TypeError, ValueError):
            message = f"op.report_completed() takes a number, not {searcher_metric!r}."
            raise ValueError(message) from None
        self._master.complete_operation(self.length, value)
        self.is_completed = True

    def _require_chief(self, method: str) -> None:
        if self._rank:
            raise RuntimeError(f"rank {self._rank} called op.{method}(), but only the chief may.")


class SearcherContext:
    """Under ASHA there is an operation for each rung that the trial gets to. Otherwise, one."""

    def __init__(self, master: Master, distributed: DistributedContext) -> None:
        self._master, self._distributed = master, distributed

    def operations(
        self, searcher_mode: SearcherMode = SearcherMode.WorkersAskChief, auto_ack: bool = True
    ) -> Iterator[SearcherOperation]:
        rank = self._distributed.rank
        is_shared = SearcherMode(searcher_mode) is SearcherMode.WorkersAskChief
        if rank and not is_shared:
            raise RuntimeError(f"rank {rank} called operations(), but searcher_mode is ChiefOnly.")
        length: int | None = 0
        while True:
            length = None if rank else self._master.next_operation(after=length or 0)
            if (length := self._distributed.broadcast(length) if is_shared else length) is None:
                return
            yield (operation := SearcherOperation(self._master, length, rank))
            if not (rank or operation.is_completed):
                raise RuntimeError("the chief must call op.report_completed() for each operation.")

    def acknowledge_out_of_ops(self) -> None:
        """Nothing waits for this."""

    def get_configured_units(self) -> Unit | None:
        unit = self._master.configured_unit()
        return Unit(unit.upper()) if unit else None
