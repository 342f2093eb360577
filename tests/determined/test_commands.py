"""The commands on a Determined project, and its script under plain `python`."""

import copy
import json
import os
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from harness import Trial, evaluate, load_trial, pytorch, run
from harness.cli import app
from harness.determined.imports import import_from_path
from harness.errors import HarnessError
from harness.runs import RunFolder
from tests.determined.cases import CHECKPOINT, PROJECT, largest_gap
from tests.determined.support import DETERMINED

pytestmark = pytest.mark.long

FINAL = DETERMINED["classifier"]["validation"][-1]

SCRIPT = """
import sys
import torch.distributed
import model_def
from harness import determined as det, pytorch

assert det.get_cluster_info() is None
hparams = {"global_batch_size": 8, "learning_rate": 0.05, "average": True}
distributed = None
if "--ranks" in sys.argv:
    torch.distributed.init_process_group("gloo")
    distributed = det.core.DistributedContext.from_torch_distributed()
with pytorch.init(
    hparams=hparams,
    exp_conf={"data": {"record": "record.json"}},
    aggregation_frequency=3,
    distributed=distributed,
) as context:
    trainer = pytorch.Trainer(model_def.Clipped(context), context)
    trainer.fit(max_length=pytorch.Batch(12), latest_checkpoint=sys.argv[1])
"""


def harness(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.mark.parametrize("file", ["const.yaml", "script.yaml"])
def test_a_project_is_checked_trained_and_evaluated(file, tmp_path):
    assert "12 batches (5 per epoch)" in harness("check", PROJECT / file).stdout
    trained = harness("run", PROJECT / file, "--output", tmp_path / "run")
    assert trained.output.count("environment.image") == (file == "const.yaml")
    assert largest_gap(RunFolder(tmp_path / "run").record()["metrics"], FINAL) < 1e-9
    metrics = json.loads(harness("evaluate", tmp_path / "run", "--json").stdout)
    assert largest_gap(metrics, FINAL) < 1e-9
    again = harness("run", PROJECT / file, "--output", tmp_path / "run", "--resume")
    assert "nothing to do" in again.stdout
    assert "Changed" not in again.stdout
    for load in pytorch.load_trial_from_checkpoint_path, load_trial:
        assert_has_determineds_weights(load(tmp_path / "run"))
    assert "determined" not in sys.modules


def assert_has_determineds_weights(trial):
    weights = [x for each in trial.model.parameters() for x in each.flatten().tolist()]
    assert largest_gap(weights, DETERMINED["classifier"]["weights"]) < 1e-9


def test_python_takes_a_pytorch_trial_as_a_class(tmp_path):
    with import_from_path(PROJECT):
        from model_def import Classifier
    result = run(PROJECT / "const.yaml", trial=Classifier, output=tmp_path / "run", quiet=True)
    assert largest_gap(evaluate(result.folder, trial=Classifier), FINAL) < 1e-9
    assert_has_determineds_weights(loaded := load_trial(result.folder, trial=Classifier))
    assert type(loaded) is Classifier

    class MovedOver(Trial):
        def __init__(self, context):
            self.model = context.wrap_model(copy.deepcopy(loaded.model))
            torch.nn.init.zeros_(next(self.model.parameters()))

        train_batch = build_training_data_loader = build_validation_data_loader = None

    assert_has_determineds_weights(load_trial(result.folder, trial=MovedOver))


@pytest.mark.parametrize("file", ["const.yaml", "script.yaml"])
def test_a_project_is_verified(file):
    output = harness("verify", PROJECT / file, "--steps", 2, "--set", "resources.device=cpu").stdout
    assert "2 ranks against 1: same weights" in output
    assert "2 times as large: same weights" in output
    assert output.count("over 2 steps in float64") == 2
    assert "determined" not in sys.modules


@pytest.fixture
def moved_over(tmp_path, monkeypatch):
    """The project with its imports changed, and a script that resumes Determined's checkpoint."""
    source = (PROJECT / "model_def.py").read_text()
    (tmp_path / "model_def.py").write_text(source.replace("from determined", "from harness"))
    (tmp_path / "train.py").write_text(SCRIPT)
    shutil.copytree(CHECKPOINT, tmp_path / "data/determined/a-uuid")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_finished_as_determined_did(folder, ranks):
    weights = json.loads((folder / "record.json").read_text())["weights"]
    assert largest_gap(weights, DETERMINED["clipped"]["weights"]) < 1e-9
    [only] = (folder / "runs").iterdir()
    record = RunFolder(only).record()
    assert (record["state"], record["batches"], record["ranks"]) == ("completed", 12, ranks)


def test_a_script_runs_by_itself(moved_over, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "a-uuid"])
    with import_from_path(moved_over):
        runpy.run_path("train.py", run_name="__main__")
    assert_finished_as_determined_did(moved_over, ranks=1)


def test_a_script_runs_on_ranks_that_it_has_joined_by_itself(moved_over):
    script = moved_over / "train.py"
    meeting = f'"gloo", "file://{moved_over}/store", rank=int(sys.argv[3]), world_size=2'
    script.write_text(SCRIPT.replace('"gloo"', meeting))
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, script, "a-uuid", "--ranks"]
    ranks = [subprocess.Popen([*command, rank], env=env) for rank in "01"]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert_finished_as_determined_did(moved_over, ranks=2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "give a length"),
        ({"max_length": 10}, "must be a `pytorch.Batch` or `Epoch`, not 10"),
        ({"max_length": pytorch.Epoch([1])}, "must hold a positive integer"),
        ({"max_length": pytorch.Epoch(1), "latest_checkpoint": "absent"}, "no checkpoint at"),
    ],
)
def test_a_bad_call_of_fit_leaves_no_run(moved_over, options, words):
    with pytest.raises(HarnessError, match=words), pytorch.init() as context:
        pytorch.Trainer(None, context).fit(**options)
    assert not list((moved_over / "runs").iterdir())


def test_a_script_is_not_told_of_a_host_that_the_run_has_gone_on_without(tmp_path, monkeypatch):
    shutil.copytree(PROJECT, project := tmp_path / "project")
    with (project / "train.py").open("a") as script:
        script.write("    assert info.container_addrs == ['localhost'], info.container_addrs\n")
    (ssh := tmp_path / "ssh").write_text("#!/bin/sh\nexit 255\n")  # It reaches nobody.
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    hosts = "distributed.hosts=['192.0.2.1:1', 'localhost:1']"
    slots = "resources={slots_per_trial: 2, min_slots: 1, device: cpu}"
    overrides = [hosts, slots, "max_restarts=0"]
    result = run(project / "script.yaml", overrides=overrides, output=tmp_path / "run", quiet=True)
    assert result.state == "completed"
