"""On a rank: the real loop for a few batches, with one checkpoint, or from that checkpoint."""

import os
from contextlib import redirect_stdout, suppress
from functools import cached_property
from typing import Any

import torch

from harness.collectives import Collectives
from harness.collectives.agreement import Request
from harness.job import Ending, Event, Job, Notice
from harness.optim import BatchInfo, fingerprint
from harness.project import enter_project
from harness.script.host import ScriptHost, StopInspection, run_script
from harness.training.data.batches import Share, digest
from harness.training.data.cutting import own_data
from harness.training.loop import Loop
from harness.training.periods import Recurring
from harness.training.run_state import RunState
from harness.training.session import Session, open_session
from harness.verify.names import Names
from harness.verify.trace import RunSpec, Stretch
from harness.verify.traced_run import longest_window


def train_stretch(job: Job, run: RunSpec, collectives: Collectives) -> Stretch:
    """Goes on from the folder's checkpoint, if it has one."""
    events: list[Event] = []
    loops: list[_ShortLoop] = []

    def make_loop(session: Session) -> Loop:
        del events[:]
        loops.append(_ShortLoop(session, run))
        return loops[0]

    with redirect_stdout(open(os.devnull, "w")):
        if job.is_script:
            with enter_project(job.project):
                state = RunState(job, collectives, events.append)
                run_script(ScriptHost(state, make_loop=make_loop))
        else:
            with open_session(job, collectives, events.append) as session, suppress(StopInspection):
                make_loop(session).run()
    loop, names = loops[0], Names(loops[0].session)
    tensors = names.parameters() | names.buffers()
    return Stretch(
        stopped_at=loop.state.initial_batch,
        ended_at=loop.progress.batches,
        fingerprints={name: fingerprint(tensor) for name, tensor in tensors.items()},
        batches=loop.digests,
        notices=[event.text for event in events if isinstance(event, Notice)],
        threads=loop.threads,
        frequency=longest_window(loop.session),
        metrics=loop.metrics,
    )


class _ShortLoop(Loop):
    """Checkpoints one batch past a window's end, and then trains as long again."""

    def __init__(self, session: Session, run: RunSpec) -> None:
        super().__init__(session)
        self.checkpoints = Recurring(session, None, Request.CHECKPOINT)  # A script has a default.
        self._steps, self._validates = run.steps, run.validates
        self.threads = torch.get_num_threads()
        self.digests: dict[int, list[bytes]] = {}
        self.metrics: dict[str, Any] = {}

    @cached_property
    def _middle(self) -> int:
        window = max(each.accumulation.length_at(0) for each in self.state.engine.optimizers)
        middle = self._steps * window + 1
        return min(middle, max(self.total_batches // 2, 1)) if self.total_batches else middle

    def begin_batch(self, share: Share) -> BatchInfo:
        self.digests[self.progress.batches] = list(map(digest, own_data(share)))
        return super().begin_batch(share)

    def after_batch(self, ended_epoch: bool) -> Ending | None:
        if self.progress.batches >= 2 * self._middle or self.has_run_its_length():
            if self._validates:
                self.metrics = self.validation.run(switch_weights=False)
            self.state.agreement.poll()  # for the other ranks' notices
            raise StopInspection
        self.owes_checkpoint |= self.progress.batches == self._middle
        if super().after_batch(ended_epoch):
            raise StopInspection
        return None
