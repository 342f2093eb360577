"""A run that fails and is resumed ends with the bits, and the metrics, of one that never did."""

import random
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn

import harness
from tests.exactness import under_harness
from tests.exactness.patterns import PATTERNS
from tests.jobs import assert_same_weights, run_jobs
from tests.training.trials import (
    Simple,
    TwoTasks,
    in_stages,
    settings,
    timeless,
    train_here,
    until,
)

MODES = harness.LRScheduler.StepMode


class Tally(harness.Callback):
    def __init__(self):
        self.epochs = []

    def on_training_start(self):
        torch.rand(1)  # as for a fixed batch of noise

    def on_training_epoch_start(self, epoch_idx):
        self.epochs.append(epoch_idx)

    def on_checkpoint_save_start(self, checkpoint):
        random.random()  # as a tracker might, on rank 0 alone

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state_dict):
        self.epochs = state_dict["epochs"]


class Total(harness.MetricReducer):
    def __init__(self, context):
        self.context = context  # which is no data, and cannot be stored

    def reset(self):
        self.sums = {"y": torch.zeros((), dtype=torch.float64)}

    def per_slot_reduce(self):
        return self.sums["y"]

    def cross_slot_reduce(self, per_slot_metrics):
        return sum(per_slot_metrics)


class Reducing(Simple):
    def __init__(self, context):
        super().__init__(context)
        self.total = context.wrap_reducer(Total(context), "total", for_validation=False)
        self.median = context.wrap_reducer(lambda rows: torch.cat(rows).median(), "median")

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.total.sums["y"] += batch[1].sum().cpu()
        self.median.update(batch[0][:, 0])
        return super().train_batch(batch, epoch_idx, batch_idx)


class Noisy(Reducing):
    """Has dropout and BatchNorm, draws from every generator, and keeps state of its own."""

    def __init__(self, context):
        super().__init__(context)
        self.level, self.tally = 1.0, Tally()

    def make_model(self):
        norm = nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten()
        return nn.Sequential(nn.Linear(4, 8), *norm, nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2))

    def build_callbacks(self):
        return {"tally": self.tally}

    def loss(self, batch):
        if self.model.training:
            self.level = (self.level + random.random() + np.random.rand() + batch[1].mean()) / 2
        return super().loss(batch) * float(self.level)

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]

    def found(self):
        return dict(self.model.state_dict()), self.level, self.tally.epochs


class InWorkers(Noisy):
    workers = 1


class NoisyTasks(TwoTasks, Noisy):
    pass


class Scheduled(Noisy):
    def __init__(self, context):
        super().__init__(context)
        decay = partial(torch.optim.lr_scheduler.StepLR, self.optimizer, gamma=0.9)
        for mode in MODES:
            context.wrap_lr_scheduler(decay(2), mode)
        self.by_hand = decay(3)

    def train_batch(self, batch, epoch_idx, batch_idx):
        metrics = super().train_batch(batch, epoch_idx, batch_idx)
        self.by_hand.step()
        return metrics


class Scaled(Noisy):
    def __init__(self, context):
        super().__init__(context)
        self.scaler = context.wrap_scaler(torch.amp.GradScaler("cpu", growth_interval=2))

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = self.loss(batch)
        self.scaler.scale(loss * (torch.inf if batch_idx == 3 else 1)).backward()
        self.context.step_optimizer(self.optimizer, scaler=self.scaler)
        self.scaler.update()
        return {"loss": loss}


class Streamed(Noisy):
    def build_training_data_loader(self):
        return harness.DataLoader(Shuffling(self.data), self.context.get_per_slot_batch_size())


class Shuffling(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in random.sample(range(len(self.data)), len(self.data)))


class Sharded(Noisy):
    def build_training_data_loader(self):
        ranks = self.context.distributed
        own = torch.utils.data.Subset(self.data, range(ranks.rank, 23, ranks.size))
        size, generator = self.context.get_per_slot_batch_size(), torch.Generator()
        return harness.DataLoader(own, size, shuffle=True, generator=generator, sharded=True)


class OwnSampler(Noisy):
    def build_training_data_loader(self):
        size, generator = self.context.get_per_slot_batch_size(), torch.Generator().manual_seed(5)
        return torch.utils.data.DataLoader(self.data, size, shuffle=True, generator=generator)


def case(trial, optimizer=(), frequency=3, stops=(5, 7), **optimizations):
    """Batches 5 and 7 are inside windows, inside reports, and in the same epoch."""
    config = settings(
        optimizer=optimizer,
        frequency=frequency,
        optimizations=optimizations,
        scheduling_unit=4,
        min_validation_period={"batches": 6},
        checkpoint_policy="none",
    )
    return trial, config, stops


ADAM = {"recipe": "torch.AdamW", "args": {"lr": 0.01}}
CASES = {
    "anywhere": case(Noisy, stops=(1, 5, 7, 8)),
    "no accumulation": case(Noisy, frequency=1, tensor_fusion_threshold=100 / 2**20),
    "workers": case(InWorkers, stops=(7,)),
    "stream": case(Streamed),
    "sharded data": case(Sharded),
    "own sampler": case(OwnSampler),
    "fastai": case(Noisy, {"recipe": "fastai.Adam", "args": {"lr": 0.01}, "wrappers": ["ema"]}),
    "lookahead": case(Noisy, {"wrappers": [{"lookahead": {"k": 2}}], "clip": {"norm": 0.5}}),
    "sam": case(Noisy, {"wrappers": ["sam"]}, frequency=1),
    "schedule": case(Noisy, ADAM | {"schedule": {"lr": {"name": "cosine"}}}, {0: 2, 1: 3}),
    "schedulers": case(Scheduled),
    "scaler": case(Scaled),
    "fp16": case(Noisy, precision="fp16"),
    "pcgrad": case(NoisyTasks, {"combine": "pcgrad"}),
    "sharded optimizer": case(Noisy, ADAM | {"wrappers": ["ema"]}, shard_optimizer=True),
    "thawed": case(Noisy, {"groups": [{"match": "0", "frozen_until_epoch": 1}]}, stops=(2, 5)),
}
SETUPS = {
    (1, "torch"): list(CASES),
    (2, "torch"): list(CASES),
    (3, "torch"): ["anywhere", "no accumulation", "sharded data", "pcgrad", "sharded optimizer"],
    (2, "horovod"): ["lookahead"],
    (3, "horovod"): ["lookahead"],
}

