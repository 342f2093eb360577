"""One script with one line changed, under horovodrun and under `harness run`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import harness
from harness.errors import HarnessError
from tests.jobs import ROOT

THEIRS = Path(__file__).with_name("digits.py").read_text()
OURS = THEIRS.replace("import horovod.torch as hvd", "import harness.horovod as hvd")

# One launch runs both, and then has a rank run out of data.
ALL_IN_TURN = """
import resource, runpy, sys, time
import harness.horovod as hvd

hvd.init()
wakes = -resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
time.sleep(1)
print(f"woke {wakes + resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw} times")

for name, epochs in ("theirs", 1), ("theirs", 2), ("ours", 1), ("ours", 2):
    sys.argv = [name, name, f"--epochs={epochs}"]
    runpy.run_path(f"{name}.py")

from tests.horovod import scripts

model = scripts.network(hvd)
optimizer = scripts.distributed(hvd, scripts.sgd(model), model)
try:
    scripts.train(hvd, model, optimizer, count=2 if hvd.rank() else 4)
except Exception as error:
    print(error)
hvd.join()
hvd.shutdown()
"""

UNSEEDED = """
import os, signal, time, torch
import harness.horovod as hvd

hvd.init()
model = torch.nn.Linear(2, 1)
assert len(set(hvd.allgather_object(model.bias.item()))) == 2
hvd.broadcast_parameters(model.state_dict(), 0)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()))
for step in range(2000):
    if (step, hvd.rank()) == (3, 1):
        os.kill(os.getppid(), signal.SIGTERM)
    model(torch.randn(2)).backward()
    optimizer.step()
    time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def under_horovodrun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("horovodrun")
    for name, text in ("theirs", THEIRS), ("ours", OURS), ("all_in_turn", ALL_IN_TURN):
        (folder / f"{name}.py").write_text(text)
    horovodrun = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "--disable-cache"]
    command = [*horovodrun, "-np", "2", sys.executable, "all_in_turn.py"]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder, done.stdout + done.stderr


def weights_in(folder):
    return torch.load(folder / "checkpoint.pt")["model"]


def run(folder, script, slots=2, settings=None, **options):
    (folder / "train.py").write_text(script)
    settings = {"resources": {"slots_per_trial": slots}, **(settings or {})}
    file = folder / "experiment.yaml"
    file.write_text(json.dumps({"entrypoint": "python train.py out", **settings}))
    return harness.run(file, output=folder / "run", **options)


def test_under_horovodrun_the_script_trains_and_resumes_as_it_did(under_horovodrun):
    folder, output = under_horovodrun
    theirs, ours = (weights_in(folder / name) for name in ("theirs", "ours"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)
    assert output.count("epoch 1 on 2 ranks") == 2
    assert "harness.horovod:" not in output


def test_horovods_thread_sleeps_while_there_is_nothing_to_send(under_horovodrun):
    wakes = [int(count) for count in re.findall(r"woke (\d+) times", under_horovodrun[1])]
    assert len(wakes) == 2
    assert max(wakes) < 1000  # It is about 200, and over 3,000 with Horovod's own cycle.


def test_a_join_during_training_is_refused(under_horovodrun):
    assert "does not support `hvd.join()` while other ranks still train" in under_horovodrun[1]


def test_under_harness_run_it_trains_as_under_horovodrun(under_horovodrun, tmp_path):
    reference, _ = under_horovodrun
    script = OURS + "hvd.shutdown()\n"
    assert run(tmp_path, script.replace("default=2", "default=1")).state == "completed"
    (tmp_path / "run").rename(tmp_path / "first")
    result = run(tmp_path, script)
    assert (result.state, result.trials[0].batches) == ("completed", 4)
    theirs = weights_in(reference / "theirs")
    torch.testing.assert_close(weights_in(tmp_path / "out"), theirs, rtol=0, atol=1e-9)


def test_ranks_draw_their_own_numbers_and_stop_together_on_a_signal(tmp_path):
    result = run(tmp_path, UNSEEDED)
    assert result.state == "interrupted"
    assert 3 <= result.trials[0].batches < 2000


def test_another_back_end_is_refused(tmp_path):
    with pytest.raises(HarnessError, match=r"Set distributed\.backend: horovod"):
        run(tmp_path, OURS, settings={"distributed": {"backend": "torch"}})


def test_a_quick_test_is_refused_and_does_not_train_for_real(tmp_path):
    with pytest.raises(HarnessError, match="can be run, but not tested"):
        run(tmp_path, OURS, slots=1, test=True)
    assert not (tmp_path / "out").exists()


def test_settings_that_have_no_effect_are_told(tmp_path, capfd):
    run(tmp_path, OURS, slots=1, settings={"optimizations": {"aggregation_frequency": 2}})
    assert "have no effect on a Horovod script" in capfd.readouterr().out


def test_a_script_may_not_have_its_gradients_reduced_twice(tmp_path):
    script = """if True:
        import torch, harness, harness.horovod as hvd
        hvd.init()
        with harness.init() as context:
            model = context.wrap_model(torch.nn.Linear(1, 1))
            hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()))
    """
    with pytest.raises(HarnessError, match=r"train\.py:6: .* Use `context\.wrap_optimizer`"):
        run(tmp_path, script, slots=1)
