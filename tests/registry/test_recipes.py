"""Adding recipes, finding them, and the command that shows them."""

import importlib
import subprocess
import sys
import warnings

import pytest
import torch
import yaml

import optimizer_registry
import registry
from harness.cli.recipes import recipes
from harness.errors import UsageError
from optimizer_registry import catalog, torch_internals
from tests.registry.problem import make_model


@pytest.fixture(autouse=True)
def _forget_registrations(monkeypatch):
    monkeypatch.setattr(catalog, "_registered", {})


def test_a_factory_is_called_once_by_assemble_and_never_by_check():
    calls = []

    @registry.register("my.Counted")
    def counted(params, lr):
        calls.append(lr)
        return torch.optim.SGD(params, lr)

    spec = registry.OptimizerSpec(
        recipe="my.Counted",
        args={"lr": 0.1},
        groups=[{"match": "head", "args": {"momentum": 0.9}}],
        schedule="torch.CosineAnnealingLR",
        wrappers=["lookahead", "ema"],
    )
    optimizer_registry.check(spec)
    assert calls == []
    registry.assemble(spec, make_model(), shard=(0, 2)).start(10)
    assert calls == [0.1]


def test_a_recipe_can_take_the_module():
    registry.register("my.Head", takes="module")(lambda m: torch.optim.SGD(m.head.parameters()))
    setup = registry.assemble({"recipe": "my.Head"}, make_model())
    assert [group.tensors for group in setup.describe()] == [2]


def test_a_recipe_can_say_that_it_couples_parameters():
    registry.register("my.Coupled", couples_parameters=True)(torch.optim.SGD)
    with pytest.raises(registry.RecipeError, match="couples all parameters"):
        registry.assemble({"recipe": "my.Coupled"}, make_model(), shard=(0, 2))


def test_a_name_belongs_to_one_factory():
    registry.register("my.Name")(torch.optim.SGD)
    registry.register("my.Name")(torch.optim.SGD)
    for name in ("my.Name", "torch.SGD"):
        with pytest.raises(registry.RecipeError, match="already has a recipe called"):
            registry.register(name)(torch.optim.Adam)


def test_a_package_adds_recipes_through_entry_points(tmp_path, monkeypatch, capsys):
    (tmp_path / "acme_optim.py").write_text(
        "import torch\n"
        "def heavy(params, lr=0.5):\n"
        "    'SGD with much momentum.'\n"
        "    return torch.optim.SGD(params, lr, momentum=0.99)\n"
    )
    metadata = tmp_path / "acme-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[trial_harness.recipes]\nacme.Heavy = acme_optim:heavy\nacme.Broken = acme_gone:x\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.build("acme.Heavy", make_model()).defaults["momentum"] == 0.99
    recipes()
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line)
    assert lines["acme.Heavy"] == "SGD with much momentum"
    assert lines["acme.Broken"].startswith("(unavailable: cannot import 'acme_gone'")
    assert {"torch.AdamW", "fastai.ranger"} < lines.keys()


def test_every_recipes_page_ends_in_yaml_that_builds(capsys):
    for name in registry.names():
        recipes(name)
        snippet = yaml.safe_load(capsys.readouterr().out.split("\n\n")[-1])
        setup = registry.assemble(snippet["optimizers"]["main"], make_model(bias=False))
        assert setup.describe()[0].recipe == name


def test_the_command_refuses_unknown_names():
    with pytest.raises(UsageError, match=r"did you mean 'torch\.AdamW'"):
        recipes("AdamW")
    with pytest.raises(UsageError, match="cannot import 'nowhere'"):
        recipes(modules=["nowhere"])


def test_a_spec_survives_json():
    spec = registry.OptimizerSpec(
        recipe="torch.SGD",
        groups=[{"match": "head", "ndim": 2}],
        freeze_to={0: -1, 3: 0},
        layer_decay=0.5,
        schedule={
            "lr": {"name": "one_cycle", "moms": [0.9, 0.8, 0.9], "warmup": 3},
            "wd": "linear",
        },
        wrappers=["sam", {"ema": {"decay": 0.9}}],
        aggregation_frequency={0: 1, 5: 4},
    )
    assert registry.OptimizerSpec.model_validate_json(spec.model_dump_json()) == spec


def test_nothing_heavy_is_imported_before_it_is_needed():
    script = (
        "import sys, optimizer_registry.spec\n"
        "assert 'torch' not in sys.modules\n"
        "import registry, torch\n"
        "registry.family_of(registry.build('torch.SGD', torch.nn.Linear(1, 1)))\n"
        "assert 'fastai.Adam' in registry.names()\n"
        "assert not {'fastai', 'harness'} & sys.modules.keys()\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_optimizer_registry_has_all_of_registry_s_names():
    assert "names" in registry.__all__
    for name in registry.__all__:
        assert getattr(optimizer_registry, name) is getattr(registry, name)
        assert name in optimizer_registry.__all__


@pytest.mark.parametrize(
    ("key", "value"), [("clip", {"norm": 1}), ("combine", "sum"), ("aggregation_frequency", 2)]
)
def test_assemble_warns_of_a_key_that_only_the_harness_carries_out(key, value):
    spec = registry.OptimizerSpec(recipe="torch.SGD", **{key: value})
    with pytest.warns(UserWarning, match=f"ignores '{key}'") as caught:
        registry.assemble(spec, make_model())
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        registry.assemble({"recipe": "torch.SGD"}, make_model())
        optimizer_registry.build_setup(spec, make_model())


@pytest.mark.parametrize(
    ("owner", "name"), [(torch, "_fused_adamw_"), (torch.nn.modules.batchnorm, "_NormBase")]
)
def test_a_torch_that_lacks_a_private_name_is_refused_by_that_name(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    monkeypatch.delitem(sys.modules, torch_internals.__name__)
    with pytest.raises(ImportError, match=f"has no .*{name}"):
        importlib.import_module(torch_internals.__name__)
