"""What it costs to resume late in a long epoch, beside a fresh start.

python -m benchmarks.resume [--samples 50000000] [--at 0.98]

Each figure is the CPU time of one process, from its start to its first batch. The checkpoint is
that of a run's first batch, with its place in the epoch moved on.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch.utils import data

import harness
from harness.collectives import SingleProcess
from tests.jobs import run_job

BATCH_SIZE = 32


class Numbers(data.Dataset):
    """Holds nothing, so that only the order costs time."""

    def __init__(self, samples: int) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> int:
        return index


class Counter(data.IterableDataset):
    """A stream with a state."""

    def __init__(self, samples: int, position: int) -> None:
        self.samples, self.position = samples, position

    def __iter__(self):
        while self.position < self.samples:
            self.position += 1
            yield self.position - 1

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


ORDERS = {
    "in order": lambda samples: {},
    "shuffle=True": lambda samples: {"shuffle": True},
    "shuffle=True, with a generator": lambda samples: {
        "shuffle": True,
        "generator": torch.Generator().manual_seed(0),
    },
    "a stream with a state": None,
}


class Timed(harness.Trial):
    """Prints the CPU time and the first sample of its first batch."""

    def __init__(self, order: str, samples: int, jump: int, context) -> None:
        self.context, self.jump = context, jump
        if options := ORDERS[order]:
            self.loader = harness.DataLoader(Numbers(samples), BATCH_SIZE, **options(samples))
        else:
            self.loader = harness.DataLoader(Counter(samples, jump * BATCH_SIZE), BATCH_SIZE)
        model = context.wrap_model(torch.nn.Linear(1, 1))
        context.wrap_optimizer(torch.optim.SGD(model.parameters(), 0.1))

    def build_training_data_loader(self):
        return self.loader

    def build_validation_data_loader(self):
        return harness.DataLoader(Numbers(1))

    def train_batch(self, batch, epoch_idx, batch_idx):
        print(time.process_time(), int(batch[0]))
        if isinstance(self.loader.dataset, Numbers):
            self.context._run.progress.batches_in_epoch += self.jump
        return {}

    def evaluate_batch(self, batch):
        return {"loss": 0.0}


def train(order: str, samples: int, jump: int, batches: int, folder: str) -> None:
    config = {"searcher": {"max_length": {"batches": batches}}}
    run_job(SingleProcess(), partial(Timed, order, samples, jump), config, Path(folder))


def first_batch(*arguments: object) -> tuple[float, int]:
    code = f"from benchmarks.resume import train; train(*{arguments!r})"
    seconds, sample = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    return float(seconds), int(sample)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=50_000_000)
    parser.add_argument("--at", type=float, default=0.98)
    options = parser.parse_args()
    jump = int(options.at * options.samples / BATCH_SIZE) - 1
    print("| Data | Fresh start | Resume | Ratio | First sample resumed |\n|---|---|---|---|---|")
    for order in ORDERS:
        with tempfile.TemporaryDirectory() as folder:
            fresh, _ = first_batch(order, options.samples, jump, 1, folder)
            resumed, sample = first_batch(order, options.samples, 0, 2, folder)
        row = order, f"{fresh:.1f} s", f"{resumed:.1f} s", f"{resumed / fresh:.2f}", f"{sample:,}"
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
