"""How many ranks a trial has, where they run, and how they talk."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import UsageError
from harness.formatting import count

if TYPE_CHECKING:
    from harness.collectives.rank_info import RankInfo
    from harness.config import Config

_TIMEOUT = 1800.0


@dataclass(frozen=True)
class Placement:
    """The ranks to start for one launch, and the devices, threads and back end that they get."""

    ranks: int = 1
    backend: str = "auto"
    device: str = "auto"
    share_gpus: bool = False
    gpus: tuple[int, ...] | None = None
    """Indices among the visible GPUs. None is all of them."""
    threads: int | None = None
    """CPU threads per rank. None is OMP_NUM_THREADS, or else an equal share of the machine."""
    timeout: float | None = _TIMEOUT
    """Seconds without progress on any rank that make a hang. None is no limit."""
    hosts: tuple[str, ...] = ()
    """`host:slots` entries, filled in order. Empty for this machine alone."""
    cycle_time: float | None = None
    """Horovod's cycle in milliseconds."""
    shared_memory: bool | None = None
    """Whether to sum CPU tensors through it, where that is possible. None leaves it to `auto`."""
    min_ranks: int | None = None
    """The fewest that will do when machines are lost. None is all of `ranks`."""
    host_timeout: float = 120.0
    """Seconds that another machine may be out of reach before it counts as lost."""

    @classmethod
    def from_config(cls, config: Config) -> Placement:
        resources, distributed = config.resources, config.distributed
        return cls(
            ranks=max(resources.slots_per_trial, 1),
            backend=distributed.backend,
            device=resources.device if resources.slots_per_trial else "cpu",
            share_gpus=resources.share_gpus,
            threads=resources.cpu_threads,
            timeout=float(distributed.timeout),
            hosts=tuple(distributed.hosts),
            cycle_time=config.optimizations.tensor_fusion_cycle_time,
            shared_memory=distributed.shared_memory,
            min_ranks=resources.min_slots,
            host_timeout=float(distributed.host_timeout),
        )

    @property
    def wants_shared_memory(self) -> bool:
        return self.backend == "auto" if self.shared_memory is None else self.shared_memory

    @property
    def start_timeout(self) -> float:
        """Seconds for the ranks to import their code and find each other."""
        # Where machines come and go, a rank that is late may well be lost.
        return max(self.timeout or _TIMEOUT, 0.0 if self.min_ranks else 600.0)

    def check_size(self, launcher: str, size: int) -> None:
        """Raises UsageError unless the trial may train on as many ranks as a launcher started."""
        started = f"{launcher} started {count(size, 'rank')}"
        if self.min_ranks and size < self.min_ranks:
            raise UsageError(
                f"{started}, but resources.min_slots is {self.min_ranks}. Lower it, or have "
                f"{launcher} wait for more machines."
            )
        if self.ranks > 1 and not (self.min_ranks or self.ranks) <= size <= self.ranks:
            hint = " If machines come and go, set resources.min_slots." if size < self.ranks else ""
            raise UsageError(
                f"{started}, but resources.slots_per_trial is {self.ranks}. Start one process per "
                f"slot, or pass --set resources.slots_per_trial={size}.{hint}"
            )

    def slots_by_host(self) -> dict[str, int]:
        """How many ranks go to each host that gets any."""
        slots: dict[str, int] = {}
        for host, offered in map(_host_and_slots, self.hosts):
            if taken := min(offered, self.ranks - sum(slots.values())):
                slots[host] = slots.get(host, 0) + taken
        if self.hosts and sum(slots.values()) < self.ranks:
            raise UsageError(
                f"resources.slots_per_trial is {self.ranks}, but distributed.hosts has only "
                f"{sum(slots.values())} slots. Add hosts, or lower it."
            )
        return slots

    def host_by_rank(self) -> list[str]:
        return [host for host, slots in self.slots_by_host().items() for _ in range(slots)]

    def without(self, lost: Collection[str]) -> Placement:
        """As many of the ranks as the other hosts have room for, which may be none."""
        hosts = tuple(entry for entry in self.hosts if _host_and_slots(entry)[0] not in lost)
        room = sum(slots for _, slots in map(_host_and_slots, hosts))
        return replace(self, hosts=hosts, ranks=min(self.ranks, room)) if lost else self

    def threads_for(self, rank_info: RankInfo) -> int:
        if self.threads is not None:
            return self.threads
        chosen = os.environ.get("OMP_NUM_THREADS", "")
        if chosen.isdecimal() and int(chosen) > 0:
            return int(chosen)
        if "SLURM_CPUS_PER_TASK" in os.environ and "SLURM_STEP_ID" in os.environ:
            tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
            if tasks == rank_info.size:  # Each rank is a task, with cores of its own.
                return min(int(os.environ["SLURM_CPUS_PER_TASK"]), usable_cores())
        return max(1, usable_cores() // rank_info.local_size)

    def gpu_for(self, rank_info: RankInfo, visible: int) -> int | None:
        """The index of this rank's GPU among `visible` ones, or None to train on the CPU."""
        gpus = tuple(range(visible)) if self.gpus is None else self.gpus
        if self.device == "cpu" or (self.device == "auto" and not gpus):
            return None
        if not gpus or max(gpus) >= visible:
            raise UsageError(
                f"The trial asks for a GPU that is not there: torch sees {visible}. Check the "
                "driver and CUDA_VISIBLE_DEVICES, or set resources.device: cpu."
            )
        if rank_info.local_size > len(gpus) and not self.share_gpus:
            raise UsageError(
                f"resources.slots_per_trial puts {rank_info.local_size} ranks on a machine with "
                f"{count(len(gpus), 'GPU')}. Lower it, or set resources.device: cpu. To test "
                "on fewer GPUs than ranks, set resources.share_gpus: true."
            )
        return gpus[rank_info.local_rank % len(gpus)]


def _host_and_slots(entry: str) -> tuple[str, int]:
    # ssh would take a name that starts with a dash for an option.
    if not (found := re.fullmatch(r"(\w[\w.-]*):([1-9][0-9]*)", entry, re.ASCII)):
        raise UsageError(f"distributed.hosts: {entry!r} should look like node1:4.")
    return found[1], int(found[2])


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # No such file, or a quota of "max".
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
