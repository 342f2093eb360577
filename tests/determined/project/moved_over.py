"""The model of `Clipped` in a native trial, which validates the weights that it starts from."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import harness


class MovedOver(harness.Trial):
    def __init__(self, context):
        self.context = context
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
        self.model = context.wrap_model(model.double())
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(model.parameters(), lr=0.0))

    def build_training_data_loader(self):
        inputs = torch.from_numpy(np.random.RandomState(2).randn(16, 3))
        return harness.DataLoader(
            TensorDataset(inputs, (inputs[:, 0] * inputs[:, 1] > 0).long()), 8
        )

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, samples, epoch, index):
        self.context.backward(loss := self.evaluate_batch(samples, index)["validation_loss"])
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, samples, index):
        return {"validation_loss": nn.functional.cross_entropy(self.model(samples[0]), samples[1])}
