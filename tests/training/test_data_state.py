"""Data sets that follow the epoch, and streams that resume from their own state."""

import random
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from torch.utils import data

from harness import DataLoader as Loader
from tests.jobs import run_jobs
from tests.training.test_data import NUMBERS, Recorder, flat
from tests.training.trials import settings, train_here, until

LENGTH = 50  # In batches of 6, an epoch has 9.


class Shifted(data.Dataset):
    shift = None

    def __len__(self):
        return 11

    def __getitem__(self, index):
        return NUMBERS[index] + self.shift

    def set_epoch(self, epoch):
        self.shift = 100 * epoch


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class Counted(data.IterableDataset):
    """Keeps its position, and leaves it at the end. Each worker has a part of another length."""

    start = position = 0
    padding = b""

    def __init__(self, offset=0, length=LENGTH):
        self.offset, self.length, self.reads = offset, length, 0

    def own(self):
        info, numbers = data.get_worker_info(), range(self.offset, self.offset + self.length)
        return numbers if info is None else [numbers[:14], numbers[14:]][info.id]

    def __iter__(self):
        self.position, self.start, own = self.start, 0, self.own()
        for number in own[self.position :]:
            self.position, self.reads = self.position + 1, self.reads + 1
            yield self.sample(number)

    def sample(self, number):
        return torch.tensor(number, dtype=torch.float64)

    def state_dict(self):
        return {"position": self.position, "padding": self.padding}

    def load_state_dict(self, state):
        self.start = state["position"]


class Large(Counted):
    padding = bytes(100_000)


class Noisy(Counted):
    def sample(self, number):
        return super().sample(number) + random.random() + torch.rand(())


class Permuted(Counted):
    def own(self):
        return random.sample(super().own(), len(super().own()))


class OwnGenerator(Counted):
    """Its state runs on across epochs, which no replay of one epoch could bring back."""

    def __init__(self):
        super().__init__()
        self.generator = random.Random(0)

    def sample(self, number):
        return super().sample(number) + self.generator.random()

    def state_dict(self):
        return super().state_dict() | {"generator": self.generator.getstate()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.generator.setstate(state["generator"])


class InIterator(data.IterableDataset):
    reads = 0

    def __iter__(self):
        self.reads = 0  # or the earlier epochs' would be resumed, as any attribute is
        return Cursor(self)


class Cursor:
    def __init__(self, owner):
        self.owner, self.position = owner, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.position == LENGTH:
            raise StopIteration
        self.position, self.owner.reads = self.position + 1, self.owner.reads + 1
        return torch.tensor(self.position, dtype=torch.float64)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Buffered(Counted):
    """Its state leaves out its shuffle buffer."""

    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) > 4:
                yield buffer.pop(random.randrange(5))
        yield from buffer


class Unstorable(Counted):
    def state_dict(self):
        return {"generator": random.Random()}


class Refusing(Counted):
    def load_state_dict(self, state):
        if state["position"]:
            raise IndexError


class Reading(Recorder):
    def found(self):
        return self.model[0].item(), getattr(self.loader.dataset, "reads", None)


WORKERS = {"num_workers": 2, "persistent_workers": True}
INDEXED = {
    "itself": lambda n, _: Loader(Shifted(), n),
    "wrapped": lambda n, _: Loader(
        data.ConcatDataset(
            [data.Subset(Shifted(), range(5)), Wrapper(data.Subset(Shifted(), range(5, 11)))]
        ),
        n,
        **WORKERS,
    ),
}
STREAMS = {
    **{
        kind.__name__: lambda n, _, kind=kind: Loader(kind(), n)
        for kind in (Counted, Large, Noisy, Permuted, OwnGenerator, InIterator)
    },
    "sharded": lambda n, ranks: Loader(
        Noisy(100 * ranks.rank, [9, 27][ranks.rank]), n, sharded=True
    ),
    "workers": lambda n, _: Loader(Noisy(), n, **WORKERS),
}
REPLAYED = {
    "leaves out a shuffle buffer": lambda n, _: Loader(Buffered(), n),
    "fails to bring back": lambda n, _: Loader(Refusing(), n),
    "cannot be checkpointed": lambda n, _: Loader(Unstorable(), n),
}


