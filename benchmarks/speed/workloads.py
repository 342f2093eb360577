"""The models that are timed, and the meter that every contender's loop reports to."""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

BATCHES_OF_DATA = 16


def tiny_mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def small_tensors(blocks: int = 100) -> nn.Module:
    return nn.Sequential(*(m for _ in range(blocks) for m in (nn.Linear(64, 64), nn.LayerNorm(64))))


def wide(width: int) -> nn.Module:
    middle = (nn.Linear(width, width) for _ in range(12))
    return nn.Sequential(nn.Linear(64, width), *middle, nn.Linear(width, 10))


class Transformer(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(64, width), nn.Linear(width, 10)
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True)
                for _ in range(6)
            )
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(tokens)).mean(1))


def resnet50() -> nn.Module:
    import torchvision

    return torchvision.models.resnet50()


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    """Of one rank's batch."""
    batches: int


WORKLOADS = {
    "tiny MLP": Workload(tiny_mlp, (32, 64), 400),
    "400 tensors": Workload(small_tensors, (32, 64), 40),
    "4,000 tensors": Workload(lambda: small_tensors(1000), (32, 64), 12),
    "transformer": Workload(Transformer, (4, 64, 64), 20),
    "large transformer": Workload(lambda: Transformer(1024), (32, 256, 64), 60),
    "ResNet-50": Workload(resnet50, (64, 3, 224, 224), 60),
    "5M parameters": Workload(lambda: wide(648), (8, 64), 16),
    "50M parameters": Workload(lambda: wide(2048), (8, 64), 16),
}


@dataclass(frozen=True)
class Case:
    workload: str
    accumulation: int = 1
    ranks: int = 2
    device: str = "cpu"
    default_optimizer: bool = False
    """Each side's AdamW as it comes, rather than the fused one for all."""
    batches: int | None = None
    batches_of_data: int = BATCHES_OF_DATA
    weighs_memory: bool = False
    settings: tuple[tuple[str, object], ...] = ()
    """The harness's `optimizations`."""

    @property
    def warm_up(self) -> int:
        return max(3 * self.accumulation, 4)

    @property
    def length(self) -> int:
        """One more than is timed, since a batch's time is known when the next one starts."""
        return self.warm_up + (self.batches or WORKLOADS[self.workload].batches) + 1

    @property
    def batch_size(self) -> int:
        return WORKLOADS[self.workload].shape[0]

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return WORKLOADS[self.workload].make_model()

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            model.parameters(), 1e-4, fused=None if self.default_optimizer else True
        )

    def data(self) -> tuple[Tensor, Tensor]:
        samples = self.batch_size * self.ranks * self.batches_of_data
        generator = torch.Generator().manual_seed(0)
        inputs = torch.randn(samples, *WORKLOADS[self.workload].shape[1:], generator=generator)
        return inputs, torch.randint(10, (samples,), generator=generator)

    def batches_for(self, rank: int, device: torch.device) -> Iterator[list[Tensor]]:
        """The peers' loader: cheaper than torch's, so that ours gains nothing from being so."""
        data = self.data()
        for index in range(self.length):
            start = (index % self.batches_of_data * self.ranks + rank) * self.batch_size
            rows = torch.arange(start, start + self.batch_size)
            if device.type == "cpu":
                yield [part[rows] for part in data]
            else:
                yield [part[rows].pin_memory().to(device, non_blocking=True) for part in data]


@dataclass(frozen=True)
class Reading:
    milliseconds: float
    """Per batch: the median over accumulation windows."""
    peak_megabytes: float
    growth_megabytes: float
    """From a tenth of the way to the end."""


class Meter:
    """Made before the model. Each contender calls `tick()` as each batch begins."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._times: list[float] = []
        self._early = 0.0
        self.reading: Reading | None = None
        if case.weighs_memory:
            # Left to adapt, malloc keeps freed tensors, and the peak would be a matter of luck.
            ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD
        Path("/proc/self/clear_refs").write_text("5")
        self._baseline = _megabytes("RssAnon")

    def tick(self) -> None:
        case, count = self._case, len(self._times)
        if case.device == "cuda" and count in (case.warm_up, case.length - 1):
            torch.cuda.synchronize()
        self._times.append(time.perf_counter())
        if count == case.length // 10:
            self._early = _megabytes("RssAnon")
        if count == case.length - 1:
            self.reading = Reading(
                self._milliseconds(), self._peak(), _megabytes("RssAnon") - self._early
            )

    def _milliseconds(self) -> float:
        times = self._times[self._case.warm_up :]
        # The host runs ahead of a GPU, so there only the whole stretch can be timed.
        stride = len(times) - 1 if self._case.device == "cuda" else self._case.accumulation
        return statistics.median(b - a for a, b in pairwise(times[::stride])) * 1000 / stride

    def _peak(self) -> float:
        if self._case.device == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        return _megabytes("VmHWM") - _megabytes("RssFile") - self._baseline


def _megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024
