"""What `import determined` gives, and reading checkpoints outside a run."""

import importlib
import pickle
import shutil
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import load_trial, pytorch
from harness.determined import checkpoints
from harness.determined.imports import import_from_path, standing_in
from harness.errors import UsageError
from tests.determined.cases import CHECKPOINT, PROJECT
from tests.determined.test_refusals import OLD_TRIAL


def test_a_real_determined_is_hidden_and_then_back(tmp_path):
    (tmp_path / "determined").mkdir()
    (tmp_path / "determined/__init__.py").touch()
    (tmp_path / "determined/keras.py").touch()
    with import_from_path(tmp_path):
        real = importlib.import_module("determined")
        with standing_in():
            import determined as det
            from determined.pytorch import PyTorchTrial, samplers

            assert det.pytorch.PyTorchTrial is PyTorchTrial is pytorch.PyTorchTrial
            assert samplers.SkipSampler is pytorch.samplers.SkipSampler
            assert det.get_cluster_info() is None
            with pytest.raises(ImportError, match=r"determined\.keras is not supported"):
                from determined import keras  # noqa: F401
        assert sys.modules["determined"] is real
        assert importlib.import_module("determined.keras").__file__.startswith(str(tmp_path))


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("import determined.pytorch.deepspeed", "determined.pytorch.deepspeed"),
        ("from determined.pytorch.lightning import LightningAdapter", "pytorch.lightning"),
        ("from determined.core import DummyTrainContext as D; D()", "DummyTrainContext"),
        ("import determined as det; det.keras.TFKerasTrial", "determined.keras"),
        ("import determined as det; det.experimental.client.login()", "client.login"),
        ("from determined.horovod import hvd; hvd.DistributedOptimizer", "DistributedOptimizer"),
    ],
)
def test_other_apis_are_refused_by_name(code, name):
    with standing_in(), pytest.raises(UsageError, match=f"{name} is not supported"):
        exec(code, {})


@given(st.integers(1, 9), st.integers(1, 4), st.integers(0, 9))
def test_a_loader_repeats_then_shards_then_skips(length, ranks, skip):
    for rank in range(ranks):
        loader = pytorch.DataLoader(range(length)).get_data_loader(True, skip, ranks, rank)
        found = [batch.item() for batch, _ in zip(loader, range(3), strict=False)]
        assert found == [(rank + ranks * (skip + step)) % length for step in range(3)]
        assert len(loader) == len(range(length)[rank::ranks])


@pytest.fixture
def checkpoint(tmp_path):
    folder = shutil.copytree(CHECKPOINT, tmp_path / "checkpoint")
    shutil.copytree(PROJECT, folder / "code")
    return folder


def test_a_trial_loads_from_determineds_checkpoint_in_any_of_its_forms(checkpoint):
    file = checkpoint / "state_dict.pth"
    stored = torch.load(file, weights_only=False)["models_state_dict"][0]
    trial = pytorch.load_trial_from_checkpoint_path(checkpoint, map_location="cpu")
    assert type(trial).__name__ == "Clipped"
    torch.testing.assert_close(trial.model.state_dict(), stored, rtol=0, atol=0)
    assert "model_def" not in sys.modules

    torch.save({"model_state_dict": {f"module.{k}": v + 1 for k, v in stored.items()}}, file)
    trial = pytorch.load_trial_from_checkpoint_path(checkpoint, trial_class=type(trial))
    torch.testing.assert_close(trial.model[0].bias.data, stored["0.bias"] + 1)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_reading_a_checkpoint_runs_no_code_from_it(checkpoint):
    file, witness = checkpoint / "state_dict.pth", checkpoint / "ran"
    torch.save({"models_state_dict": [], "callbacks": Touches(witness)}, file)
    with pytest.raises(UsageError, match=r"open, and loading that could run code"):
        checkpoints.read(str(checkpoint))
    (checkpoint / "metadata.json").unlink()
    assert checkpoints.batches_in(file) == 9
    (checkpoint / "trial_state.pkl").write_bytes(pickle.dumps(Touches(witness)))
    with pytest.raises(UsageError, match="how far training had got"):
        checkpoints.batches_in(file)
    assert not witness.exists()


def test_progress_is_read_under_its_oldest_name(checkpoint):
    (checkpoint / "trial_state.pkl").unlink()
    (checkpoint / "metadata.json").write_text('{"latest_batch": 7}')
    assert checkpoints.batches_in(checkpoint / "state_dict.pth") == 7
    (checkpoint / "metadata.json").write_text("{}")
    (checkpoint / "workload_sequencer.pkl").write_bytes(pickle.dumps({"latest_batch": 5}))
    assert checkpoints.batches_in(checkpoint / "state_dict.pth") == 5


def test_load_trial_takes_determineds_checkpoint_unless_it_is_of_build_model(checkpoint):
    stored = torch.load(checkpoint / "state_dict.pth", weights_only=False)["models_state_dict"][0]
    trial = load_trial(checkpoint)
    torch.testing.assert_close(trial.model.state_dict(), stored, rtol=0, atol=0)
    assert not trial.model.training
    (checkpoint / "code/model_def.py").write_text(f"from determined.pytorch import gone{OLD_TRIAL}")
    with pytest.raises(UsageError, match=r"build_model API \(model_def.py:2\) is not supported"):
        load_trial(checkpoint)
    old = type("Old", (), {"__init__": lambda *_: None, "build_model": None})
    with pytest.raises(UsageError, match="build_model API is not supported"):
        pytorch.load_trial_from_checkpoint_path(checkpoint, trial_class=old)
    assert type(load_trial(checkpoint, project=PROJECT)).__name__ == "Clipped"


def test_a_function_reducer_is_called_without_values_too():
    with standing_in():
        from determined.pytorch import _SimpleReducer
    context = pytorch.CheckpointLoadContext()
    assert isinstance(context.wrap_reducer(len, "count"), _SimpleReducer)
    largest = context.wrap_reducer(max, "largest")
    assert context.reduce_metrics(for_training=True) == {"count": 0}
    largest.update(3)
    assert context.reduce_metrics(for_training=True) == {"count": 0, "largest": 3}


def test_a_truncated_checkpoint_is_named(checkpoint):
    file = checkpoint / "state_dict.pth"
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(UsageError, match=r"Cannot read .*state_dict\.pth"):
        checkpoints.read(str(checkpoint))