# Training code with state in unusual places. Some change their parameters in batch 7.
STATEFUL = [
    *("UnfrozenMidway", "FrozenMidway", "GroupAddedMidway", "OutsideAnyModel", "Sparse", "Lazy"),
    *("ChannelsLast", "FrequencyPerOptimizer", "BackwardWithNoStep", "NeverZeroed", "Gan"),
    *("ZeroGradToZero", "WeightedByTokens", "PCGrad", "Lookahead", "ScheduleFree"),
]
WITH_CLOSURES = ["Lbfgs", "SamAsClosure"]
PATTERN_SETUP = 2, "torch"

# One run is handed from setup to setup, and at last back to a single process.
RELAY_STOPS = {(1, "torch"): 1, (2, "torch"): 5, (3, "torch"): 7, (2, "horovod"): 8}
RELAYED = {
    "plain": case(Reducing),
    "sharded": case(Simple, ADAM, shard_optimizer=True),
    "pcgrad": case(type("Tasks", (TwoTasks, Simple), {}), {"combine": "pcgrad"}),
    "carried": (*under_harness.job(PATTERNS["BackwardWithNoStep"], 3), ()),
}


def pattern_jobs(root):
    jobs = {}
    forced = under_harness.job(PATTERNS["NeverZeroed"], 3, reduce="once_per_window")
    plain = {name: under_harness.job(PATTERNS[name], 3) for name in STATEFUL + WITH_CLOSURES}
    for name, (trial, config) in (plain | {"forced to defer": forced}).items():
        jobs[name, "whole"] = trial, config
        for stop in (4, 8) if name in WITH_CLOSURES else (1, 8):
            overshoot = 2 if name in WITH_CLOSURES else 0
            jobs[name, stop] = until(stop, trial, config, root / name, overshoot)
        jobs[name, "resumed"] = trial, config, root / name
    return jobs


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives the results of one setup's jobs, all of which share a launch."""
    relay = tmp_path_factory.mktemp("relay")

    @cache
    def results(setup):
        legs = list(RELAY_STOPS)
        if setup in legs[1:]:
            results(legs[legs.index(setup) - 1])
        root, jobs = tmp_path_factory.mktemp("runs"), {}
        for name in SETUPS[setup]:
            trial, config, stops = CASES[name]
            jobs[name, "whole"] = trial, config
            jobs |= in_stages(name, trial, config, root / name, stops)
        for name, (trial, config, _) in RELAYED.items() if setup in legs else ():
            jobs[name, "relay"] = until(RELAY_STOPS[setup], trial, config, relay / name, 0)
        return run_jobs(jobs | (pattern_jobs(root) if setup == PATTERN_SETUP else {}), *setup)

    results.relay = relay
    return results


def assert_same_run(results, name):
    for whole, resumed in zip(results[name, "whole"], results[name, "resumed"], strict=True):
        assert not isinstance(resumed, str), resumed
        torch.testing.assert_close(resumed.found, whole.found, rtol=0, atol=0)
        assert timeless(resumed.rows) == timeless(whole.rows)
        assert resumed.outcome.best_metric == whole.outcome.best_metric


@pytest.mark.parametrize(
    ("ranks", "backend", "name"),
    [(*setup, name) for setup, names in SETUPS.items() for name in names],
)
def test_resuming_is_exact(trained, ranks, backend, name):
    results, stops = trained((ranks, backend)), CASES[name][2]
    # With a period of one batch, the batch that follows is checkpointed too.
    starts = [0, *(2 if stop == 1 else stop for stop in stops)]
    for start, stop in zip(starts, stops, strict=False):
        assert results[name, stop] == [f"began at {start}"] * ranks
    assert_same_run(results, name)


@pytest.mark.parametrize("name", [*STATEFUL, "forced to defer"])
def test_resuming_is_exact_for_any_training_code(trained, name):
    results = trained(PATTERN_SETUP)
    assert results[name, 8][0] == "began at 1"
    assert_same_run(results, name)


@pytest.mark.parametrize("name", WITH_CLOSURES)
def test_a_checkpoint_waits_for_the_end_of_a_window_of_closures(trained, name):
    results = trained(PATTERN_SETUP)
    assert results[name, 8][0] == "began at 6"
    assert_same_run(results, name)


@pytest.mark.parametrize("name", RELAYED)
def test_resuming_on_other_ranks_and_back_ends_is_right_to_rounding(trained, name):
    legs = [trained(setup)[name, "relay"][0] for setup in RELAY_STOPS]
    assert legs == [f"began at {start}" for start in (0, 1, 5, 7)]
    trial, config, _ = RELAYED[name]
    whole, relayed = train_here(trial, config), train_here(trial, config, trained.relay / name)
    assert_same_weights([relayed], whole.found)
    for row, expected in zip(timeless(relayed.rows), timeless(whole.rows), strict=True):
        assert row == (*expected[:3], pytest.approx(expected[3], abs=1e-9))
