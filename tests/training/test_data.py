"""Every global batch is cut among the ranks, in an order that does not depend on their number."""

import random
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from functools import cache, partial
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils import data

import harness
from harness.training.data.batches import cut, to_device
from tests.jobs import run_jobs
from tests.training.trials import settings, train_here, until

SETUPS = [(1, "torch"), (2, "horovod"), (3, "torch")]
SEVERAL = SETUPS[1:]
NUMBERS = torch.arange(22.0, dtype=torch.float64)  # In batches of 7, the last has one.
IN_ORDER = [batch.tolist() for batch in NUMBERS.split(7)]


class Recorder(harness.Trial):
    """Fits a number to the samples, and notes each rank's share of each batch."""

    def __init__(self, make_loader, context):
        self.context = context
        self.loader = make_loader(context.get_per_slot_batch_size(), context.distributed)
        self.model = context.wrap_model(nn.ParameterList([torch.zeros((), dtype=torch.float64)]))
        self.optimizer = context.build_optimizer("main", self.model)
        self.seen = context.wrap_reducer(Shares(), "seen", for_validation=False)

    def build_training_data_loader(self):
        return self.loader

    def build_validation_data_loader(self):
        return harness.DataLoader(NUMBERS, 22)

    def train_batch(self, batch, epoch_idx, batch_idx):
        samples = batch[0] if isinstance(batch, list) else getattr(batch, "samples", batch)
        self.seen.by_batch[batch_idx] += samples.tolist()
        self.context.backward(loss := (self.model[0] - samples).square().mean())
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        return {"loss": 0.0}

    def get_batch_length(self, batch):
        return len(getattr(batch, "samples", batch))


class Shares(harness.MetricReducer):
    def reset(self):
        self.by_batch = defaultdict(list)

    def per_slot_reduce(self):
        return self.by_batch

    def cross_slot_reduce(self, per_slot_metrics):
        indices = sorted(set().union(*per_slot_metrics))
        return [[x for shares in per_slot_metrics for x in shares[index]] for index in indices]


class Jittered:
    def __len__(self):
        return len(NUMBERS)

    def __getitem__(self, index):
        return NUMBERS[index] + (random.random() + np.random.rand() + torch.rand(())) / 4


class Rotating:
    def set_epoch(self, epoch):
        self.start = 5 * epoch

    def __iter__(self):
        return ((self.start + index) % 22 for index in range(22))


class Stream(data.IterableDataset):
    def __init__(self, values, shuffle=False):
        self.values, self.shuffle = values, shuffle

    def __iter__(self):
        return iter(self.values[torch.randperm(len(self.values))] if self.shuffle else self.values)


def uneven(ranks):
    """Rank 0 runs out first, and a third rank has nothing at all."""
    return NUMBERS if ranks.size == 1 else [NUMBERS[:5], NUMBERS[5:], NUMBERS[:0]][ranks.rank]


def distributed_sampler(ranks):
    return data.DistributedSampler(NUMBERS[:18], ranks.size, ranks.rank)


RAGGED = [[3, 1, 2, 0, 9], [4], [8, 7, 6]]
Loader = harness.DataLoader
SAME_ON_ANY_RANKS = {
    "in order": lambda n, _: Loader(data.TensorDataset(NUMBERS), n),
    "shuffled": lambda n, _: Loader(NUMBERS, n, shuffle=True),
    "drop_last": lambda n, _: Loader(NUMBERS, n, drop_last=True),
    "torch": lambda n, _: data.DataLoader(NUMBERS, n, shuffle=True),
    "sampler": lambda n, _: Loader(NUMBERS, n, sampler=Rotating()),
    "weighted": lambda n, _: Loader(NUMBERS, n, sampler=data.WeightedRandomSampler(NUMBERS, 22)),
    "batch sampler": lambda n, _: data.DataLoader(NUMBERS, batch_sampler=RAGGED),
    "stock batch sampler": lambda n, _: Loader(
        NUMBERS, batch_sampler=data.BatchSampler(range(22), n, drop_last=False)
    ),
    "augmented": lambda n, _: Loader(Jittered(), n),
    "workers": lambda n, _: Loader(Jittered(), n, num_workers=2, persistent_workers=True),
    "stream": lambda n, _: data.DataLoader(Stream(NUMBERS), n),
    "shuffled stream": lambda n, _: Loader(Stream(NUMBERS, shuffle=True), n),
}
SHARDED = {
    "uneven stream": lambda n, ranks: Loader(Stream(uneven(ranks)), n, sharded=True),
    "objects": lambda n, ranks: Loader(
        [SimpleNamespace(samples=part) for part in uneven(ranks).split(n) if len(part)],
        batch_size=None,
        sharded=True,
    ),
}
REFUSED = {
    "remove `DistributedSampler`": lambda n, ranks: data.DataLoader(
        NUMBERS[:18], n, sampler=distributed_sampler(ranks)
    ),
    "data sets differ": lambda n, ranks: Loader(uneven(ranks), n),
    "subset chosen": lambda n, ranks: Loader(
        data.Subset(NUMBERS, range(ranks.rank, 18, ranks.size)), n
    ),
    "gives each rank other samples": lambda n, ranks: Loader(Stream(NUMBERS + ranks.rank), n),
    "same first batch": lambda n, ranks: Loader(NUMBERS, 3, sharded=True),
    "finished batches": lambda n, ranks: list(NUMBERS.split(n)),
}

