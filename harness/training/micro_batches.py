"""Calls the trial once for each piece of a batch, and on smaller pieces if memory runs out."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

from harness import randomness
from harness.collectives.agreement import Request
from harness.errors import HarnessError
from harness.formatting import count
from harness.optim import BatchInfo, PieceEngine, PieceInfo
from harness.training.data.batches import Share
from harness.training.data.cutting import Piece, Pieces
from harness.training.label_means import LabelMeans
from harness.training.memory import RECOVERED, is_out_of_memory
from harness.training.metrics import CallMetrics
from harness.training.repeats import RepeatCheck
from harness.training.session import Session

T = TypeVar("T")

_SHRUNK = f"{{purpose}} {RECOVERED} of at most {{size}}. The global batch is the same."
_TOO_LARGE = (
    "{purpose} runs out of memory on a single sample, so `optimizations.micro_batch_size: auto` "
    "cannot help. Try `optimizations.precision: bf16`, `optimizations.shard_optimizer: true`, "
    "activation checkpointing or a smaller model.\n{error}"
)


class MicroBatches:
    """A rank that runs out of memory repeats its own work. The others wait, and then follow it."""

    @classmethod
    def of(cls, session: Session) -> "MicroBatches | None":
        engine = session.run.engine
        return cls(session, engine) if isinstance(engine, PieceEngine) else None

    def __init__(self, session: Session, engine: PieceEngine) -> None:
        self._session, self._run, self._engine = session, session.run, engine
        self._repeats = RepeatCheck(session, engine)
        self._shrunk: set[str] = set()
        """The purposes whose size this rank has lowered, and the others have yet to hear of."""

    def train(
        self, share: Share, batch: BatchInfo, call: Callable[[Any], Any]
    ) -> list[CallMetrics]:
        """`call` is the trial's `train_batch`, on one piece's data."""
        pieces: Pieces = share.data
        returned = None
        with self._engine.batch(batch), self._repeats.around_batch():
            while returned is None:
                cut = pieces.cut()
                returned = self._attempt("training", cut, partial(self._train_on, share, cut, call))
        if self._run.agreement.take(Request.SMALLER_PIECES):
            self._agree_on_size("training")
        return returned

    def evaluate(
        self, share: Share, index: int, call: Callable[[Any], Any]
    ) -> Iterator[CallMetrics]:
        """`call` is the trial's `evaluate_batch`. No piece that has been evaluated is repeated."""
        pieces: Pieces = share.data
        waiting = pieces.cut()
        while waiting:
            evaluate = partial(self._evaluate, share, waiting[0], index, call)
            if (returned := self._attempt("validation", waiting[:1], evaluate)) is not None:
                yield returned
                del waiting[0]
                continue
            pieces.drop_before(waiting[0])
            waiting = pieces.cut()

    def end_validation(self) -> None:
        if not self._run.cuttings["validation"].is_fixed:
            self._agree_on_size("validation")

    def _train_on(
        self, share: Share, pieces: list[Piece], call: Callable[[Any], Any]
    ) -> list[CallMetrics]:
        engine, returned = self._engine, []
        for piece in pieces:
            self._run.collectives.heartbeat.mark(self._run.progress.batches, "train_batch")
            batch = self._session.to_device(piece.data)
            replay = partial(self._run.reducers.replay, partial(call, batch))
            with (
                self._repeats.around_piece(piece is pieces[0], piece is pieces[-1]),
                self._on_piece(share, piece, self._run.progress.batches) as means,
                engine.piece(PieceInfo(piece.number, piece.start), piece.samples, replay),
            ):
                metrics = call(batch)
            weights = engine.weight, engine.loss_weight
            returned.append(CallMetrics.of_training(metrics, means, piece.start, *weights))
            del metrics, batch, replay  # or they would take memory from the next piece
        return returned

    def _evaluate(
        self, share: Share, piece: Piece, index: int, call: Callable[[Any], Any]
    ) -> CallMetrics:
        run = self._run
        run.collectives.heartbeat.mark(run.progress.batches, "validation")
        seed = randomness.derive(run.job.seed, "validation", index, piece.start)
        randomness.seed_for_device(seed, run.collectives.device)
        with self._on_piece(share, piece, index) as means:
            metrics = call(self._session.to_device(piece.data))
        return CallMetrics.of_validation(metrics, means, piece.start)

    @contextmanager
    def _on_piece(self, share: Share, piece: Piece, batch: int) -> Iterator[LabelMeans]:
        run, place = self._run, (batch, piece.start)
        with (
            run.on_share(piece.samples, share.total_samples, place) as means,
            run.reducers.at(place),
        ):
            yield means

    def _attempt(self, purpose: str, pieces: list[Piece], work: Callable[[], T]) -> T | None:
        """None if it ran out of memory. The size is then smaller, and the work is undone."""
        run, cutting = self._run, self._run.cuttings[purpose]
        if cutting.is_fixed:
            return work()
        largest = max(piece.size for piece in pieces)
        is_training = purpose == "training"
        undo = [run.reducers.snapshot(), run.libraries.snapshot()]
        undo.append(self._engine.undo if is_training else self._engine.snapshot_buffers())
        try:
            return work()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if largest == 1:
                raise HarnessError(_TOO_LARGE.format(purpose=purpose, error=error)) from None
        gc.collect()  # The failed call's frames hold its activations.
        for restore in undo:
            restore()
        self._shrunk.add(purpose)
        cutting.size = math.ceil(largest / 2)
        if is_training:
            run.agreement.vote(Request.SMALLER_PIECES)
        device_module = torch.get_device_module(run.collectives.device)
        if hasattr(device_module, "empty_cache"):  # The CPU has no cache.
            device_module.empty_cache()
        return None

    def _agree_on_size(self, purpose: str) -> None:
        """All ranks go on at the smallest size that any has come to."""
        cutting = self._run.cuttings[purpose]
        found = self._run.collectives.allgather_object((purpose in self._shrunk, cutting.size))
        self._shrunk.discard(purpose)
        if sizes := [size for has_shrunk, size in found if has_shrunk and size]:
            cutting.size = min(sizes)
            text = _SHRUNK.format(purpose=purpose, size=count(cutting.size, "sample"))
            self._run.agreement.tell((_SHRUNK, purpose), text)
