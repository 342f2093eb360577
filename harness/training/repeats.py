"""Finds work in `train_batch` that runs once for each piece, and so depends on the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from harness.errors import HarnessError
from harness.optim import ONCE_PER_PIECE, SCHEDULE_REMEDY, PieceEngine, checksums
from harness.torch_internals import version
from harness.torch_internals.metric_states import is_torchmetrics
from harness.training.callbacks import Callback
from harness.training.held.changes import Baseline
from harness.training.held.walk import Walk, is_in_data, is_scheduler
from harness.training.session import Session
from harness.training.trial import Trial

_AFTER_STEP = "in a callback's `on_optimizer_step_end`"
_WEIGHTS = (
    "`train_batch` changes the parameter {name}, other than through a wrapped optimizer's `step()`."
    f" {ONCE_PER_PIECE}, and the real step follows the last. Update an EMA teacher or clamp weights"
    f" {_AFTER_STEP}. For SAM, use `wrappers: [sam]` or `step(closure)` in place of its two calls."
)
_STATE = (
    f"`train_batch` changes `{{name}}`. {ONCE_PER_PIECE}, so if training depends on that, it "
    f"depends on the number of ranks. Compute it from `batch_idx`, draw from the global "
    f"generators, or change it {_AFTER_STEP}."
)


class RepeatCheck:
    """Raises if `train_batch` steps a scheduler or changes weights by hand.

    A change to other state may only be meant for a log, so it gets a notice.
    """

    def __init__(self, session: Session, engine: PieceEngine) -> None:
        self._held, self._agreement, self._engine = session.held, session.run.agreement, engine
        self._schedulers: dict[str, Any] = {}
        self._teachers: dict[str, Tensor] = {}
        """The parameters that the trial holds outside its wrapped models."""
        self._puts_weights_back = False
        self._changed_before: set[str] = set()

    @contextmanager
    def around_batch(self) -> Iterator[None]:
        """Compares the weights' version counters in every batch, and their values in audits."""
        if self._engine.is_auditing:
            self._find(self._held.look())
        is_thorough = self._engine.is_auditing or self._puts_weights_back
        found = self._engine.named_parameters() | self._teachers
        names = [name for name, parameter in found.items() if not is_lazy(parameter)]
        weights = [found[name] for name in names]
        versions, steps = list(map(version, weights)), self._scheduler_steps()
        values = checksums(weights) if is_thorough else None
        yield
        if steps != (now := self._scheduler_steps()):
            _refuse_scheduler(next(name for name in steps if steps[name] != now[name]))
        written = _first_change(names, versions, list(map(version, weights)))
        name = _first_change(names, values, checksums(weights)) if values else written
        if name:
            raise HarnessError(_WEIGHTS.format(name=name))
        self._puts_weights_back |= bool(written)  # as adversarial training does

    @contextmanager
    def around_piece(self, is_first: bool, is_last: bool) -> Iterator[None]:
        """What a rank's first piece alone changes may be set anew for each batch, which is fine."""
        if not (is_last and self._engine.is_auditing):
            yield
            return
        before = Baseline(self._held.look())
        yield
        walk = self._held.look()
        for name, slot in walk.slots.items():
            if not (earlier := before.walk.slots.get(name)) or slot.home or is_in_data(name):
                continue
            is_unchanged = slot.summary.digest == earlier.summary.digest
            if is_unchanged or is_torchmetrics(walk.objects[slot.owner], "Metric"):
                continue
            if slot.owner in _schedulers_in(walk):
                _refuse_scheduler(slot.owner)
            is_in_place = (
                slot.summary.writes > earlier.summary.writes and slot.value is earlier.value
            )
            if slot.key != "training" and (is_in_place or not is_first):
                if name in self._changed_before:  # Once may be an initialisation.
                    self._agreement.tell("repeated", _STATE.format(name=name))
                self._changed_before.add(name)

    def _find(self, walk: Walk) -> None:
        self._schedulers = _schedulers_in(walk)
        self._teachers = {
            name: slot.value
            for name, slot in walk.slots.items()
            if isinstance(slot.value, nn.Parameter) and id(slot.value) not in walk.managed
        }

    def _scheduler_steps(self) -> dict[str, Any]:
        return {name: getattr(each, "last_epoch", 0) for name, each in self._schedulers.items()}


def _schedulers_in(walk: Walk) -> dict[str, Any]:
    """A trial or a callback may have an `optimizer` and a `state_dict` too."""
    return {
        name: each
        for name, each in walk.objects.items()
        if is_scheduler(each) and not (is_in_data(name) or isinstance(each, Trial | Callback))
    }


def _first_change(names: list[str], before: list[Any], after: list[Any]) -> str | None:
    return next((n for n, a, b in zip(names, before, after, strict=True) if a != b), None)


def _refuse_scheduler(name: str) -> NoReturn:
    raise HarnessError(
        f"`train_batch` steps the scheduler `{name}`. {ONCE_PER_PIECE}. {SCHEDULE_REMEDY}"
    )
