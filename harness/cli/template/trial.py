"""Tells three spirals apart. Put your own data and model in their place."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import harness

ARMS = 3


def spirals(size: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    arm = torch.arange(size) % ARMS
    radius = 0.2 + 1.8 * torch.rand(size, generator=generator)
    angle = 2 * torch.pi * arm / ARMS + 2.5 * radius + 0.2 * torch.randn(size, generator=generator)
    points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
    return TensorDataset(points, arm)


class SpiralTrial(harness.Trial):
    def __init__(self, context: harness.TrialContext) -> None:
        self.context = context
        width = context.get_hparam("width")
        self.model = context.wrap_model(
            nn.Sequential(
                nn.Linear(2, width),
                nn.ReLU(),
                nn.Linear(width, width),
                nn.ReLU(),
                nn.Linear(width, ARMS),
            )
        )
        self.optimizer = context.build_optimizer("main", self.model)

    def build_training_data_loader(self) -> harness.DataLoader:
        batch_size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(spirals(1600, seed=0), batch_size=batch_size, shuffle=True)

    def build_validation_data_loader(self) -> harness.DataLoader:
        batch_size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(spirals(400, seed=1), batch_size=batch_size)

    def train_batch(self, batch: list[Tensor], epoch_idx: int, batch_idx: int) -> dict[str, Tensor]:
        points, arms = batch
        loss = F.cross_entropy(self.model(points), arms)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: list[Tensor], batch_idx: int) -> dict[str, Tensor]:
        points, arms = batch
        logits = self.model(points)
        return {
            "loss": F.cross_entropy(logits, arms),
            "accuracy": (logits.argmax(dim=1) == arms).float().mean(),
        }
