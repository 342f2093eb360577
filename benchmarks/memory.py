"""What accumulation, checkpoints, resumes and exports take, in units of the state's size.

python -m benchmarks.memory [TOPIC ...] [--layers 32] [--backend torch]

A topic is a function that yields rows. To add one, put it in `TOPICS`.

A peak is resident memory beyond what the process had before the trial was built, with malloc told
to return what is freed. The optimizer is AdamW. A rank's state is its weights, moments and open
window; its share is its part of the moments. Device memory and copies to the host are counted on
the tests' stand-in device. Bytes written count each hard-linked file once.

The rows for gradients are the peak less the weights, under SGD without momentum, in windows of 4
batches. DDP runs the same loop, with `no_sync` and `gradient_as_bucket_view`.
"""

import argparse
import ctypes
import gc
import multiprocessing
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import harness
from harness.runs.checkpoints import export_weights, open_checkpoint
from harness.torch_internals import TorchDispatchMode
from tests.jobs import on_ranks, run_jobs

WIDTH = 1024
ADAMW = {"recipe": "torch.AdamW"}
SGD = {"recipe": "torch.SGD", "args": {"lr": 1e-3, "momentum": 0}}
WINDOW, WINDOWS = 4, 4  # DDP reaches its peak in the third
EMA = {"wrappers": [{"ema": {"decay": 0.9}}]}


class Row(NamedTuple):
    """One line of the table."""

    what: str
    unit: str
    value: float


class ResidentMemory:
    """Of this process, in bytes, beyond what it had when this was made. Files do not count."""

    def __init__(self) -> None:
        gc.collect()
        # Left to adapt, malloc keeps freed tensors, and the peak would be a matter of luck.
        ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD
        ctypes.CDLL(None).malloc_trim(0)
        self._baseline = self._read("RssAnon")
        self.take_peak()

    def take_peak(self) -> int:
        """Since the last call."""
        peak = self._read("VmHWM") - self._read("RssFile") - self._baseline
        Path("/proc/self/clear_refs").write_text("5")
        return peak

    @staticmethod
    def _read(field: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) * 1024


class Peaks(NamedTuple):
    """One rank's resident memory."""

    starting: int
    """From before the trial is built until its first batch."""
    training: int
    ending: int
    """In the last validation and checkpoint."""


def make_model(layers: int, width: int, dtype: torch.dtype, frozen: bool = False) -> nn.Module:
    linear = partial(nn.Linear, width, dtype=dtype)
    body = nn.Sequential(*(linear(width, bias=False) for _ in range(layers)))
    return nn.Sequential(body.requires_grad_(not frozen), linear(1))


