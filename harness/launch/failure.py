"""Why a launch failed, in words that name the rank and the batch."""

import signal
from bdb import BdbQuit
from collections.abc import Iterator
from dataclasses import dataclass
from textwrap import indent

from harness.collectives.heartbeat import HeartbeatSnapshot
from harness.collectives.rank_info import RankInfo
from harness.errors import HarnessError
from harness.launch.breakpoints import USE_DEBUG
from harness.launch.messages import Exited
from harness.launch.tracebacks import user_traceback
from harness.runs.files import is_storage_fault


@dataclass(eq=False)
class RankFailure(HarnessError):
    """A launch ended early. The message is the first cause."""

    message: str
    rank: int = 0
    cause_type: str = ""
    """The qualified name of the exception's class, such as `builtins.ValueError`."""
    exit_code: int = 1
    secondary: bool = False
    """It may be only the effect of what happened to another rank."""
    storage_fault: bool = False

    def __post_init__(self) -> None:
        self.args = (self.message,)
        self.cause_type = self.cause_type or qualified_name(type(self))


class RankDied(RankFailure):
    """A rank was killed, crashed, or exited with no exception."""


class HostLost(RankDied):
    """A rank's machine cannot be reached, so nothing is known of the rank."""


class Disagreement(RankFailure):
    """The ranks did not call the same collective operations in the same order."""


class Hang(RankFailure):
    """No rank made progress for `distributed.timeout` seconds."""


@dataclass(eq=False)
class StoppedAtRendezvous(RankFailure):
    """A signal asked for a stop while ranks were missing, so there was nothing to checkpoint."""

    message: str = "Stopped before all ranks had arrived."
    exit_code: int = 128 + signal.SIGINT


def raised(error: BaseException, rank_info: RankInfo, snapshot: HeartbeatSnapshot) -> RankFailure:
    who = f"Rank {rank_info.rank}" if rank_info.size > 1 else "The trial"
    message = str(error) if isinstance(error, HarnessError) else user_traceback(error)
    if isinstance(error, BdbQuit):  # ipdb and its like find no input, and quit.
        message = f"A debugger quit, since {USE_DEBUG}"
    # By name, because the class lives beside torch, which may be what failed to import.
    if secondary := any(type(link).__name__ == "CollectiveError" for link in _chain(error)):
        message = f"{who} lost contact with another rank {snapshot.place}. {message}"
    elif not isinstance(error, HarnessError):
        message = f"{who} failed {snapshot.place}:\n{message}"
    exit_code = error.exit_code if isinstance(error, HarnessError) else 1
    kind, storage_fault = qualified_name(type(error)), any(map(is_storage_fault, _chain(error)))
    return RankFailure(message, rank_info.rank, kind, exit_code, secondary, storage_fault)


def died(rank: int, place: str, exited: Exited, stack: str, last_output: str) -> RankDied:
    if exited.out_of_memory:
        lines = [
            f"Rank {rank} ran out of memory {place}, and the kernel killed it. "
            "Set `optimizations.micro_batch_size` to fewer samples than a rank has now, or use "
            "fewer loader workers or fewer ranks per machine."
        ]
    elif exited.code < 0:
        names = {each.value: each.name for each in signal.Signals}
        name = names.get(-exited.code, f"signal {-exited.code}")
        lines = [f"Rank {rank} was killed by {name} {place}."]
    else:
        lines = [f"Rank {rank} exited with code {exited.code} {place}, before it had finished."]
    if stack:
        lines += ["Its stack (most recent call last):", stack]
    if last_output and exited.code != -signal.SIGKILL:
        lines += ["Its last output:", indent(last_output, "  ")]
    # Gloo aborts when a message has another size than it expects.
    return RankDied("\n".join(lines), rank, secondary=exited.code == -signal.SIGABRT)


def qualified_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
