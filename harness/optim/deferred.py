"""Turns a window's sums into the mean gradient over its batches and all ranks."""

from collections.abc import Sequence

from torch import Tensor

from harness.optim.agreement import Vote
from harness.optim.gradients import Grads, get_grad
from harness.optim.reducer import Reduced
from harness.optim.sync import GradientSync
from harness.optim.window import Window


def window_mean(
    sync: GradientSync, window: Window, key: str, indices: Sequence[int]
) -> Grads | None:
    """Empty the window, and return its mean. None if nothing with any weight went into it."""
    if window.is_local:
        reduction = sync.reducer.begin(key, window.weight, window.take, weighted=True)
        return _select(reduction.finish(list(window.sums)), indices)
    parameters = [sync.roster.parameters[index] for index in indices]
    return window.take_mean(indices, parameters) if window.weight else None


class HeadStart:
    """A window's reduction, begun during what is expected to be the window's last backward.

    It only reads the sums and `.grad`, so a wrong guess costs time and nothing else.
    """

    def __init__(self, sync: GradientSync, window: Window, key: str, indices: Sequence[int]):
        self._sync, self._window, self._key, self._indices = sync, window, key, indices
        self._own = set(indices)
        self._weight = sync.weight
        self._expected = window.weight + sync.weight
        self._seen: list[tuple[Tensor, Tensor | None, int]] = []
        self._window_is_complete = False
        self.reduction = sync.reducer.begin(key, self._expected, self._take, weighted=True)

    def mean(self) -> Grads | None:
        """Finish, once the window holds its last batch."""
        sync = self._sync
        self._window_is_complete = True
        if self._window.weight != self._expected or not all(map(_is_unchanged, self._seen)):
            sync.agreement.vote(Vote.SENT_TOO_EARLY)
        reduced = self.reduction.finish(list(self._window.sums))
        del self.reduction  # It points back here, and the cycle would keep a copy of the gradients.
        if not sync.agreement.take(Vote.SENT_TOO_EARLY):
            self._window.sums.clear()
            return _select(reduced, self._indices)
        sync.reducer.overlap = False
        return window_mean(sync, self._window, self._key, self._indices)

    def _take(self, indices: Sequence[int]) -> Grads:
        if self._window_is_complete:
            return [self._window.sums.get(index) for index in indices]
        grads: Grads = []
        for index in indices:
            parameter = self._sync.roster.parameters[index]
            grad = get_grad(parameter)
            self._seen.append((parameter, grad, 0 if grad is None else grad._version))
            grads.append(grad if index in self._own else None)
        return self._window.with_added(indices, grads, self._weight)


def _is_unchanged(seen: tuple[Tensor, Tensor | None, int]) -> bool:
    parameter, grad, version = seen
    return get_grad(parameter) is grad and (grad is None or grad._version == version)


def _select(reduced: Reduced, indices: Sequence[int]) -> Grads | None:
    return [reduced.grads.get(index) for index in indices] if reduced.weight else None
