"""One short run, on a rank: the real training loop, without checkpoints.

The job keeps its length and is merely cut short, so its schedules are those of the real run. Each
such run has a process to itself, and so may change torch's globals for good.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stdout,
    suppress,
)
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
from harness.job import Ending, Event, Job, Notice
from harness.optim import BatchInfo, EngineObserver, Phase, ReplicasDiffer
from harness.project import enter_project
from harness.script.host import ScriptHost, StopInspection, run_script
from harness.torch_internals import tree_leaves, tree_map
from harness.training.context import TrialContext
from harness.training.data.base import Feed
from harness.training.data.batches import Share
from harness.training.data.collation import Collation
from harness.training.data.cutting import own_data
from harness.training.data.feed import make_feed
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
        events: list[Event] = []
        state = RunState(job, collectives, events.append, forced_frequency=run.window)
        loops: list[_TracedLoop] = []

        def make_loop(session: Session) -> _TracedLoop:
            if scaler := state.engine.scaler:
                scaler.update(new_scale=_SAFE_LOSS_SCALE)
            probe = Probe(session, run, ReferenceStore(store), is_reference=is_reference)
            loops.append(_TracedLoop(session, run, probe, events))
            return loops[0]

        if run.float64:
            torch.set_default_dtype(torch.float64)
            state.engine.add_observer(_Widener())
        if job.is_script:
            run_script(ScriptHost(state, partial(_make_session, run), make_loop))
        else:
            context = TrialContext(state)
            make_loop(_make_session(run, state, context, make_trial(job, context))).run_briefly()
        if not loops:
            raise HarnessError("entrypoint: the script ended without calling `context.batches`.")
        return loops[0].finished_trace()


class _Widener(EngineObserver):
    """Acts at once, because an optimizer may shape its state after the parameters it is given."""

    def on_model(self, model: nn.Module) -> None:
        model.double()


def _make_session(run: RunSpec, state: RunState, context: TrialContext, trial: Any) -> Session:
    for optimizer in state.engine.optimizers if run.float64 else ():
        for parameter in optimizer.live_parameters():
            if parameter.dtype != widen(parameter.dtype):
                parameter.data = widen(parameter.data)
    session = (_UncollatedSession if run.window else _TracedSession)(state, context, trial)
    session.widens = run.float64
    return session


class _LooseSamples:
    """A batch's samples, in a form that moving and pinning leave alone."""

    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples


class _TracedSession(Session):
    """May hand the trial its batches in float64."""

    widens = False

    def to_device(self, batch: Any) -> Any:
        batch = super().to_device(batch)
        return tree_map(widen, batch) if self.widens else batch


class _UncollatedSession(_TracedSession):
    """Takes collating out of the trial's loader, so that several batches can be collated as one."""

    _collation: Collation

    def build_training_loader(self) -> DataLoader:
        loader = super().build_training_loader()
        if type(loader) is data.DataLoader:
            loader = from_torch(loader)
        if not isinstance(loader, DataLoader) or loader.batch_size is None:
            raise HarnessError("the loader yields finished batches, which cannot be made into one.")
        self._counting = self.feed_context("training")
        self._collation = self._counting.collation(loader.collate_fn)
        return replace(loader, collate_fn=_LooseSamples)

    def feed(self, loader: Any, purpose: str, name: str | None = None) -> Feed:
        if purpose != "training":
            return super().feed(loader, purpose, name)
        return make_feed(loader, replace(self._counting, batch_length=lambda x: len(x.samples)))

    def collate(self, samples: list[Any]) -> tuple[Any, int]:
        """The batch, and the samples that are left in it."""
        collated = self._collation(samples)
        return collated.batch, self._counting.count(collated) if self._collation.may_drop else len(
            samples
        )


