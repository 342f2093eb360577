"""Fits what the trial and its libraries do with torch.distributed into the run."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from harness.callers import user_line
from harness.collectives import Collectives
from harness.collectives.agreement import Agreement
from harness.collectives.group import GroupObserver
from harness.optim import Engine, Phase
from harness.torch_internals import is_in_backward
from harness.training import batch_norm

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
_NO_WAY_BACK = (
    "{line}: gradients do not flow back through torch.distributed.{name}, so a loss on its result "
    "does not give the serial loop's. Use `context.distributed.all_gather(tensor)`. If no gradient "
    "is meant to flow, pass `tensor.detach()`."
)
_UNEQUAL = (
    "{line}: torch.distributed.{name} adds up gradients during backward as if all ranks counted "
    "alike, but their shares differ, so the result is not the serial loop's. Use "
    "`context.distributed.all_gather`; or choose a `global_batch_size` that the ranks divide, and "
    "set `drop_last=True`."
)


class Libraries(GroupObserver):
    """Keeps their collectives apart from the gradients', and tells of those that are not exact."""

    def __init__(self, collectives: Collectives, engine: Engine, agreement: Agreement) -> None:
        self._group, self._rank = collectives.group, collectives.rank
        self._engine, self._agreement = engine, agreement
        self._samples: int | None = None
        self.collectives = 0
        """How many all ranks have made in a batch."""
        self._group.begin_trial(self)

    @contextmanager
    def on_share(self, samples: int) -> Iterator[None]:
        self._group.move_on()
        self._samples = samples
        try:
            yield
        finally:
            self._samples = None
            self._group.move_on()

    def make_way(self) -> tuple[float, int | None]:
        return self._engine.make_way(), self._samples

    def on_collective(self, name: str, tensor: Tensor | None, notes: Sequence[Any]) -> None:
        weights, samples = zip(*notes, strict=True)
        if self._samples is None or name.endswith("barrier"):
            return
        self.collectives += 1
        if is_in_backward():
            self._engine.stop_overlapping()
            if len(set(weights)) > 1:
                self._tell(_UNEQUAL, name)
        elif "gather" in name and _wants_gradient(tensor):
            self._tell(_NO_WAY_BACK, name)
        elif 0 in samples and not name.startswith("broadcast"):
            self._tell(_STAND_IN, name)

    def on_lone_collective(self, name: str) -> None:
        self._tell(_ALONE, name)

    def sharing_statistics(self) -> AbstractContextManager[None]:
        return batch_norm.synchronised(self._gather_statistics)

    @torch.compiler.disable
    def _gather_statistics(self, rows: Tensor) -> Tensor:
        # All ranks make a forward pass that is trained on. Any other may be one rank's own.
        if self._engine.phase is Phase.IDLE or not torch.is_grad_enabled():
            self._engine.make_way()
            if self._group.meet("batch_norm") is None:
                return rows
        self.collectives += self._samples is not None
        return self._engine.all_gather(rows[:0] if self._samples == 0 else rows, of_samples=False)

    def _tell(self, text: str, name: str) -> None:
        self._agreement.tell(text, text.format(line=user_line(), name=name, rank=self._rank))


def _wants_gradient(tensor: Tensor | None) -> bool:
    """Inside an `autograd.Function`, which sends gradients back itself, they are disabled."""
    return torch.is_grad_enabled() and tensor is not None and tensor.requires_grad
