"""What the launcher, a rank's keeper and the rank say to each other.

The caller's own objects travel as pickled bytes, so that a keeper passes them on unopened.
"""

from dataclasses import dataclass
from enum import Enum, auto

from harness.collectives.heartbeat import Reading
from harness.collectives.rank_info import RankInfo
from harness.launch.placement import Placement


@dataclass(frozen=True)
class Assignment:
    """The launcher's first message."""

    work: bytes
    rank_info: RankInfo
    placement: Placement
    environment: dict[str, str]
    path: list[str]
    cwd: str


class Order(Enum):
    """From the launcher."""

    STOP = auto()
    """Checkpoint and return."""
    REPORT = auto()
    """Send a `Report`."""
    RELEASE = auto()
    """All ranks have finished, so closing the connections to them harms none."""
    KILL = auto()


@dataclass(frozen=True)
class Event:
    payload: bytes
    wants_reply: bool


@dataclass(frozen=True)
class Reply:
    payload: bytes


@dataclass(frozen=True)
class Address:
    """Where the ranks meet: from rank 0, through the launcher, to the others."""

    text: str


@dataclass(frozen=True)
class Joined:
    """The rank is connected to the others, and starts its work."""


@dataclass(frozen=True)
class Finished:
    result: bytes
    reading: Reading


@dataclass(frozen=True)
class Raised:
    reading: Reading
    text: str
    cause_type: str
    exit_code: int
    explained: bool
    """The text is a HarnessError's message, not a traceback."""
    secondary: bool
    """A collective failed, so the cause is probably on another rank."""


@dataclass(frozen=True)
class Output:
    data: bytes


@dataclass(frozen=True)
class Report:
    reading: Reading
    stack: str
    """As faulthandler prints it."""


@dataclass(frozen=True)
class Exited:
    """A keeper's last message: the rank and all that it started are gone."""

    code: int
    """Minus the signal's number, if one ended the rank."""
    report: Report
    out_of_memory: bool