def config(batches=20):
    return settings(batches, checkpoint_policy="none")


def stops_of(name):
    """Early, at an epoch's end, and late in the next, when one worker or rank has run out."""
    return [3] if name in INDEXED else [3, 16] if name == "workers" else [3, 9, 16]


@cache
def trained():
    jobs = {}
    with TemporaryDirectory() as scratch:
        for name, make in (INDEXED | STREAMS | REPLAYED).items():
            trial, folder = partial(Reading, make), Path(scratch, name)
            length = config(6 if name in INDEXED else 18)
            jobs[name] = trial, length
            jobs |= {(name, stop): until(stop, trial, length, folder) for stop in stops_of(name)}
            jobs[name, "resumed"] = trial, length, folder
        return run_jobs(jobs, 2, "torch")


@pytest.mark.parametrize("name", INDEXED)
def test_an_indexed_data_set_is_told_the_epoch(name):
    expected = [100 * epoch + index for epoch in range(3) for index in range(11)]
    assert flat(trained()[name][0].rows[0]["metrics"]["seen"]) == expected


@pytest.mark.parametrize("name", INDEXED | STREAMS | REPLAYED)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(name):
    resumed, unbroken = trained()[name, "resumed"], trained()[name]
    assert trained()[name, stops_of(name)[-1]][0].startswith("began at")
    assert [each.found[0] for each in resumed] == [each.found[0] for each in unbroken]
    assert [name in notice for notice in resumed[0].notices] == [True] * (name in REPLAYED)


@pytest.mark.parametrize("name", sorted(STREAMS.keys() - {"workers"}))
def test_a_stream_with_a_state_is_not_replayed(name):
    assert all(result.found[1] <= 14 for result in trained()[name, "resumed"])


def test_validation_leaves_the_epoch_of_a_shared_data_set_alone():
    class Sharing(Recorder):
        def build_validation_data_loader(self):
            return Loader(data.Subset(self.loader.dataset, [0]), 1)

    often = config(4) | {"min_validation_period": {"batches": 3}}
    rows = train_here(partial(Sharing, INDEXED["itself"]), often).rows
    assert rows[-2]["metrics"]["seen"] == [list(range(106, 111))]


class Signalled(data.IterableDataset):
    """Would take for ever to replay, were it not for the signal that comes meanwhile."""

    def __init__(self, heartbeat):
        self.heartbeat, self.reads = heartbeat, 0

    def __iter__(self):
        for number in range(LENGTH):
            self.reads += 1
            if self.heartbeat and self.reads == 8:
                self.heartbeat.request_stop()
            yield torch.tensor(number, dtype=torch.float64)


def signalled(is_signalled, context):
    heartbeat = context._run.collectives.heartbeat if is_signalled else None
    return Reading(lambda n, _: Loader(Signalled(heartbeat), n), context)


def test_a_stop_during_a_replay_is_prompt_and_loses_nothing(tmp_path):
    quiet = partial(signalled, False)
    train_here(*until(7, quiet, config(), tmp_path))
    stopped = train_here(partial(signalled, True), config(), tmp_path)
    assert (stopped.outcome.state, stopped.outcome.batches) == ("interrupted", 7)
    assert stopped.found[1] == 12
    assert train_here(quiet, config(), tmp_path).found[0] == train_here(quiet, config()).found[0]


def test_a_stream_that_cannot_be_brought_back_is_told(tmp_path):
    trial = partial(Reading, lambda n, _: Loader(Counted(), n))
    train_here(*until(3, trial, config(), tmp_path))
    changed = partial(Reading, lambda n, _: Loader(Counted(offset=1), n))
    assert "differ from an unbroken one" in train_here(changed, config(), tmp_path).notices[-1]
