"""Data and weights from formulas, so that they are the same under any version of torch."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def waves(shape, phase):
    count = torch.Size(shape).numel()
    return torch.sin(torch.arange(count, dtype=torch.float64) ** 2 + phase).reshape(shape)


def points(count):
    x = waves((count, 3), 0.5)
    return TensorDataset(x, torch.sin(2 * x[:, :2] + x[:, 1:]))


def filled(model):
    for number, parameter in enumerate(model.double().parameters()):
        parameter.data.copy_(waves(parameter.shape, number + 1) / 2)
    return model


def network(*middle):
    layers = nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)
    return filled(nn.Sequential(*layers))


def must_break_off(context, batch_idx):
    """Only a run that began at batch 0 does, so one that starts over never reaches its end."""
    is_due = batch_idx == context.get_data_config().get("break_off_at")
    return is_due and context.get_initial_batch() == 0
