"""What holds for every recipe, built in or not."""

import copy
import io
from functools import partial

import pytest
import pytorch_optimizer
import schedulefree
import timm.optim
import torch
from fastai import optimizer as fastai

import registry
from tests.registry import shapes
from tests.registry.problem import (
    assert_same_state,
    assert_same_weights,
    backward,
    make_model,
    run,
    started,
    train,
)

SHAPES = "tests.registry.shapes"
LR = {"lr": 0.01}
ADAM = {"recipe": "torch.Adam", "args": LR}


def on_parameters(factory, **args):
    return lambda model: factory(list(model.parameters()), **args)


def around_adam(wrapper, adam=torch.optim.Adam, **args):
    return lambda model: wrapper(adam(list(model.parameters()), **LR), **args)


def same_args(recipe, factory, **args):
    return {"recipe": recipe, "args": args}, on_parameters(factory, **args)


CASES = {
    **{
        name: same_args(name, getattr(torch.optim, name.removeprefix("torch.")), **LR)
        for name in registry.names()
        if name.startswith("torch.") and name != "torch.SparseAdam"
    },
    **{
        f"fastai.{name}": same_args(f"fastai.{name}", getattr(fastai, name), wd=0.1, **LR)
        for name in ("SGD", "RMSProp", "Adam", "RAdam", "QHAdam", "Larc", "Lamb", "ranger")
    },
    "torch.LBFGS": same_args("torch.LBFGS", torch.optim.LBFGS, lr=0.1, max_iter=2),
    "nesterov": same_args("torch.SGD", torch.optim.SGD, momentum=0.9, nesterov=True, **LR),
    "fastai.Optimizer": (
        {"recipe": "fastai.Optimizer", "args": {"cbs": ["average_grad", "momentum_step"], **LR}},
        on_parameters(fastai.Optimizer, cbs=[fastai.average_grad, fastai.momentum_step], **LR),
    ),
    "fastai.OptimWrapper": (
        {"recipe": "fastai.OptimWrapper", "args": {"opt": "torch.AdamW", **LR}},
        on_parameters(fastai.OptimWrapper, opt=torch.optim.AdamW, **LR),
    ),
    "fastai.Lookahead": (
        {"recipe": "fastai.Lookahead", "args": {"opt": {**ADAM, "recipe": "fastai.Adam"}, "k": 3}},
        around_adam(fastai.Lookahead, fastai.Adam, k=3),
    ),
    "schedulefree": same_args(
        "schedulefree:AdamWScheduleFree", schedulefree.AdamWScheduleFree, warmup_steps=3, **LR
    ),
    "schedulefree wrapper": (
        {"recipe": "schedulefree:ScheduleFreeWrapper", "args": {"base": {"recipe": "torch.SGD"}}},
        lambda model: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(model.parameters())),
    ),
    "timm.Lion": same_args("timm.optim:Lion", timm.optim.Lion, **LR),
    "timm.Lamb": same_args("timm.optim:Lamb", timm.optim.Lamb, **LR),
    "timm factory": (
        {
            "recipe": "timm.optim:create_optimizer_v2",
            "takes": "module",
            "args": {"opt": "lookahead_adamw", "weight_decay": 0.1, **LR},
        },
        partial(timm.optim.create_optimizer_v2, opt="lookahead_adamw", weight_decay=0.1, **LR),
    ),
    "AdaBelief": same_args("pytorch_optimizer:AdaBelief", pytorch_optimizer.AdaBelief, **LR),
    "MADGRAD": same_args("pytorch_optimizer:MADGRAD", pytorch_optimizer.MADGRAD, **LR),
    "Prodigy": same_args("pytorch_optimizer:Prodigy", pytorch_optimizer.Prodigy),
    "pytorch_optimizer.Lookahead": (
        {"recipe": "pytorch_optimizer:Lookahead", "args": {"optimizer": ADAM, "k": 3}},
        around_adam(pytorch_optimizer.Lookahead, k=3),
    ),
    "holder": (
        {"recipe": f"{SHAPES}:Projector", "args": {"optimizer": ADAM}},
        around_adam(shapes.Projector),
    ),
    "two-step SAM": (
        {"recipe": f"{SHAPES}:TwoStepSam", "args": {"base_optimizer": {"factory": "torch.Adam"}}},
        on_parameters(shapes.TwoStepSam, base_optimizer=torch.optim.Adam),
    ),
    "fastai 1": (
        {"recipe": f"{SHAPES}:caching_adam", "takes": "module", "args": {"wd": 0.1, **LR}},
        partial(shapes.caching_adam, wd=0.1, **LR),
    ),
}
SET_UPS = {
    "several recipes": {
        "recipe": "fastai.Adam",
        "args": LR,
        "groups": [{"ndim": 2, "exclude": "head", "recipe": "torch.Muon"}, {"match": "head"}],
        "no_decay": ["norms", "biases"],
        "wrappers": [{"lookahead": {"k": 3}}, "ema"],
    },
    "layer decay": {
        "recipe": "torch.AdamW",
        "layer_decay": 0.5,
        "no_decay": ["biases"],
        "groups": [{"match": "body.1", "frozen": True}],
        "schedule": "torch.OneCycleLR",
    },
    "slice": {"recipe": "fastai.ranger", "args": {"lr": "slice(1e-2)"}, "groups": [{"ndim": 1}]},
    "sam": {**ADAM, "wrappers": ["sam"]},
}
SPECS = {name: spec for name, (spec, _) in CASES.items()} | SET_UPS
UNSHARDABLE = {
    "torch.LBFGS", "timm.Lamb", "timm factory", "Prodigy", "pytorch_optimizer.Lookahead",
    "two-step SAM", "fastai 1", "sam",
}  # fmt: skip


