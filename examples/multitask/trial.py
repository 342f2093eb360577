"""Two digits overlap in one image. One trunk serves two tasks: to read the upper and the lower."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import harness

TASKS = ["upper", "lower"]


def overlaid(images, labels, pairs):
    """Random pairs of 8 by 8 digits on a 10 by 10 canvas, two pixels apart each way."""
    generator = torch.Generator().manual_seed(0)
    upper, lower = torch.randint(len(images), (2, pairs), generator=generator)
    canvas = torch.maximum(F.pad(images[upper], (0, 2, 0, 2)), F.pad(images[lower], (2, 0, 2, 0)))
    return TensorDataset(canvas.flatten(1), labels[upper], labels[lower])


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(100, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU())
        self.heads = nn.ModuleList(nn.Linear(64, 10) for _ in TASKS)

    def forward(self, images):
        features = self.trunk(images)
        return [head(features) for head in self.heads]


class Multitask(harness.Trial):
    def __init__(self, context):
        self.context = context
        digits = load_digits()
        images, labels = torch.Tensor(digits.images) / 16, torch.tensor(digits.target)
        held_out = torch.arange(len(images)) % 5 == 0
        self.training_set = overlaid(images[~held_out], labels[~held_out], pairs=25_600)
        self.validation_set = overlaid(images[held_out], labels[held_out], pairs=5_000)
        self.model = context.wrap_model(TwoHeads())
        self.optimizer = context.build_optimizer("main", self.model)

    def build_training_data_loader(self):
        batch_size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(self.training_set, batch_size, shuffle=True)

    def build_validation_data_loader(self):
        return harness.DataLoader(self.validation_set, self.context.get_per_slot_batch_size())

    def train_batch(self, batch, epoch_idx, batch_idx):
        images, *labels = batch
        losses = list(map(F.cross_entropy, self.model(images), labels))
        self.context.backward(losses)  # A list, so `combine` decides how the gradients meet.
        self.context.step_optimizer(self.optimizer)
        return {"loss": sum(losses)}

    def evaluate_batch(self, batch, batch_idx):
        images, *labels = batch
        correct = torch.stack(self.model(images)).argmax(-1) == torch.stack(labels)
        return {"accuracy": correct, **dict(zip(TASKS, correct, strict=True))}
