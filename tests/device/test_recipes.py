"""Recipes step on a device as they do on the CPU, and come back from a file onto it."""

import pytest
import torch

import registry
from tests.caching import once
from tests.jobs import on_ranks
from tests.registry import problem
from tests.registry.test_contract import SET_UPS, SPECS, model_for

NAMES = [name for name in SPECS if name.startswith(("torch.", "fastai.")) or name in SET_UPS]
STEPS, SAVED_AT = 8, 4


def set_up(spec, model, device):
    model.to(device).register_forward_pre_hook(lambda _, inputs: inputs[0].to(device))
    model.register_forward_hook(lambda *arguments: arguments[2].cpu())
    return model, problem.started({"schedule": "one_cycle", **spec}, model)


def train(specs, collectives, link):
    """The weights of a run on the CPU, one on the device, and one that was restored there."""
    from harness.torch_internals import tree_map_only

    found = {}
    for name, (spec, *models) in specs.items():
        devices = "cpu", collectives.device, collectives.device
        on_cpu, whole, restored = map(set_up, [spec] * 3, models, devices)
        problem.run(*on_cpu, STEPS)
        problem.run(*whole, SAVED_AT)
        for source, target in zip(parts(*whole), parts(*restored), strict=True):
            state = tree_map_only(
                torch.Tensor, lambda t: t.to("cpu", copy=True), source.state_dict()
            )
            target.load_state_dict(state)
        for each in whole, restored:
            problem.run(*each, range(SAVED_AT, STEPS))
        found[name] = [[p.detach().cpu() for p in model.parameters()] for model in models]
    return found


def parts(model, setup):
    return model, setup.family, setup


@once
def trained():
    specs = {name: (SPECS[name], *(model_for(name) for _ in range(3))) for name in NAMES}
    return on_ranks(lambda *rank: train(specs, *rank), 1, "torch", "stand-in")[0]


@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_gives_the_weights_that_it_gives_on_the_cpu(name):
    on_cpu, on_device, _ = trained()[name]
    torch.testing.assert_close(on_device, on_cpu, rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_goes_on_bit_for_bit_from_state_on_the_host(name):
    _, whole, restored = trained()[name]
    torch.testing.assert_close(restored, whole, rtol=0, atol=0)


def test_adagrad_is_fused_on_a_device_only_where_torch_allows_it():
    def fused_by_version(collectives, link):
        found = {}
        for version in "2.7.1+cu128", "2.14.1+cu130":
            torch.__version__ = type(torch.__version__)(version)
            found[version] = [
                bool(registry.build(recipe, problem.make_model().to(device)).defaults["fused"])
                for recipe in ("torch.Adagrad", "torch.Adam")
                for device in ("cpu", collectives.device)
            ]
        return found

    assert on_ranks(fused_by_version, 1, "torch", "stand-in") == [
        {"2.7.1+cu128": [True, False, True, True], "2.14.1+cu130": [True] * 4}
    ]
