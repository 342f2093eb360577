"""Dividing the machine among the trials that run side by side."""

from __future__ import annotations

from dataclasses import dataclass, replace

from harness.collectives.rank_info import RankInfo
from harness.config import Config, Experiment
from harness.launch.placement import Placement, usable_cores

MOST_LOCAL_RANKS = 256


@dataclass(frozen=True)
class SlotGroup:
    """A share of the machine, on which trials run one after another."""

    gpus: tuple[int, ...] | None = None
    threads: int | None = None
    """For each rank."""

    def place(self, config: Config) -> Placement:
        return replace(Placement.from_config(config), gpus=self.gpus, threads=self.threads)


def check_ranks_fit(experiment: Experiment) -> None:
    """Refuse a number of ranks that would only bring this machine down."""
    config, most = experiment.config, max(MOST_LOCAL_RANKS, usable_cores())
    if config.resources.slots_per_trial > most and not config.distributed.hosts:
        raise experiment.error(
            ("resources", "slots_per_trial"),
            f"at most {most} ranks start on one machine; name others in distributed.hosts",
        )


def check_gpus(config: Config) -> None:
    """Refuse too few GPUs before the search starts, and not once for each trial."""
    placement = Placement.from_config(config)
    if not placement.hosts and placement.device != "cpu":
        rank_info = RankInfo(size=placement.ranks, local_size=placement.ranks)
        placement.gpu_for(rank_info, _visible_gpus(config))


def slot_groups(config: Config, trials: int) -> list[SlotGroup]:
    return divide(config, trials, cores=usable_cores(), gpus=_visible_gpus(config))


def divide(config: Config, trials: int, *, cores: int, gpus: int) -> list[SlotGroup]:
    """As many groups as the slots and `max_concurrent_trials` allow. A slot is a GPU or a core."""
    placement, resources = Placement.from_config(config), config.resources
    if placement.hosts:
        return [SlotGroup()]
    if placement.device == "cpu":
        gpus = 0
    slots = resources.max_slots or gpus or cores
    if gpus and not resources.share_gpus:
        slots = min(slots, gpus)
    count = min(slots // placement.ranks, config.searcher.max_concurrent_trials or trials, trials)
    if count <= 1:
        return [SlotGroup()]
    threads = max(cores // (count * placement.ranks), 1)
    return [SlotGroup(_gpus_of(group, placement.ranks, gpus), threads) for group in range(count)]


def _visible_gpus(config: Config) -> int:
    """How many GPUs the ranks will see."""
    from harness.devices import gpu_count  # Imports torch.

    devices = config.environment.by_name.get("CUDA_VISIBLE_DEVICES")
    if devices is not None and gpu_count():
        return sum(each.strip() not in ("", "-1") for each in devices.split(","))
    return gpu_count()


def _gpus_of(group: int, ranks: int, gpus: int) -> tuple[int, ...] | None:
    if not gpus:
        return None
    return tuple((group * ranks + rank) % gpus for rank in range(min(ranks, gpus)))
