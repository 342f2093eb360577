"""Runs each batch as pieces, whose arithmetic does not depend on the rank that gets them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from harness.callers import user_line
from harness.collectives import Collectives
from harness.collectives.agreement import Agreement, Claim
from harness.config.models import Optimizations
from harness.errors import HarnessError
from harness.optim import state
from harness.optim.checks.optimizers import settings_of
from harness.optim.engine import Engine
from harness.optim.interface import BatchInfo, Phase, PieceInfo
from harness.optim.pieces.buffers import BatchBuffers
from harness.optim.pieces.stepper import ONCE_PER_PIECE, SCHEDULE_REMEDY, PieceStepper, StepNote
from harness.optim.pieces.sync import PieceSync
from harness.optim.pieces.terms import by_owner
from harness.optim.pieces.tree import PieceTree
from harness.optim.stepper import Stepper
from harness.optim.window import GradSum
from harness.optim.wrapper import WrappedOptimizer
from harness.torch_internals import BackwardCall, get_grad

_STEPS, _BUFFERS = "pieces' steps", "pieces' buffers"
_AFTER_STEP = (
    "{line} goes backward through the weights of optimizer {name!r} after its `step()`. Under "
    "`optimizations.micro_batch_size` the real step follows the last piece, so this gradient comes "
    "from the weights before that step, and the result is not that of the batch in one piece. To "
    "say that this is meant, make all backward calls before the first `step()`."
)
_AVERAGED = (
    "the pieces of batch {batch} leave different values in the buffer {name}, which gets their "
    "mean. That suits a moving average, but not a queue or a state for each sample. Update those "
    "in a callback's `on_optimizer_step_end`, or remove `optimizations.micro_batch_size`."
)


@dataclass
class _Collected:
    """What this rank's pieces of one batch have come to so far."""

    tree: PieceTree
    first: tuple[list[StepNote], dict[str, bytes]] | None = None
    """The first one's steps, and the buffers that it left. All others should be alike."""
    left_grads: set[int] = field(default_factory=set)
    has_counted: bool = False


