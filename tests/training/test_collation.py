"""A rank counts by the samples that its `collate_fn` leaves, whatever the shape of a batch."""

import random
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils import data

import harness
from tests.jobs import assert_same_weights, run_jobs
from tests.training.test_data import Stream
from tests.training.trials import settings, train_here

BATCH_SIZE = 8
# On two ranks: part of a share, a whole share, a whole batch, and the last of a short batch.
BAD = {1, 2, 3, 12, 13, 14, 15, *range(16, 24), 25, 30, 34}
SAMPLES = [torch.full((1 + index % 4,), index + 1.0, dtype=torch.float64) for index in range(35)]


def is_good(sample):
    return sample is not None and int(sample[0]) - 1 not in BAD


def graph(rows):
    owners = torch.cat([torch.full(row.shape, number) for number, row in enumerate(rows)])
    return SimpleNamespace(nodes=torch.cat(rows), owners=owners)


# How samples become a batch, and how to get each one's number back.
LAYOUTS = {
    "rows": (lambda rows: pad_sequence(rows, batch_first=True), lambda x: x[:, 0]),
    "time-major": (pad_sequence, lambda x: x[0]),
    "packed": (
        partial(pack_sequence, enforce_sorted=False),
        lambda x: pad_packed_sequence(x)[0][0],
    ),
    "flat": (lambda rows: {"tokens": torch.cat(rows)[None]}, lambda x: x["tokens"].unique()),
    "graph": (graph, lambda x: x.nodes.unique()),
    "two views": (lambda rows: torch.stack([row[0] for row in rows * 2]), lambda x: x),
    "list": (list, lambda rows: torch.stack([row[0] for row in rows])),
}


def dropping(collate, rows):
    rows = list(filter(is_good, rows))
    return collate(rows) if rows else None


def without_the_largest(rows):
    return torch.stack([row[0] for row in (rows[:-1] if len(rows) > 1 < rows[0][0] else rows)])


class Fitting(harness.Trial):
    def __init__(self, make_loader, numbers, context):
        self.context, self.numbers = context, numbers
        self.loader = make_loader(context.get_per_slot_batch_size(), context.distributed)
        self.model = context.wrap_model(nn.ParameterList([torch.zeros((), dtype=torch.float64)]))
        self.optimizer = context.build_optimizer("main", self.model)

    def build_training_data_loader(self):
        return self.loader

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, batch, epoch_idx, batch_idx):
        if batch is None:
            return {}
        self.context.backward(loss := (self.model[0] - self.numbers(batch)).square().mean())
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        return {"loss": self.numbers(batch).mean()}


class Measuring(Fitting):
    def get_batch_length(self, batch):
        return len(self.numbers(batch))


def indexed(collate, n, ranks, samples=SAMPLES, **options):
    return harness.DataLoader(samples, n, collate_fn=collate, **options)


