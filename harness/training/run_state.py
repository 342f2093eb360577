"""What a trial's context and the loop share."""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from harness import randomness
from harness.collectives import Collectives
from harness.collectives.agreement import Agreement
from harness.config import Config
from harness.errors import HarnessError, add_note
from harness.job import Event, Job, Notice, Observer
from harness.optim import Engine, ManagedOptimizer, PieceEngine
from harness.training import memory
from harness.training.data.cutting import Cutting
from harness.training.label_means import LabelMeans
from harness.training.libraries import Libraries
from harness.training.media import MediaQueue
from harness.training.metrics import TrainingMetrics
from harness.training.reducers import Reducers
from harness.training.schedulers import WrappedScheduler
from harness.training.torch_metrics import Place
from harness.training.train_state import TrainState

_NOTHING = nullcontext()
_OF_TYPES = re.compile(r"ndarray|numpy|'Tensor'|got Tensor|dtype|[Dd]ouble")
_CONVERTED = (
    "The batch's NumPy arrays were turned into tensors of the same dtype. If your code converts "
    "them itself, call `context.disable_auto_to_device()` before training starts."
)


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
        self.agreement = Agreement(collectives, self.notify)
        settings = job.config.optimizations
        self.engine = (PieceEngine if settings.micro_batch_size else Engine)(
            collectives, settings, agreement=self.agreement, forced_frequency=forced_frequency
        )
        size = settings.micro_batch_size if isinstance(settings.micro_batch_size, int) else None
        place = collectives.rank, collectives.size
        self.cuttings = {
            purpose: Cutting(size, bool(size), purpose == "training", *place)
            for purpose in ("training", "validation")
            if settings.micro_batch_size
        }
        """Empty unless batches are cut into pieces."""
        self.cpu_threads: int | list[int] | None = None
        self.progress = TrainState()
        self.initial_batch = 0
        self.reducers = Reducers(collectives, self.agreement.tell)
        self._shares_seen = itertools.count()
        self.training_metrics = TrainingMetrics(collectives, self.agreement.tell)
        self.media = MediaQueue(collectives, self.agreement, self.engine, self.progress)
        self.schedulers: list[WrappedScheduler] = []
        self.stop_requested = False
        self.samples: int | None = None
        """This rank's, in the batch that is being trained or validated."""
        self.data_set: str | None = None
        """The name of the one that is being evaluated, if the trial has named it."""
        self.first_batches: dict[str, int] = {}
        """By name, for each optimizer that was built after training began."""
        self.foreseen_lengths: set[int] = set()
        """The batches in an epoch, each time that `count_steps` has relied on that."""
        self.on_late_optimizer: Callable[[ManagedOptimizer], None] = lambda _: None
        self.moves_batches = self.logs_to_tensorboard = True
        self.converts_arrays: bool | None = None
        """Whether the first batch had NumPy arrays that became tensors."""
        self.trial_collectives = 0
        """How many collective operations the trial's own code has asked for."""
        self.libraries = Libraries(collectives, self.engine, self.agreement, bool(self.cuttings))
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
        self.libraries.refuse_in_piece()
        self.trial_collectives += 1
        return self.collectives

    @property
    def is_idle(self) -> bool:
        return self.samples == 0

    @contextmanager
    def on_share(
        self, samples: int, total_samples: int, place: Place | None = None
    ) -> Iterator[LabelMeans]:
        """Around the trial's work on a batch, or on a piece at its `place`.

        Without samples it counts for nothing.
        """
        in_order = place or (self.progress.batches, next(self._shares_seen))
        self.samples, means = samples, LabelMeans(samples)
        try:
            with (
                self.libraries.on_share(samples),
                self.media.on_share(samples, place),
                means.watching() if self.collectives.size > 1 or self.cuttings else _NOTHING,
                _NOTHING if samples else self.reducers.discarding(),
            ):
                yield means
            self.reducers.note_share(in_order, samples, total_samples)
        except Exception as error:
            if memory.is_out_of_memory(error):
                add_note(error, memory.ADVICE)
            elif self.converts_arrays and _OF_TYPES.search(str(error)):
                add_note(error, _CONVERTED)
            elif samples < total_samples and not isinstance(error, HarnessError):
                note = _note_on_piece if self.cuttings else _note
                add_note(error, note(samples, total_samples))
            raise
        finally:
            self.samples = None


def _note_on_piece(samples: int, total_samples: int) -> str:
    piece = f"a piece of {samples:,}" if samples else "a stand-in for a piece"
    return (
        f"This call had {piece} of the batch's {total_samples:,} samples. If the code needs a "
        "certain size, choose an `optimizations.micro_batch_size` of that, which divides the "
        "global batch, and set `drop_last=True` on the loader."
    )


def _note(samples: int, total_samples: int) -> str:
    share = f"{samples:,} of the batch's {total_samples:,} samples"
    if not samples:
        share = f"none of the batch's {total_samples:,} samples, and ran on a stand-in"
    return (
        f"This rank's share was {share}. If the code needs a certain size, choose a "
        "`global_batch_size` that gives each rank that, and set `drop_last=True` on the loader."
    )
