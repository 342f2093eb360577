"""How often a step makes the host wait for the device, and how much of its memory it takes."""

from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import harness
from harness.training import reporting
from tests.caching import once
from tests.exactness.patterns import Plain
from tests.exactness.under_harness import job
from tests.jobs import on_ranks, run_job


class Row(NamedTuple):
    ranks: int
    backend: str
    case: str
    frequency: int
    waits: float
    """The most host waits for each real step, on any rank."""
    memory: float
    """The most device memory beside the weights, in units of their size. A plain loop takes 1."""
    at_first: float
    """The same from the first batch on, while the trial is watched. That too must fit."""


TABLE = [
    Row(1, "torch", "float32", 1, waits=0, memory=1.05, at_first=1.05),
    Row(1, "torch", "float32", 3, waits=0, memory=1.15, at_first=2.05),
    Row(1, "torch", "bfloat16", 1, waits=0, memory=1.05, at_first=1.05),
    Row(1, "torch", "bfloat16", 3, waits=0, memory=3.05, at_first=3.05),
    Row(2, "torch", "float32", 1, waits=0, memory=1.2, at_first=1.2),
    Row(2, "torch", "float32", 3, waits=0, memory=1.15, at_first=2.2),
    Row(2, "torch", "bfloat16", 1, waits=0, memory=1.2, at_first=1.2),
    Row(2, "torch", "bfloat16", 3, waits=0, memory=3.05, at_first=3.2),
    Row(2, "torch", "bf16 autocast", 3, waits=0, memory=1.6, at_first=2.6),
    Row(2, "torch", "cross entropy", 3, waits=0, memory=1.15, at_first=2.2),
    Row(2, "torch", "clipped", 3, waits=0, memory=1.15, at_first=2.2),
    Row(2, "torch", "rate on the device", 1, waits=0, memory=1.2, at_first=1.2),
    # Its `zero_grad()` keeps `.grad`, so autograd cannot add into the sums.
    Row(2, "torch", "fastai", 3, waits=0, memory=2.15, at_first=2.15),
    # To learn of an overflow:
    Row(2, "torch", "fp16 autocast", 3, waits=1, memory=2.1, at_first=2.6),
    Row(2, "torch", "skip", 3, waits=1, memory=1.15, at_first=2.2),
    # Horovod makes the host wait for each of the eight buckets.
    Row(2, "horovod", "float32", 1, waits=8, memory=1.2, at_first=1.2),
    Row(2, "horovod", "float32", 3, waits=8, memory=1.15, at_first=2.2),
]

WIDTH, LAYERS = 64, 16
SETTLED = slice(18, 30)  # The checks that read the device do so in batches 1 to 4, 8, 16, 32...


class Deep(Plain):
    """Has few activations, no optimizer state, and about two layers to a bucket."""

    def __init__(self, kit, dtype=torch.float32):
        self.dtype = dtype
        super().__init__(kit)

    def make_model(self):
        layers = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)]
        return nn.Sequential(*layers).to(self.dtype)

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 0.01)

    def output(self, x):
        return self.model(x.to(self.dtype).repeat(1, WIDTH // x.shape[1])).float()

    def loss(self, x, y, index):
        return F.mse_loss(self.output(x)[:, :2], y.float())

    def train(self, x, y, index):
        (loss := self.loss(x, y, index)).backward()
        self.step()
        return {"loss": loss}


class Classifies(Deep):
    def loss(self, x, y, index):
        return F.cross_entropy(self.output(x), y.argmax(1))

    def train(self, x, y, index):
        return harness.Weighted(super().train(x, y, index)["loss"], len(x))


class RateOnDevice(Deep):
    def make_optimizer(self):
        rate = torch.full((), 0.01, device=self.kit.context.device)
        return torch.optim.SGD(self.model.parameters(), rate, fused=True)


class FromRecipe(Deep):
    def __init__(self, kit):
        self.kit, self.dtype = kit, torch.float32
        self.model = kit.model(self.make_model())
        self.optimizer = kit.context.build_optimizer("main", self.model)


def recipe(name, **more):
    return {"config": {"optimizers": {"main": {"recipe": name, "args": {"lr": 0.01}, **more}}}}


CASES = {
    "float32": (Deep, {}),
    "bfloat16": (partial(Deep, dtype=torch.bfloat16), {}),
    "bf16 autocast": (Deep, {"precision": "bf16"}),
    "fp16 autocast": (Deep, {"precision": "fp16"}),
    "skip": (Deep, {"non_finite_loss": "skip"}),
    "cross entropy": (Classifies, {}),
    "rate on the device": (RateOnDevice, {}),
    "clipped": (FromRecipe, recipe("torch.SGD", clip={"norm": 0.1})),
    "fastai": (FromRecipe, recipe("fastai.SGD")),
}


def measure(rows, collectives, link):
    usages = {}
    for row in rows:
        pattern, settings = CASES[row.case]
        bucket = 2 * WIDTH**2 * (2 if row.case == "bfloat16" else 4) / 2**20
        sizes = {"samples": 60, "batch_size": 2, "batches": SETTLED.stop}
        trial = job(pattern, row.frequency, tensor_fusion_threshold=bucket, **sizes, **settings)
        # As with slow steps, after each of which the display is brought up to date.
        with patch.object(reporting, "_SECONDS_BETWEEN_UPDATES", 0):
            usages[row] = run_job(collectives, *trial).usage
    return usages


@once
def measured(ranks, backend):
    rows = [row for row in TABLE if row[:2] == (ranks, backend)]
    return on_ranks(partial(measure, rows), ranks, backend, "stand-in")


@pytest.fixture(params=TABLE, ids=lambda row: "-".join(map(str, row[:4])))
def row(request):
    return request.param


def test_host_waits_for_each_step(row):
    waits = [by_row[row].host_waits[SETTLED] for by_row in measured(*row[:2])]
    assert max(sum(each) / len(each) * row.frequency for each in waits) <= row.waits


def test_peak_memory(row):
    usages = [by_row[row] for by_row in measured(*row[:2])]
    copies = max(max(usage.peaks[SETTLED]) / usage.weights - 1 for usage in usages)
    assert 1 <= copies <= row.memory
    assert max(max(usage.peaks) / usage.weights - 1 for usage in usages) <= row.at_first