def sharded(collate, n, ranks):
    own = [sample for index, sample in enumerate(SAMPLES) if index // n % ranks.size == ranks.rank]
    return harness.DataLoader(own, n, collate_fn=collate, sharded=True)


def finished(collate, n, ranks):
    batches = list(sharded(collate, n, ranks))
    return harness.DataLoader(batches, None, sharded=True)


UNREADABLE = [sample if is_good(sample) else None for sample in SAMPLES]
FEEDS = {
    "workers": partial(indexed, num_workers=1),
    "None samples": partial(indexed, samples=UNREADABLE),
    "stream": partial(indexed, samples=Stream(SAMPLES)),
    "sharded": sharded,
}


def job(layout, drops=True, feed=indexed, trial=Fitting, frequency=1):
    collate, numbers = LAYOUTS[layout]
    make = partial(feed, partial(dropping, collate) if drops else collate)
    config = settings(frequency=frequency, searcher={"max_length": {"epochs": 2}})
    config["hyperparameters"] = {"global_batch_size": BATCH_SIZE}
    return (partial(trial, make, numbers), config), drops, frequency


CASES = {
    **{f"{name}, dropping": job(name) for name in LAYOUTS},
    **{f"{name}, whole": job(name, drops=False) for name in LAYOUTS},
    **{name: job("time-major", feed=feed) for name, feed in FEEDS.items()},
    "finished": job("rows", feed=finished),
    "accumulated": job("time-major", frequency=2),
    "measured": job("graph", trial=Measuring),
}


@cache
def trained(ranks):
    jobs = {name: case[0] for name, case in CASES.items()}
    if ranks == 1:
        return {name: [train_here(*arguments)] for name, arguments in jobs.items()}
    return run_jobs(jobs, ranks, "horovod")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("ranks", [1, 2])
def test_weights_and_metrics_are_the_serial_loops(ranks, name):
    _, drops, frequency = CASES[name]
    batches = [
        [sample[0] for sample in batch if is_good(sample) or not drops]
        for batch in data.DataLoader(SAMPLES, BATCH_SIZE, collate_fn=list)
    ] * 2
    weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.05, momentum=0.9)
    for start in range(0, len(batches), frequency):
        if window := [x for batch in batches[start : start + frequency] for x in batch]:
            (weight - torch.stack(window)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    results = trained(ranks)[name]
    assert_same_weights(results, [weight.detach()])
    mean = torch.stack([x for batch in batches for x in batch]).mean().item()
    assert results[0].outcome.metrics["loss"] == pytest.approx(mean)
    assert results[0].notices == []


def test_a_constant_beside_no_samples_is_not_taken_for_one():
    def labelled(rows):
        return {"task": "fit", "rows": [row[0] for row in rows if is_good(row)]}

    make = partial(indexed, labelled, samples=SAMPLES[:16])
    trial = partial(Fitting, make, lambda batch: torch.stack(batch["rows"]))
    mean = torch.stack([row[0] for row in SAMPLES[:16] if is_good(row)]).mean().item()
    config = settings(1, hyperparameters={"global_batch_size": BATCH_SIZE})
    assert train_here(trial, config).outcome.metrics["loss"] == pytest.approx(mean)


def test_samples_that_go_missing_unseen_are_told():
    make, config = partial(indexed, without_the_largest), settings(3)
    (notice,) = train_here(partial(Fitting, make, lambda x: x), config).notices
    assert "Define `get_batch_length" in notice
    assert train_here(partial(Measuring, make, lambda x: x), config).notices == []


def test_asking_about_samples_leaves_no_mark_on_the_function():
    class Counter:
        calls = 0

        def collate(self, rows):
            self.calls += 1
            return pad_sequence(rows)

    make = partial(indexed, (counter := Counter()).collate)
    train_here(partial(Fitting, make, lambda x: x[0]), settings(3))
    assert counter.calls == 3 + 6  # the batches of training, and of validation


@pytest.mark.parametrize("kind", ["partial", "closure", "object"])
def test_asking_about_samples_moves_no_generator_of_the_function(kind):
    def collate(generator, rows):
        generator.random()
        return pad_sequence(rows)

    rng, serial = random.Random(0), random.Random(0)
    function = {
        "partial": partial(collate, rng),
        "closure": lambda rows: collate(rng, rows),
        "object": type("Own", (), {"__call__": lambda self, rows: collate(self.rng, rows)})(),
    }[kind]
    vars(function)["rng"] = rng
    train_here(partial(Fitting, partial(indexed, function), lambda x: x[0]), settings(3))
    assert rng.random() == [serial.random() for _ in range(3 + 6 + 1)][-1]


def test_a_trial_that_makes_up_its_data_trains_on_placeholders():
    class Inventing(Measuring):
        def train_batch(self, batch, epoch_idx, batch_idx):
            return super().train_batch("made up", epoch_idx, batch_idx)

    trial = partial(Inventing, lambda n, _: [None] * 3, lambda _: torch.ones(1))
    assert train_here(trial, settings(1)).found[0].item() == pytest.approx(0.05 * 2)
