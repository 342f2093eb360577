"""`micro_batch_size: auto` goes on in smaller pieces, and ends with the serial loop's weights."""

import tempfile
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data
from torchmetrics import SumMetric

import harness
from harness.launch.failure import RankFailure
from tests.caching import once
from tests.jobs import run_jobs
from tests.micro_batches import trials
from tests.training.trials import until

X, Y = trials.make_data(torch.float64)
CLASS_WEIGHTS, BATCHES = trials.CLASS_WEIGHTS.double(), 8
SGD = {"recipe": "torch.SGD", "args": {"lr": 0.1, "momentum": 0.9}, "schedule": None}


def make_model(width=8):
    return nn.Sequential(nn.Flatten(), nn.Linear(25, width), nn.Tanh(), nn.Linear(width, 3))


@cache
def serial():
    """Plain PyTorch, with two batches as one. An epoch's third is short."""
    torch.manual_seed(0)
    model = make_model().double()
    optimizer = torch.optim.SGD(model.parameters(), **SGD["args"])
    batches = torch.arange(len(X)).split(trials.BATCH_SIZE) * BATCHES
    for first in range(0, BATCHES, 2):
        rows = torch.cat(batches[first : first + 2])
        F.cross_entropy(model(X[rows]), Y[rows], CLASS_WEIGHTS).backward()
        optimizer.step()
        optimizer.zero_grad()
    parts = [(F.cross_entropy(model(X[r]), Y[r], CLASS_WEIGHTS), len(r)) for r in batches[:3]]
    loss = sum(value.item() * size for value, size in parts) / len(X)
    return [p.detach() for p in model.parameters()], loss