def model_for(name):
    return make_model(bias=name != "torch.Muon")


def set_up(name, **options):
    model = model_for(name)
    return model, started({"schedule": "one_cycle", **SPECS[name]}, model, **options)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_every_built_in_recipe_is_covered():
    built_in = {name for name in registry.names() if name.startswith(("torch.", "fastai."))}
    assert built_in - CASES.keys() == {"torch.SparseAdam"}  # See test_fusing.py.


@pytest.mark.parametrize("name", CASES)
def test_a_recipe_steps_like_the_bare_optimizer(name):
    spec, make_bare = CASES[name]
    ours, theirs = model_for(name), model_for(name)
    run(ours, started(spec, ours), 14)
    bare = make_bare(theirs)
    if name.startswith("schedulefree"):
        bare.train()
    train(theirs, bare, 14, closure=name in ("torch.LBFGS", "two-step SAM"))
    assert_same_weights(ours, theirs)
    assert not torch.equal(ours.head.weight, model_for(name).head.weight)


@pytest.mark.parametrize("saved_at", [0, 7])
@pytest.mark.parametrize("name", SPECS)
def test_a_restored_optimizer_tracks_the_original_bit_for_bit(name, saved_at):
    model, setup = set_up(name)
    run(model, setup, saved_at)
    twin, restored = set_up(name)
    twin.load_state_dict(model.state_dict())
    restored.family.load_state_dict(through_a_file(setup.family.state_dict()))
    restored.load_state_dict(through_a_file(setup.state_dict()))
    run(model, setup, range(saved_at, 14))
    run(twin, restored, range(saved_at, 14))
    assert_same_weights(model, twin, tolerance=0)
    assert_same_state(setup.family.state_dict(), restored.family.state_dict())


@pytest.mark.parametrize("name", SPECS)
def test_loading_leaves_the_given_state_alone(name):
    model, setup = set_up(name)
    run(model, setup, 3)
    state = setup.family.state_dict()
    before = copy.deepcopy(state)
    twin, restored = set_up(name)
    restored.family.load_state_dict(state)
    run(twin, restored, 3)
    assert_same_state(state, before)


def step_shards(model, shards, steps):
    for step in steps:
        model.zero_grad()
        backward(model, step)
        for shard in shards:
            shard.optimizer.step()
            shard.after_step()


@pytest.mark.parametrize("name", sorted(SPECS.keys() - UNSHARDABLE))
def test_shards_step_and_save_like_the_whole_on_any_number_of_ranks(name):
    whole_model, whole = set_up(name)
    model, spec = model_for(name), {"schedule": "one_cycle", **SPECS[name]}
    shards = [started(spec, model, shard=(rank, 2)) for rank in range(2)]
    run(whole_model, whole, 7)
    step_shards(model, shards, range(7))
    merged = shards[0].merge_shards([shard.export_shard() for shard in shards])
    assert_same_state(merged, whole.family.state_dict())

    progress = shards[0].state_dict()
    shards = [started(spec, model, shard=(rank, 9)) for rank in range(9)]  # Some get nothing.
    for shard in shards:
        shard.load_merged(merged)
        shard.load_state_dict(progress)
    run(whole_model, whole, range(7, 13))
    step_shards(model, shards, range(7, 13))
    assert_same_weights(model, whole_model, tolerance=0)
    merged = shards[0].merge_shards([shard.export_shard() for shard in shards])
    assert_same_state(merged, whole.family.state_dict())


@pytest.mark.parametrize("name", sorted(UNSHARDABLE))
def test_what_cannot_be_sharded_is_refused(name):
    with pytest.raises(registry.RecipeError, match=r"turn off optimizations\.shard_optimizer"):
        set_up(name, shard=(0, 2))


def test_shares_are_balanced_in_what_trains():
    layers = [torch.nn.Linear(10 + width, 20) for width in range(30)]
    model = torch.nn.Sequential(torch.nn.Linear(300, 300), *layers)
    spec = {**ADAM, "groups": [{"match": "0", "frozen": True}]}
    setup = registry.assemble(spec, model, shard=(1, 4))
    loads = [sum(p.numel() for p in share if p.requires_grad) for share in setup.shares]
    assert max(loads) <= 1.1 * sum(loads) / 4
    assert set(setup.family.parameters()) == set(setup.shares[1])
    assert set(setup.parameters()) == set(model.parameters())


def test_shards_that_drifted_apart_are_not_merged():
    shards = [registry.assemble(ADAM, make_model(), shard=(rank, 2)) for rank in range(2)]
    shards[1].family.set_hyper("lr", 0.5)
    with pytest.raises(registry.RecipeError, match="couples parameters"):
        shards[0].merge_shards([shard.export_shard() for shard in shards])
