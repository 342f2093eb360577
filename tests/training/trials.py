"""Small trials, and the means to break off a run and take it up again."""

import random
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import harness
from harness.collectives import SingleProcess
from tests.exactness.serial import make_data
from tests.jobs import run_job

SAMPLES, BATCH_SIZE = 23, 6  # so an epoch has four batches, the last one short
SGD = {"recipe": "torch.SGD", "args": {"lr": 0.05, "momentum": 0.9}}


def settings(batches=13, optimizer=(), *, frequency=1, searcher=(), optimizations=(), **rest):
    return {
        "hyperparameters": {"global_batch_size": BATCH_SIZE},
        "optimizers": {"main": SGD | dict(optimizer)},
        "optimizations": {"aggregation_frequency": frequency, **dict(optimizations)},
        "searcher": {"max_length": {"batches": batches}, **dict(searcher)},
        **rest,
    }


def train_here(trial, config, folder=None):
    """In this process, as the only rank."""
    return run_job(SingleProcess(), trial, config, folder)


class Augmented:
    """Draws from all three global generators for each sample, and notes which were loaded."""

    def __init__(self, noise=0.1):
        self.x, self.y = make_data(SAMPLES)
        self.noise = noise
        self.loaded = []

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.loaded.append(index)
        if not self.noise:
            return self.x[index], self.y[index]
        jitter = torch.randn(4, dtype=torch.float64) + np.random.rand() + random.random()
        return self.x[index] + self.noise * jitter, self.y[index]


class Simple(harness.Trial):
    """Shuffles and augments, yet is the same on any number of ranks."""

    workers = 0

    def __init__(self, context):
        self.context = context
        self.data = Augmented()
        self.model = context.wrap_model(self.make_model())
        self.optimizer = context.build_optimizer("main", self.model)

    def make_model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).double()

    def build_training_data_loader(self):
        size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(self.data, size, shuffle=True, num_workers=self.workers)

    def build_validation_data_loader(self):
        return harness.DataLoader(Augmented(noise=0), 8)

    def loss(self, batch):
        x, y = (part.to(self.model[0].weight.dtype) for part in batch)
        return F.mse_loss(self.model(x), y)

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = self.loss(batch)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch):
        return {"loss": self.loss(batch)}


class TwoTasks:
    def train_batch(self, batch, epoch_idx, batch_idx):
        x, y = batch
        losses = [self.loss((x, y)), self.loss((x, 0.5 - y))]
        self.context.backward(losses)
        self.context.step_optimizer(self.optimizer)
        return {"loss": sum(losses)}


def in_stages(name, trial, config, folder, stops):
    """Jobs that checkpoint at each of `stops`, and fail a batch later; then one that finishes."""
    jobs = {(name, stop): until(stop, trial, config, folder) for stop in stops}
    return jobs | {(name, "resumed"): (trial, config, folder)}


def until(stop, trial, config, folder, overshoot=1):
    failing = partial(_failing, trial, stop + overshoot)
    return failing, config | {"min_checkpoint_period": {"batches": stop}}, folder


def _failing(make, at, context):
    trial = make(context)
    train_batch = trial.train_batch

    def fail_or_train(batch, epoch_idx, batch_idx):
        if batch_idx == at:
            raise harness.HarnessError(f"began at {context.get_initial_batch()}")
        return train_batch(batch, epoch_idx, batch_idx)

    trial.train_batch = fail_or_train
    return trial


def timeless(rows):
    return [
        (row["kind"], row["batches"], row["epoch"], row["metrics"] | {"samples_per_second": None})
        for row in rows
    ]


def batches_of(kind, result):
    return [row["batches"] for row in result.rows if row["kind"] == kind]
