"""A trial that predicts, with every kind of loader."""

import os
import signal

import torch
from torch.utils import data

import harness
from tests.training.trials import Simple

SAMPLES = 13  # With a global batch of 6, the last batch has one.
X = torch.linspace(-2, 2, SAMPLES * 4, dtype=torch.float64).view(SAMPLES, 4)
ROWS = [{"id": row, "name": f"sample {row}", "x": X[row]} for row in range(SAMPLES)]


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return iter(ROWS[worker.id :: worker.num_workers] if worker else ROWS)


def without_the_fifth(samples):
    kept = [each for each in samples if each["id"] != 5]
    return data.default_collate(kept) if kept else None


def of_fastai(size):
    from fastai.data.load import DataLoader

    return DataLoader(ROWS, bs=6, shuffle=True, drop_last=True)


def distributed(size, **options):
    ranks = torch.distributed.is_initialized()
    sampler = data.DistributedSampler(ROWS) if ranks else None
    return harness.DataLoader(ROWS, size, sampler=sampler, **options)


LOADERS = {
    "plain": lambda size: harness.DataLoader(ROWS, size),
    "own size": lambda size: harness.DataLoader(ROWS, 5),
    "as for training": lambda size: harness.DataLoader(ROWS, size, shuffle=True, drop_last=True),
    "torch's": lambda size: data.DataLoader(ROWS, size, shuffle=True, drop_last=True),
    "weighted": lambda size: data.DataLoader(
        ROWS, batch_sampler=data.BatchSampler(data.WeightedRandomSampler([1] * 13, 50), size, True)
    ),
    "distributed": distributed,
    "distributed and sharded": lambda size: distributed(size, sharded=True),
    "workers": lambda size: harness.DataLoader(ROWS, size, num_workers=1),
    "stream": lambda size: harness.DataLoader(Stream(), size, drop_last=True),
    "stream with workers": lambda size: harness.DataLoader(Stream(), size, num_workers=2),
    "fastai": of_fastai,
    "one sample": lambda size: harness.DataLoader(ROWS[:1], size),
    "subset": lambda size: data.DataLoader(ROWS, size, sampler=data.SubsetRandomSampler([9, 2, 4])),
    "buckets": lambda size: harness.DataLoader(ROWS, batch_sampler=[[7, 1, 3], [0], [2, 8]]),
    "dropping": lambda size: harness.DataLoader(ROWS, size, collate_fn=without_the_fifth),
    "empty": lambda size: harness.DataLoader([], size),
}


class Predicting(Simple):
    def __init__(self, context, loader=None):
        super().__init__(context)
        self.loader = loader or context.get_data_config().get("loader", "plain")

    def make_model(self):
        return super().make_model().append(torch.nn.Dropout(0.5))

    def build_prediction_data_loader(self):
        return LOADERS[self.loader](self.context.get_per_slot_batch_size())

    def predict_batch(self, batch):
        return {"id": batch["id"], "name": batch["name"], "y": self.model(batch["x"])}


class Sharded(Predicting):
    def build_prediction_data_loader(self):
        ranks = self.context.distributed
        return harness.DataLoader(ROWS[ranks.rank :: ranks.size], 2, sharded=True)


class Cramped(Predicting):
    def predict_batch(self, batch):
        if len(batch["id"]) > 1 and batch["id"][0] > 1:
            raise torch.OutOfMemoryError
        return super().predict_batch(batch)


class Talking(Predicting):
    """A rank without a sample of the last batch must still take part."""

    def predict_batch(self, batch):
        assert len(self.context.distributed.allgather(None)) == self.context.distributed.size
        return super().predict_batch(batch)


class Named(Predicting):
    def build_prediction_data_loader(self):
        return {"clean": super().build_prediction_data_loader()}


class Dying(Predicting):
    def predict_batch(self, batch):
        if 9 in batch["id"]:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().predict_batch(batch)
