"""A small float64 regression problem, and the plain loop that the tests train it with."""

from collections import OrderedDict

import torch
from torch import nn

import registry


def make_model(bias=True):
    torch.manual_seed(0)
    norm = nn.LayerNorm(6) if bias else nn.Identity()
    body = nn.Sequential(nn.Linear(4, 6, bias), norm, nn.Tanh(), nn.Linear(6, 5, bias), nn.Tanh())
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(5, 2, bias))).double()


def batch(step):
    generator = torch.Generator().manual_seed(step)
    inputs = torch.randn(8, 4, generator=generator, dtype=torch.float64)
    return inputs, inputs[:, :2].sin() + inputs[:, 2:]


def backward(model, step):
    inputs, targets = batch(step)
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    return loss


def train(model, optimizer, steps, *, closure=False, after_step=lambda: None):
    for step in range(steps) if isinstance(steps, int) else steps:

        def evaluate(step=step):
            model.zero_grad()
            return backward(model, step)

        evaluate()
        optimizer.step(evaluate) if closure else optimizer.step()
        after_step()
    return model


def run(model, setup, steps):
    closure = setup.family.needs_closure
    return train(model, setup.optimizer, steps, closure=closure, after_step=setup.after_step)


def started(spec, model, total_steps=20, **options):
    setup = registry.assemble(spec, model, **options)
    setup.start(total_steps, lambda unit, n: n * {"epochs": 5, "batches": 1}[unit])
    return setup


def assert_same_weights(first, second, tolerance=1e-9):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)


def assert_same_state(first, second):
    if isinstance(first, torch.Tensor):
        assert first.dtype == second.dtype
        assert torch.equal(first, second)
    elif isinstance(first, dict):
        assert first.keys() == second.keys()
        for key in first:
            assert_same_state(first[key], second[key])
    elif isinstance(first, list | tuple):
        for pair in zip(first, second, strict=True):
            assert_same_state(*pair)
    else:
        assert first == second
