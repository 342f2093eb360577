"""A script under each thing that can start it."""

import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from typer.testing import CliRunner

import harness
from harness.cli import app
from harness.runs import RunFolder
from tests.docs.pages import README, blocks
from tests.exactness import serial
from tests.exactness.patterns import Plain
from tests.jobs import ROOT

BIN = Path(sys.executable).parent
SCRIPT = [sys.executable, "train.py"]
EXPERIMENT = {
    "entrypoint": "python train.py",
    "optimizations": {"aggregation_frequency": 3},
    "resources": {"device": "cpu"},
    "distributed": {"backend": "torch"},
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("train.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def start(command, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=os.environ | variables, **pipes)


def finish(process):
    output, _ = process.communicate(timeout=200)
    return process.returncode, output


def command(name, *flags, **changes):
    Path("experiment.yaml").write_text(yaml.safe_dump(EXPERIMENT | changes))
    return CliRunner().invoke(app, [name, "experiment.yaml", *flags])


def assert_has_the_serial_weights():
    expected = serial.train(Plain, 3, batches=20)
    torch.testing.assert_close(torch.load("final.pt"), expected, rtol=0, atol=1e-9)


@pytest.mark.slow
@pytest.mark.long
def test_one_run_goes_from_launcher_to_launcher_through_a_fault_under_each():
    record = RunFolder("run").record
    assert finish(start(SCRIPT, FAULT="SIGKILL:4"))[0] == -9

    with socket.create_server(("127.0.0.1", 0)) as free:
        step = {"SLURM_STEP_NUM_TASKS": "2", "MASTER_PORT": str(free.getsockname()[1])}
    step |= {"SLURM_STEP_NUM_NODES": "1", "FAULT": "SIGTERM:7"}
    tasks = [start(SCRIPT, SLURM_PROCID=rank, **step) for rank in "01"]
    (code, output), other = map(finish, tasks)
    assert (code, other) == (130, (130, "")), output
    assert "in 2 ranks over Horovod" in output
    assert "from the checkpoint at batch 4" in output
    assert (record()["state"], record()["batches"]) == ("interrupted", 8)

    horovodrun = [BIN / "horovodrun", "--gloo", "-np", "2"]
    code, output = finish(start([*horovodrun, *SCRIPT], FAULT="raise:13"))
    assert code
    assert "ValueError: bad label" in output
    assert not Path("final.pt").exists()

    torchrun = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    code, output = finish(start([*torchrun, "train.py"]))
    assert code == 0, output
    assert "from the checkpoint at batch 13" in output
    assert record()["state"] == "completed"
    assert Path("run/report.html").exists()
    assert_has_the_serial_weights()


def test_after_sigkill_in_mid_epoch_and_mid_window_it_ends_with_the_same_bits(monkeypatch, capsys):
    script = str(Path(__file__).with_name("transformer.py"))
    assert finish(start([sys.executable, script, "killed", "8"]))[0] == -9
    ends = []
    for folder in "killed", "unbroken":
        monkeypatch.setattr(sys, "argv", [script, folder, "-1"])
        found = runpy.run_path(script, run_name="__main__")
        ends.append([found["model"].state_dict(), found["state"], found["scaler"].get_scale()])
    assert "from the checkpoint at batch 8" in "".join(capsys.readouterr())
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_harness_run_restarts_it_in_the_commands_folder(monkeypatch):
    monkeypatch.setenv("FAULT", "SIGKILL:7")
    changes = ["resources.slots_per_trial=2", "max_restarts=1", "min_checkpoint_period.batches=1"]
    result = harness.run(EXPERIMENT, overrides=changes, output="mine")
    assert (result.state, RunFolder("mine").record()["restarts"]) == ("completed", 1)
    assert not Path("run").exists()
    assert_has_the_serial_weights()
    with pytest.raises(harness.UsageError, match="run it with `initial_weights`"):
        harness.load_trial("mine")


def test_asha_stops_its_poor_trials():
    searcher = {"name": "adaptive_asha", "max_trials": 4, "max_concurrent_trials": 1}
    searcher |= {"max_length": {"epochs": 4}, "mode": "aggressive", "divisor": 2}
    rates = {"lr": {"type": "log", "minval": -3, "maxval": -1, "base": 10}}
    result = harness.run(EXPERIMENT | {"searcher": searcher, "hyperparameters": rates})
    assert (result.best.state, result.best.batches) == ("completed", 20)
    stopped = [trial.batches for trial in result.trials if trial.state == "stopped"]
    assert stopped
    assert set(stopped) <= {5, 10}


def test_check_shows_the_scripts_length_and_trains_nothing():
    output = command("check").output
    assert "4 epochs = 20 batches (5 per epoch)" in output
    assert "7 steps of 3 batches" in output
    assert not Path("final.pt").exists()
    assert "warning" not in output
    assert "aggregation_frequency=3, but" in command("check", optimizations={}).output


@pytest.mark.slow
def test_verify_passes_the_ranks_and_finds_a_variable_that_resuming_loses():
    result = command("verify", "--steps", "2", entrypoint="python train.py --forgetful")
    verdicts = re.findall(r"(?m)^\S.*: (\w+ \w+)$", result.output)
    assert verdicts == ["same weights", "same metrics", "same weights", "different bits"]
    assert "Resumed after batch 7" in result.output
    assert result.exit_code == 1
    assert "give it to `context.track`" in " ".join(result.output.split())
    assert not Path("final.pt").exists()


def test_the_readmes_diff_leaves_the_weights_as_they_were():
    [diff], weights = blocks("diff", pages=[README]), []
    for dropped in "+-":
        source = re.sub(r"(?m)^.", "", re.sub(rf"(?m)^\{dropped}.*\n", "", diff.text))
        exec(source, namespace := {"__name__": "__main__"})
        weights.append(namespace["model"].state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert RunFolder("runs/line").record()["batches"] == 96


def test_a_folder_is_not_overwritten_and_a_failure_is_recorded():
    with pytest.raises(KeyError), harness.init(output="run"):
        raise KeyError("mine")
    assert RunFolder("run").record()["state"] == "failed"
    with pytest.raises(harness.UsageError, match="with `resume=True`"), harness.init(output="run"):
        pass


def test_a_seed_from_before_init_is_kept():
    torch.manual_seed(5)
    with harness.init():
        assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(5))


def test_each_run_of_an_unseeded_script_in_one_process_draws_the_same():
    torch.seed()
    draws = []
    for _ in range(2):
        with harness.init():
            draws.append(torch.rand(()))
    assert draws[0] == draws[1]


def test_micro_batches_are_refused_before_anything_starts():
    pieces = {"optimizations": {"micro_batch_size": 4}}
    with pytest.raises(harness.UsageError, match="aggregation_frequency"):
        harness.run(EXPERIMENT | pieces)
    with pytest.raises(harness.UsageError, match="aggregation_frequency"), harness.init(pieces):
        pass
    assert not Path("runs").exists()


def test_a_file_for_machines_that_come_and_go_also_serves_one_process(capsys):
    with harness.init({"resources": {"slots_per_trial": 8, "min_slots": 4}}) as context:
        assert context.distributed.size == 1
    assert "slots_per_trial (this is 1, not 8)" in " ".join("".join(capsys.readouterr()).split())
