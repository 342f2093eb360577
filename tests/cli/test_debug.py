"""`--debug` trains as a rank would, in a process that a debugger can hold."""

import io
import os
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pexpect
import pytest
import torch
import yaml

import harness
from harness.runs import RunFolder
from tests.runs.in_process import command
from tests.search.conftest import project  # noqa: F401
from tests.search.experiments import RATES, cue, line, weights

TRIAL = """\
import os, pdb, random, torch, harness
from tests.search.trials import Line, points

NOISE = torch.rand(()) + random.random()
ACT = os.environ.get("ACT")

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 32
    def __getitem__(self, index):
        if ACT == "load":
            breakpoint()
        inputs, target = points(32, 0)[index]
        return inputs + NOISE * torch.rand(3), target

class Mine(Line):
    def build_training_data_loader(self):
        start = print if self.context.get_data_config().get("starts") else None
        return harness.DataLoader(Samples(), 8, shuffle=True, num_workers=1, worker_init_fn=start)
    def train_batch(self, batch, epoch_idx, batch_idx):
        secret = 40 + batch_idx
        if batch_idx == 2:
            if ACT == "stop":
                breakpoint()
            if ACT == "trace":
                pdb.set_trace()
            if ACT == "fail":
                self.model(torch.ones(7))
        return super().train_batch(batch, epoch_idx, batch_idx + random.randrange(2))
"""
SCRIPT = """\
import harness
with harness.init() as context:
    secret = 42
    raise KeyError("the script's own")
"""
TWO_RANKS = {"slots_per_trial": 2, "device": "cpu"}


def write(act=None, folder=".", **more):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "mine.py").write_text(TRIAL)
    variables = {"environment_variables": [f"ACT={act}"]}
    experiment = line(**{"entrypoint": "mine:Mine", "environment": variables} | more)
    (file := Path(folder, "mine.yaml")).write_text(yaml.safe_dump(experiment))
    return file


@pytest.fixture
def typing(monkeypatch):
    """Runs `harness run --debug` in this process, with text on its standard input."""

    def run(text, *words):
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        return command("run", *words, "--debug")

    return run


def surroundings():
    return (
        *(os.getcwd(), dict(os.environ), list(sys.path), sys.argv, sys.stdout, sys.stderr),
        *("mine" in sys.modules, [signal.getsignal(each) for each in signal.valid_signals()]),
        *(random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        *(torch.get_num_threads(), torch.autograd._engine_run_backward),
    )


def test_it_ends_with_the_bits_of_a_launched_rank_and_leaves_the_process_as_it_was():
    harness.run(file := write(folder="code"), output="launched")
    before = surroundings()
    harness.run(file, output="here", overrides=["resources.slots_per_trial=2"], debug=True)
    assert surroundings() == before
    assert weights("here") == weights("launched")
    assert RunFolder("here").record()["ranks"] == 1


def test_python_gets_the_trials_own_exception_and_no_restart():
    file, before = write("fail", max_restarts=3), surroundings()
    with pytest.raises(RuntimeError, match="shapes") as caught:
        harness.run(file, output="run", debug=True)
    assert surroundings() == before
    [frame] = [entry for entry in caught.traceback if entry.name == "train_batch"][1:]
    assert frame.locals["secret"] == 42
    assert RunFolder("run").record()["state"] == "failed"


def test_no_signal_is_handled_and_globals_are_the_callers():
    from tests.search.trials import Line

    seen, handler = [], signal.getsignal(signal.SIGINT)

    def trial(context):
        seen.append((threading.current_thread(), signal.getsignal(signal.SIGINT)))
        return Line(context)

    harness.run(line(), trial=trial, debug=True, test=True)
    assert (seen, os.listdir()) == ([(threading.current_thread(), handler)], [])


def test_a_run_of_two_ranks_resumes_under_it(tmp_path):
    experiment = line(resources=TWO_RANKS, data=cue(tmp_path, "preempt", batch=5))
    assert harness.run(experiment, output="run").state == "interrupted"
    resumed = harness.run(experiment, output="run", resume=True, debug=True)
    unbroken = harness.run(line(), output="unbroken", debug=True)
    assert resumed.metrics == pytest.approx(unbroken.metrics, rel=1e-4)


def test_a_search_gives_one_trial_and_its_folder_is_left_alone():
    search = line({"name": "random", "max_trials": 1}, {"lr": RATES})
    [trial] = harness.run(search, output="search").trials
    with pytest.raises(harness.UsageError, match=r"run search/trials/0001/config\.yaml"):
        harness.run(search, output="search", resume=True, debug=True)
    assert harness.run("search/trials/0001/config.yaml", debug=True).metrics == trial.metrics
    search["searcher"]["max_trials"] = 5
    [drawn] = harness.run(search, debug=True, test=True).trials
    assert drawn.hyperparameters == trial.hyperparameters


def test_the_post_mortem_starts_in_the_users_frame(typing):
    result = typing("p secret * 10\ndown\n", write("fail"))
    assert result.code == 1
    assert "mine.py(28)train_batch()" in result.text
    assert "420" in result.text
    assert "module.py" in result.text.rpartition("420")[2]
    assert result.text.count("RuntimeError") == 1


def test_a_script_gets_one_too(typing):
    file = write(folder="code", entrypoint="python train.py", resources=TWO_RANKS)
    Path("code/train.py").write_text(SCRIPT)
    result = typing("p secret * 10\n", file)
    assert (result.code, "420" in result.text) == (1, True)
    assert '-> raise KeyError("the script\'s own")' in result.text


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("entrypoint=mine:Mein", "--set entrypoint=mine:Mein: entrypoint: mine has no 'Mein'"),
        ("optimizers.main.args.momentun=1", "--set optimizers.main.args.momentun=1: "),
        ("initial_weights=nowhere", "nowhere"),
    ],
)
def test_a_fault_of_the_file_opens_no_prompt(typing, flag, message):
    result = typing("", write(), "--set", flag)
    assert (result.code, message in result.text, "(Pdb)" in result.text) == (2, True, False)


