"""`harness run` and `harness evaluate`, as they are typed."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from harness.cli import main
from harness.runs import RunFolder
from tests.search.conftest import project  # noqa: F401
from tests.search.experiments import RATES, cue, line, weights


@pytest.fixture
def harness(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit code and all that it printed."""

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["harness", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, "".join(capsys.readouterr())

    return invoke


def write(experiment, name="line.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(yaml.safe_dump(experiment))
    return name


def test_a_run_says_where_it_trains_and_what_it_leaves(harness):
    code, output = harness("run", write(line()), "--set", "name=my line")
    (folder,) = Path("runs").iterdir()
    assert code == 0
    assert folder.name.startswith("my-line-20")
    assert output.splitlines()[:2] == [
        f"Starting my line in {folder}",
        "Training 16 batches in one process, on the CPU",
    ]
    metrics = RunFolder(folder).record()["metrics"]
    assert f"validation  loss {metrics['loss']:.4g}" in output
    assert f"checkpoint  {folder}/checkpoints/batch-000000016" in output
    assert "\x1b" not in output

    code, output = harness("evaluate", folder, "--json")
    assert (code, json.loads(output)) == (0, metrics)
    code, output = harness(
        "evaluate", folder, "--set", "environment.environment_variables=[TOLD=3]"
    )
    assert (code, output.splitlines()[1]) == (0, "told  3")


def test_an_interrupted_run_prints_the_command_that_resumes_it(harness, tmp_path):
    file = write(line(data=cue(tmp_path, "preempt", batch=5)), "it's here.yaml")
    code, output = harness("run", file, "--set", "description=a; b $c")
    assert code == 130
    (folder,) = Path("runs").iterdir()
    assert RunFolder(folder).record()["state"] == "interrupted"

    code, output = harness(*shlex.split(output.splitlines()[-1])[1:])
    assert code == 0
    assert "from the checkpoint at batch" in output
    assert "Changed" not in output
    harness("run", file, "--output", "undisturbed")
    assert weights(folder) == weights("undisturbed")


def test_a_test_is_one_batch_of_one_trial_and_leaves_nothing_unless_asked(harness):
    file = write(
        line({"name": "random", "max_trials": 50}, {"lr": RATES}, checkpoint_storage="far")
    )
    code, output = harness("run", file, "--test")
    assert code == 0
    assert "Completed after 1 batch\n" in output
    assert os.listdir() == [file]

    assert harness("run", file, "--test", "--output", "kept")[0] == 0
    assert RunFolder("kept").record()["batches"] == 1
    code, output = harness("run", write(line()), "--output", "kept", "--resume")
    assert (code, output.splitlines()[-1]) == (
        2,
        "kept holds a --test run. Choose another --output.",
    )


def test_a_profile_is_a_table_and_a_trace(harness):
    code, output = harness("run", write(line()), "--profile", "--output", "run")
    assert code == 0
    assert "part of a batch" in output
    assert Path("run/logs/rank-0.log").read_text() == ""
    assert "The trace is run/trace.json" in output
    assert json.loads(Path("run/trace.json").read_text())["traceEvents"]


def test_a_file_in_a_runs_folder_is_run_from_its_project(harness):
    file = write(line(entrypoint="local_trial:Line"), "elsewhere/line.yaml")
    Path("elsewhere/local_trial.py").write_text("from tests.search.trials import Line")
    assert harness("run", file, "--output", "first")[0] == 0
    assert harness("run", "first/config.yaml", "--output", "second")[0] == 0
    assert weights("first") == weights("second")
    assert harness("check", "first/config.yaml")[0] == 0


def test_a_failed_trial_exits_with_1_and_the_users_traceback_once(harness):
    two_ranks = {"slots_per_trial": 2, "device": "cpu"}
    code, output = harness("run", write(line({}, {"fate": "raise"}, resources=two_ranks)))
    assert code == 1
    assert output.count("ValueError: the trial's own fault") == 1
    assert "in train_batch" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.yaml"], "missing.yaml"),
        (["run", "line.yaml", "--set", "searcher.nam=grid"], "did you mean 'name'"),
        (["run", "line.yaml", "--set", "entrypoint=null"], "entrypoint: required"),
        (["run", "line.yaml", "--set", "entrypoint=tests.search.trials:Lines"], "'Line'"),
        (["run", "line.yaml", "--set", "optimizers.main.args.momentun=1"], "'momentum'"),
        (["run", "line.yaml", "--resume"], "add --output DIR"),
        (["run", "line.yaml", "--resume", "--test", "-o", "run"], "cannot be combined"),
        (["run", "line.yaml", "--output", "line.yaml"], "Choose another --output"),
        (["evaluate", "nowhere"], "nowhere"),
    ],
)
def test_bad_input_exits_with_2_before_any_folder_is_made(harness, arguments, message):
    write(line())
    code, output = harness(*arguments)
    assert code == 2
    assert message in output
    assert os.listdir() == ["line.yaml"]


@pytest.mark.long
def test_under_torchrun_one_rank_makes_the_folder_and_prints():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [Path(sys.executable).with_name("harness"), "run", write(line())]
    done = subprocess.run([*torchrun, *loopback, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (folder,) = Path("runs").iterdir()
    assert RunFolder(folder).record()["ranks"] == 2
    assert done.stdout.count("in 2 ranks") == done.stdout.count("Completed after 16 batches") == 1
