"""What is known of each parameter's `.grad` on this rank, and what the trial has done with it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

from torch import Tensor

from harness.callers import user_line
from harness.optim.interface import Phase
from harness.optim.phases import Phases
from harness.optim.policy import GradUsage
from harness.optim.replicas import ParameterIndex
from harness.torch_internals import GradAccess, get_grad, version, watch_grad

_TRIALS_CODE = (Phase.BATCH, Phase.CLOSURE, Phase.REPLAY, Phase.BACKWARD)


class GradSnapshot(NamedTuple):
    """A parameter's `.grad` at one moment."""

    parameter: Tensor
    grad: Tensor | None
    version: int

    @classmethod
    def of(cls, parameter: Tensor) -> "GradSnapshot":
        grad = get_grad(parameter)
        return cls(parameter, grad, version(grad))

    def has_changed(self) -> bool:
        grad = get_grad(self.parameter)
        return grad is not self.grad or version(grad) != self.version


class GradLedger:
    """Parameters are known by their numbers in the `ParameterIndex`."""

    def __init__(self, index: ParameterIndex, phases: Phases) -> None:
        self._index, self._phases = index, phases
        self.unreduced: set[int] = set()
        """Those whose gradient may be this rank's own."""
        self.was_edited = False
        """Whether the trial is known to have changed a gradient since the last reduction."""
        # Gradients from this batch, and from earlier ones, that have not been zeroed since.
        self._fresh: set[int] = set()
        self.carried: set[int] = set()
        # What the trial has done since `drain`.
        self._zeroed: set[int] = set()
        self._touched: dict[int, GradSnapshot] = {}
        self.was_read = False
        self.line = ""
        """Where it was first read."""
        self.use_in_backward = ""
        """Where a hook or a custom function first had `.grad` in its hands, if one ever has."""

    def watching(self, reduce_edits: Callable[[], None]) -> AbstractContextManager[None]:
        """`reduce_edits` is called before torch clips gradients that the trial has touched."""
        numbers, phases = self._index.numbers, self._phases

        def is_watched(tensor: Tensor) -> bool:
            return phases.current in _TRIALS_CODE and id(tensor) in numbers

        def note(parameter: Tensor, access: GradAccess) -> None:
            number = numbers[id(parameter)]
            if phases.current is Phase.BACKWARD:
                if access is not GradAccess.CARRIES:
                    self.use_in_backward = self.use_in_backward or user_line()
            elif access is GradAccess.ZEROES:
                self._zeroed.add(number)
            elif access is not GradAccess.CARRIES:
                if not self.was_read:
                    self.was_read, self.line = True, user_line()
                if access is GradAccess.RESCALES:
                    if self._touched:
                        reduce_edits()
                elif number not in self._touched:
                    self._touched[number] = GradSnapshot.of(parameter)

        return watch_grad(is_watched, note)

    def drain(self) -> GradUsage:
        """Book the trial's accesses since the last call, and say what they amount to."""
        if self._zeroed:
            self.forget(self._zeroed)
            self._zeroed = set()
        if not self.was_read:
            return GradUsage.NONE
        touched, self._touched, self.was_read = self._touched, {}, False
        self.unreduced.update(touched)
        self.was_edited |= any(
            before.has_changed() and get_grad(before.parameter) is not None
            for before in touched.values()
        )
        return GradUsage.EDITS if touched else GradUsage.READS

    def drain_zeroing(self) -> None:
        """As `drain`, where a change to `.grad` can only be a way to zero it."""
        self.forget([number for number, before in self._touched.items() if before.has_changed()])
        self.drain()

    def begin_batch(self) -> None:
        self.carry(self._fresh)
        self._fresh = set()

    def carry(self, numbers: Iterable[int]) -> None:
        self.carried.update(numbers)

    def note_produced(self, numbers: set[int]) -> None:
        self.unreduced |= numbers
        self._fresh |= numbers

    def note_assigned(self, numbers: Iterable[int]) -> None:
        self.unreduced.update(numbers)
        self.was_edited = True

    def note_reduced(self) -> None:
        self.unreduced, self.was_edited = set(), False

    def forget(self, numbers: Iterable[int]) -> None:
        """These gradients were zeroed."""
        for known in (self.unreduced, self._fresh, self.carried):
            known.difference_update(numbers)

    def unzeroed(self) -> list[int]:
        return sorted(self.carried | self._fresh)
