"""Overlap under accumulation: a window's reduction that begins during its last backward call."""

from collections.abc import Sequence

from harness.optim.gradients import Grads
from harness.optim.ledger import GradSnapshot
from harness.optim.sync import GradientSync
from harness.optim.window import GradSum


class EarlyReduction:
    """Guesses that the coming backward call is the window's last, and that `step()` follows.

    It only reads the sums and `.grad`, so a wrong guess costs time and nothing else.
    """

    def __init__(self, sync: GradientSync, sums: GradSum, key: str, indices: Sequence[int]):
        self._sync, self._sums, self._key, self._indices = sync, sums, key, indices
        self._own = set(indices)
        self._weight = sync.weight
        self._expected = sums.weight + sync.weight
        self._sent: list[GradSnapshot] = []
        self._window_is_complete = False
        self.reduction = sync.reducer.begin(key, self._expected, self._take, weighted=True)

    def mean(self) -> Grads | None:
        """Finish, once the sums hold the window's last batch."""
        self._window_is_complete = True
        is_wrong = self._sums.weight != self._expected
        is_wrong |= any(each.has_changed() for each in self._sent)
        reduced = self.reduction.finish(self._sums.indices(), sent_too_early=is_wrong)
        del self.reduction  # It points back here, and the cycle would keep a copy of the gradients.
        if reduced.sent_too_early:
            return self._sync.mean(self._sums, self._key, self._indices)
        self._sums.take(self._sums.indices())
        return reduced.select(self._indices)

    def _take(self, indices: Sequence[int]) -> Grads:
        if self._window_is_complete:
            return self._sums.peek(indices)
        sent = [GradSnapshot.of(self._sync.index.parameters[index]) for index in indices]
        self._sent += sent
        grads = [s.grad if i in self._own else None for i, s in zip(indices, sent, strict=True)]
        return self._sums.with_added(indices, grads, self._weight)
