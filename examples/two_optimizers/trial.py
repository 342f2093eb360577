"""Two optimizers over two parts of one model, each with its own zero_grad, backward and step."""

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


class TwoOptimizers(harness.Trial):
    def __init__(self, context):
        self.context = context
        self.training_set, self.validation_set = digits()
        body, head = nn.Sequential(nn.Linear(64, 64), nn.Tanh()), nn.Linear(64, 10)
        self.model = context.wrap_model(nn.Sequential(body, head))
        self.head_optimizer = context.build_optimizer("head", head)
        self.body_optimizer = context.build_optimizer("body", body)

    def build_training_data_loader(self):
        batch_size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(self.training_set, batch_size, shuffle=True)

    def build_validation_data_loader(self):
        return harness.DataLoader(self.validation_set, self.context.get_per_slot_batch_size())

    def train_batch(self, batch, epoch_idx, batch_idx):
        images, labels = batch
        # The head moves first, and the body then adapts to it. Each backward reaches both parts,
        # and the next zero_grad drops what was not meant for its own, as in serial code.
        for optimizer in (self.head_optimizer, self.body_optimizer):
            optimizer.zero_grad()
            loss = F.cross_entropy(self.model(images), labels)
            loss.backward()
            optimizer.step()
        return {"loss": loss}

    def evaluate_batch(self, batch, batch_idx):
        images, labels = batch
        logits = self.model(images)
        return {"loss": F.cross_entropy(logits, labels), "accuracy": logits.argmax(1) == labels}
