"""What `step()` means in a piece: it contributes, and the real step follows the last piece."""

from collections.abc import Callable
from typing import Any, NamedTuple

from harness.callers import user_line
from harness.errors import HarnessError
from harness.optim.checks.optimizers import numbers_among, settings_of
from harness.optim.closures import Closure
from harness.optim.interface import Phase
from harness.optim.pieces.closures import PieceClosures
from harness.optim.pieces.sync import PieceSync
from harness.optim.pieces.terms import absorb, terms_of
from harness.optim.pieces.tree import Terms
from harness.optim.stepper import Stepper
from harness.optim.update import ClipGrads
from harness.optim.window import GradSum
from harness.torch_internals import BackwardCall

ONCE_PER_PIECE = "Under `optimizations.micro_batch_size`, `train_batch` runs once for each piece"
SCHEDULE_REMEDY = (
    "Give the scheduler to `context.wrap_lr_scheduler` with a mode in which the harness steps it, "
    "or step it in a callback's `on_optimizer_step_end`."
)


class StepNote(NamedTuple):
    """A piece's call of `step()`, in all that must be alike for every piece."""

    optimizer: str
    numbers: list[float]
    settings: list[Any]


class PieceStepper(Stepper):
    """During a batch, the window's sums are set aside, and those in their place are one piece's."""

    _sync: PieceSync
    closures: PieceClosures
    closures_type = PieceClosures
    note_step: Callable[[StepNote], None]
    """Is set by the engine, which compares the pieces."""

    @property
    def accumulates(self) -> bool:
        return True

    @property
    def closes_now(self) -> bool:
        return super().closes_now and not self._sync.in_piece

    def refresh(self) -> None:
        if self._sync.in_piece and list(map(id, self.live_parameters())) != self._ids:
            raise HarnessError(
                f"`train_batch` has changed the parameters of optimizer {self.name!r}. "
                f"{ONCE_PER_PIECE}, so do that in a callback's `on_optimizer_step_end`."
            )
        super().refresh()

    def backward(self, call: BackwardCall, run_plainly: Callable[[], None]) -> None:
        run_plainly()

    def step(
        self,
        closure: Closure | None,
        clip_grads: ClipGrads | None,
        args: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        if self._sync.in_piece and not self._phases.in_closure:
            if self.tasks and (closure or self._needs_closure):
                raise HarnessError(
                    f"{user_line()}: optimizer {self.name!r} has both a closure and `combine`, "
                    "which would combine each piece's tasks by themselves. Remove `combine` or "
                    "`optimizations.micro_batch_size`."
                )
            numbers = numbers_among([*args, *options.values()])
            self.note_step(StepNote(self.name, numbers, settings_of(self)))
        return super().step(closure, clip_grads, args, options)

    def begin_piece(self) -> None:
        self._last_call = self._last_call._replace(batch=None)

    def take_terms(self) -> Terms:
        """Hand over all sums."""
        self._discard_tasks()
        terms: Terms = {}
        for number, sums in enumerate(self.swap_sums([GradSum()])):
            terms |= terms_of((self.name, number), sums, self._sync.unit)
        return terms

    def swap_sums(self, sums: list[GradSum]) -> list[GradSum]:
        """The window's, and then each task's."""
        before = [self.window.sums, *(self.tasks.sums if self.tasks else ())]
        self.window.sums = sums[0]
        if self.tasks:
            self.tasks.sums = sums[1:]
        return before

    def absorb(self, sums: list[GradSum], total: dict[Any, dict[int, Terms]]) -> None:
        """Go on with `sums`, plus this optimizer's part of a tree's total."""
        number = 0
        while (self.name, number) in total:
            if number == len(sums):  # a task's first
                sums.append(GradSum())
            by_call = total.pop((self.name, number))
            absorb(sums[number], by_call, self._sync.unit, self._sync.index.parameters)
            number += 1
        self.swap_sums(sums)

    def finish_batch(self) -> None:
        if self.closes_now:
            with self._phases.enter(Phase.STEP):
                self._close_window()
            self._count_closed()

    def _sums_in_buckets(self) -> bool:
        return False

    def _weight_norms(self) -> list[float]:
        """Any change to the weights in a piece is refused, so none need be looked for here."""
        return []

    def _refusal(self, problem: str, remedy: str | None = None) -> HarnessError:
        advice = f"{remedy}, or remove" if remedy else "Remove"
        return HarnessError(
            f"optimizer {self.name!r} adds up the pieces of a batch, but {problem}. {advice} "
            "`optimizations.micro_batch_size`."
        )