class _TracedLoop(Loop, EngineObserver):
    """Shows each batch to the probe, and ends after a few steps."""

    def __init__(self, session: Session, run: RunSpec, probe: Probe, events: list[Event]) -> None:
        super().__init__(session)
        self._run, self._probe, self._trace = run, probe, probe.trace
        self._held: list[Any] = []
        self._events, self._is_done, self._watching = events, False, ExitStack()
        self.state.engine.add_observer(self)
        self._operations = Operations(
            run, probe.is_in_optimizer, partial(self._note_caller, self._trace.random_draws)
        )

    def run_briefly(self) -> None:
        with self.opened(), suppress(StopInspection):
            self.resume()
            with self.training():
                while not self.train_epoch():
                    pass
                self.evaluate()

    def finished_trace(self) -> Trace:
        trace = self._trace
        trace.notices += self._take_notices()
        trace.frequency = longest_window(self.session)
        trace.is_script = self.session.is_script
        trace.shards_own_data = isinstance(self.session.training_feed, OwnStreamFeed)
        return trace

    def resume(self) -> None:
        self.session.callbacks.call("on_trial_startup", 0, None)
        self.session.load_initial_weights()

    @contextmanager
    def training(self) -> Iterator[None]:
        batch_norm = watching_batch_norm(
            partial(self._note_caller, self._trace.batch_norms),
            frozen=self._run.deterministic and self._run.window is not None,
        )
        self._take_notices()  # Those from building the trial explain no difference.
        try:
            with self.session.training(), self._watching:
                self._watching.enter_context(batch_norm)
                self._watching.enter_context(self._probe.installed())
                self.session.callbacks.call("on_training_start")
                yield
        except ReplicasDiffer as error:
            self._trace.replicas_differ = str(error)
            raise StopInspection from None

    def shares(self) -> Iterator[Share]:
        session = self.session
        for share in super().shares():
            if isinstance(session, _UncollatedSession):
                share = self._collated(share, session.collate)
            if share.data is _HELD_BACK and session.is_script:
                self.train_batch(share)
            else:
                yield share

    def begin_batch(self, share: Share) -> BatchInfo:
        checksum = _checksum(own_data(share))
        self._trace.batches.append(BatchTrace(share.samples, checksum))
        self._probe.before_batch()
        return super().begin_batch(share)

    def count_batch(self, share: Share) -> None:
        super().count_batch(share)
        self._probe.after_batch()

    def after_batch(self, ended_epoch: bool) -> Ending | None:
        # A script's later loops are left alone, since its first may be all that there is.
        ends_loop = self.session.is_script and self.progress.batches == self.total_batches
        if not (self._trace.steps >= self._run.steps or ends_loop or self.has_run_its_length()):
            return None
        self.state.engine.check(self.progress.batches)
        self._watching.close()
        self._trace.notices, self._is_done = self._take_notices(), True
        if not self._run.validates:
            raise StopInspection
        return "completed"

    def evaluate(self) -> dict[str, Any]:
        """A script may validate on the way too. Its first validation after the steps ends it."""
        trace = self._trace
        if self._is_done:
            self._probe.take_reference_weights()
        run = replace(self._run, deterministic=False, jittered=False)
        with Operations(run, lambda: False, partial(self._note_caller, trace.validation_draws)):
            metrics = self.validation.run(switch_weights=False)
        if not self._is_done:
            return metrics
        self.state.agreement.poll()  # for the other ranks' notices
        trace.metrics, trace.validation_notices = metrics, self._take_notices()
        raise StopInspection

    def checkpoint(self) -> None:
        """Stores nothing. Ends the run before the code after a script's loop can save its model."""
        self.owes_checkpoint = False
        if self._is_done:
            raise StopInspection

    def _collated(self, share: Share, collate: Callable[[Any], Any]) -> Share:
        self._held += share.data.samples
        ends_window = (self.progress.batches + 1) % (self._run.window or 1) == 0
        is_last = self.has_run_its_length(1, share.ends_epoch)
        is_last |= self.session.is_script and self.progress.batches + 1 == self.total_batches
        if self._run.merged and not (ends_window or is_last):
            return Share(_HELD_BACK, 0, 0, share.ends_epoch)
        samples, self._held = self._held, []
        batch, count = collate(samples)
        return Share(batch, count, count, share.ends_epoch)

    def call_trial(self, batch: Any, epoch: int, index: int) -> Any:
        if batch is _HELD_BACK:
            return {}
        with self.around_user_code():
            return super().call_trial(batch, epoch, index)

    @contextmanager
    def around_user_code(self) -> Iterator[None]:
        before = randomness.get_state()
        if not self._trace.forward:
            self._operations.recorded, self._trace.forward_samples = [], self.state.samples or 0
        with self._operations:
            yield
        self._trace.draws_outside_torch |= bool(randomness.moved_since(before) - {"torch"})

    def around(self, phase: Phase) -> AbstractContextManager[None]:
        if phase is Phase.BACKWARD and self._operations.recorded is not None:
            self._trace.forward, self._operations.recorded = self._operations.recorded, None
        return nullcontext()

    def _take_notices(self) -> list[str]:
        notices = [event.text for event in self._events if isinstance(event, Notice)]
        self._events.clear()
        return notices

    def _note_caller(self, callers: list[str]) -> None:
        if (caller := self._probe.names.caller()) not in callers:
            callers.append(caller)


def longest_window(session: Session) -> int:
    return max(tree_leaves([each.accumulation.frequency for each in session.run.engine.optimizers]))


def _checksum(batch: Any) -> float:
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]
    return sum(tensor.to_dense().double().abs().nansum().item() for tensor in tensors)
