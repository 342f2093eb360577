"""Frozen layers under momentum and weight decay. They stay bit for bit as they were."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import harness


def digits():
    """1,437 training and 360 validation images, of 64 pixels each."""
    pixels, labels = load_digits(return_X_y=True)
    images, labels = torch.Tensor(pixels) / 16, torch.tensor(labels)
    held_out = torch.arange(len(images)) % 5 == 0
    return [TensorDataset(images[rows], labels[rows]) for rows in (~held_out, held_out)]


class FrozenLayers(harness.Trial):
    def __init__(self, context):
        self.context = context
        self.training_set, self.validation_set = digits()
        model = nn.Sequential(
            nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
        )
        model[0].requires_grad_(False)  # in the optimizer, but never given a gradient
        self.model = context.wrap_model(model)
        self.optimizer = context.build_optimizer("main", self.model)

    def build_training_data_loader(self):
        batch_size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(self.training_set, batch_size, shuffle=True)

    def build_validation_data_loader(self):
        return harness.DataLoader(self.validation_set, self.context.get_per_slot_batch_size())

    def train_batch(self, batch, epoch_idx, batch_idx):
        images, labels = batch
        loss = F.cross_entropy(self.model(images), labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": loss}

    def evaluate_batch(self, batch, batch_idx):
        images, labels = batch
        logits = self.model(images)
        return {"loss": F.cross_entropy(logits, labels), "accuracy": logits.argmax(1) == labels}
