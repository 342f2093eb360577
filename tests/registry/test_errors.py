"""Each mistake is refused at its key, with the fix."""

import pytest
import yaml
from pydantic import ValidationError

import optimizer_registry
import registry
from tests.registry.problem import make_model

SHAPES = "tests.registry.shapes"


def chain(cbs, extra=""):
    return f"recipe: fastai.Optimizer, args: {{lr: 0.1, cbs: {cbs}, {extra}}}"


def parse(text):
    return {"recipe": "torch.Adam", **yaml.safe_load(f"{{{text}}}")}


WITHOUT_A_MODEL = {
    "recipe: fastai.Adam, args: {lr: 0.1, weight_decay: 0.1}":
        "args.weight_decay: fastai.Adam takes no 'weight_decay'; did you mean 'wd'?",
    "args: {wd: 0.1}": "args.wd: torch.Adam takes no 'wd'; did you mean 'weight_decay'?",
    "args: {lr: fast}": "args.lr: expected a number, got 'fast'",
    "args: {lr: -1}": "args.lr: expected a finite number that is not negative",
    "args: {betas: 0.9}": "args.betas: expected a list of 2 numbers",
    "args: {lr: slice(0)}": "args.lr: a slice has one or two positive numbers",
    "args: {params: []}": "args.params: torch.Adam receives its 'params' from the model",
    "recipe: fastai.Adam": "args: fastai.Adam needs 'lr' among its args",
    "recipe: adamw": "recipe: no recipe is called 'adamw'; did you mean 'torch.AdamW'?",
    "recipe: 'no_such_package:Adam'": "recipe: cannot import 'no_such_package'",
    "recipe: 'schedulefree:AdamWSchedulefree'":
        "recipe: schedulefree has no 'AdamWSchedulefree'; did you mean 'AdamWScheduleFree'?",
    "recipe: 'pytorch_optimizer:Lion', args: {wd: 1}":
        "args.wd: pytorch_optimizer:Lion takes no 'wd'; did you mean 'weight_decay'?",
    "takes: module": "takes: torch.Adam does not take module",
    chain("[average_grad, step_stat, adam_step]"):
        "args.cbs.2: adam_step needs 'sqr_mom'",
    chain("[momentum_step, average_grad]"):
        "args.cbs.0: momentum_step needs 'grad_avg', which nothing before it computes; "
        "put average_grad before it",
    chain("[weight_decay]"): "args.cbs: no callback changes the weights",
    chain("[sgd_stp]"): "args.cbs.0: fastai has no callback 'sgd_stp'; did you mean 'sgd_step'?",
    chain("[sgd_step]", "wd: 0.1"): "args.wd: no callback reads 'wd'; add weight_decay or l2_reg",
    chain("[{average_grad: {dampen: true}}, momentum_step]"):
        "args.cbs.0.average_grad.dampen: average_grad takes no 'dampen'; did you mean 'dampening'?",
    chain("[{average_grad: {mom: 0.5}}, momentum_step]", "mom: 0.9"):
        "args.cbs.0: the optimizer's 'mom' would override",
    chain(f"['{SHAPES}:too_strict']"): "args.cbs.0: too_strict must accept **kwargs",
    "recipe: fastai.OptimWrapper, args: {opt: torch.SGD, mom: 0.9}":
        "args.mom: SGD takes no 'mom'; did you mean 'momentum'?",
    "recipe: fastai.Lookahead": "args: fastai.Lookahead needs 'opt'",
    f"recipe: '{SHAPES}:Projector', args: {{optimizer: {{recipe: torch.SGD, args: {{lrr: 1}}}}}}":
        "args.optimizer.args.lrr: torch.SGD takes no 'lrr'; did you mean 'lr'?",
    f"recipe: '{SHAPES}:TwoStepSam', args: {{base_optimizer: {{factory: torch.Adm}}}}":
        "args.base_optimizer.factory: no recipe is called 'torch.Adm'",
    f"recipe: '{SHAPES}:caching_adam', takes: module, args: {{lr: 1, wd: 0}}, layer_decay: 0.5":
        f"layer_decay: {SHAPES}:caching_adam takes the module and forms its own groups",
    "groups: [{match: head, args: {wd: 0}}]": "groups.0.args.wd: torch.Adam takes no 'wd'",
    "groups: [{ndim: 2, recipe: torch.Muon, args: {betas: [0, 1]}}]":
        "groups.0.args.betas: torch.Muon takes no 'betas'",
    "recipe: fastai.Adam, args: {lr: 1}, groups: [{ndim: 1, args: {decouple_wd: false}}]":
        "groups.0.args.decouple_wd: 'decouple_wd' is fixed when fastai.Adam is built",
    "recipe: fastai.SGD, args: {lr: 1}, schedule: {mom: linear}":
        "schedule.mom: fastai.SGD built with mom: 0 has no momentum to change",
    "recipe: torch.LBFGS, wrappers: [sam]": "wrappers.0: sam cannot wrap LBFGS",
    "recipe: torch.Rprop, no_decay: [biases]": "no_decay: torch.Rprop has no weight decay",
    "schedule: {epss: cosine}": "schedule.epss: torch.Adam takes no 'epss'; did you mean 'eps'?",
    "schedule: torch.StepLR": "schedule.lr.args: torch.StepLR needs 'step_size'",
    "schedule: torch.StepLr":
        "schedule.lr.name: torch has no scheduler 'torch.StepLr'; did you mean 'torch.StepLR'?",
    "schedule: {name: step, every: 0}": "schedule.lr.every: 'every' must be more than zero",
}  # fmt: skip

