"""A loader's length, and the count of a run's steps, are the same on any number of ranks."""

from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.utils import data

import harness
from harness import DataLoader as Loader
from harness.determined.data import DataLoader as DeterminedLoader
from tests.jobs import assert_same_weights, run_jobs
from tests.training.test_data import NUMBERS, RAGGED, Stream, uneven
from tests.training.trials import settings, train_here

RANKS = 3  # Shares of a batch of 7 differ, and one share of a batch of 2 is empty.


class SizedStream(Stream):
    def __len__(self):
        return len(self.values)


class OneCycle(harness.Trial):
    """Sizes its schedule in its constructor."""

    def __init__(self, make_loader, count, context):
        self.context = context
        self.loader = make_loader(context.get_per_slot_batch_size(), context.distributed)
        self.model = context.wrap_model(nn.ParameterList([torch.zeros((), dtype=torch.float64)]))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))
        self.steps = count(context, self.loader)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, self.steps)
        every_step = harness.LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP
        context.wrap_lr_scheduler(self.scheduler, every_step)

    def build_training_data_loader(self):
        return self.loader

    def build_validation_data_loader(self):
        return Loader(NUMBERS, 22)

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.backward((self.model[0] - batch).square().mean())
        self.context.step_optimizer(self.optimizer)
        return {}

    def evaluate_batch(self, batch):
        return {"loss": 0.0}


class Counting(OneCycle):
    def found(self):
        return self.steps, self.scheduler.last_epoch


class ByHand(OneCycle):
    def found(self):
        return [[x.tolist() for x in loader] for loader in (self.loader, Loader(NUMBERS, 11))]


def by_len(context, loader):
    return 2 * len(loader)


def by_count(context, loader):
    return context.count_steps(loader)


def config(length=None, batch_size=7, frequency=1):
    found = settings(frequency=frequency, searcher={"max_length": length or {"epochs": 2}})
    return found | {"hyperparameters": {"global_batch_size": batch_size}, "optimizers": {}}


ORDER = range(21, 4, -1)
LOADERS = {
    "plain": lambda n, _: Loader(NUMBERS, n),
    "drop_last": lambda n, _: Loader(NUMBERS, n, drop_last=True),
    "sampler": lambda n, _: Loader(NUMBERS, n, sampler=ORDER),
    "stock": lambda n, _: Loader(NUMBERS, batch_sampler=data.BatchSampler(ORDER, n, True)),
    "batch sampler": lambda n, _: Loader(NUMBERS, batch_sampler=RAGGED),
    "stream": lambda n, _: Loader(SizedStream(NUMBERS), n),
}
COUNTS = {
    "torch": (lambda n, _: data.DataLoader(NUMBERS, n, shuffle=True), config(frequency=3), 3),
    "batches": (lambda n, _: Loader(Stream(NUMBERS), n), config({"batches": 9}, 7, 2), 5),
    "records": (LOADERS["plain"], config({"records": 45}), 6),
    "by epoch": (LOADERS["drop_last"], config({"epochs": 4}, 7, {0: 1, 2: 4}), 8),
    "fixed size": (lambda n, _: Loader(NUMBERS, 1), config(batch_size=None), 16),
    "sharded": (lambda n, ranks: Loader(uneven(ranks), n, sharded=True), config(), 18),
    "empty share": (LOADERS["plain"], config(batch_size=2), 22),
}
COUNTS["fixed size"][1]["hyperparameters"]["global_batch_size"] = 3 * RANKS


@cache
def trained():
    jobs = {name: (partial(Counting, make, by_count), c) for name, (make, c, _) in COUNTS.items()}
    for name, make in LOADERS.items():
        jobs[name] = partial(OneCycle, make, by_len), config()
        jobs[name, "by hand"] = partial(ByHand, make, by_count), config()
    jobs["too long"] = partial(OneCycle, lambda n, _: Loader(NUMBERS, 1), by_len), config()
    dealt = partial(Counting, lambda n, _: DeterminedLoader(NUMBERS, 3), lambda _, x: len(x))
    jobs["determined"] = dealt, config({"batches": 8}, batch_size=9)
    return run_jobs(jobs, RANKS, "torch")


def serial_batches(name):
    loader = LOADERS[name](7, None)
    if loader.batch_sampler is not None:
        return list(data.DataLoader(NUMBERS, batch_sampler=loader.batch_sampler))
    return list(data.DataLoader(NUMBERS, 7, sampler=loader.sampler, drop_last=loader.drop_last))


@pytest.mark.parametrize("name", LOADERS)
def test_a_schedule_sized_by_len_is_the_serial_loops(name):
    batches = serial_batches(name) * 2
    weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, len(batches))
    for batch in batches:
        (weight - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    assert_same_weights(trained()[name], [weight.detach()])
    assert trained()[name][0].notices == []


@pytest.mark.parametrize("name", LOADERS)
def test_by_hand_a_loader_gives_the_batches_of_one_rank(name):
    expected = [[x.tolist() for x in each] for each in (serial_batches(name), NUMBERS.split(11))]
    assert [result.found for result in trained()[name, "by hand"]] == [expected] * RANKS


@pytest.mark.parametrize("name", COUNTS)
def test_count_steps_is_what_the_run_takes(name):
    steps = COUNTS[name][2]
    assert [result.found for result in trained()[name]] == [(steps, steps)] * RANKS


def test_a_length_that_the_run_will_not_have_is_told():
    assert "was 22 on rank 0, but an epoch has 8 batches" in trained()["too long"][0].notices[-1]


def count_for_second(context, loader, is_named):
    weight = torch.zeros(1, requires_grad=True)
    second = context.wrap_optimizer(torch.optim.SGD([weight], 0.1), aggregation_frequency=2)
    steps = context.count_steps(loader, second if is_named else None)
    raise harness.HarnessError(f"{steps} steps")


def counts_too_soon(context):
    context.count_steps(Loader(NUMBERS, 7))
    context.wrap_optimizer(torch.optim.SGD([torch.zeros(1)], 0.1), aggregation_frequency=2)


@pytest.mark.parametrize(
    ("make", "count", "words"),
    [
        (lambda n, _: Loader(Stream(NUMBERS), n), by_count, "in batches or records"),
        (lambda n, _: Loader(SizedStream(NUMBERS), n, num_workers=2), by_count, "several workers"),
        (lambda n, _: data.TensorDataset(NUMBERS), by_count, "takes a data loader"),
        (LOADERS["plain"], partial(count_for_second, is_named=False), "Name one"),
        (LOADERS["plain"], partial(count_for_second, is_named=True), "4 steps"),
    ],
)
def test_steps_that_cannot_be_known_are_not_guessed(make, count, words):
    assert words in train_here(partial(OneCycle, make, count), config())


def test_counting_before_the_frequency_is_known_is_refused():
    assert "Call it after `wrap_optimizer`" in train_here(counts_too_soon, config())


def test_a_count_for_another_loader_is_told():
    trial = partial(OneCycle, LOADERS["plain"], lambda c, _: c.count_steps(Loader(NUMBERS, 2)))
    assert "reckoned with 11 batches in an epoch" in train_here(trial, config()).notices[0]


def test_determineds_loader_keeps_its_length():
    lengths = [result.found for result in trained()["determined"]]
    assert lengths == [(8, 8)] * RANKS
