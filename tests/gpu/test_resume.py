"""A run on GPUs that fails and is resumed ends with the bits of one that never did."""

import pytest
import torch
from torch import nn

from harness.runs.checkpoints import CheckpointStore
from tests.gpu import DEVICE, on_gpu
from tests.jobs import assert_same_weights
from tests.training.test_exact_resume import ADAM, assert_same_run, case
from tests.training.trials import Simple, TwoTasks, in_stages, train_here, until

pytestmark = on_gpu


class Noisy(Simple):
    """Draws from the device's generator, and keeps a tensor of its own there."""

    def __init__(self, context):
        super().__init__(context)
        self.level = torch.ones(2, device=context.device)

    def make_model(self):
        norm = nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten()
        return nn.Sequential(nn.Linear(4, 8), *norm, nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2))

    def loss(self, batch):
        if self.model.training:
            self.level = (self.level + torch.rand(2, device=self.context.device)) / 2
        return super().loss(batch) * self.level.mean()

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]

    def found(self):
        return dict(self.model.state_dict()), self.level


class InWorkers(Noisy):
    workers = 1


class NoisyTasks(TwoTasks, Noisy):
    pass


FASTAI = {"recipe": "fastai.Adam", "args": {"lr": 0.01}, "wrappers": ["ema"]}
CASES = {
    "inside a window": case(Noisy, ADAM),
    "no accumulation": case(Noisy, frequency=1),
    "workers": case(InWorkers, stops=(7,)),
    "fastai": case(Noisy, FASTAI),
    "bf16": case(Noisy, ADAM, precision="bf16"),
    "fp16": case(Noisy, ADAM, precision="fp16"),
    "pcgrad": case(NoisyTasks, {"combine": "pcgrad"}),
    "sharded optimizer": case(Noisy, ADAM | {"wrappers": ["ema"]}, shard_optimizer=True),
}


@pytest.mark.parametrize("name", CASES)
def test_resuming_is_exact(group, tmp_path, name):
    trial, config, stops = CASES[name]
    jobs = {(name, "whole"): (trial, config)} | in_stages(name, trial, config, tmp_path, stops)
    results = {key: group.train(*arguments) for key, arguments in jobs.items()}
    for start, stop in zip([0, *stops], stops, strict=False):
        assert results[name, stop] == [f"began at {start}"] * group.size
    assert_same_run(results, name)


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
def test_a_run_moves_to_the_cpu_and_back(group, tmp_path, sharded):
    trial, config, _ = case(Simple, ADAM, shard_optimizer=sharded)
    assert group.train(*until(5, trial, config, tmp_path, 0))[0] == "began at 0"
    assert train_here(*until(8, trial, config, tmp_path, 0)) == "began at 5"
    assert_same_weights(group.train(trial, config, tmp_path), train_here(trial, config).found)


def test_a_stored_tensor_keeps_its_values_and_its_layout(tmp_path):
    tensor = torch.rand(2, 3, 4, 5, device=DEVICE).to(memory_format=torch.channels_last)
    store = CheckpointStore(tmp_path)
    store.save(1, {"trial": tensor}, metric=None, info={})
    stored = store.latest().load("trial")
    torch.testing.assert_close(stored, tensor.cpu(), rtol=0, atol=0, check_stride=True)
