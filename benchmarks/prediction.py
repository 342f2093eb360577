"""The peak memory and the time of `harness predict`, at some number of samples and at ten times.

python -m benchmarks.prediction [--samples 10000] [--ranks 2] [--suffixes .npz .parquet]

Each sample's output is 256 floats and a name. A peak is a process's resident memory.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import harness

ROOT = Path(__file__).parent.parent
WIDTH, BATCH_SIZE = 256, 256
SUFFIXES = ".npy", ".npz", ".csv", ".jsonl", ".parquet"

# The command, and then its own peak.
_COMMAND = """
import atexit
from benchmarks.prediction import print_peak
from harness.cli import main
atexit.register(print_peak, "command")
main()
"""


def print_peak(process: str) -> None:
    status = Path("/proc/self/status").read_text().split()
    print(f"peak of {process}: {status[status.index('VmHWM:') + 1]}", file=sys.stderr, flush=True)


class Numbers(torch.utils.data.Dataset):
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        return index


class Embedding(harness.Trial):
    def __init__(self, context: harness.TrialContext) -> None:
        self.context = context
        self.model = context.wrap_model(torch.nn.Linear(1, WIDTH))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))

    def build_training_data_loader(self):
        return harness.DataLoader(Numbers(4), self.context.get_per_slot_batch_size())

    build_validation_data_loader = build_training_data_loader

    def build_prediction_data_loader(self):
        samples = Numbers(self.context.get_data_config()["samples"])
        return harness.DataLoader(samples, self.context.get_per_slot_batch_size())

    def embed(self, numbers):
        return self.model(numbers[:, None].float()).sin()

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.backward(loss := self.embed(batch).mean())
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        return {"loss": self.embed(batch).mean()}

    def predict_batch(self, batch):
        data = self.context.get_data_config()
        if batch[-1] >= data["samples"] - BATCH_SIZE:
            print_peak("rank")
        if data["suffix"] == ".npy":
            return self.embed(batch)
        return {"name": [f"sample {each}" for each in batch.tolist()], "vector": self.embed(batch)}


def measure(run: Path, suffix: str, samples: int, ranks: int) -> list[str]:
    output = run / f"out{suffix}"
    words = ["predict", str(run), str(output), "--set", f"resources.slots_per_trial={ranks}"]
    words += ["--set", f"data={{samples: {samples}, suffix: {suffix}}}"]
    began = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-c", _COMMAND, *words], cwd=ROOT, capture_output=True, text=True
    )
    seconds = time.monotonic() - began
    if done.returncode:
        sys.exit(done.stderr)
    lines = done.stderr.splitlines()
    peaks = [
        max(int(line.split()[-1]) for line in lines if f"peak of {process}" in line) * 1024
        for process in ("command", "rank")
    ]
    size = output.stat().st_size
    output.unlink()
    sizes = [f"{each / 1e6:,.0f} MB" for each in (size, *peaks)]
    return [f"`{suffix}`", f"{samples:,}", *sizes, f"{seconds:.0f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--suffixes", nargs="+", choices=SUFFIXES, default=SUFFIXES)
    options = parser.parse_args()
    settings = {
        "entrypoint": "benchmarks.prediction:Embedding",
        "hyperparameters": {"global_batch_size": BATCH_SIZE},
        "searcher": {"max_length": {"batches": 1}},
    }
    with tempfile.TemporaryDirectory() as scratch:
        run = harness.run(settings, project=ROOT, output=Path(scratch, "run")).folder
        print("| Format | Samples | File | The command's peak | A rank's peak | Time |")
        print("|---|---|---|---|---|---|")
        for suffix in options.suffixes:
            for samples in options.samples, 10 * options.samples:
                print(f"| {' | '.join(measure(run, suffix, samples, options.ranks))} |", flush=True)


if __name__ == "__main__":
    main()