def test_it_is_refused_under_another_launcher(typing, monkeypatch):
    for name, value in {"RANK": 0, "WORLD_SIZE": 2, "MASTER_PORT": 1}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    assert "torchrun has started 2" in typing("", write()).text


@pytest.mark.parametrize(("act", "place"), [("stop", 24), ("trace", 26), ("load", 12)])
def test_without_it_a_breakpoint_says_to_use_it(act, place):
    with pytest.raises(harness.HarnessError, match=rf"mine\.py:{place}: .* Add --debug"):
        harness.run(write(act, max_restarts=1), output="run")
    assert "restarts" not in RunFolder("run").record()


@pytest.mark.long
def test_at_a_terminal_and_in_ipython():
    """One process serves for both, since starting it is most of the cost."""
    arguments = ["-m", "IPython", "--simple-prompt", "--colors=nocolor"]
    variables = {**os.environ, "IPYTHONDIR": os.getcwd()}
    shell = pexpect.spawn(sys.executable, arguments, env=variables, encoding="utf-8", timeout=200)

    def answer(prompt, text):
        shell.expect(prompt)
        shell.sendline(text)
        return shell.before

    def run(act, *flags):
        file = write(act, act, resources=TWO_RANKS, distributed={"timeout": 0.01})
        return answer(r"In \[\d+\]: ", f"%run -m harness run {file} --debug {' '.join(flags)}")

    try:
        run("stop", "--output=continued")
        answer(r"\(Pdb\) ", "p secret * 10")
        assert "420" in answer(r"\(Pdb\) ", "continue")
        assert "Completed after 16 batches" in run("load", "--output=quit")
        assert "__getitem__" in answer(r"\(Pdb\) ", "quit")
        assert "--debug --output quit --resume" in run("load", "--set=data.starts=true")
        call = f"import harness; harness.run('{write('fail')}', debug=True)"
        assert "num_workers=0" in answer(r"In \[\d+\]: ", call)
        answer(r"In \[\d+\]: ", "%debug")
        answer("ipdb> ", "up 3")
        answer("ipdb> ", "p secret * 10")
        assert "420" in answer("ipdb> ", "quit")
    finally:
        shell.close(force=True)
    assert RunFolder("quit").record()["state"] == "interrupted"
