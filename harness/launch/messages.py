"""What the launcher, a rank's monitor and the rank say to each other.

Beside these, a rank sends its `RankFailure`, and a monitor the rank's heartbeat and, as bytes, its
output. The caller's own objects travel pickled, so that a monitor passes them on unopened.
"""

from dataclasses import dataclass
from enum import Enum, auto

from harness.collectives.heartbeat import HeartbeatSnapshot
from harness.collectives.rank_info import RankInfo
from harness.launch.placement import Placement


@dataclass(frozen=True)
class Assignment:
    """The launcher's first message."""

    function: bytes
    rank_info: RankInfo
    peer: str | None
    placement: Placement
    environment: dict[str, str]
    path: list[str]
    cwd: str
    stop_signals: tuple[int, ...]


class Order(Enum):
    """From the launcher."""

    STOP = auto()
    """Checkpoint and return."""
    DUMP_STACK = auto()
    RELEASE = auto()
    """All ranks have finished, so closing the connections to them harms none."""
    KILL = auto()


@dataclass(frozen=True)
class RankEvent:
    """For the launch's `on_event`. A reply comes back as pickled bytes."""

    payload: bytes
    wants_reply: bool


@dataclass(frozen=True)
class Shared:
    """For `Rendezvous.share`: from rank 0, through the launcher, to the others."""

    text: str


class Joined:
    """The rank is connected to the others, and starts its work."""


@dataclass(frozen=True)
class Finished:
    """The rank's function has returned."""

    result: bytes
    snapshot: HeartbeatSnapshot


@dataclass(frozen=True)
class StackDump:
    """Where the rank is, or where it crashed, as faulthandler prints it."""

    text: str


@dataclass(frozen=True)
class Exited:
    """A monitor's last message: the rank and all that it started are gone."""

    code: int
    """Minus the signal's number, if one ended the rank."""
    out_of_memory: bool
