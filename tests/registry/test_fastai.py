"""fastai's recipes, against fastai itself."""

from functools import partial

import pytest
import torch
from fastai import optimizer as fastai
from fastai.callback import schedule as _patches_learner  # noqa: F401
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import registry
from tests.registry import shapes
from tests.registry.problem import (
    assert_same_weights,
    batch,
    make_model,
    run,
    started,
    train,
)

BATCHES = 5
LEARNER = {"groups": [{"match": "body.0"}, {"match": "body"}], "no_decay": ["norms", "biases"]}


def make_learner(model, opt_func):
    loader = torch.utils.data.DataLoader([batch(step) for step in range(BATCHES)], batch_size=None)
    parts = [model.body[:1], model.body[1:], model.head]
    learner = Learner(
        DataLoaders(loader, [], device="cpu"),
        model,
        loss_func=nn.MSELoss(),
        opt_func=opt_func,
        splitter=lambda _: [list(part.parameters()) for part in parts],
    )
    learner.remove_cbs([cb for cb in learner.cbs if cb.name in ("recorder", "progress")])
    return learner


def fit(spec, epochs):
    model = make_model()
    setup = started(spec, model, total_steps=epochs * BATCHES)
    for epoch in range(epochs):
        setup.on_epoch(epoch)
        run(model, setup, BATCHES)
    return model


@pytest.mark.parametrize("name", ["Adam", "ranger", "Larc", "Lamb"])
def test_one_cycle_ends_at_the_learners_weights(name):
    theirs = make_model()
    learner = make_learner(theirs, getattr(fastai, name))
    learner.fit_one_cycle(3, slice(1e-3, 5e-2), wd=0.1, pct_start=0.3)
    args = {"lr": "slice(1e-3, 5e-2)", "wd": 0.1}
    schedule = {"name": "one_cycle", "pct_start": 0.3}
    spec = {"recipe": f"fastai.{name}", "args": args, "schedule": schedule, **LEARNER}
    assert_same_weights(fit(spec, 3), theirs, tolerance=1e-12)


def test_flat_cos_with_a_frozen_body_ends_at_the_learners_weights():
    theirs = make_model()
    learner = make_learner(theirs, fastai.RAdam)
    learner.freeze()
    learner.fit_flat_cos(3, slice(0.05), wd=0.1)
    args = {"lr": {"slice": 0.05}, "wd": 0.1}
    spec = {"recipe": "fastai.RAdam", "args": args, "schedule": "flat_cos", "freeze_to": -1}
    assert_same_weights(fit(spec | LEARNER, 3), theirs, tolerance=1e-12)
    assert torch.equal(theirs.body[0].weight, make_model().body[0].weight)
    assert not torch.equal(theirs.body[1].weight, make_model().body[1].weight)


def test_optim_wrapper_follows_the_learners_cycle():
    theirs = make_model()
    learner = make_learner(theirs, partial(fastai.OptimWrapper, opt=torch.optim.AdamW))
    learner.fit_one_cycle(2, slice(0.05))
    spec = {
        "recipe": "fastai.OptimWrapper",
        "args": {"opt": {"factory": "torch.AdamW"}, "lr": "slice(0.05)"},
        "groups": LEARNER["groups"],
        "schedule": "one_cycle",
    }
    assert_same_weights(fit(spec, 2), theirs, tolerance=1e-12)


def test_a_chain_may_mix_fastais_callbacks_with_the_users():
    own = "tests.registry.shapes"
    cbs = [
        {f"{own}:centre_gradient": {"strength": 0.5}},
        "l2_reg",
        {"average_grad": {"dampening": True}},
        f"{own}:running_max",
        f"{own}:scaled_step",
    ]
    bare = [
        partial(shapes.centre_gradient, strength=0.5),
        fastai.l2_reg,
        partial(fastai.average_grad, dampening=True),
        shapes.running_max,
        shapes.scaled_step,
    ]
    ours, theirs = make_model(), make_model()
    train(ours, registry.build("fastai.Optimizer", ours, cbs=cbs, lr=0.01, wd=0.1), 10)
    train(theirs, fastai.Optimizer(theirs.parameters(), bare, lr=0.01, wd=0.1, mom=0.9), 10)
    assert_same_weights(ours, theirs)


CHAINS = [
    *((name, {}) for name in ("SGD", "RMSProp", "Adam", "RAdam", "QHAdam", "Larc", "Lamb")),
    ("SGD", {"mom": 0.8}),
    ("RMSProp", {"mom": 0.8}),
    ("Adam", {"mom": 0.0}),
    ("RAdam", {"beta": 5.0}),
    ("QHAdam", {"nu_2": 0.6}),
    ("Larc", {"clip": False, "mom": 0.0}),
]


