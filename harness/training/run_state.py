"""What a trial's context and the loop share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from harness import randomness
from harness.collectives import Collectives
from harness.collectives.agreement import Agreement
from harness.config import Config
from harness.job import Event, Job, Notice, Observer
from harness.optim import Engine
from harness.training.metrics import TrainingMetrics
from harness.training.reducers import Reducers
from harness.training.schedulers import WrappedScheduler
from harness.training.train_state import TrainState

_BUSY = nullcontext()


class RunState:
    """One rank's state of a run. It exists before the trial does, and a context is a view of it."""

    def __init__(
        self,
        job: Job,
        collectives: Collectives,
        observer: Observer = lambda _: None,
        forced_frequency: int | None = None,
    ) -> None:
        """Seeds the generators, so the trial should be made next."""
        self.job, self.collectives, self._observer = job, collectives, observer
        self.agreement = Agreement(collectives)
        self.engine = Engine(
            collectives,
            job.config.optimizations,
            agreement=self.agreement,
            notify=self.notify,
            forced_frequency=forced_frequency,
        )
        self.progress = TrainState()
        self.initial_batch = 0
        self.training_metrics = TrainingMetrics(collectives)
        self.reducers = Reducers(collectives)
        self.schedulers: list[WrappedScheduler] = []
        self.stop_requested = self.is_idle = False
        self.moves_batches = self.logs_to_tensorboard = True
        self.trial_collectives = 0
        """How many collective operations the trial's own code has asked for."""
        collectives.heartbeat.mark(0, "building the trial")
        if collectives.notice:
            self.notify(collectives.notice)
        randomness.seed_all(job.seed)

    @property
    def config(self) -> Config:
        return self.job.config

    def amend_job(self, **changes: Any) -> None:
        """Before training starts. The engine keeps its `optimizations`."""
        self.job = replace(self.job, **changes)

    def emit(self, event: Event) -> bool | None:
        """Rank 0 tells the job's observer, and returns its answer."""
        return None if self.collectives.rank else self._observer(event)

    def notify(self, text: str) -> None:
        self.emit(Notice(text))

    def collectives_for_trial(self) -> Collectives:
        """Counts the use, so that a rank with no sample to validate knows to take part."""
        self.trial_collectives += 1
        return self.collectives

    def idle_unless(self, samples: int) -> AbstractContextManager[None]:
        """Around a batch, which without samples is a stand-in that must count for nothing."""
        return _BUSY if samples else self._idling()

    @contextmanager
    def _idling(self) -> Iterator[None]:
        self.is_idle = True
        try:
            with self.reducers.discarding():
                yield
        finally:
            self.is_idle = False
