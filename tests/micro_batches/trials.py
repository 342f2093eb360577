"""A float32 classifier with all that usually makes a run depend on the number of ranks."""

import hashlib
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import harness
from tests.training.trials import timeless

SAMPLES, BATCH_SIZE, PIECE = 50, 20, 3  # 7 pieces with a short one; then a batch of 4 with another
CLASS_WEIGHTS = torch.tensor([0.3, 1.0, 2.5])
ADAMW = {"recipe": "torch.AdamW", "args": {"lr": 0.01}, "schedule": "cosine"}


def settings(optimizer=(), batches=8, **optimizations):
    return {
        "hyperparameters": {"global_batch_size": BATCH_SIZE},
        "optimizers": {"main": ADAMW | dict(optimizer)},
        "optimizations": {"micro_batch_size": PIECE, "aggregation_frequency": 3} | optimizations,
        "searcher": {"max_length": {"batches": batches}},
        "min_validation_period": {"batches": 4},
        "scheduling_unit": 3,
    }


def make_data(dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(SAMPLES, 1, 5, 5, generator=generator, dtype=dtype)
    return x, x.flatten(1)[:, :3].argmax(1)


def make_model(dropout=0.3):
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Linear(36, 3))


class Augmented:
    def __init__(self):
        self.x, self.y = make_data()

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        noise = torch.randn(1, 5, 5) + np.random.rand() + random.random()
        return self.x[index] + 0.1 * noise, self.y[index]


class Classifier(harness.Trial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(self.make_model())
        self.optimizer = context.build_optimizer("main", self.model)
        self.class_weights = CLASS_WEIGHTS.to(context.device)
        self.margins = context.wrap_reducer(lambda values: sum(values), "margins")

    def make_model(self):
        return make_model()

    def loader(self, data, **options):
        return harness.DataLoader(data, self.context.get_per_slot_batch_size(), **options)

    def build_training_data_loader(self):
        return self.loader(Augmented(), shuffle=True)

    def build_validation_data_loader(self):
        return harness.DataLoader(Augmented(), 8)

    def loss(self, batch):
        x, y = batch
        logits = self.model(x)
        self.margins.update(logits.detach().std(1).sum().cpu())
        return F.cross_entropy(logits, y, self.class_weights.to(logits.dtype))

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = self.loss(batch)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss, "noise": batch[0].mean()}

    def evaluate_batch(self, batch):
        return {"loss": self.loss(batch), "noise": torch.rand(())}

    def found(self):
        return {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}


class FitsInPieces(Classifier):
    dropout = 0

    def make_model(self):
        return nn.Sequential(nn.Flatten(), nn.Dropout(self.dropout), nn.Linear(25, 3))

    def loss(self, batch):
        if len(batch[0]) > 4:
            raise torch.OutOfMemoryError("no room")
        return super().loss(batch)


class FitsInPiecesWithDropout(FitsInPieces):
    dropout = 0.5


def sha256(state):
    raw = (tensor.reshape(-1).contiguous().view(torch.uint8) for tensor in state.values())
    return hashlib.sha256(torch.cat(list(raw)).numpy().tobytes()).hexdigest()


def outcome(results):
    """The weights' SHA-256, which all ranks must share, and every row of metrics."""
    assert not any(isinstance(result, str) for result in results), results
    [digest] = {sha256(result.found) for result in results}
    return digest, timeless(results[0].rows)
