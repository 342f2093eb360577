"""The names of `determined.pytorch`."""

from dataclasses import dataclass
from typing import Any

import torch

from harness.determined import samplers
from harness.determined.cluster import get_cluster_info
from harness.determined.context import PyTorchTrialContext
from harness.determined.context import SimpleReducer as _SimpleReducer
from harness.determined.data import DataLoader, TorchData, adapt_batch_sampler
from harness.determined.loading import CheckpointLoadContext, load_trial_from_checkpoint_path
from harness.determined.trainer import Trainer, init
from harness.determined.trial import PyTorchCallback, PyTorchTrial
from harness.determined.units import Batch, Epoch, TrainUnit
from harness.training.data import batches
from harness.training.data.batches import batch_length as data_length
from harness.training.reducers import MetricReducer, Reducer
from harness.training.schedulers import LRScheduler

__all__ = [
    "Batch",
    "CheckpointLoadContext",
    "ClipGradsL2Norm",
    "ClipGradsL2Value",
    "DataLoader",
    "Epoch",
    "LRScheduler",
    "MetricReducer",
    "PyTorchCallback",
    "PyTorchTrial",
    "PyTorchTrialContext",
    "Reducer",
    "TorchData",
    "TrainUnit",
    "Trainer",
    "_SimpleReducer",  # Determined exports it, despite the underscore.
    "adapt_batch_sampler",
    "data_length",
    "get_cluster_info",
    "init",
    "load_trial_from_checkpoint_path",
    "samplers",
    "to_device",
]


@dataclass(frozen=True)
class ClipGradsL2Norm:
    """For `clip_grads=`: scales the gradient down to this norm."""

    clip_value: float

    def __call__(self, parameters: list[torch.Tensor]) -> None:
        torch.nn.utils.clip_grad_norm_(parameters, self.clip_value)


@dataclass(frozen=True)
class ClipGradsL2Value:
    """For `clip_grads=`: clamps each element of the gradient to this magnitude."""

    clip_value: float

    def __call__(self, parameters: list[torch.Tensor]) -> None:
        torch.nn.utils.clip_grad_value_(parameters, self.clip_value)


def to_device(data: Any, device: torch.device | str, warned_types: Any = None) -> Any:
    """Move the tensors in any nesting."""
    return batches.to_device(data, torch.device(device))
