"""When gradients are reduced: after every backward call, or once for a whole window.

Averaging is linear and leaves a global value as it is, so reducing after every backward is right
for any training code. Under accumulation it is also wasteful. The reduction is therefore deferred
to the window's end, but only for a trial that is seen to leave `.grad` alone.
"""

from dataclasses import dataclass, replace
from enum import IntEnum


class GradUsage(IntEnum):
    """The most that any rank has done with `.grad`. The values are votes, and are stored."""

    NONE = 0
    READS = 1
    """Clips it with torch's functions, or carries it into the next batch."""
    EDITS = 3
    """Has had it in its own hands, and so may have changed it on one rank alone."""


@dataclass(frozen=True)
class ReducePolicy:
    """Equal on all ranks. It holds no tensors and sends nothing."""

    setting: str
    """`optimizations.reduce`."""
    usage: GradUsage = GradUsage.NONE
    observes_until: int | None = 0
    """Nothing is assumed of the trial until this batch, and a window of each optimizer, is over."""

    def defers(self, accumulating: bool) -> bool:
        """Whether backward leaves this rank's own gradient in `.grad`."""
        is_trusted = self.observes_until is None and self.usage is GradUsage.NONE
        may_defer = self.setting == "once_per_window" or (self.setting == "auto" and is_trusted)
        return accumulating and may_defer

    @property
    def expects_edits(self) -> bool:
        """Whether `step()` reduces again, in case some rank has changed its `.grad`."""
        is_cautious = self.setting == "every_backward" or self.observes_until is not None
        return is_cautious or self.usage is GradUsage.EDITS

    def having_seen(self, usage: int) -> "ReducePolicy":
        return replace(self, usage=GradUsage(usage)) if usage > self.usage else self

    def may_stop_observing(self, batch: int) -> bool:
        return self.observes_until is not None and batch >= self.observes_until
