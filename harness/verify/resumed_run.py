"""On a rank: the real loop for a few batches, with one checkpoint, or from that checkpoint."""

import os
from contextlib import redirect_stdout, suppress

from harness.collectives import Collectives
from harness.job import Ending, Event, Job, Notice
from harness.optim import fingerprint
from harness.training.data.batches import Share, digest
from harness.training.loop import Loop
from harness.training.session import Session, open_session
from harness.verify.names import Names
from harness.verify.trace import Stretch


def train_stretch(job: Job, steps: int, collectives: Collectives) -> Stretch:
    """Goes on from the folder's checkpoint, if it has one."""
    events: list[Event] = []
    quietly = redirect_stdout(open(os.devnull, "w"))  # noqa: SIM115  The process ends with the run.
    with quietly, open_session(job, collectives, events.append) as session:
        del events[:]
        loop = _ShortLoop(session, steps)
        with suppress(_Enough):
            loop.run()
        names = Names(session)
        tensors = names.parameters() | names.buffers()
        return Stretch(
            stopped_at=session.run.initial_batch,
            ended_at=session.run.progress.batches,
            fingerprints={name: fingerprint(tensor) for name, tensor in tensors.items()},
            batches=loop.digests,
            notices=[event.text for event in events if isinstance(event, Notice)],
        )


class _Enough(BaseException):
    """Ends the run without the validation and the checkpoint that end a real one."""


class _ShortLoop(Loop):
    """Checkpoints one batch past a window's end, and then trains as long again."""

    def __init__(self, session: Session, steps: int) -> None:
        super().__init__(session)
        window = max(each.accumulation.length_at(0) for each in self.state.engine.optimizers)
        self._middle = steps * window + 1
        if self.total_batches:
            self._middle = min(self._middle, max(self.total_batches // 2, 1))
        self.digests: dict[int, bytes] = {}

    def train_batch(self, share: Share) -> None:
        self.digests[self.progress.batches] = digest(share.data)
        super().train_batch(share)

    def after_batch(self, ended_epoch: bool) -> Ending | None:
        if self.progress.batches >= 2 * self._middle or self.has_run_its_length():
            self.state.agreement.poll()  # for the other ranks' notices
            raise _Enough
        self.owes_checkpoint |= self.progress.batches == self._middle
        if super().after_batch(ended_epoch):
            raise _Enough
        return None
