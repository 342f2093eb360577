"""torch.distributed as a trial's own code sees it. This base is for a rank that has no group."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

T = TypeVar("T")


class GroupObserver:
    """Is told what the trial's code does with torch.distributed."""

    def make_way(self) -> Any:
        """Before each operation. Returns a note for all ranks' `on_collective`, fit for JSON."""

    def on_collective(self, name: str, notes: Sequence[Any]) -> None:
        """On all ranks, when all are about to make this call."""

    def on_lone_collective(self, name: str) -> None:
        """The other ranks do not make this call, so it runs as in a group of one."""

    def sharing_statistics(self) -> AbstractContextManager[None]:
        """Around the forward pass of an `nn.SyncBatchNorm` in training mode."""
        return nullcontext()


class TrialGroup:
    """What the harness does to keep the trial's use of torch.distributed apart from its own."""

    def __init__(self) -> None:
        self.observer = GroupObserver()
        self._asked: set[str] = set()
        self._moves = 0

    def begin_trial(self, observer: GroupObserver) -> None:
        self.observer = observer
        self._asked.clear()

    @property
    def was_asked_for_place(self) -> bool:
        """Whether the trial has asked for both its rank and their number, as splitting needs."""
        return len(self._asked) == 2

    def move_on(self) -> None:
        """Marks a point that all ranks pass. Calls on different sides of it are never matched."""
        self._moves += 1

    def meet(self, subject: str, note: Any = None) -> list[Any] | None:
        """Every rank's `note`, if all make this call before they move on or use `Collectives`."""
        return [note]

    def alone(self) -> AbstractContextManager[None]:
        """Inside, and in processes forked inside, this rank is rank 0 of 1 to torch.distributed."""
        return nullcontext()

    def hidden(self) -> AbstractContextManager[None]:
        """Inside, there is no default group, as on one rank."""
        return nullcontext()

    def iterate_alone(self, make: Callable[[], Iterable[T]]) -> Iterator[T]:
        with self.alone():
            iterator = iter(make())
        while True:
            with self.alone():
                try:
                    item = next(iterator)
                except StopIteration:
                    return
            yield item

    def stop_watching(self) -> None:
        """Leaves torch as it was found. Unlike `close`, this is safe after a failure."""

    def close(self) -> None:
        """All ranks call it, once they have finished."""