def awkward_parameters(device):
    torch.manual_seed(0)
    tensors = [
        torch.randn(3, 5),
        torch.zeros(4),
        torch.randn(()),
        torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        torch.randn(5, 3).t(),
    ]
    return [nn.Parameter(tensor.to(device, torch.float64)) for tensor in tensors]


def check_against_fastai(name, args, absences, device="cpu"):
    ours, theirs = awkward_parameters(device), awkward_parameters(device)
    fast = registry.build(f"fastai.{name}", [ours[:3], ours[3:]], **args)
    slow = getattr(fastai, name)([theirs[:3], theirs[3:]], **args)
    fast.state[ours[0]]["do_wd"] = slow.state[theirs[0]]["do_wd"] = False
    for absent in absences:
        for index, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
            gradient = torch.randn(mine.shape, dtype=mine.dtype, device=device)
            mine.grad, other.grad = (
                (None, None) if index in absent else (gradient, gradient.clone())
            )
        fast.step()
        slow.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)
    for mine, other in zip(ours, theirs, strict=True):
        assert fast.state[mine].keys() == slow.state[other].keys()
        for key, value in slow.state[other].items():
            assert torch.as_tensor(fast.state[mine][key] + 0.0 - value).abs().max() < 1e-9


@pytest.mark.parametrize(("name", "extra"), CHAINS)
@settings(max_examples=4)
@given(st.lists(st.sets(st.integers(0, 4), max_size=2), min_size=9, max_size=9), st.booleans())
def test_grouped_steps_keep_fastais_weights_and_state(name, extra, absences, decouple_wd):
    args = {"lr": slice(0.01, 0.1), "wd": 0.1, "decouple_wd": decouple_wd, **extra}
    check_against_fastai(name, args, absences)


@pytest.mark.parametrize("name", ["QHAdam", "Lamb"])
def test_a_group_too_large_for_the_cache_is_stepped_in_pieces(name):
    ours = [nn.Parameter(torch.randn(100_000, dtype=torch.float64)) for _ in range(7)]
    theirs = [nn.Parameter(parameter.detach().clone()) for parameter in ours]
    for mine, other in zip(ours, theirs, strict=True):
        mine.grad = other.grad = torch.randn_like(mine)
    registry.build(f"fastai.{name}", ours, lr=0.1, wd=0.1).step()
    getattr(fastai, name)(theirs, lr=0.1, wd=0.1).step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("args", "fused_calls"), [({}, 1), ({"foreach": False}, 0)])
def test_adams_chain_is_one_kernel_unless_the_args_say_otherwise(args, fused_calls):
    model = make_model()
    optimizer = registry.build("fastai.Adam", model, lr=0.01, **args)
    calls = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return function(*args, **kwargs or {})

    with Recorder():
        train(model, optimizer, 1)
    assert calls.count("_fused_adamw_") == fused_calls
    assert ("addcdiv_" in calls) == (not fused_calls)


def test_sparse_gradients_go_one_by_one():
    weights = []
    for make in (partial(registry.build, "fastai.SGD"), fastai.SGD):
        torch.manual_seed(0)
        table = nn.Embedding(5, 2, sparse=True)
        optimizer = make(list(table.parameters()), lr=0.1, wd=0.1)
        for row in range(3):
            table(torch.tensor([row, row])).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        weights.append(table.weight)
    assert torch.equal(*weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["Adam", "RMSProp", "QHAdam", "Lamb"])
def test_lower_precisions_agree_to_their_rounding(name, dtype):
    ours, theirs = (nn.Parameter(torch.linspace(1, 2, 40, dtype=dtype)) for _ in range(2))
    ours.grad, theirs.grad = (torch.linspace(-1, 1, 40, dtype=dtype) for _ in range(2))
    registry.build(f"fastai.{name}", [ours], lr=0.1).step()
    getattr(fastai, name)([theirs], lr=0.1).step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=4 * torch.finfo(dtype).eps)


def test_rmsprop_gets_the_eps_that_fastai_drops():
    optimizer = registry.build("fastai.RMSProp", make_model(), lr=0.1, eps=0.5)
    assert optimizer.hypers[0]["eps"] == 0.5


def test_freezing_survives_a_restore():
    def make(model):
        return fastai.Adam([list(part.parameters()) for part in model.children()], lr=0.1)

    original, model = make(make_model()), make_model()
    original.freeze()
    registry.family_of(make(model)).load_state_dict(registry.family_of(original).state_dict())
    assert not model.body[0].weight.requires_grad
    assert model.head.weight.requires_grad
