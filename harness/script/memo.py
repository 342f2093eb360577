"""What a checkpoint says of the script that took it. It is read before the rest is loaded."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.errors import UsageError
from harness.runs.checkpoints import Checkpoint
from harness.runs.files import refuse_newer_format
from harness.script.schedules import ScheduleSpan

KEY, FORMAT = "harness.script", 1


class ScriptPlace(NamedTuple):
    """Which call of `epochs`, which of its epochs, and which call of `batches` in that."""

    loop: int = -1
    epoch: int = 0
    call: int = 0


@dataclass
class Memo:
    """Where the script was, and what it needs to get back there. Equal on all ranks."""

    place: ScriptPlace = field(default_factory=ScriptPlace)
    """Where a resumed script goes on."""
    is_after_loop: bool = False
    """Whether the loop had ended. Otherwise it was about to hand out a batch."""
    validations: list[dict[str, Any]] = field(default_factory=list)
    """The results that a resumed script asks for again on its way: those outside the loops."""
    epoch_validations: list[dict[str, Any]] = field(default_factory=list)
    """And those of the epoch so far."""
    spans: dict[str, ScheduleSpan] = field(default_factory=dict)
    frozen: list[str] = field(default_factory=list)
    """The frozen parameters' names. The epoch that froze them may not be run again."""
    untracked: dict[str, float | str | None] = field(default_factory=dict)
    """Enough of the script's variables to see on resuming that they differ."""
    generators: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """Each rank's, at the epoch's start and after each loop: the code there may choose the data."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Plain values of a layer on top, such as `harness.learner`."""

    def state_dict(self) -> dict[str, Any]:
        spans = {name: list(span) for name, span in self.spans.items()}
        return vars(self) | {"format": FORMAT, "place": list(self.place), "spans": spans}

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Memo:
        if not (stored := checkpoint.load("trial").get(KEY)):
            raise UsageError(
                f"{checkpoint.location} is a trial's checkpoint, which a script cannot resume. "
                "Start a new run; `initial_weights` keeps these weights."
            )
        refuse_newer_format(stored.pop("format"), FORMAT, f"Checkpoint {checkpoint.location}")
        spans = {name: ScheduleSpan(*span) for name, span in stored["spans"].items()}
        return cls(**stored | {"place": ScriptPlace(*stored["place"]), "spans": spans})