class PieceEngine(Engine):
    """An engine whose `batch` block holds this rank's pieces, of which there is at least one.

        with engine.batch(BatchInfo(index, own_samples, global_batch_size)):
            for number, start, (x, y) in own_pieces:
                with engine.piece(PieceInfo(number, start), len(x)):
                    loss_fn(model(x), y).backward()
                    optimizer.step()
                    optimizer.zero_grad()

    Ranks meet only when the batch's block ends. So until then any of them may `undo` its pieces.
    """

    sync_type, stepper_type = PieceSync, PieceStepper
    _sync: PieceSync
    _steppers: list[PieceStepper]  # type: ignore[assignment]

    def __init__(
        self,
        collectives: Collectives,
        settings: Optimizations,
        *,
        agreement: Agreement | None = None,
        forced_frequency: int | None = None,
    ) -> None:
        settings = settings.model_copy(update={"reduce": "at_step"})
        super().__init__(
            collectives, settings, agreement=agreement, forced_frequency=forced_frequency
        )
        self._sync.agreement.on_mismatch(_STEPS, self._compare_claims(_refuse_steps))
        self._sync.agreement.on_mismatch(_BUFFERS, self._compare_claims(self._tell_of_buffers))
        self._has_equal_buffers = self._has_counted = False
        self._buffers = BatchBuffers([])
        self._found_grads: set[int] = set()
        """The parameters that have a `.grad` at the start of each piece."""
        self._own = _Collected(self._sync.new_tree())
        self._steps: list[StepNote] = []
        self._stepped_on: dict[str, list[Tensor]] = {}
        """By optimizer, in an audit: the parameters that had a gradient at this piece's step."""

    @property
    def in_piece(self) -> bool:
        return self._sync.in_piece

    @property
    def is_auditing(self) -> bool:
        """Whether this is one of the batches, ever rarer, that get the costly checks."""
        return self._checks.audit.is_auditing

    def add_optimizer(self, name: str, optimizer: Any, **options: Any) -> WrappedOptimizer:
        if self.in_piece:
            raise HarnessError(
                f"{user_line()} makes an optimizer. {ONCE_PER_PIECE}, so do that in the "
                "constructor, or in a callback's `on_training_epoch_start`."
            )
        wrapped = super().add_optimizer(name, optimizer, **options)
        self._steppers[-1].note_step = self._note_step
        return wrapped

    @contextmanager
    def batch(self, batch: BatchInfo) -> Iterator[None]:
        sync, steppers = self._sync, list(self._steppers)
        if not self._has_equal_buffers:  # A run that had no pieces has left each rank its own.
            self.equalize_buffers()
            self._has_equal_buffers = True
        for stepper in steppers:
            stepper.refresh()
            stepper.begin_batch(batch)
        sync.begin_batch(batch, accumulating=True)
        windows = [stepper.swap_sums([GradSum()]) for stepper in steppers]
        self._buffers, self._found_grads = BatchBuffers(self.models), sync.with_grad()
        self._own = _Collected(self._sync.new_tree())
        with self._phases.enter(Phase.BATCH), self._checks.auditing(batch):
            yield
            with self._phases.enter(Phase.WAITING):
                total = self._sum_over_ranks()
            self._buffers.apply(total["buffers"][0])
            for stepper, window in zip(steppers, windows, strict=True):
                stepper.absorb(window, total)
            sync.seed_for(batch)
            order = {note.optimizer: place for place, note in enumerate(self._steps)}
            for stepper in sorted(steppers, key=lambda each: order.get(each.name, len(order))):
                stepper.finish_batch()
        if self.scaler:  # The trial's own call would come between the next batch's pieces.
            self.scaler.update()
        self._after_steps()

    @contextmanager
    def piece(
        self, piece: PieceInfo, samples: int, replay: Callable[[], Any] | None = None
    ) -> Iterator[None]:
        """Around one call of the trial's code. Without `samples`, it counts for nothing."""
        sync, batch, means = self._sync, self._sync.batch, self._checks.means
        replay = replay if len(self._steppers) == 1 else None
        info = batch._replace(samples=samples, replay=replay, piece=piece)
        sync.begin_piece(info, self._found_grads)
        for stepper in self._steppers:
            stepper.begin_piece()
        self.weight, self.loss_weight, self._steps, self._stepped_on = samples, None, [], {}
        means.has_counted = self._has_counted
        try:
            with (
                self._checks.watching(info, self._own.first is not None),
                self._precision.autocast(),
            ):
                yield
            self._phases.raise_swallowed()
            self._check_optimizers_stayed()
        finally:
            sync.end_piece(batch)
        terms, fingerprints = self._buffers.take_changes(samples)
        for stepper in self._steppers:
            terms |= stepper.take_terms()
        if samples:
            self._own.tree.add(piece.number, terms)
        self._own.left_grads |= sync.with_grad()
        self._own.has_counted |= means.has_counted
        self._own.first = self._own.first or (self._steps, fingerprints)
        _refuse_steps(batch.index, self._own.first[0], self._steps)
        self._tell_of_buffers(batch.index, self._own.first[1], fingerprints)

    def undo(self) -> None:
        """Forget this rank's pieces of the batch, so that they can be run again."""
        self._own = _Collected(self._sync.new_tree())
        self._sync.forget_pieces()
        for stepper in self._steppers:
            stepper.swap_sums([GradSum()])
            stepper.closures.forget(self._sync.batch.index)
            if stepper.tasks:
                stepper.tasks.discard_waiting()
        if self.scaler:
            self.scaler.update()
        self._buffers.put_back()

    def snapshot_buffers(self) -> Callable[[], None]:
        """Returns a function that brings the models' buffers back to where they are now."""
        return BatchBuffers(self.models).put_back

    def state_dict(self) -> tuple[state.State, state.State]:
        """The windows' sums are stored as if rank 0 had collected them all."""
        shared, own = super().state_dict()
        is_local = self._collectives.size > 1
        for name, sums in own["windows"].items():
            kept = GradSum().state_dict() if self._collectives.rank else sums
            own["windows"][name] = kept | {"is_local": is_local}
        if self._collectives.rank:
            for name, tasks in own["tasks"].items():
                own["tasks"][name] = [GradSum().state_dict() for _ in tasks]
        return shared | {"pieces": {"has_counted": self._has_counted}}, own

    def load_state_dict(
        self, shared: state.State, own: Sequence[state.State], same_ranks: bool
    ) -> None:
        super().load_state_dict(shared, own, same_ranks)
        self._has_counted = shared.get("pieces", {}).get("has_counted", False)
        tree = self._sync.new_tree()
        for stepper in self._steppers:
            tree.add(self._collectives.rank, stepper.take_terms())
        total, with_grad = tree.total(self._sync.with_grad())
        self._sync.leave_grads(set().union(*with_grad))
        sums = by_owner(total)
        for stepper in self._steppers:
            stepper.absorb([GradSum()], sums)

    def _sum_over_ranks(self) -> dict[Any, Any]:
        """The sum of all ranks' pieces, by owner."""
        sync, agreement = self._sync, self._sync.agreement
        agreement.forget(sync.batch.index)  # Ranks have different numbers of pieces.
        for topic, value in zip((_STEPS, _BUFFERS), self._own.first or (), strict=False):
            agreement.claim(Claim(topic, sync.batch.index, None, value))
        total, notes = self._own.tree.total((self._own.left_grads, self._own.has_counted))
        left_grads, counts = zip(*notes, strict=True)
        sync.leave_grads(set().union(*left_grads))
        self._has_counted = self._checks.means.has_counted = any(counts)
        return by_owner(total)

    def _note_step(self, note: StepNote) -> None:
        self._steps.append(note)
        if self.is_auditing:
            parameters = self._named(note.optimizer).parameters
            self._stepped_on[note.optimizer] = [p for p in parameters if get_grad(p) is not None]

    def _run_backward(self, call: BackwardCall, caller: Phase) -> None:
        if caller is Phase.BATCH and self.in_piece and self._stepped_on:
            leaves = set(map(id, call.leaves()))
            for name, parameters in self._stepped_on.items():
                # One that was frozen for this call is in the graph, though not as a leaf.
                if any(id(p) in leaves or not p.requires_grad for p in parameters):
                    text = _AFTER_STEP.format(line=user_line(), name=name)
                    self._sync.agreement.tell("after step", text)
        super()._run_backward(call, caller)

    def _check_optimizers_stayed(self) -> None:
        for stepper in self._steppers:
            stepper.refresh()  # which refuses new parameters
        for note in self._steps:
            if repr(settings_of(self._named(note.optimizer))) != repr(note.settings):
                raise HarnessError(
                    f"`train_batch` changes the settings of optimizer {note.optimizer!r} after its "
                    f"`step()`. {ONCE_PER_PIECE}, and the real step follows the last. "
                    + SCHEDULE_REMEDY
                )

    def _named(self, name: str) -> Stepper:
        return next(stepper for stepper in self._steppers if stepper.name == name)

    def _tell_of_buffers(
        self, batch: int, ours: dict[str, bytes], theirs: dict[str, bytes]
    ) -> None:
        if differing := sorted(name for name, _ in ours.items() ^ theirs.items()):
            self._sync.agreement.tell(_BUFFERS, _AVERAGED.format(batch=batch, name=differing[0]))

    @staticmethod
    def _compare_claims(compare: Callable[[int, Any, Any], None]) -> Callable[[Any], None]:
        def on_mismatch(claims: dict[int, Claim]) -> None:
            first, *others = claims.values()
            for other in others:
                compare(first.batch, first.value, other.value)

        return on_mismatch


def _refuse_steps(batch: int, ours: list[StepNote], theirs: list[StepNote]) -> None:
    if repr(ours) == repr(theirs):
        return
    names = [[note.optimizer for note in notes] for notes in (ours, theirs)]
    if names[0] != names[1]:
        first, other = (", ".join(map(repr, each)) or "no optimizer" for each in names)
        raise HarnessError(
            f"the pieces of batch {batch} disagree: one stepped {first}, and another {other}. All "
            "must make the same calls of `step()`. To leave out a piece's samples, call "
            "`context.backward(loss, weight=0)`."
        )
    one, two = next(pair for pair in zip(ours, theirs, strict=True) if len({*map(repr, pair)}) > 1)
    if one.numbers != two.numbers:
        raise HarnessError(
            f"the pieces of batch {batch} gave different numbers to the `step` of optimizer "
            f"{one.optimizer!r}, such as their own losses. If it takes a closure, pass "
            "`step(lambda: loss)`, which gets the mean over the whole step."
        )
    raise HarnessError(
        f"the pieces of batch {batch} stepped optimizer {one.optimizer!r} with different settings. "
        f"{ONCE_PER_PIECE}. {SCHEDULE_REMEDY}"
    )