WITH_THE_MODEL = {
    "groups: [{match: haed}]": "groups.0.match: 'haed' matches no parameter; did you mean 'head'?",
    "groups: [{type: Conv2d}]": "groups.0.type: no parameter belongs to a Conv2d",
    "groups: [{ndim: 4}]": "groups.0: no parameter meets all of this group's conditions",
    "groups: [{match: body}, {type: LayerNorm}]": "groups.1: earlier groups took all",
    "groups: [{ndim: 1, recipe: torch.Muon}]": "groups.0.args: torch.Muon refused: Muon only",
    "layer_decay: {rate: 0.5, layers: blocks}": "layer_decay.layers.0: 'blocks' matches no module",
    "freeze_to: -1": "freeze_to: with 1 group, -1 would freeze nothing",
    "schedule: {betas: linear}": "schedule.betas: 'betas' is (0.9, 0.999), and only a number",
    "recipe: torch.SGD, args: {nesterov: true}": "args: torch.SGD refused: Nesterov momentum",
    "recipe: 'timm.optim:Lion', groups: [{ndim: 1, args: {wd: 0}}]":
        "groups.0.args.wd: timm.optim:Lion takes no 'wd'; did you mean 'weight_decay'?",
    "recipe: 'builtins:sorted', args: {key: {factory: 'builtins:id'}}":
        "recipe: a list is no optimizer",
    "wrapper: [ema]": "wrapper: unknown key; did you mean 'wrappers'?",
}  # fmt: skip


@pytest.mark.parametrize(("text", "message"), WITHOUT_A_MODEL.items())
def test_check_finds_what_needs_no_model(text, message):
    with pytest.raises(registry.RecipeError) as caught:
        optimizer_registry.check(registry.OptimizerSpec(**parse(text)))
    assert str(caught.value).startswith(message)


@pytest.mark.parametrize(("text", "message"), WITH_THE_MODEL.items())
def test_assemble_finds_the_rest(text, message):
    with pytest.raises(registry.RecipeError) as caught:
        registry.assemble(parse(text), make_model())
    assert str(caught.value).startswith(message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("schedule: cosin", "did you mean 'cosine'"),
        ("schedule: StepLR", "did you mean 'torch.StepLR'"),
        ("schedule: {name: cosine, patience: 3}", "cosine takes no 'patience'"),
        ("schedule: {name: cosine, warmup: 0.1}", "fraction: 0.1"),
        ("wrappers: [lookahed]", "did you mean 'lookahead'"),
        ("clip: {}", "either 'norm' or 'value'"),
        ("aggregation_frequency: {1: 2}", "epoch 0 too"),
        ("aggregation_frequency: 0", "at least 1 batch"),
        ("aggregation_frequency: true", "expected a whole number"),
    ],
)
def test_the_spec_refuses_what_needs_no_torch(text, message):
    with pytest.raises(ValidationError, match=message):
        registry.OptimizerSpec(**parse(text))


@pytest.mark.parametrize(
    "text", ["groups: [{match: head}]", "no_decay: [norms]", "layer_decay: 0.5"]
)
def test_selecting_among_bare_parameters_asks_for_the_module(text):
    with pytest.raises(registry.RecipeError, match="module itself"):
        registry.assemble(parse(text), make_model().parameters())
