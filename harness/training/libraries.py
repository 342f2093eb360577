"""Fits what the trial and its libraries do with torch.distributed into the run."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from harness.callers import user_line
from harness.collectives import Collectives
from harness.collectives.agreement import Agreement
from harness.collectives.group import GroupObserver
from harness.errors import HarnessError
from harness.optim import Engine, Phase
from harness.torch_internals import is_in_backward, tree_leaves, tree_map_only
from harness.torch_internals.metric_states import is_torchmetrics
from harness.training import batch_norm
from harness.training.reducers import copied

_MOST_METRICS = 1000
_ALONE = (
    "{line}: torch.distributed.{name} was not called on all ranks, so it went on with the values "
    "of rank {rank} alone. For a metric over all samples, compute it on every rank. If it is meant "
    "to be one rank's own, leave the call out: in torchmetrics, with `sync_on_compute=False`."
)
_STAND_IN = (
    "{line}: a rank had no sample of this batch, and gave torch.distributed.{name} the values of a "
    "stand-in. Use `context.distributed.all_gather` or `context.distributed.mean`, which leave "
    "those out."
)
_UNEQUAL = (
    "{line}: torch.distributed.{name} adds up gradients during backward as if all ranks counted "
    "alike, but their shares differ, so the result is not the serial loop's. Use "
    "`context.distributed.all_gather`; or choose a `global_batch_size` that the ranks divide, and "
    "set `drop_last=True`."
)
_IN_PIECE = (
    "{line} calls on the other ranks. Under `optimizations.micro_batch_size` a piece stands alone, "
    "and ranks have different numbers of them. Return the value as a metric, or make the call in "
    "a callback's `on_optimizer_step_end`, and use BatchNorm in place of SyncBatchNorm. If the "
    "loss needs the whole batch, remove the setting."
)


class Libraries(GroupObserver):
    """Keeps their collectives apart from the gradients', and tells of those that are not exact."""

    def __init__(
        self, collectives: Collectives, engine: Engine, agreement: Agreement, has_pieces: bool
    ) -> None:
        self._has_pieces = has_pieces
        self._group, self._rank = collectives.group, collectives.rank
        self._engine, self._agreement = engine, agreement
        self._samples: int | None = None
        self.holders: list[object] = []
        """The trial, its callbacks and its models."""
        self.collectives = 0
        """How many all ranks have made in a batch."""
        self._group.begin_trial(self)

    @contextmanager
    def on_share(self, samples: int) -> Iterator[None]:
        self._group.move_on()
        self._samples = samples
        try:
            with nullcontext() if samples else _discarding_updates(_metrics_of(self.holders)):
                yield
        finally:
            self._samples = None
            self._group.move_on()

    def make_way(self) -> tuple[float, int | None]:
        self.refuse_in_piece()
        return self._engine.make_way(), self._samples

    def refuse_in_piece(self) -> None:
        if self._has_pieces and self._samples is not None:
            raise HarnessError(_IN_PIECE.format(line=user_line()))

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that brings the metrics of torchmetrics back to where they are now."""
        metrics = _metrics_of(self.holders)
        kept = {metric: vars(metric) | copied(metric.metric_state) for metric in metrics}

        def restore() -> None:
            for metric, fields in kept.items():
                vars(metric).update(fields)

        return restore

    def on_collective(self, name: str, notes: Sequence[Any]) -> None:
        weights, samples = zip(*notes, strict=True)
        if self._samples is None or name.endswith("barrier"):
            return
        self.collectives += 1
        if is_in_backward():
            self._engine.stop_overlapping()
            if len(set(weights)) > 1:
                self._tell(_UNEQUAL, name)
        elif 0 in samples and not name.startswith("broadcast"):
            self._tell(_STAND_IN, name)

    def on_lone_collective(self, name: str) -> None:
        self._tell(_ALONE, name)

    def sharing_statistics(self) -> AbstractContextManager[None]:
        return batch_norm.synchronised(self._gather_statistics)

    def averages_gradients_of(self, module: nn.Module) -> bool:
        tracked = set(map(id, self._engine.named_parameters().values()))
        is_in_batch = self._engine.phase is not Phase.IDLE
        return is_in_batch and tracked.issuperset(map(id, module.parameters()))

    @torch.compiler.disable
    def _gather_statistics(self, rows: Tensor) -> Tensor:
        self.refuse_in_piece()
        # All ranks make a forward pass that is trained on. Any other may be one rank's own.
        if self._engine.phase is Phase.IDLE or not torch.is_grad_enabled():
            self._engine.make_way()
            if self._group.meet("batch_norm") is None:
                return rows
        self.collectives += self._samples is not None
        return self._engine.all_gather(rows[:0] if self._samples == 0 else rows, of_samples=False)

    def _tell(self, text: str, name: str) -> None:
        self._agreement.tell(text, text.format(line=user_line(), name=name, rank=self._rank))


def _metrics_of(holders: Iterable[object]) -> set[Any]:
    """Those of torchmetrics: attributes, in lists and dicts too, and their submodules."""
    found = tree_leaves([[each, getattr(each, "__dict__", {})] for each in holders], _is_data)
    modules = (each for leaf in found if isinstance(leaf, nn.Module) for each in leaf.modules())
    return {module for module in modules if is_torchmetrics(module, "Metric")}


def _is_data(value: object) -> bool:
    """Metrics are looked for in every batch, which must not take a pass over the samples."""
    return isinstance(value, list | tuple | dict | deque) and len(value) > _MOST_METRICS


@contextmanager
def _discarding_updates(metrics: Iterable[Any]) -> Iterator[None]:
    """A stand-in repeats other ranks' samples. A metric that is reset meanwhile stays so."""
    before = {
        metric: (
            metric.update_count,
            vars(metric) | tree_map_only(Tensor, torch.clone, metric.metric_state),
        )
        for metric in metrics
    }
    yield
    for metric, (updates, fields) in before.items():
        if metric.update_count > updates:
            vars(metric).update(fields)
