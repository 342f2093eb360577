"""The models that are timed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

BATCHES_OF_DATA = 16
WARM_UP = 12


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
    turn: int
    """Batches in a turn: a few tenths of a second's worth, and whole accumulation windows."""


WORKLOADS = {
    "tiny MLP": Workload(tiny_mlp, (32, 64), 100),
    "400 tensors": Workload(small_tensors, (32, 64), 12),
    "4,000 tensors": Workload(lambda: small_tensors(1000), (32, 64), 4),
    "transformer": Workload(Transformer, (4, 64, 64), 4),
    "large transformer": Workload(lambda: Transformer(1024), (32, 256, 64), 8),
    "ResNet-50": Workload(resnet50, (64, 3, 224, 224), 8),
    "5M parameters": Workload(lambda: wide(648), (8, 64), 4),
    "50M parameters": Workload(lambda: wide(2048), (8, 64), 4),
}


@dataclass(frozen=True)
class Case:
    workload: str
    accumulation: int = 1
    pieces: int = 1
    """Of the workload's size, in one rank's share of a batch."""
    ranks: int = 2
    device: str = "cpu"
    default_optimizer: bool = False
    """Each side's AdamW as it comes, rather than the fused one for all."""
    turns: int = 1
    batches_of_data: int = BATCHES_OF_DATA
    weighs_memory: bool = False
    settings: tuple[tuple[str, object], ...] = ()
    """The harness's `optimizations`."""

    @property
    def turn(self) -> int:
        return WORKLOADS[self.workload].turn

    @property
    def length(self) -> int:
        """One more than is timed, since a batch's time is known when the next one starts."""
        return WARM_UP + self.turns * self.turn + 1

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
