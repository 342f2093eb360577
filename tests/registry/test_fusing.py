"""torch's recipes are fused by default, and that never changes a result."""

import pytest
import torch
from torch import nn

import registry
from tests.registry.problem import assert_same_weights, make_model, train


def is_fused(optimizer):
    return bool(optimizer.param_groups[0]["fused"])


def recipe_and_plain(name, make, **args):
    torch.manual_seed(0)
    ours = make()
    torch.manual_seed(0)
    theirs = make()
    plain = getattr(torch.optim, name)(theirs.parameters(), **args)
    return (ours, registry.build(f"torch.{name}", ours, **args)), (theirs, plain)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad"])
def test_fused_unless_the_args_say_otherwise(name):
    model = make_model()
    optimizer = registry.build(f"torch.{name}", model)
    train(model, optimizer, 2)
    assert is_fused(optimizer)
    for args in ({"fused": False}, {"foreach": True}, {"foreach": False}):
        assert not is_fused(registry.build(f"torch.{name}", model, **args))


def test_lazy_and_complex_parameters_are_not_fused():
    for model in (nn.LazyLinear(2), nn.Linear(2, 2, dtype=torch.complex64)):
        assert not is_fused(registry.build("torch.Adam", model))


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_sparse_gradients_work(name):
    pairs = recipe_and_plain(name, lambda: nn.Embedding(5, 2, sparse=True), lr=0.1)
    for table, optimizer in pairs:
        for row in range(3):
            optimizer.zero_grad()
            table(torch.tensor([row, 4])).square().sum().backward()
            optimizer.step()
    assert_same_weights(pairs[0][0], pairs[1][0], tolerance=0)


@pytest.mark.parametrize("dampening", [0, 0.5])
@pytest.mark.parametrize("closure", [False, True])
def test_a_parameter_may_join_momentum_late(dampening, closure):
    pairs = recipe_and_plain("SGD", make_model, lr=0.1, momentum=0.9, dampening=dampening)
    for model, optimizer in pairs:
        for thawed in (False, True):
            model.body.requires_grad_(thawed)
            train(model, optimizer, 3, closure=closure)
    assert_same_weights(pairs[0][0], pairs[1][0])


def test_a_gradient_may_be_laid_out_unlike_its_parameter(device="cpu"):
    def make():
        return (
            nn.Conv2d(3, 4, 2, bias=False)
            .to(device, torch.float64)
            .to(memory_format=torch.channels_last)
        )

    pairs = recipe_and_plain("AdamW", make, lr=0.1)
    for model, optimizer in pairs:
        model.weight.grad = torch.randn(
            4, 3, 2, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(1)
        ).to(device)
        optimizer.step()
    assert is_fused(pairs[0][1])
    assert_same_weights(pairs[0][0], pairs[1][0])
