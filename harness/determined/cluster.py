"""The trial that this process is running, and `get_cluster_info()`, which describes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from harness.determined import workers
from harness.errors import HarnessError

if TYPE_CHECKING:
    from harness.collectives import Collectives
    from harness.determined.context import PyTorchTrialContext
    from harness.determined.master import Master
    from harness.determined.units import Fit


@dataclass(frozen=True)
class Host:
    """What a script's `pytorch.init()`, `Trainer.fit()` and `core.init()` lead to."""

    context: PyTorchTrialContext
    fit: Callable[[Any, Fit], None]
    master: Master

    @property
    def is_managed(self) -> bool:
        return self.context.state.translation.is_managed

    @property
    def collectives(self) -> Collectives:
        return self.context.state.run.collectives_for_trial()


host: Host | None = None


def running_context(caller: str) -> PyTorchTrialContext:
    if host is None:
        raise HarnessError(f"{caller} needs a running trial: use it in the trial's methods.")
    return host.context


@dataclass(frozen=True)
class TrialInfo:
    """`get_cluster_info().trial`."""

    hparams: dict[str, Any]
    trial_id: int
    experiment_id: int
    trial_seed: int
    _config: dict[str, Any]
    _steps_completed: int


@dataclass(frozen=True)
class ClusterInfo:
    """What Determined's master would say of this run."""

    trial: TrialInfo
    latest_checkpoint: str | None
    user_data: dict[str, Any]
    slot_ids: list[int]
    gpu_uuids: list[str]
    container_addrs: list[str]
    container_rank: int
    container_slot_counts: list[int]
    task_id: str
    allocation_id: str
    task_type: str = "TRIAL"
    master_url: str = ""
    cluster_id: str = "local"
    agent_id: str = "local"


def get_cluster_info() -> ClusterInfo | None:
    """None unless `harness run` drives this process, or the one that has started it."""
    if host is None and (master := workers.remote_master()):
        return master.cluster_info()
    if host is None or not host.is_managed:
        return None
    context, origin = host.context, host.context.state.origin
    ranks, config, job = context.distributed, context.state.run.config, context.state.run.job
    hosts = [entry.partition(":")[0] for entry in job.hosts or config.distributed.hosts]
    return ClusterInfo(
        trial=TrialInfo(
            hparams=config.hyperparameters,
            trial_id=origin.trial_id or context.get_trial_id(),
            experiment_id=context.get_experiment_id(),
            trial_seed=context.get_trial_seed(),
            _config=context.get_experiment_config(),
            _steps_completed=origin.batches,
        ),
        latest_checkpoint=origin.storage_id or origin.location,
        user_data=config.data,
        slot_ids=list(range(ranks.local_size)),
        gpu_uuids=_gpu_uuids(context.device, ranks.local_size),
        container_addrs=hosts[: ranks.cross_size] or ["127.0.0.1"] * ranks.cross_size,
        container_rank=ranks.cross_rank,
        container_slot_counts=[ranks.local_size] * ranks.cross_size,
        task_id=context.get_run_folder().name,
        allocation_id=context.get_run_folder().name,
    )


def _gpu_uuids(device: Any, slots: int) -> list[str]:
    import torch

    module = torch.get_device_module(device)
    gpus = range(0 if device.type == "cpu" else min(slots, module.device_count()))
    return [f"GPU-{module.get_device_properties(index).uuid}" for index in gpus]