SCORES = torch.randn(22, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
LABELS = NUMBERS % 3 == 0


def auc(pairs):
    scores, labels = map(torch.cat, zip(*pairs, strict=True))
    return (scores[labels, None] > scores[~labels]).double().mean()


class Evaluator(Recorder):
    def __init__(self, context):
        super().__init__(SAME_ON_ANY_RANKS["in order"], context)
        self.auc = context.wrap_reducer(auc, "auc")
        self.evaluated = []

    def build_validation_data_loader(self):
        samples = data.TensorDataset(NUMBERS, SCORES, LABELS)
        return Loader(samples, self.context.get_per_slot_batch_size())

    def evaluate_batch(self, batch, batch_idx):
        numbers, scores, labels = batch
        assert not (self.model.training or torch.is_grad_enabled())
        self.evaluated += numbers.tolist()
        self.auc.update((scores, labels))
        return {"loss": scores.mean(), "count": len(scores), "top": scores, "low": scores.min()}

    def evaluation_reducer(self):
        ways = harness.Reducer
        return {"count": ways.SUM, "top": ways.MAX, "low": ways.MIN}

    def found(self):
        return self.evaluated


class Talkative(Evaluator):
    def evaluate_batch(self, batch, batch_idx):
        self.context.distributed.allgather(batch_idx)
        return super().evaluate_batch(batch, batch_idx)


class AllAtOnce(Evaluator):
    evaluate_batch = harness.Trial.evaluate_batch

    def evaluate_full_dataset(self, data_loader):
        self.evaluated += [x for numbers, _, _ in data_loader for x in numbers.tolist()]
        return {"loss": torch.tensor(len(self.evaluated))}


def two_epochs(batch_size=7):
    config = settings(searcher={"max_length": {"epochs": 2}})
    return config | {"hyperparameters": {"global_batch_size": batch_size}}


@cache
def trained(ranks, backend):
    loaders = SAME_ON_ANY_RANKS | SHARDED | REFUSED
    jobs = {name: (partial(Recorder, make), two_epochs()) for name, make in loaders.items()}
    jobs["tiny batches"] = partial(Recorder, lambda n, _: Loader(NUMBERS[:5], n)), two_epochs(2)
    jobs |= {trial.__name__: (trial, two_epochs()) for trial in (Evaluator, Talkative, AllAtOnce)}
    return run_jobs(jobs, ranks, backend)


def seen(name, setup=SETUPS[0]):
    """The global batches, having checked that training on them serially gives the same."""
    results = trained(*setup)[name]
    assert not isinstance(results[0], str), results[0]
    metrics = results[0].rows[0]["metrics"]
    weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer, losses = torch.optim.SGD([weight], lr=0.05, momentum=0.9), []
    for batch in metrics["seen"]:
        errors = (weight - torch.tensor(batch, dtype=torch.float64)).square()
        losses += errors.tolist()
        errors.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert [each.found[0].item() for each in results] == pytest.approx([weight.item()] * setup[0])
    assert metrics["loss"] == pytest.approx(np.mean(losses))
    return metrics["seen"]


def flat(batches):
    return [sample for batch in batches for sample in batch]


@pytest.mark.parametrize("name", [*SAME_ON_ANY_RANKS, "tiny batches"])
@pytest.mark.parametrize("setup", SEVERAL)
def test_global_batches_do_not_depend_on_the_ranks(setup, name):
    assert seen(name, setup) == seen(name)


def test_the_order_is_the_loaders():
    assert seen("in order") == seen("stream") == seen("stock batch sampler") == IN_ORDER * 2
    assert seen("drop_last") == IN_ORDER[:3] * 2
    assert seen("batch sampler") == RAGGED * 2
    assert flat(seen("sampler")) == [*range(22), *range(5, 22), *range(5)]


@pytest.mark.parametrize("name", ["shuffled", "torch", "shuffled stream"])
def test_each_epoch_is_a_new_permutation(name):
    first, second = flat(seen(name)[:4]), flat(seen(name)[4:])
    assert sorted(first) == sorted(second) == NUMBERS.tolist()
    assert sorted(first) != first != second


def test_the_seed_changes_order_and_augmentation():
    config = two_epochs() | {"reproducibility": {"experiment_seed": 1}}
    for name in ("shuffled", "augmented"):
        result = train_here(partial(Recorder, SAME_ON_ANY_RANKS[name]), config)
        assert result.rows[0]["metrics"]["seen"] != seen(name)


def test_augmentation_differs_by_sample_and_epoch_but_not_by_workers():
    assert seen("workers") == seen("augmented")
    assert len({round(sample % 1, 9) for sample in flat(seen("augmented"))}) == 44


@pytest.mark.parametrize("name", SHARDED)
@pytest.mark.parametrize("setup", SETUPS)
def test_ranks_may_run_out_at_different_times(setup, name):
    samples = flat(seen(name, setup))
    assert sorted(samples[:22]) == sorted(samples[22:]) == NUMBERS.tolist()


@pytest.mark.parametrize("words", REFUSED)
@pytest.mark.parametrize("setup", SEVERAL)
def test_data_that_would_be_repeated_or_dropped_is_refused(setup, words):
    assert all(words in result for result in trained(*setup)[words])


def test_one_rank_takes_any_iterable_of_batches():
    assert seen("finished batches") == IN_ORDER * 2


@pytest.mark.parametrize("trial", ["Evaluator", "Talkative"])
@pytest.mark.parametrize("setup", SETUPS)
def test_validation_metrics_are_those_of_the_whole_set(setup, trial):
    expected = {"loss": SCORES.mean(), "top": SCORES.max(), "low": SCORES.min()}
    expected["auc"] = auc([(SCORES, LABELS)])
    for result in trained(*setup)[trial]:
        numbers = {name: value.item() for name, value in expected.items()}
        assert result.outcome.metrics == pytest.approx(numbers | {"count": 22}, abs=1e-12)


@pytest.mark.parametrize("setup", SETUPS)
def test_validation_sees_each_sample_once(setup):
    assert sorted(flat(result.found for result in trained(*setup)["Evaluator"])) == NUMBERS.tolist()


@pytest.mark.parametrize("setup", SETUPS)
def test_evaluate_full_dataset_gets_everything_on_rank_0(setup):
    results = trained(*setup)["AllAtOnce"]
    assert [result.found for result in results] == [NUMBERS.tolist(), [], []][: setup[0]]
    assert all(result.outcome.metrics == {"loss": 22} for result in results)


def test_resuming_loads_no_skipped_sample(tmp_path):
    loaded = []

    class Watched:
        def __len__(self):
            return 22

        def __getitem__(self, index):
            loaded.append(index)
            return NUMBERS[index]

    trial = partial(Recorder, lambda n, _: Loader(Watched(), n))
    train_here(*until(6, trial, two_epochs(), tmp_path))
    loaded.clear()
    train_here(trial, two_epochs(), tmp_path)
    assert loaded == list(range(14, 22))


@pytest.mark.parametrize(
    ("make_loader", "words"),
    [
        (lambda n, _: data.TensorDataset(NUMBERS), "expected a data loader"),
        (lambda n, _: Loader(NUMBERS[:3], n, drop_last=True), "no batch 0 in epoch 0"),
        (lambda n, _: iter(NUMBERS.split(n)), "can be read only once"),
    ],
)
def test_unusable_training_data_is_named(make_loader, words):
    assert words in train_here(partial(Recorder, make_loader), two_epochs())


@given(st.lists(st.integers(0, 5), min_size=1, max_size=5).filter(any), st.integers(1, 30))
def test_cuts_cover_a_batch_in_order(shares, length):
    assert flat(cut(length, shares, rank) for rank in range(len(shares))) == list(range(length))
    assert [len(cut(sum(shares), shares, rank)) for rank in range(len(shares))] == shares


def test_to_device_reaches_every_tensor_and_keeps_the_containers():
    @dataclass(frozen=True)
    class Box:
        item: object

    Pair = namedtuple("Pair", "left right")
    x = torch.ones(2)
    batch = OrderedDict(
        pair=Pair([x, "text"], (np.arange(3)[::-1], np.array(["a"]))),
        box=Box(MappingProxyType({"x": x})),
        packed=nn.utils.rnn.pack_sequence([x]),
    )
    moved = to_device(batch, torch.device("meta"))
    assert [type(moved), *map(type, moved.values())] == [OrderedDict, *map(type, batch.values())]
    (tensor, text), (numbers, strings) = moved["pair"]
    assert all(t.is_meta for t in (tensor, numbers, moved["box"].item["x"], moved["packed"].data))
    assert (text, strings.tolist()) == ("text", ["a"])
    assert batch["pair"].left[0] is batch["box"].item["x"] is x
