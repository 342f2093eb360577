import pytest
import torch
from torch import nn

import registry
from tests.registry.problem import assert_same_weights, make_model, run, started, train


def names_by_group(model, **spec):
    setup = registry.assemble({"recipe": "torch.AdamW", **spec}, model)
    names = {tensor: name for name, tensor in model.named_parameters()}
    return [[names[p] for p in group["params"]] for group in setup.family.param_groups]


def trainable(model):
    return {name.rpartition(".")[0] for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        ({"match": "head"}, ["head.weight", "head.bias"]),
        ({"match": ["body.0.*", "head.bias"]}, ["body.0.weight", "body.0.bias", "head.bias"]),
        ({"type": "torch.nn.LayerNorm"}, ["body.1.weight", "body.1.bias"]),
        ({"ndim": 2, "exclude": "head"}, ["body.0.weight", "body.3.weight"]),
        ({"type": "Linear", "match": "body.*.bias"}, ["body.0.bias", "body.3.bias"]),
    ],
)
def test_a_group_takes_what_meets_all_its_conditions(group, expected):
    chosen, rest = names_by_group(make_model(), groups=[group])
    assert chosen == expected
    assert len(chosen) + len(rest) == 8


def test_the_first_group_that_fits_wins():
    first, second, _ = names_by_group(make_model(), groups=[{"match": "head"}, {"ndim": 2}])
    assert "head.weight" in first
    assert "head.weight" not in second


def test_a_tied_parameter_answers_to_each_name_and_is_stepped_once():
    model = nn.ModuleDict({"embed": nn.Embedding(3, 3), "out": nn.Linear(3, 3)})
    model["out"].weight = model["embed"].weight
    groups = names_by_group(model, groups=[{"match": "out.weight"}])
    assert groups == [["embed.weight"], ["out.bias"]]


def test_settings_decay_and_layers_equal_groups_written_by_hand():
    ours, theirs = make_model(), make_model()
    spec = {
        "recipe": "torch.AdamW",
        "args": {"lr": 0.1, "weight_decay": 0.3},
        "groups": [{"match": "head", "args": {"lr": 0.02, "betas": [0.5, 0.9]}}],
        "no_decay": ["norms", "biases"],
        "layer_decay": 0.5,
    }
    run(ours, started(spec, ours), 8)
    body, head = theirs.body, {"lr": 0.02, "betas": (0.5, 0.9)}
    groups = [
        {"params": [body[0].weight], "lr": 0.1 / 8, "weight_decay": 0.3},
        {"params": [body[0].bias], "lr": 0.1 / 8},
        {"params": body[1].parameters(), "lr": 0.1 / 4},
        {"params": [body[3].weight], "lr": 0.1 / 2, "weight_decay": 0.3},
        {"params": [body[3].bias], "lr": 0.1 / 2},
        {"params": [theirs.head.weight], "weight_decay": 0.3, **head},
        {"params": [theirs.head.bias], **head},
    ]
    assert_same_weights(ours, train(theirs, torch.optim.AdamW(groups, weight_decay=0), 8))


def test_named_layers_leave_what_follows_them_at_the_full_rate():
    layer_decay = {"rate": 0.5, "layers": ["body.0", "body.3"]}
    spec = {"recipe": "torch.SGD", "args": {"lr": 1}, "layer_decay": layer_decay}
    plan = registry.assemble(spec, make_model()).describe()
    assert [(g.tensors, g.arguments["lr"]) for g in plan] == [(4, 0.25), (2, 0.5), (2, 1)]


def test_several_recipes_step_as_their_optimizers_would():
    ours, theirs = make_model(), make_model()
    muon = {"name": "matrices", "ndim": 2, "recipe": "torch.Muon", "args": {"lr": 0.02}}
    setup = started({"recipe": "torch.AdamW", "args": {"lr": 0.01}, "groups": [muon]}, ours)
    run(ours, setup, 5)
    matrices = torch.optim.Muon([p for p in theirs.parameters() if p.ndim == 2], lr=0.02)
    others = torch.optim.AdamW([p for p in theirs.parameters() if p.ndim < 2], lr=0.01)
    assert_same_weights(ours, train(theirs, matrices, 5, after_step=others.step))
    assert [(g.name, g.recipe, g.parameters) for g in setup.describe()] == [
        ("matrices", "torch.Muon", 64),
        ("rest", "torch.AdamW", 25),
    ]
    assert setup.current_values() == {"lr": 0.02, "lr/matrices": 0.02, "lr/rest": 0.01}


def test_freezing_follows_the_epoch_in_any_order_and_spares_the_rest():
    model = make_model()
    model.head.requires_grad_(False)
    groups = [{"match": "body.0", "frozen": True}, {"match": "body.3", "frozen_until_epoch": 2}]
    setup = registry.assemble({"recipe": "torch.SGD", "groups": groups}, model)
    assert trainable(model) == {"body.1"}
    for epoch, expected in [(5, {"body.1", "body.3"}), (1, {"body.1"}), (2, {"body.1", "body.3"})]:
        setup.on_epoch(epoch)
        assert trainable(model) == expected


@pytest.mark.parametrize(("train_norms", "norms"), [(True, {"body.1"}), (False, set())])
def test_freeze_to_thaws_by_epoch(train_norms, norms):
    model = make_model()
    spec = {
        "recipe": "torch.SGD",
        "groups": [{"match": ["body.0", "body.1"]}, {"match": "body"}],
        "freeze_to": {0: -1, 1: 1, 3: 0},
        "train_norms": train_norms,
    }
    setup = registry.assemble(spec, model)
    everything = {"body.0", "body.1", "body.3", "head"}
    for epoch, expected in enumerate(
        [{"head"}, {"head", "body.3"}, {"head", "body.3"}, everything]
    ):
        setup.on_epoch(epoch)
        assert trainable(model) == expected | norms


def test_what_is_frozen_late_stops_moving_under_fastais_zero_grad():
    model = make_model()
    spec = {"recipe": "fastai.Adam", "args": {"lr": 0.1}, "groups": [{"match": "body"}]}
    setup = started({**spec, "freeze_to": {0: 0, 1: -1}}, model)
    run(model, setup, 2)
    setup.optimizer.zero_grad()
    setup.on_epoch(1)
    before = model.body[0].weight.clone()
    setup.optimizer.step()
    assert torch.equal(model.body[0].weight, before)


@pytest.mark.parametrize("recipe", ["torch.SGD", "fastai.SGD"])
def test_build_takes_parameters_in_any_usual_form(recipe):
    model = make_model()
    body, head = list(model.body.parameters()), list(model.head.parameters())
    forms = [
        (model, [0.1]),
        (model.parameters(), [0.1]),
        (model.named_parameters(), [0.1]),
        ([model.body, model.head], [0.1]),
        ([body, head], [0.1, 0.1]),
        ([{"params": body}, {"params": head, "lr": 0.5}], [0.1, 0.5]),
    ]
    for form, rates in forms:
        family = registry.family_of(registry.build(recipe, form, lr=0.1))
        assert list(map(id, family.parameters())) == list(map(id, model.parameters()))
        assert family.get_hyper("lr") == rates
