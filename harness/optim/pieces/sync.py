"""What `.grad` counts for inside a piece, where nothing is sent, whatever the number of ranks."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from harness import randomness
from harness.callers import user_line
from harness.collectives import Collectives
from harness.collectives.agreement import Agreement
from harness.config.models import Optimizations
from harness.errors import HarnessError
from harness.optim.gradients import get_grads, zeros_for
from harness.optim.interface import BatchInfo
from harness.optim.phases import Phases
from harness.optim.pieces.buffers import BatchBuffers
from harness.optim.pieces.tree import PieceTree
from harness.optim.policy import ReducePolicy
from harness.optim.split import SPLITS
from harness.optim.sync import GradientSync
from harness.optim.window import GradSum
from harness.torch_internals import set_grad

_OWN_GRAD = (
    "{line} uses `.grad`, which under `optimizations.micro_batch_size` is one piece's own. Unless "
    "that use is linear, the result is not that of the whole batch. To clip, use `clip:` or "
    "`context.step_optimizer(optimizer, clip_grads=...)`; for several tasks, `combine:`."
)
_CARRIED = (
    "{line} steps on a `.grad` that still holds an earlier call's gradient. Under "
    "`optimizations.micro_batch_size`, that depends on which pieces a rank gets. Call `step()` and "
    "`zero_grad()` in every `train_batch`, and accumulate with `aggregation_frequency`."
)


class PieceSync(GradientSync):
    """Always defers, on one rank too. A window's sums hold whole batches, and so are global."""

    def __init__(
        self,
        collectives: Collectives,
        agreement: Agreement,
        phases: Phases,
        settings: Optimizations,
    ) -> None:
        super().__init__(collectives, agreement, phases, settings)
        self.alone, self.deferring, self.has_pieces = False, True, True
        self._policy = ReducePolicy("at_step", observes_until=None)
        size = settings.micro_batch_size
        self._is_fixed = isinstance(size, int)
        self.unit = float(size) if isinstance(size, int) else 1.0
        """The weight at which a piece's gradient is added as it is."""

    @property
    def in_piece(self) -> bool:
        return self.batch.piece is not None

    def new_tree(self) -> PieceTree:
        return PieceTree(self.collectives, self.agreement, in_order=self._is_fixed)

    def begin_piece(self, piece: BatchInfo, with_grad: set[int]) -> None:
        self.stand_at(piece)
        self._ledger.begin_batch()
        self.leave_grads(with_grad)
        self.seed_for(piece)

    def end_piece(self, batch: BatchInfo) -> None:
        self._ledger.drain_zeroing()
        self.stand_at(batch)

    def weigh_as(self, batch: BatchInfo) -> None:
        # A piece decides alone which of its calls to keep apart: a vote reaches other ranks late.
        self.agreement.withdraw(SPLITS)
        super().weigh_as(batch)

    def seed_for(self, batch: BatchInfo) -> None:
        """Python's `random` is alike in all pieces, as on all ranks: trials decide with it."""
        start = batch.piece.start if batch.piece else None
        seed = randomness.derive(batch.seed, batch.index, start)
        randomness.seed_for_device(seed, self.collectives.device)
        random.seed(randomness.derive(batch.seed, batch.index, batch.piece is None))

    def with_grad(self) -> set[int]:
        grads = enumerate(get_grads(self.index.parameters))
        return {index for index, grad in grads if grad is not None and not grad.is_sparse}

    def leave_grads(self, with_grad: set[int]) -> None:
        """An optimizer tells zeros from None, so every piece must find the same kind."""
        parameters = self.index.parameters
        for index, grad in enumerate(get_grads(parameters)):
            if (grad is not None) != (index in with_grad):
                set_grad(parameters[index], zeros_for(parameters[index]) if grad is None else None)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Around a closure in a real step, which leaves no trace in the buffers or in `.grad`."""
        buffers, unzeroed = BatchBuffers(self.index.models), self._ledger.unzeroed()
        yield
        buffers.put_back()
        self._forget_all()
        self._ledger.carry(unzeroed)

    def forget_pieces(self) -> None:
        self._forget_all()
        self.leave_grads(set())

    @contextmanager
    def backward_call(self, weight: float | None, may_split: bool) -> Iterator[None]:
        if self._stepped:
            self._ledger.drain_zeroing()
        with super().backward_call(weight, may_split):
            yield

    def before_step(self, indices: Sequence[int] = ()) -> None:
        super().before_step()
        if not self._ledger.carried.isdisjoint(indices):
            raise HarnessError(_CARRIED.format(line=user_line()))

    def drain_accesses(self) -> None:
        if self._ledger.drain() and self.deferring:
            self.agreement.tell("late use", _OWN_GRAD.format(line=self._ledger.line))

    def observe_until(self, batch: int) -> None:
        """There is nothing to find out."""

    def _are_local(self, sums: GradSum, local: bool) -> bool:
        return False
