"""Exported weights load with torch or safetensors alone, and into a new run."""

import pytest
import safetensors.torch
import torch

from harness.errors import UsageError
from harness.runs import RunFolder
from harness.runs.checkpoints import load_weights
from tests.runs.helpers import make_run, make_search

READERS = {
    "out.safetensors": safetensors.torch.load_file,
    "out.pt": lambda path: torch.load(path, weights_only=True),
}


def tied_model():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


def store(folder, batches, metric=None, **parts):
    checkpoints = folder.checkpoints()
    checkpoints.save(batches, parts, metric=metric, info={})
    checkpoints.wait()


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", READERS)
def test_tied_weights_load_strictly(harness, tmp_path, name):
    state = tied_model().state_dict()
    store(make_run(tmp_path / "run"), 1, models=[state])
    assert "batch-000000001" in harness("export", "run", name)
    model = tied_model()
    model.load_state_dict(READERS[name](name))
    same(model.state_dict(), state)
    same(load_weights(name), [state])


@pytest.mark.parametrize("name", READERS)
def test_several_models_are_exported_together_or_one_alone(harness, tmp_path, name):
    states = [tied_model().state_dict() for _ in range(2)]
    store(make_run(tmp_path / "run"), 1, models=states)
    harness("export", "run", name)
    same(load_weights(name), states)
    assert "--force" in harness("export", "run", name, code=2)
    harness("export", "run", name, "--model", 1, "--force")
    same(READERS[name](name), states[1])


def test_safetensors_gets_every_type_and_layout_that_it_has(harness, tmp_path):
    kinds = torch.float8_e4m3fn, torch.bool, torch.float64, torch.bfloat16
    state = {str(kind): torch.rand(3, 5).round().to(kind).T for kind in kinds}
    store(make_run(tmp_path / "run"), 1, models=[state | {"empty": torch.ones(0, 2)}])
    harness("export", "run", "out.safetensors")
    same(safetensors.torch.load_file("out.safetensors"), state | {"empty": torch.ones(0, 2)})
    store(RunFolder("run"), 2, models=[{"weight": torch.ones(2, dtype=torch.complex128)}])
    assert "has no torch.complex128" in harness("export", "run", "new.safetensors", code=2)


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("search/trials/0002", [], 3),
        ("search/trials/0002", ["--raw"], 2),
        ("search/trials/0002", ["--best"], 1),
        ("search/trials/0002/checkpoints/batch-000000001", [], 1),
        ("search", [], 1),
    ],
)
def test_which_weights_are_taken(harness, tmp_path, source, options, expected):
    make_search(tmp_path / "search", [{"loss": 0.9}, {"loss": 0.1}])
    folder = RunFolder("search/trials/0002")
    one, two, three = ([{"weight": torch.tensor(value)}] for value in (1, 2, 3))
    store(folder, 1, metric=0.1, models=one)
    store(folder, 2, metric=0.2, models=two, evaluation_models=three)
    harness("export", source, "out.pt", *options)
    assert torch.load("out.pt")["weight"] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "out.pt"], "no checkpoint in nowhere"),
        (["run", "out.onnx"], "end it in .safetensors or .pt"),
        (["run", "out.pt", "--model", 1], "no model 1"),
        (["run", "out.safetensors"], "_extra_state is not a dense tensor"),
    ],
)
def test_a_bad_export_is_explained_and_writes_nothing(harness, tmp_path, arguments, message):
    store(make_run(tmp_path / "run"), 1, models=[{"_extra_state": {"a": 1}}])
    assert message in harness("export", *arguments, code=2)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_files_that_are_not_plain_weights_are_refused(tmp_path):
    torch.save(tied_model(), tmp_path / "module.pt")
    with pytest.raises(UsageError, match="could run code"):
        load_weights(tmp_path / "module.pt")
    (tmp_path / "torn.safetensors").write_bytes(b"123")
    for name in "torn.safetensors", "missing.pt":
        with pytest.raises(UsageError, match=f"Cannot read weights from .*{name}"):
            load_weights(tmp_path / name)
