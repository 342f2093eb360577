"""Where a rank is, kept in shared memory so that it can be read when the rank is stuck or dead."""

import mmap
from dataclasses import dataclass
from typing import NamedTuple

_KINDS = ("allreduce", "broadcast", "allgather", "gather", "barrier", "all_to_all")
_DTYPES = ("other", "uint8", "int32", "int64", "bfloat16", "float16", "float32", "float64")
_KIND_CODES = {kind: code for code, kind in enumerate(_KINDS)}
_DTYPE_CODES = {f"torch.{name}": code for code, name in enumerate(_DTYPES)}

# The memory holds these 64-bit words, a ring of the latest operations, and the activity's name.
# Each word is stored whole, so a reader needs no lock.
_MARKS, _BATCH, _STOP, _STORING, _ISSUED, _RING = range(6)
_RING_LENGTH = 128
_ACTIVITY = (_RING + _RING_LENGTH) * 8
_ACTIVITY_LENGTH = 96


class Operation(NamedTuple):
    """What all ranks must have in common in a collective operation."""

    kind: str
    dtype: str
    elements: int

    def __str__(self) -> str:
        if self.kind == "barrier":
            return self.kind
        what = {"uint8": "bytes", "other": "values"}.get(self.dtype, f"{self.dtype} values")
        return f"{self.kind} of {self.elements:,} {what}"


@dataclass(frozen=True)
class HeartbeatSnapshot:
    """A copy of a rank's heartbeat: where it is, and which collective operations it has started."""

    marks: int = 0
    batch: int = 0
    activity: str = ""
    issued: int = 0
    """How many collective operations the rank has started."""
    recent: tuple[int, ...] = ()
    """The last few of them, packed, oldest first."""
    is_storing: bool = False
    """Whether a checkpoint is on its way, which would be lost if the rank were ended now."""

    @property
    def place(self) -> str:
        if not self.marks:
            return "before its first batch"
        return f"at batch {self.batch} ({self.activity})"

    def operation(self, index: int) -> Operation | None:
        """The rank's operation number `index`, if it has been started and is still remembered."""
        if not self.issued - len(self.recent) <= index < self.issued:
            return None
        word = self.recent[index - self.issued]
        return Operation(_KINDS[word & 15], _DTYPES[word >> 4 & 15], word >> 8)


class Heartbeat:
    """A rank's progress and its stop flag, in memory that it shares with its monitor."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _ACTIVITY + _ACTIVITY_LENGTH)
        self._words = memoryview(self._memory).cast("q")

    def mark(self, batch: int, activity: str) -> None:
        """Records where this rank is. Each call counts as progress, so the trial is not hung."""
        self._memory[_ACTIVITY:] = activity.encode()[:_ACTIVITY_LENGTH].ljust(_ACTIVITY_LENGTH)
        self._words[_BATCH] = batch
        self._words[_MARKS] += 1

    def record(self, kind: str, dtype: object = None, elements: int = 0) -> None:
        """Notes the start of a collective operation, to be compared with the other ranks'."""
        issued = self._words[_ISSUED]
        word = elements << 8 | _DTYPE_CODES.get(str(dtype), 0) << 4 | _KIND_CODES[kind]
        self._words[_RING + issued % _RING_LENGTH] = word
        self._words[_ISSUED] = issued + 1

    @property
    def issued(self) -> int:
        return self._words[_ISSUED]

    @property
    def stop_requested(self) -> bool:
        """Whether a signal has asked this rank to checkpoint and exit. Others may not know yet."""
        return self._words[_STOP] != 0

    def request_stop(self) -> None:
        self._words[_STOP] = 1

    def note_storing(self, is_storing: bool) -> None:
        self._words[_STORING] = is_storing

    def read(self) -> HeartbeatSnapshot:
        issued = self._words[_ISSUED]
        ring = self._words[_RING : _RING + _RING_LENGTH].tolist()
        # The rank may have overwritten the oldest entries while they were being copied.
        oldest = max(0, self._words[_ISSUED] + 1 - _RING_LENGTH)
        return HeartbeatSnapshot(
            marks=self._words[_MARKS],
            batch=self._words[_BATCH],
            activity=self._memory[_ACTIVITY:].decode(errors="ignore").strip("\0 "),
            issued=issued,
            recent=tuple(ring[index % _RING_LENGTH] for index in range(oldest, issued)),
            is_storing=bool(self._words[_STORING]),
        )
