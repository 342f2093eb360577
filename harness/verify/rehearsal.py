"""One short run, on a rank: the real training loop, without validation or checkpoints.

The job keeps its length and is merely cut short, so its schedules are those of the real run. Each
rehearsal has a process to itself, and so may change torch's globals for good.
"""

import os
import random
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils._pytree import tree_leaves, tree_map

from harness.collectives import Collectives
from harness.errors import HarnessError
from harness.job import Ending, Job
from harness.optim.window import Cadence
from harness.project import enter_project
from harness.training.data.batches import Share
from harness.training.data.loader import DataLoader, from_torch
from harness.training.data.streamed import OwnStreamFeed
from harness.training.loop import Loop
from harness.training.session import Session
from harness.verify.operations import Operations, watching_batch_norm, widen
from harness.verify.probe import Probe
from harness.verify.tape import Tape
from harness.verify.trace import Batch, Run, Trace

# A scaler starts high and overflows its way down, which two runs need not do at the same steps.
_SAFE_LOSS_SCALE = 256.0
_HELD_BACK = object()  # In place of a batch whose samples wait for the end of their window.


def rehearse(job: Job, run: Run, tape: Path, is_reference: bool, collectives: Collectives) -> Trace:
    torch.compiler.set_stance("force_eager")
    with enter_project(job.project), open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        session = Session(job, collectives, lambda _: None)
        trial = _make_in_float64(session) if run.float64 else session.make_trial()
        collation = _Collation(trial) if run.window else None
        for stepper in session.engine.steppers:
            stepper.cadence = Cadence(run.window) if run.window else stepper.cadence
        session.prepare(trial)
        if scaler := session.engine.runtime.scaler:
            scaler.update(new_scale=_SAFE_LOSS_SCALE)
        probe = Probe(session, run, Tape(tape), is_reference=is_reference)
        return _Rehearsal(session, run, probe, collation).trace()


def _make_in_float64(session: Session) -> Any:
    torch.set_default_dtype(torch.float64)
    context: Any = session.context
    wrap_model = context.wrap_model
    # At once, because an optimizer may shape its state after the parameters as it is built.
    context.wrap_model = lambda model: wrap_model(model).double()
    trial = session.make_trial()
    for stepper in session.engine.steppers:
        for parameter in stepper.live_parameters():
            if parameter.dtype != widen(parameter.dtype):
                parameter.data = widen(parameter.data)
    return trial


class _Uncollated:
    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples


class _Collation:
    """Takes collating out of the trial's loader, so that several batches can be collated as one."""

    def __init__(self, trial: Any) -> None:
        self.collate: Callable[[Any], Any] = data.default_collate
        trial.build_training_data_loader = partial(self._build, trial.build_training_data_loader)
        trial.get_batch_length = lambda batch: len(batch.samples)

    def _build(self, build: Callable[[], Any]) -> DataLoader:
        loader = build()
        if type(loader) is data.DataLoader:
            loader = from_torch(loader)
        if not isinstance(loader, DataLoader) or loader.batch_size is None:
            raise HarnessError("the loader yields finished batches, which cannot be made into one.")
        self.collate = loader.collate_fn or self.collate
        return replace(loader, collate_fn=_Uncollated)


class _Rehearsal(Loop):
    def __init__(
        self, session: Session, run: Run, probe: Probe, collation: _Collation | None
    ) -> None:
        super().__init__(session)
        self._run, self._probe, self._collation, self._trace = run, probe, collation, probe.trace
        self._held: list[Any] = []
        self._operations = Operations(
            run, probe.is_in_optimizer, partial(self._note_caller, self._trace.random_draws)
        )
        trial: Any = session.trial
        trial.train_batch = partial(self._call_trial, trial.train_batch)

    def trace(self) -> Trace:
        session, trace = self.session, self._trace
        session.callbacks.call("on_trial_startup", 0, None)
        session.load_initial_weights()
        batch_norm = watching_batch_norm(
            partial(self._note_caller, trace.batch_norms),
            frozen=self._run.calm and self._run.window is not None,
        )
        with session.training(), batch_norm, self._probe.installed():
            session.callbacks.call("on_training_start")
            while not self._train_epoch():
                pass
        session.callbacks.call("on_trial_shutdown")
        session.engine.losses.drain()
        try:
            session.engine.sync.roster.check_equal(session.milestones.batches)
        except HarnessError as error:
            trace.replicas_differ = str(error)
        frequencies = [stepper.cadence.frequency for stepper in session.engine.steppers]
        trace.frequency = max(tree_leaves(frequencies))
        trace.shards_own_data = isinstance(session.training_feed, OwnStreamFeed)
        return trace

    def _train_batch(self, share: Share) -> None:
        if self._collation:
            share = self._collated(share, self._collation)
        checksum = _checksum(share.data) if share.samples else 0.0
        self._trace.batches.append(Batch(share.samples, checksum, self._settings()))
        self._probe.before_batch()
        super()._train_batch(share)
        self._probe.after_batch()

    def _after_batch(self, ended_epoch: bool) -> Ending | None:
        is_done = self._trace.steps >= self._run.steps or self._has_run_its_length()
        return "completed" if is_done else None

    def _collated(self, share: Share, collation: _Collation) -> Share:
        self._held += share.data.samples
        ends_window = (self.session.milestones.batches + 1) % (self._run.window or 1) == 0
        if self._run.merged and not (ends_window or self._has_run_its_length(1, share.ends_epoch)):
            return Share(_HELD_BACK, 0, 0, share.ends_epoch)
        samples, self._held = self._held, []
        return Share(collation.collate(samples), len(samples), len(samples), share.ends_epoch)

    def _call_trial(self, train_batch: Callable[..., Any], batch: Any, *position: int) -> Any:
        if batch is _HELD_BACK:
            return {}
        before = _host_generators()
        with self._operations:
            metrics = train_batch(tree_map(widen, batch) if self._run.float64 else batch, *position)
        self._trace.draws_outside_torch |= _host_generators() != before
        return metrics

    def _note_caller(self, callers: list[str]) -> bool:
        caller = self._probe.names.caller()
        if caller and caller not in callers:
            callers.append(caller)
        return caller is not None

    def _settings(self) -> dict[str, float]:
        return {
            f"{name} of optimizer {stepper.name!r}" + f", group {number}," * bool(number): value
            for stepper in self.session.engine.steppers
            for number, group in enumerate(stepper.family.param_groups)
            for name, value in group.items()
            if isinstance(value, float)
        }


def _checksum(batch: Any) -> float:
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]
    return sum(tensor.to_dense().double().abs().nansum().item() for tensor in tensors)


def _host_generators() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]
