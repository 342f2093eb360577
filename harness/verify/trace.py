"""What the ranks of one short run are told to do, and what they bring back. No torch here."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from numpy import ndarray

Kind = Literal["gradient", "weights", "buffers"]


@dataclass(frozen=True)
class RunSpec:
    """One way of training the trial's first steps."""

    steps: int
    ranks: int = 1
    window: int | None = None
    """Batches per step for every optimizer, in place of the trial's own choice."""
    merged: bool = False
    """Train on each window as one batch. Lengths and schedules still count the small ones."""
    float64: bool = True
    deterministic: bool = False
    """Switch off what is known to depend on the cut: random numbers, and a batch's statistics."""
    pinned: bool = False
    """After each comparison, go on from the reference's values, so that rounding cannot grow."""
    jittered: bool = False
    """Round every sum a little differently, to measure what rounding alone can do."""
    validates: bool = False
    """End with a validation, at the reference's weights."""
    resumes: bool = False
    """Try a checkpoint in place of comparing gradients."""


@dataclass(frozen=True)
class Gap:
    """How one tensor differs from the reference's."""

    name: str
    largest: float
    distance: float
    norm: float
    """The reference's."""
    size: int


@dataclass(frozen=True)
class Part:
    """A sample of the gradient that one rank's batch produced, and what it counted for."""

    weight: float
    values: ndarray


@dataclass
class Observation:
    """A gradient as it reaches its optimizer, or the weights or buffers after a step."""

    kind: Kind
    step: int
    batch: int
    gaps: list[Gap]
    follows: str | None = None
    """Another optimizer, which had stepped in this batch before a backward call."""
    ours: ndarray | None = None
    theirs: ndarray | None = None
    """The same sample of this run's gradient and of the reference's."""
    parts: list[Part] = field(default_factory=list)


@dataclass(frozen=True)
class BatchTrace:
    """One batch, as one rank saw it."""

    samples: int
    checksum: float
    """Adds up over any cut of the batch."""


class ForwardOperation(NamedTuple):
    """One of torch's, in a forward pass."""

    name: str
    line: str
    inputs: list[int]
    """The operations that made them, by their numbers."""
    shape: tuple[int, ...]
    is_learned: bool
    is_on_first_dimension: bool


class Stretch(NamedTuple):
    """One rank's account of a run that took a checkpoint, or went on from it."""

    stopped_at: int
    ended_at: int
    fingerprints: dict[str, bytes]
    batches: dict[int, list[bytes]]
    """A digest of each call's data."""
    notices: list[str]
    threads: int
    frequency: int
    metrics: dict[str, Any]


@dataclass
class Trace:
    """One rank's account of a run."""

    steps: int = 0
    frequency: int = 1
    """The longest window that the run's optimizers ever have."""
    batches: list[BatchTrace] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    """Empty for the reference, which has nothing to differ from."""
    gradients_seen: int = 0
    batch_norms: list[str] = field(default_factory=list)
    random_draws: list[str] = field(default_factory=list)
    """The modules or lines that drew from torch's generators."""
    draws_outside_torch: bool = False
    shards_own_data: bool = False
    is_script: bool = False
    replicas_differ: str | None = None
    settings: dict[int, dict[str, float]] = field(default_factory=dict)
    """By batch: the optimizers' numbers, such as `lr`, as its real steps found them."""
    forward: list[ForwardOperation] = field(default_factory=list)
    """Those that led up to the first backward call, on `forward_samples`."""
    forward_samples: int = 0
    notices: list[str] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    validation_draws: list[str] = field(default_factory=list)
    validation_notices: list[str] = field(default_factory=list)