class Stream(data.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class Tight(harness.Trial):
    """From batch 1 on, the last rank has no room for more than `room` samples, at `place`."""

    def __init__(self, context, place=None, room=3, source=None, workers=0):
        self.context, self.place, self.room, self.workers = context, place, room, workers
        self.data = source or data.TensorDataset(X, Y)
        self.model = context.wrap_model(make_model().double())
        self.model.register_buffer("num_batches_tracked", torch.zeros((), device=context.device))
        self.model.register_buffer("evaluated", torch.zeros((), device=context.device))
        self.optimizer = context.build_optimizer("main", self.model)
        self.samples = context.wrap_reducer(sum, "samples")
        self.validated = SumMetric(sync_on_compute=False)

    def build_training_data_loader(self):
        size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(self.data, size, num_workers=self.workers)

    build_validation_data_loader = build_training_data_loader

    def need_room(self, place, samples):
        ranks = self.context.distributed
        is_tight = ranks.rank == ranks.size - 1 and self.context.current_train_batch()
        if place == self.place and is_tight and samples > self.room:
            error = torch.OutOfMemoryError("no room")
            if place == "after the step":
                raise ValueError("a library's own") from error
            raise error

    def loss(self, batch):
        x, y = batch
        self.samples.update(len(x))
        hidden = self.model[:3](x)
        if hidden.requires_grad:  # by when the last layer has its gradient
            hidden.register_hook(lambda _: self.need_room("backward", len(x)))
        return F.cross_entropy(self.model[3](hidden), y, CLASS_WEIGHTS.to(x.device))

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.model.num_batches_tracked += 1
        loss = self.loss(batch)
        self.need_room("forward", len(batch[0]))
        loss.backward()
        self.context.step_optimizer(self.optimizer)
        self.need_room("after the step", len(batch[0]))
        return loss

    def evaluate_batch(self, batch):
        self.validated.update(len(batch[0]))
        self.model.evaluated += len(batch[0])
        loss = self.loss(batch)
        self.need_room("validation", len(batch[0]))
        self.evaluated = self.model.evaluated.item()
        return {"loss": loss}

    def found(self):
        weights = [p.detach() for p in self.model.parameters()]
        counts = self.model.num_batches_tracked.item(), self.validated.compute().item()
        return weights, *counts, self.evaluated


class Capped(Tight):
    """Takes 80 kB a sample on the stand-in device, which has room for three and the model."""

    def loss(self, batch):
        device = torch.get_device_module(self.context.device)
        if not hasattr(self, "is_capped"):
            self.is_capped = True
            device.limit_memory(device.memory_allocated() + 300_000)
        batch[0].new_empty(len(batch[0]), 10_000)
        return super().loss(batch)

    def found(self):
        torch.get_device_module(self.context.device).limit_memory(None)
        return super().found()


def settings(size="auto"):
    found = trials.settings(SGD, BATCHES, micro_batch_size=size, aggregation_frequency=2)
    return found | {"min_validation_period": None, "scheduling_unit": 100}


PLACES = "forward", "backward", "after the step", "validation"
CASES = {place: partial(Tight, place=place) for place in PLACES}
CASES["workers"] = partial(Tight, place="backward", workers=1)
CASES["stream"] = partial(Tight, place="backward", source=Stream())
SETUPS = [(1, "torch"), (2, "horovod"), (3, "torch")]
SCRATCH = tempfile.TemporaryDirectory()


@once
def trained(ranks, backend):
    jobs = {name: (trial, settings()) for name, trial in CASES.items()}
    jobs["roomy"] = Tight, settings()
    folder = Path(SCRATCH.name, str(ranks))
    jobs["shrunk"] = until(3, CASES["forward"], settings(), folder / "kept")
    jobs["kept"] = Tight, settings(), folder / "kept"
    for name, sizes in {"set": (None, 4), "unset": (4, None), "changed": (4, "auto")}.items():
        jobs[name, "before"] = until(3, Tight, settings(sizes[0]), folder / name)
        jobs[name] = Tight, settings(sizes[1]), folder / name
    if ranks == 1:
        jobs["hopeless"] = partial(Tight, place="forward", room=0), settings()
    return run_jobs(jobs, ranks, backend)


def check(results):
    weights, loss = serial()
    assert not any(isinstance(result, str) for result in results), results
    for result in results:
        torch.testing.assert_close(result.found[0], weights, rtol=0, atol=1e-9)
    training, validation = (row["metrics"] for row in results[0].rows)
    assert validation["loss"] == pytest.approx(loss, abs=1e-9)
    assert (training["samples"], validation["samples"]) == (140, len(X))
    assert results[0].found[1] == BATCHES
    assert [sum(result.found[at] for result in results) for at in (2, 3)] == [len(X)] * 2
    return training.get("micro_batch_size")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_one_rank_runs_out_of_memory_and_nothing_counts_twice(setup, name):
    size = check(results := trained(*setup)[name])
    [notice] = results[0].notices
    purpose = "validation" if name == "validation" else "training"
    assert notice.startswith(f"{purpose} ran out of memory, and goes on in pieces of at most 3")
    assert size == (None if name == "validation" else 3)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_a_share_that_fits_stays_whole(setup):
    assert check(results := trained(*setup)["roomy"]) is None
    assert results[0].notices == []


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_the_checkpoint_keeps_the_size(setup):
    assert check(trained(*setup)["kept"]) == 3


@pytest.mark.parametrize("name", ["set", "unset", "changed"])
@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_the_setting_may_change_at_a_resume_inside_a_window(setup, name):
    assert trained(*setup)[name, "before"][0] == "began at 0"
    check(trained(*setup)[name])


def test_a_sample_that_does_not_fit_ends_the_run():
    assert "training runs out of memory on a single sample" in trained(1, "torch")["hopeless"][0]


def test_the_stand_in_device_under_a_cap():
    results = run_jobs({"": (Capped, settings())}, 2, "torch", device="stand-in")[""]
    assert check(results) == 3
    assert [notice.split()[0] for notice in results[0].notices] == ["training", "validation"]


def test_without_the_setting_the_error_names_it():
    with pytest.raises(RankFailure, match="micro_batch_size` to `auto`"):
        run_jobs({"": (CASES["forward"], settings(None))}, 1, "torch")
