"""All of the checks, and when each runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from harness.optim.checks.audit import Audit
from harness.optim.checks.linearity import LinearityCheck
from harness.optim.checks.means import MeanCheck
from harness.optim.checks.optimizers import OptimizerCheck
from harness.optim.interface import BatchInfo, ManagedOptimizer, Phase
from harness.optim.phases import Phases
from harness.optim.sync import GradientSync
from harness.torch_internals import GradCall, watch_cross_entropy


class Checks:
    """They are needed only where a step combines the gradients of several ranks or batches."""

    def __init__(
        self, managed: Sequence[ManagedOptimizer], sync: GradientSync, phases: Phases
    ) -> None:
        self._managed, self._sync, self._phases = managed, sync, phases
        self.means = MeanCheck(sync.collectives, sync.agreement, sync.has_pieces)
        self.optimizers = OptimizerCheck(managed, sync, phases)
        self.audit = Audit(sync.index, sync.agreement, sync.collectives.device)
        self._linearity = LinearityCheck(sync.index, sync.agreement, phases)

    @torch.compiler.disable
    def on_grad(self, call: GradCall) -> None:
        sync, phase = self._sync, self._phases.current
        if phase is Phase.IDLE or not (sync.is_averaging and sync.index.has_any(call.inputs)):
            return
        if phase is not Phase.STEP:
            return self._linearity.on_grad(call)
        inputs = set(map(id, call.inputs))
        for optimizer in self._managed:
            if inputs.intersection(map(id, optimizer.live_parameters())):
                self.optimizers.on_grad_in_step(optimizer)

    @contextmanager
    def around(self, batch: BatchInfo) -> Iterator[None]:
        """A batch that the trial is given in one call."""
        with self.auditing(batch), self.watching(batch):
            yield

    @contextmanager
    def auditing(self, batch: BatchInfo) -> Iterator[None]:
        windows = [optimizer.position for optimizer in self._managed]
        may_step = any(window.end == batch.index + 1 for window in windows)
        self.audit.begin_batch(batch, may_step, any(window.length == 1 for window in windows))
        yield
        self.audit.end_batch(batch, may_step, self._sync.collectives.size)

    @contextmanager
    def watching(self, batch: BatchInfo, follows_piece: bool = False) -> Iterator[None]:
        """Around one call of the trial's code."""
        windows = (optimizer.position for optimizer in self._managed)
        self.means.begin_batch(follows_piece or all(each.start < batch.index for each in windows))
        traces = self.audit.is_auditing or self._linearity.is_due()
        tracing = self._linearity.tracing(batch.samples, self._part) if traces else nullcontext()
        with watch_cross_entropy(), tracing:
            yield

    @property
    def _part(self) -> str:
        if self._sync.has_pieces:
            return "one piece's own gradient"
        return "one batch's part of the window" if self._sync.alone else "one rank's own gradient"
