"""A fixed `micro_batch_size` gives the same bits on any number of ranks, and across a resume."""

import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data

from tests.caching import once
from tests.jobs import run_jobs
from tests.micro_batches import trials
from tests.micro_batches.trials import Augmented, Classifier, outcome, settings
from tests.training.trials import until

pytestmark = pytest.mark.long


class TwoTasks(Classifier):
    def train_batch(self, batch, epoch_idx, batch_idx):
        losses = [self.loss(batch), self.model(batch[0]).square().mean()]
        self.context.backward(losses)
        self.context.step_optimizer(self.optimizer)
        return {"loss": losses[0]}


class TwoMeans(Classifier):
    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.backward(loss := self.loss(batch))
        bright = self.model(batch[0])[batch[1] > 0]
        self.context.backward(bright.square().mean().nan_to_num(), weight=len(bright))
        self.context.step_optimizer(self.optimizer)
        return loss


class OwnScaler(Classifier):
    def __init__(self, context):
        super().__init__(context)
        self.scaler = context.wrap_scaler(torch.amp.GradScaler("cpu", 2.0**126, growth_interval=1))

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.scaler.scale(loss := self.loss(batch) * 8).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss


class Stream(data.IterableDataset):
    def __iter__(self):
        samples = Augmented()
        return (samples[index] for index in range(trials.SAMPLES))


class Streamed(Classifier):
    def build_training_data_loader(self):
        return self.loader(Stream(), collate_fn=with_noise)

    def build_validation_data_loader(self):
        return self.loader(Stream())


def with_noise(samples):
    x, y = data.default_collate(samples)
    return x + torch.randn_like(x), y


def without_class_0(samples):
    kept = [sample for sample in samples if sample[1]]
    return data.default_collate(kept) if kept else None


class Dropping(Classifier):
    def build_training_data_loader(self):
        return self.loader(Augmented(), shuffle=True, collate_fn=without_class_0, num_workers=1)


class Odd(Classifier):
    """Weights that are bfloat16, channels-last, and used in some pieces only."""

    def make_model(self):
        model = super().make_model().to(memory_format=torch.channels_last)
        model[-1].bfloat16().register_forward_pre_hook(lambda _, x: x[0].bfloat16())
        model[-1].rare = nn.Parameter(torch.ones(3))
        return model

    def loss(self, batch):
        penalty = self.model[-1].rare.square().mean() if batch[1][0] == 2 else 0
        return F.mse_loss(self.model(batch[0]).float()[:, 0], batch[1].float()) + penalty


class Unsettled(Classifier):
    """A BatchNorm that is lazy and is left in eval mode, and a minimum that begins at infinity."""

    def make_model(self):
        model = super().make_model()
        model[1] = nn.LazyBatchNorm2d()
        model.register_buffer("least", torch.tensor(torch.inf))
        return model

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.model.train().least.clamp_(max=-batch_idx)
        metrics = super().train_batch(batch, epoch_idx, batch_idx)
        self.model.eval()
        return metrics


class WeightInLastCall(Classifier):
    def train_batch(self, batch, epoch_idx, batch_idx):
        for power in (2, 4):
            self.model(batch[0]).pow(power).mean().backward()
        self.context.backward(loss := self.model(batch[0]).abs().mean(), weight=len(batch[0]))
        self.context.step_optimizer(self.optimizer)
        return loss


SGD = {"recipe": "torch.SGD", "args": {"lr": 0.05, "momentum": 0.9}}
LBFGS = {"recipe": "torch.LBFGS", "args": {"max_iter": 2, "line_search_fn": "strong_wolfe"}}
CASES = {
    "plain": (Classifier, settings()),
    "no accumulation": (Classifier, settings(aggregation_frequency=1)),
    "more ranks than pieces": (Classifier, settings(micro_batch_size=16)),
    "sharded and clipped": (Classifier, settings({"clip": {"norm": 0.3}}, shard_optimizer=True)),
    "fastai": (Classifier, settings({"recipe": "fastai.ranger"})),
    "combine": (TwoTasks, settings({"combine": "pcgrad"})),
    "two means": (TwoMeans, settings()),
    "bf16": (Classifier, settings(precision="bf16")),
    "fp16": (Classifier, settings(precision="fp16")),
    "own scaler": (OwnScaler, settings(aggregation_frequency=1)),
    "sam": (Classifier, settings(SGD | {"wrappers": ["sam"]}, 4, aggregation_frequency=2)),
    "lbfgs": (Classifier, settings(LBFGS | {"schedule": None}, 3, aggregation_frequency=1)),
    "stream": (Streamed, settings()),
    "dropping": (Dropping, settings()),
    "unsettled buffers": (Unsettled, settings(batches=2)),
    "weight in the last call": (WeightInLastCall, settings(batches=2)),
    "odd": (Odd, settings({"clip": {"norm": 0.3}})),
}
RESUMED = "plain", "combine", "sharded and clipped", "stream"
# Each takes the resumed runs a little further, to the inside of a window.
SETUPS = [(2, "torch"), (4, "horovod"), (1, "torch"), (3, "torch")]
STOPS = dict(zip(SETUPS, (2, 4, 5, None), strict=True))
SCRATCH = tempfile.TemporaryDirectory()


@once
def trained():
    found = {}
    for setup, stop in STOPS.items():
        jobs = dict(CASES)
        for name in RESUMED:
            arguments = *CASES[name], Path(SCRATCH.name, name)
            jobs[name, "resumed"] = until(stop, *arguments) if stop else arguments
        found[setup] = run_jobs(jobs, *setup)
    return found


@pytest.mark.parametrize("name", CASES)
def test_all_numbers_of_ranks_end_with_the_same_weights_and_metrics(name):
    one = trained()[1, "torch"][name]
    assert all(tensor.isfinite().all() for tensor in one[0].found.values())
    for setup in SETUPS:
        assert outcome(trained()[setup][name]) == outcome(one), setup
        assert trained()[setup][name][0].notices == []


def test_the_cases_train_and_differ():
    digests = {outcome(trained()[1, "torch"][name])[0] for name in CASES}
    assert len(digests) == len(CASES)
    skipped = trained()[1, "torch"]["own scaler"][0].rows[-2]["metrics"]["main/skipped_steps"]
    assert 0 < skipped < 8


@pytest.mark.parametrize("name", RESUMED)
def test_the_number_of_ranks_may_change_at_each_resume(name):
    began = [trained()[setup][name, "resumed"][0] for setup in SETUPS[:-1]]
    assert began == ["began at 0", "began at 2", "began at 4"]
    assert outcome(trained()[SETUPS[-1]][name, "resumed"]) == outcome(trained()[1, "torch"][name])


def test_the_stand_in_device_gives_the_same_bits():
    jobs = {name: CASES[name] for name in ("plain", "combine", "fp16", "sam")}
    one, three = (run_jobs(jobs, ranks, "torch", device="stand-in") for ranks in (1, 3))
    assert all(outcome(three[name]) == outcome(one[name]) for name in jobs)