class Layers(harness.Trial):
    """Large weights and tiny batches. With `frozen`, only a last small layer trains."""

    def __init__(
        self,
        context,
        layers: int,
        width: int = WIDTH,
        frozen: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.context, self.data = context, torch.ones(1, width, dtype=dtype).expand(240, -1)
        self._memory, self._peaks = ResidentMemory(), []
        self.model = context.wrap_model(make_model(layers, width, dtype, frozen))
        self.optimizer = context.build_optimizer("main", self.model)

    def build_training_data_loader(self):
        return harness.DataLoader(self.data, self.context.get_per_slot_batch_size())

    def build_validation_data_loader(self):
        return harness.DataLoader(self.data[:12], self.context.get_per_slot_batch_size())

    def train_batch(self, batch, epoch_idx, batch_idx):
        if batch_idx == self.context.get_initial_batch():
            self._peaks = [self._memory.take_peak(), 0]
        if batch_idx == self.context.get_hparam("fails_at"):
            raise harness.HarnessError("broken off")
        self.model(batch).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._peaks[1] = max(self._peaks[1], self._memory.take_peak())
        return {}

    def evaluate_batch(self, batch):
        return {"loss": self.model(batch).mean()}

    def found(self) -> Any:
        return Peaks(*self._peaks, self._memory.take_peak())


class Accumulating(Layers):
    """Notes the peak of each batch."""

    def train_batch(self, batch, epoch_idx, batch_idx):
        self._peaks.append(self._memory.take_peak())
        self.model(batch).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {}

    def found(self) -> list[int]:
        return self._peaks[1:]


def under_ddp(layers: int, dtype: torch.dtype, *_: Any) -> int:
    """On a rank: the peak of the same loop, with `no_sync` and gradients that are bucket views."""
    for size in (4, 8), (layers, WIDTH):  # The first is the warm-up.
        memory = ResidentMemory()
        model = DistributedDataParallel(make_model(*size, dtype), gradient_as_bucket_view=True)
        optimizer = torch.optim.SGD(model.parameters(), fused=dtype is torch.float32)
        memory.take_peak()
        for index in range(1, WINDOW * WINDOWS + 1):
            with model.no_sync() if index % WINDOW else nullcontext():
                model(torch.ones(6, size[1], dtype=dtype)).mean().backward()
            if not index % WINDOW:
                optimizer.step()
                optimizer.zero_grad()
    return memory.take_peak()


class CopiesToHost(TorchDispatchMode):
    """Counts the bytes that leave the device."""

    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        from_device = any(isinstance(each, torch.Tensor) and not each.is_cpu for each in args)
        if from_device and isinstance(result, torch.Tensor) and result.is_cpu:
            self.bytes += result.nbytes
        return result


class Comparing(Layers):
    """Compares the replicas once more at its end."""

    def found(self) -> int:
        with CopiesToHost() as copies:
            self.context._run.engine.check(0)
        return copies.bytes


@dataclass
class Bench:
    """Runs `Layers` on real ranks, in folders of its own."""

    layers: int
    backend: str
    root: Path

    @property
    def weights(self) -> int:
        return self.layers * WIDTH * WIDTH * 4

    def train(
        self,
        name: str,
        batches: int,
        ranks: int = 2,
        *,
        trial: Callable[..., Layers] = Layers,
        optimizer: dict[str, Any] = ADAMW,
        fails_at: int = -1,
        device: str = "cpu",
        **sections: Any,
    ) -> list[Any]:
        """Each rank's result. A run with the same name is resumed."""
        config = sections | {
            "hyperparameters": {"global_batch_size": 12, "fails_at": fails_at},
            "optimizers": {"main": optimizer},
            "searcher": {"max_length": {"batches": batches}},
        }
        # What a process allocates once, at its first run, is not the state's.
        warm_up = partial(trial, layers=4, width=8), config
        job = partial(trial, layers=self.layers), config, self.root / name
        jobs = {"warm-up": warm_up, name: job}
        results = run_jobs(jobs, ranks, self.backend, device=device)[name]
        assert fails_at >= 0 or not isinstance(results[0], str), results[0]
        return results

    def copy(self, name: str, to: str) -> str:
        shutil.copytree(self.root / name, self.root / to)
        return to


def accumulating(bench: Bench) -> Iterator[Row]:
    """SGD has no state, so all that is not the weights counts as gradients."""
    windows = {"aggregation_frequency": WINDOW}
    for name, dtype in ("float32", torch.float32), ("bfloat16", torch.bfloat16):
        trial, weights = partial(Accumulating, dtype=dtype), bench.weights * dtype.itemsize / 4
        ours = bench.train(
            name, WINDOW * WINDOWS, trial=trial, optimizer=SGD, optimizations=windows
        )
        ddp = on_ranks(partial(under_ddp, bench.layers, dtype), 2, "torch")
        peaks = {
            "": [max(each.found) for each in ours],
            ", after two windows": [max(each.found[2 * WINDOW :]) for each in ours],
            ", under DDP": ddp,
        }
        for case, by_rank in peaks.items():
            what = f"Gradients under accumulation, {name} weights{case}"
            yield Row(what, "the weights", max(by_rank) / weights - 1)


def resuming(bench: Bench) -> Iterator[Row]:
    def row(what: str, results: list[Any], state: int) -> Row:
        peak = max(result.found.starting for result in results)
        return Row(f"A rank's peak while resuming{what}", "its state", peak / state / bench.weights)

    bench.train("plain", 2)
    yield row("", bench.train("plain", 3), 3)  # weights and two moments
    frozen = partial(Layers, frozen=True)
    bench.train("frozen", 2, trial=frozen)
    yield row(", with frozen weights", bench.train("frozen", 3, trial=frozen), 1)

    windows: dict[str, Any] = {"optimizations": {"aggregation_frequency": 3}}
    bench.train("window", 9, 3, fails_at=5, min_checkpoint_period={"batches": 5}, **windows)
    for ranks, what in (3, " in mid-window, on 3 ranks"), (2, " in mid-window, from 3 ranks on 2"):
        results = bench.train(bench.copy("window", f"window-{ranks}"), 6, ranks, **windows)
        yield row(what, results, 4)  # and the window's sums


def sharding(bench: Bench) -> Iterator[Row]:
    def row(what: str, results: list[Any]) -> Row:
        above = max(max(each.found) - each.found.training for each in results)
        share = 2 * bench.weights / len(results)
        return Row(
            f"`shard_optimizer`: a rank's peak above training's, {what}", "its share", above / share
        )

    train = partial(bench.train, optimizations={"shard_optimizer": True})
    yield row("with a checkpoint on 4 ranks", train("sharded", 2, 4))
    yield row("with a resume and a checkpoint", train("sharded", 4, 4))
    yield row("resumed from 4 ranks on 3", train("sharded", 6, 3))
    yield row("with an EMA, on 4 ranks", train("sharded-ema", 2, 4, optimizer=ADAMW | EMA))


def on_device(bench: Bench) -> Iterator[Row]:
    """On the tests' stand-in, which counts exactly."""
    for ranks in 1, 2:
        train = partial(bench.train, batches=2, ranks=ranks, trial=Comparing, device="stand-in")
        plain, averaged = train(f"plain-{ranks}"), train(f"ema-{ranks}", optimizer=ADAMW | EMA)
        added = max(
            a.usage.peak_after - p.usage.peak_after for a, p in zip(averaged, plain, strict=True)
        )
        what = f"Device memory that an EMA adds in validation and checkpoints, {ranks} rank"
        yield Row(what + "s" * (ranks > 1), "the weights", added / plain[0].usage.weights - 1)
    copied = max(result.found for result in plain)
    yield Row("Copied to the host to compare replicas", "the weights", copied / bench.weights)


def exporting(bench: Bench) -> Iterator[Row]:
    bench.train("run", 1, 1)
    for suffix in ".safetensors", ".pt":
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            peak = process.submit(_export, bench.root / "run", bench.root / f"out{suffix}").result()
        yield Row(f"`harness export` to {suffix}", "the weights", peak / bench.weights)


def _export(run: Path, output: Path) -> int:
    memory = ResidentMemory()
    export_weights(open_checkpoint(run), output)
    return memory.take_peak()


def freezing(bench: Bench) -> Iterator[Row]:
    train = partial(
        bench.train,
        trial=partial(Layers, frozen=True),
        min_checkpoint_period={"batches": 1},
        checkpoint_storage={"save_trial_latest": 6},
    )
    for run, name, optimizer in ("plain", "", ADAMW), ("ema", ", with an EMA", ADAMW | EMA):
        train(run, 3, optimizer=optimizer)
        train(run, 6, optimizer=optimizer)
        files = (bench.root / run).glob("checkpoints/*/*")
        written = sum({each.st_ino: each.st_size for each in map(Path.stat, files)}.values())
        what = f"Written for 6 checkpoints, across a resume{name}"
        yield Row(what, "the frozen weights", written / bench.weights)


TOPICS = {
    each.__name__: each
    for each in (accumulating, resuming, sharding, on_device, exporting, freezing)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"any of {', '.join(TOPICS)}; by default all")
    parser.add_argument("--layers", type=int, default=32, help="of 4 MB each")
    parser.add_argument("--backend", choices=["torch", "horovod"], default="torch")
    options = parser.parse_args()
    if unknown := set(options.topics) - TOPICS.keys():
        parser.error(f"there is no topic {min(unknown)}: choose from {', '.join(TOPICS)}")
    print("| | In units of | Measured |\n|---|---|---|")
    for topic in options.topics or TOPICS:
        with tempfile.TemporaryDirectory() as root:
            for row in TOPICS[topic](Bench(options.layers, options.backend, Path(root))):
                print(f"| {row.what} | {row.unit} | {round(row.value, 2) + 0.0:.2f} |", flush=True)


if __name__ == "__main__":
    main()
