"""One short run, on a rank: the real training loop, without validation or checkpoints.

The job keeps its length and is merely cut short, so its schedules are those of the real run. Each
such run has a process to itself, and so may change torch's globals for good.
"""

import os
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import data

from harness import randomness
from harness.collectives import Collectives
from harness.errors import HarnessError
from harness.job import Ending, Job
from harness.optim import EngineObserver, ReplicasDiffer
from harness.project import enter_project
from harness.torch_internals import tree_leaves, tree_map
from harness.training.context import TrialContext
from harness.training.data.batches import Share
from harness.training.data.loader import DataLoader, from_torch
from harness.training.data.streamed import OwnStreamFeed
from harness.training.loop import Loop
from harness.training.run_state import RunState
from harness.training.session import Session, make_trial
from harness.verify.operations import Operations, watching_batch_norm, widen
from harness.verify.probe import Probe
from harness.verify.reference import ReferenceStore
from harness.verify.trace import BatchTrace, RunSpec, Trace

# A scaler starts high and overflows its way down, which two runs need not do at the same steps.
_SAFE_LOSS_SCALE = 256.0
_HELD_BACK = object()  # In place of a batch whose samples wait for the end of their window.


def train_traced(
    job: Job, run: RunSpec, store: Path, is_reference: bool, collectives: Collectives
) -> Trace:
    torch.compiler.set_stance("force_eager")
    with enter_project(job.project), open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        state = RunState(job, collectives, forced_frequency=run.window)
        context = TrialContext(state)
        trial = _make_in_float64(state, context) if run.float64 else make_trial(job, context)
        session = (_UncollatedSession if run.window else Session)(state, context, trial)
        if scaler := state.engine.scaler:
            scaler.update(new_scale=_SAFE_LOSS_SCALE)
        probe = Probe(session, run, ReferenceStore(store), is_reference=is_reference)
        return _TracedLoop(session, run, probe).trace()


class _Widener(EngineObserver):
    """Acts at once, because an optimizer may shape its state after the parameters it is given."""

    def on_model(self, model: nn.Module) -> None:
        model.double()


def _make_in_float64(state: RunState, context: TrialContext) -> Any:
    torch.set_default_dtype(torch.float64)
    state.engine.add_observer(_Widener())
    trial = make_trial(state.job, context)
    for optimizer in state.engine.optimizers:
        for parameter in optimizer.live_parameters():
            if parameter.dtype != widen(parameter.dtype):
                parameter.data = widen(parameter.data)
    return trial


class _Uncollated:
    """A batch's samples, in a form that moving and pinning leave alone."""

    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples


class _UncollatedSession(Session):
    """Takes collating out of the trial's loader, so that several batches can be collated as one."""

    collate: Callable[[Any], Any]

    def build_training_loader(self) -> DataLoader:
        loader = super().build_training_loader()
        if type(loader) is data.DataLoader:
            loader = from_torch(loader)
        if not isinstance(loader, DataLoader) or loader.batch_size is None:
            raise HarnessError("the loader yields finished batches, which cannot be made into one.")
        self.collate = loader.collate_fn or data.default_collate
        return replace(loader, collate_fn=_Uncollated)

    def batch_length(self, batch: _Uncollated) -> int:
        return len(batch.samples)


class _TracedLoop(Loop):
    """Shows each batch to the probe, and ends after a few steps."""

    def __init__(self, session: Session, run: RunSpec, probe: Probe) -> None:
        super().__init__(session)
        self._run, self._probe, self._trace = run, probe, probe.trace
        self._held: list[Any] = []
        self._operations = Operations(
            run, probe.is_in_optimizer, partial(self._note_caller, self._trace.random_draws)
        )

    def trace(self) -> Trace:
        session, trace = self.session, self._trace
        session.callbacks.call("on_trial_startup", 0, None)
        session.load_initial_weights()
        batch_norm = watching_batch_norm(
            partial(self._note_caller, trace.batch_norms),
            frozen=self._run.deterministic and self._run.window is not None,
        )
        with session.training(), batch_norm, self._probe.installed():
            session.callbacks.call("on_training_start")
            while not self.train_epoch():
                pass
        session.callbacks.call("on_trial_shutdown")
        try:
            self.state.engine.check(self.progress.batches)
        except ReplicasDiffer as error:
            trace.replicas_differ = str(error)
        frequencies = [each.accumulation.frequency for each in self.state.engine.optimizers]
        trace.frequency = max(tree_leaves(frequencies))
        trace.shards_own_data = isinstance(session.training_feed, OwnStreamFeed)
        return trace

    def train_batch(self, share: Share) -> None:
        if isinstance(self.session, _UncollatedSession):
            share = self._collated(share, self.session.collate)
        checksum = _checksum(share.data) if share.samples else 0.0
        self._trace.batches.append(BatchTrace(share.samples, checksum, self._settings()))
        self._probe.before_batch()
        super().train_batch(share)
        self._probe.after_batch()

    def after_batch(self, ended_epoch: bool) -> Ending | None:
        is_done = self._trace.steps >= self._run.steps or self.has_run_its_length()
        return "completed" if is_done else None

    def _collated(self, share: Share, collate: Callable[[Any], Any]) -> Share:
        self._held += share.data.samples
        ends_window = (self.progress.batches + 1) % (self._run.window or 1) == 0
        if self._run.merged and not (ends_window or self.has_run_its_length(1, share.ends_epoch)):
            return Share(_HELD_BACK, 0, 0, share.ends_epoch)
        samples, self._held = self._held, []
        return Share(collate(samples), len(samples), len(samples), share.ends_epoch)

    def call_trial(self, batch: Any, epoch: int, index: int) -> Any:
        if batch is _HELD_BACK:
            return {}
        before = randomness.get_state()
        with self._operations:
            batch = tree_map(widen, batch) if self._run.float64 else batch
            metrics = super().call_trial(batch, epoch, index)
        self._trace.draws_outside_torch |= bool(randomness.moved_since(before) - {"torch"})
        return metrics

    def _note_caller(self, callers: list[str]) -> None:
        if (caller := self._probe.names.caller()) not in callers:
            callers.append(caller)

    def _settings(self) -> dict[str, float]:
        return {
            f"{name} of optimizer {optimizer.name!r}" + f", group {number}," * bool(number): value
            for optimizer in self.state.engine.optimizers
            for number, group in enumerate(optimizer.family.param_groups)
            for name, value in group.items()
            if isinstance(value, float)
        }


def _checksum(batch: Any) -> float:
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]
    return sum(tensor.to_dense().double().abs().nansum().item() for tensor in tensors)
