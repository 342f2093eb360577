"""PCGrad as people write it: one forward, a backward per task, and `.grad` read and assigned.

It needs no change, because `.grad` is the global gradient whenever a backward call returns.
"""

import torch
from pcgrad import PCGrad
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import harness

QUESTIONS = {"odd": {1, 3, 5, 7, 9}, "large": {5, 6, 7, 8, 9}, "has_loop": {0, 6, 8, 9}}


def digits():
    """1,437 training and 360 validation images, each with the answer to every question."""
    pixels, labels = load_digits(return_X_y=True)
    images = torch.Tensor(pixels) / 16
    answers = torch.Tensor([[int(digit in yes) for yes in QUESTIONS.values()] for digit in labels])
    held_out = torch.arange(len(images)) % 5 == 0
    return [TensorDataset(images[rows], answers[rows]) for rows in (~held_out, held_out)]


class ThreeQuestions(harness.Trial):
    def __init__(self, context):
        self.context = context
        self.training_set, self.validation_set = digits()
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, len(QUESTIONS)))
        self.model = context.wrap_model(model)
        adam = torch.optim.Adam(self.model.parameters(), lr=context.get_hparam("lr"))
        self.optimizer = context.wrap_optimizer(PCGrad(adam))

    def build_training_data_loader(self):
        batch_size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(self.training_set, batch_size, shuffle=True)

    def build_validation_data_loader(self):
        return harness.DataLoader(self.validation_set, self.context.get_per_slot_batch_size())

    def train_batch(self, batch, epoch_idx, batch_idx):
        images, answers = batch
        logits = self.model(images)
        losses = F.binary_cross_entropy_with_logits(logits, answers, reduction="none").mean(0)
        self.optimizer.pc_backward(losses)
        self.optimizer.step()
        return {"loss": losses.sum()}

    def evaluate_batch(self, batch, batch_idx):
        images, answers = batch
        correct = (self.model(images) > 0) == answers
        return {"accuracy": correct, **dict(zip(QUESTIONS, correct.T, strict=True))}
