"""Every sample is predicted once, in the data's order, as by a plain serial loop."""

import os
import shutil
import subprocess
import sys
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.config import load
from harness.errors import HarnessError, UsageError
from harness.job import Job, Notice
from harness.prediction import ranks
from harness.prediction.columns import JoinedColumns, Splitter
from harness.runs.checkpoints import open_checkpoint
from tests.determined.cases import PROJECT
from tests.jobs import ROOT, on_ranks
from tests.prediction.trials import LOADERS, SAMPLES, Cramped, Predicting, Sharded, Talking, X
from tests.runs.conftest import harness as command  # noqa: F401
from tests.training.trials import Simple, settings, train_here

EMA = {"wrappers": [{"ema": {"decay": 0.5}}]}
SETUPS = [(1, "torch"), (2, "torch"), (3, "horovod")]
EVERY = list(range(SAMPLES))
ORDERS = {
    "one sample": [0],
    "subset": [2, 4, 9],
    "buckets": [7, 1, 3, 0, 2, 8],
    "dropping": [row for row in EVERY if row != 5],
    "empty": [],
}
NOTICES = {"buckets": "order of the loader's list", "dropping": "left out 1 sample of"}
CASES = {(name, size): partial(Predicting, loader=name) for name in LOADERS for size in (None, 2)}
CASES |= {("talking", None): Talking}
CASES |= {("cramped", "auto"): Cramped, ("sharded", None): Sharded, ("sharded", 1): Sharded}

DETERMINEDS_METHODS = """
Classifier.build_prediction_data_loader = lambda _: DataLoader(points(11, seed=3), 2, shuffle=True)
Classifier.predict_batch = lambda self, batch: self.model(batch[0])
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    config = settings(4, EMA, entrypoint="tests.prediction.trials:Predicting")
    assert train_here(Predicting, config, folder).outcome.state == "completed"
    return folder


def serial(run):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    checkpoint = open_checkpoint(run)
    [averaged], [raw] = checkpoint.load("evaluation_models"), checkpoint.load("models")
    assert not torch.equal(averaged["0.bias"], raw["0.bias"])
    model.load_state_dict(averaged)
    with torch.no_grad():
        return torch.stack([model(x) for x in X])


def predict_all(run, collectives, link):
    results = {}
    for (name, size), trial in CASES.items():
        config = load(settings(4, EMA, optimizations={"micro_batch_size": size}), project=ROOT)
        job, events = Job(config.config, ROOT, run / "scratch", 0, trial=trial), []
        ranks.predict(job, open_checkpoint(run), collectives, events.append)
        results[name, size] = events
    return results


@cache
def events_of(run, setup):
    first, *others = on_ranks(partial(predict_all, run), *setup)
    assert not any(events for results in others for events in results.values())
    return first


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_each_sample_comes_once_and_in_order(run, setup, case):
    name, events, columns = case[0], events_of(run, setup)[case], JoinedColumns()
    splitter = Splitter(columns.add, pytest.fail)
    for event in events:
        for output in getattr(event, "outputs", ()):
            splitter.add(output)
    found = splitter.nested(columns.joined()) or {"id": torch.arange(0), "name": [], "y": X[:0, :2]}
    order, notice = found["id"].tolist(), NOTICES.get(name)
    if name == "sharded" and setup[0] > 1:
        order, notice = sorted(order), "a batch from each rank in turn"
    if name == "cramped":
        notice = "ran out of memory"
    assert order == ORDERS.get(name, EVERY)
    assert found["name"] == [f"sample {row}" for row in found["id"].tolist()]
    torch.testing.assert_close(found["y"], serial(run)[found["id"]], rtol=0, atol=1e-12)
    told = [event.text for event in events if isinstance(event, Notice)]
    assert len(told) == bool(notice) and all(notice in text for text in told), told


def test_the_function_returns_the_joined_outputs(run):
    found = harness.predict(run, overrides=["resources.slots_per_trial=2"])
    assert found["id"].tolist() == EVERY
    torch.testing.assert_close(found["y"], serial(run), rtol=0, atol=1e-12)


def test_a_trial_that_cannot_predict_or_has_no_data_is_told(run):
    with pytest.raises(HarnessError, match="define `build_prediction_data_loader` and") as caught:
        harness.predict(run, trial=Simple)
    assert caught.value.exit_code == UsageError.exit_code
    with pytest.raises(HarnessError, match="gave no samples"):
        harness.predict(run, overrides=["data.loader=empty"])
    with pytest.raises(HarnessError, match=r"dict of \['clean'\], but a prediction takes one"):
        harness.predict(run, overrides=["entrypoint=tests.prediction.trials:Named"])


def test_the_command_replaces_a_file_only_by_force_and_only_once_it_is_whole(command, run):  # noqa: F811
    assert "13 samples" in command("predict", run, "new/out.npz")
    assert "--force" in command("predict", run, "new/out.npz", code=2)
    dying = "--set", "entrypoint=tests.prediction.trials:Dying"
    assert "SIGKILL" in command("predict", run, "new/out.npz", "--force", *dying, code=1)
    assert os.listdir("new") == ["out.npz"]
    with np.load("new/out.npz") as found:
        np.testing.assert_allclose(found["y"], serial(run), rtol=0, atol=1e-12)


def test_a_determined_trial_predicts_once_it_has_the_two_methods(tmp_path):
    project = shutil.copytree(PROJECT, tmp_path / "project")
    harness.run(project / "const.yaml", output=tmp_path / "run")
    with (project / "model_def.py").open("a") as file:
        file.write(DETERMINEDS_METHODS)
    found = harness.predict(tmp_path / "run", overrides=["resources.slots_per_trial=2"])
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    model.load_state_dict(*open_checkpoint(tmp_path / "run").load("models"))
    inputs = torch.from_numpy(np.random.RandomState(3).randn(11, 3))
    torch.testing.assert_close(found, model(inputs), rtol=0, atol=1e-12)


@pytest.mark.long
def test_under_torchrun_one_rank_writes(run, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    words = ["predict", run, "out.npz", "--set", "resources.slots_per_trial=2"]
    output = subprocess.check_output([*torchrun, "-m", "harness", *words], cwd=tmp_path, text=True)
    assert output.count("Wrote") == 1
    assert np.load(tmp_path / "out.npz")["id"].tolist() == EVERY
