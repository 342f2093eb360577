"""`core_context.preempt`: whether a signal or the searcher asks the script to end."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING

from harness.determined.core.distributed import DistributedContext

if TYPE_CHECKING:
    from harness.determined.master import Master


class PreemptMode(enum.Enum):
    """Who calls `should_preempt`: all workers in step, the chief alone, or any at any time."""

    WorkersAskChief = "WORKERS_ASK_CHIEF"
    ChiefOnly = "CHIEF_ONLY"
    WorkersAskMaster = "WORKERS_ASK_MASTER"


class PreemptContext:
    """A script that acknowledges a signal and then ends is interrupted, and can be resumed."""

    def __init__(self, master: Master, distributed: DistributedContext, mode: PreemptMode) -> None:
        self._master, self._distributed, self._mode = master, distributed, PreemptMode(mode)

    def should_preempt(self, auto_ack: bool = True) -> bool:
        rank = self._distributed.rank
        if rank and self._mode is PreemptMode.ChiefOnly:
            raise RuntimeError(
                f"rank {rank} called should_preempt(), but preempt_mode is ChiefOnly."
            )
        if self._mode is PreemptMode.WorkersAskChief:
            self._master.synchronize()
            answer = self._distributed.broadcast(not rank and self._master.wants_to_stop())
        else:
            answer = self._master.wants_to_stop()
        if answer and auto_ack:
            self.acknowledge_preemption_signal()
        return answer

    def acknowledge_preemption_signal(self) -> None:
        self._master.acknowledge()
