"""Trials that keep their batches in NumPy, or have a scheduler with no `state_dict`."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

import harness
from harness.collectives import SingleProcess
from tests.jobs import assert_same_weights, run_job, run_jobs

POINTS = np.linspace(-1, 2, 16)[:, None]
MODES = harness.LRScheduler.StepMode


def collate(samples):
    return {"x": np.stack(samples)}


def make_model():
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(model.weight)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def loss_of(model, batch):
    x = torch.from_numpy(batch["x"])
    return (model(x) - 2 * x).square().mean()


def step(model, optimizer, batch):
    (loss := loss_of(model, batch)).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def serial(rates):
    model, optimizer = make_model()
    for rate, samples in zip(rates, itertools.cycle(np.split(POINTS, 4))):
        optimizer.param_groups[0]["lr"] = rate
        step(model, optimizer, collate(samples))
    return [model.weight.detach()]


class Arrays(harness.Trial):
    def __init__(self, context, keeps=True, workers=0):
        self.context, self.workers = context, workers
        if keeps:
            context.disable_auto_to_device()
        model, optimizer = make_model()
        self.model, self.optimizer = context.wrap_model(model), context.wrap_optimizer(optimizer)

    def build_training_data_loader(self):
        size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(POINTS, size, collate_fn=collate, num_workers=self.workers)

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, batch, epoch_idx, batch_idx):
        return step(self.model, self.optimizer, batch)

    def evaluate_batch(self, batch):
        return {"loss": loss_of(self.model, batch)}


class OfTheStep:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, step):
        self.optimizer.param_groups[0]["lr"] = 0.1 * 0.9**step


class Counting(OfTheStep):
    _steps = 0

    def step(self):
        self._steps += 1
        super().step(self._steps)


class OfALibrary(Counting):
    __module__ = "numpy"


class Hiding(OfTheStep):
    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, (step for step in itertools.count(1))

    def step(self):
        super().step(next(self.steps))


class Scheduled(Arrays):
    def __init__(self, context, kind, mode=MODES.STEP_EVERY_BATCH):
        super().__init__(context)
        self.scheduler = context.wrap_lr_scheduler(kind(self.optimizer), mode)

    def train_batch(self, batch, epoch_idx, batch_idx):
        if type(self.scheduler) is OfTheStep:
            self.scheduler.step(batch_idx)
        return super().train_batch(batch, epoch_idx, batch_idx)


def settings(batches=6, **more):
    searcher = {"max_length": {"batches": batches}}
    return {"hyperparameters": {"global_batch_size": 4}, "searcher": searcher, **more}


RESUMED = {
    "by hand": partial(Scheduled, kind=OfTheStep, mode=MODES.MANUAL_STEP),
    "counting": partial(Scheduled, kind=Counting),
    "a library's": partial(Scheduled, kind=OfALibrary),
    "hiding": partial(Scheduled, kind=Hiding),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    jobs = {
        "arrays": (Arrays, settings()),
        "workers": (partial(Arrays, workers=1), settings()),
        "pieces": (Arrays, settings(optimizations={"micro_batch_size": 1})),
    }
    for name, trial in RESUMED.items():
        folder = tmp_path_factory.mktemp("run")
        jobs |= {f"{name}, first": (trial, settings(3), folder), name: (trial, settings(), folder)}
    return run_jobs(jobs, 2, "torch")


@pytest.mark.parametrize("name", ["arrays", "workers", "pieces"])
def test_arrays_stay_arrays(results, name):
    assert_same_weights(results[name], serial([0.1] * 6))


def test_an_error_over_converted_arrays_names_that_cause_alone():
    in_pieces = settings(optimizations={"micro_batch_size": 1})
    with pytest.raises(AssertionError, match=r"call `context\.disable_auto_to_device") as caught:
        run_job(SingleProcess(), partial(Arrays, keeps=False), in_pieces)
    assert "of the batch's 4 samples" not in str(caught.value)


@pytest.mark.parametrize("name", ["by hand", "counting", "a library's"])
def test_a_scheduler_with_no_state_dict_resumes_exactly(results, name):
    assert_same_weights(results[name], serial([0.1 * 0.9**step for step in range(6)]))
    assert results[name][0].notices == results[f"{name}, first"][0].notices == []


def test_what_cannot_be_stored_of_it_is_named(results):
    for name in "hiding, first", "hiding":
        assert "`scheduler_0.steps`" in results[name][0].notices[0]


def test_a_step_that_needs_an_argument_is_not_left_to_the_harness():
    error = run_job(SingleProcess(), partial(Scheduled, kind=OfTheStep), settings())
    assert "Use MANUAL_STEP" in error
