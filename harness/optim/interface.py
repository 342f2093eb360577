"""What the engine is told, and what it shows of itself."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from harness.optim.window import AccumulationSchedule, WindowPosition
from optimizer_registry import Family, Setup


class PieceInfo(NamedTuple):
    """One micro-batch of a global batch."""

    number: int
    """Its place in the order of additions. Pieces of one rank may share a number."""
    start: int
    """Its first sample's place in the batch, which seeds the generators."""


class BatchInfo(NamedTuple):
    """One global batch, as this rank sees it. The engine keeps no count of its own."""

    index: int  # type: ignore[assignment]
    samples: int
    """This rank's. With none, it trains on a stand-in that counts for nothing."""
    total_samples: int
    epoch: int = 0
    is_last: bool = False
    """Ends every open window. If that is not known in advance, call `Engine.flush` afterwards."""
    seed: int = 0
    """The run's. With `index`, it orders PCGrad's projections."""
    replay: Callable[[], Any] | None = None
    """Runs the batch's code again, for an optimizer that needs a closure and is given none."""
    piece: PieceInfo | None = None
    """Set by the engine, when `samples` and `replay` are those of one piece."""


class Phase(Enum):
    """Whose code is running."""

    IDLE = auto()
    """Between batches, where the engine leaves torch alone."""
    BATCH = auto()
    """The trial's code."""
    CLOSURE = auto()
    """The trial's closure, called from a step."""
    REPLAY = auto()
    """The batch's code once more, in place of a closure, as far as its `step()`."""
    BACKWARD = auto()
    STEP = auto()
    """`step()` or `zero_grad()`, with the optimizer's own code."""
    WAITING = auto()
    """For the other ranks' gradients."""


class ManagedOptimizer(Protocol):
    """An optimizer that the engine steps."""

    name: str
    optimizer: Any
    """The object that was wrapped."""
    family: Family
    setup: Setup | None
    """Its schedules, if it was built from a recipe."""

    @property
    def accumulation(self) -> AccumulationSchedule: ...

    @property
    def position(self) -> WindowPosition: ...

    @property
    def holds_closures(self) -> bool:
        """Whether its open window has closures, which cannot be stored."""

    def live_parameters(self) -> list[Tensor]:
        """All that it covers now, including other ranks' shards."""

    def readings(self) -> dict[str, Any]:
        """What it has measured, such as the last gradient's norm."""


class EngineObserver:
    """Is told what the engine does. Override any of these."""

    def on_model(self, model: nn.Module) -> None:
        """A model has been added, and no optimizer has seen it yet."""

    def around(self, phase: Phase) -> AbstractContextManager[Any]:
        """Entered as a phase begins, and left as it ends. Phases nest."""
        return nullcontext()

    def on_gradient(self, optimizer: ManagedOptimizer) -> None:
        """`.grad` holds what a real step is about to clip and use."""

    def on_step(self, optimizer: ManagedOptimizer) -> None:
        """A real step has moved the weights."""
