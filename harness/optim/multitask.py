"""One optimizer's gradients kept apart by task, until they can be combined."""

import random
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from harness.errors import HarnessError
from harness.optim.deferred import window_mean
from harness.optim.gradients import Grads, add
from harness.optim.runtime import Runtime
from harness.optim.tasks import combine
from harness.optim.window import Window


class TaskWindows:
    def __init__(self, runtime: Runtime, name: str, how: str) -> None:
        self._runtime, self._name, self._how = runtime, name, how
        self._windows: list[Window] = []
        self.waiting: list[list[Grads]] = []
        """This rank's gradients by backward call and task, which no step has claimed yet."""
        self.cosine: float | None = None

    def contribute(self, indices: Sequence[int]) -> None:
        """Move what is waiting into the windows, as one batch."""
        sync = self._runtime.sync
        if not self.waiting:
            return
        if not self._windows:
            self._windows = [Window() for _ in self.waiting[0]]
        if counts := {len(call) for call in self.waiting} - {len(self._windows)}:
            raise HarnessError(
                f"optimizer {self._name!r} got {len(self._windows)} and then {counts.pop()} "
                f"losses before one step, in batch {sync.batch}. Pass the same tasks each time."
            )
        for window, calls in zip(self._windows, zip(*self.waiting, strict=True), strict=True):
            weight = window.weight + sync.weight
            for grads in calls:
                window.add(indices, grads, sync.weight)
            window.weight = weight
        self.waiting = []

    def add_combined(self, indices: Sequence[int], grads: Grads) -> Grads:
        """`grads` plus the combination of each task's mean over the window and all ranks."""
        sync = self._runtime.sync
        windows, self._windows = self._windows, []
        means = []
        for task, window in enumerate(windows):
            window.is_local = sync.collectives.size > 1
            means.append(window_mean(sync, window, f"task {task} {self._name}", indices))
        if not (tasks := [mean for mean in means if mean]):
            return grads
        order = random.Random(f"{self._runtime.seed} {sync.batch}")
        combined, self.cosine = combine(tasks, self._how, order)
        return [a if b is None else add(a, b) for a, b in zip(grads, combined, strict=True)]

    def state_dict(self) -> list[dict[str, Any]]:
        return [window.state_dict() for window in self._windows]

    def absorb(self, state: list[dict[str, Any]], parameters: Sequence[Tensor]) -> None:
        self._windows = self._windows or [Window() for _ in state]
        for window, stored in zip(self._windows, state, strict=False):
            window.absorb(stored, parameters)
