"""One rank's trial, built and ready: its context, its data, and where it has got to."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.collectives import Collectives
from harness.errors import HarnessError, UsageError
from harness.job import Event, Job, Notice, Observer
from harness.optim.engine import Engine
from harness.optim.state import equalize_optimizers
from harness.optim.stepper import Stepper
from harness.project import enter_project, import_object
from harness.runs.checkpoints import load_weights
from harness.training import batch_norm, randomness
from harness.training.callbacks import Callbacks
from harness.training.context import TrialContext, naming_recipe_errors
from harness.training.data.feed import Feed, make_feed
from harness.training.data.indexed import IndexedFeed
from harness.training.data.loader import DealingLoader
from harness.training.metrics import TrainingMetrics
from harness.training.trial import Trial
from harness.training.weights import load_models

_BUSY = nullcontext()


@dataclass
class Milestones:
    """How far the run is. Equal on all ranks, and stored in each checkpoint."""

    batches: int = 0
    epoch: int = 0
    batches_in_epoch: int = 0
    validated_at: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    best_metric: float | None = None
    plateau_level: float | None = None
    validations_on_plateau: int = 0
    stopped_under: str | None = None
    """The `max_length` under which the run chose to stop. A longer one lets it go on."""
    metric_rows: int = 0


class Session:
    trial: Trial
    callbacks: Callbacks
    training_feed: Feed
    validation_loader: Any

    def __init__(self, job: Job, collectives: Collectives, observer: Observer) -> None:
        """Seeds the generators, so the trial should be made next, from `context`."""
        self.job, self.config, self.collectives = job, job.config, collectives
        self._observer = observer
        self.engine = Engine(collectives, job.config.optimizations, job.seed, self.notify)
        self.context = TrialContext(job, self.engine)
        self.milestones = Milestones()
        self.cleanup = ExitStack()
        self.training_metrics = TrainingMetrics(collectives)
        collectives.heartbeat.mark(0, "building the trial")
        if collectives.notice:
            self.notify(collectives.notice)
        if collectives.rank == 0 and "://" in (job.config.checkpoint_storage.url or ""):
            randomness.shield_from_storage()
        randomness.seed_all(job.seed)

    def tell(self, event: Event) -> bool | None:
        return None if self.collectives.rank else self._observer(event)

    def notify(self, text: str) -> None:
        self.tell(Notice(text))

    def make_trial(self) -> Any:
        entrypoint = self.config.entrypoint
        if self.job.trial:
            return self.job.trial(self.context)
        if not isinstance(entrypoint, str):
            raise UsageError("entrypoint: name the trial's class, as in `trial:MyTrial`.")
        return import_object(entrypoint)(self.context)

    def prepare(self, trial: Any) -> None:
        """Take on the trial, build its loaders, and make all ranks' replicas equal."""
        _check(trial, self.context)
        self.trial, context, engine = trial, self.context, self.engine
        self.callbacks = Callbacks(context, trial.build_callbacks())
        loader = trial.build_training_data_loader()
        self.training_feed = self.feed(loader, "training")
        self._check_batch_size(loader)
        self.validation_loader = trial.build_validation_data_loader()

        engine.adopt_parameters()
        engine.equalize_buffers()
        equalize_optimizers(engine)
        self._warn_of_unused()
        for stepper in engine.steppers:
            self._start_schedules(stepper)
            stepper.family.train()

        for model in context.models:
            # Pretrained models come in eval mode. A frozen teacher, or part, stays as it was put.
            if not model.training and any(p.requires_grad for p in model.parameters()):
                model.train()

        shared = randomness.PrivateStream(randomness.get_state(context.device), context.device)
        for model in context.models:
            randomness.initialise_lazily_from(shared, model)
        self.reseed_rank()

    def load_initial_weights(self) -> None:
        """Rank 0 reads them, so that no file system need be shared."""
        if location := self.config.initial_weights:
            with randomness.preserved():
                states = [] if self.collectives.rank else load_weights(location)
            load_models(self.context.models, self.collectives.broadcast_object(states), location)

    def begin_epoch(self) -> None:
        epoch = self.context._position.epoch = self.milestones.epoch
        for stepper in self.engine.steppers:
            if stepper.setup:
                stepper.setup.on_epoch(epoch)
        self.callbacks.call("on_training_epoch_start", epoch)

    def tell_schedules(self, metrics: dict[str, Any]) -> None:
        searcher = self.config.searcher
        for stepper in self.engine.steppers:
            if stepper.setup:
                with naming_recipe_errors(stepper.name):
                    stepper.setup.on_validation(
                        metrics, searcher.metric, searcher.smaller_is_better
                    )

    def idle_unless(self, samples: int) -> AbstractContextManager[None]:
        """Around a batch, which without samples is a stand-in that must count for nothing."""
        return _BUSY if samples else self._idling()

    @contextmanager
    def _idling(self) -> Iterator[None]:
        self.context.distributed._is_idle = True
        try:
            with self.context._reducers.deaf():
                yield
        finally:
            self.context.distributed._is_idle = False

    def reseed_rank(self) -> None:
        """Make dropout and noise differ. Python's `random` stays equal: PCGrad shuffles with it."""
        if rank := self.collectives.rank:
            torch.manual_seed(randomness.derive(self.job.seed, rank, self.milestones.batches))

    def feed(self, loader: Any, purpose: str) -> Feed:
        seed = randomness.derive(self.job.seed, purpose)
        feed = make_feed(loader, self.collectives, seed, self.trial.get_batch_length)
        if isinstance(feed, IndexedFeed):
            self.cleanup.callback(feed.stop_workers)
        return feed

    def batches_in(self, unit: str, amount: float) -> int | None:
        """None for epochs of data that has no length."""
        feed = self.training_feed
        if unit == "epochs":
            return feed.batches_per_epoch and math.ceil(amount * feed.batches_per_epoch)
        if unit == "batches" or not amount:
            return int(amount)
        size = feed.batch_size or self.config.hyperparameters.get("global_batch_size")
        if not size:
            raise UsageError("a length in records needs `hyperparameters.global_batch_size`.")
        return max(int(amount // size), 1)

    @property
    def total_batches(self) -> int | None:
        length = self.config.searcher.max_length
        return self.batches_in(length.unit, length.value)

    def steps_in(self, stepper: Stepper, batches: int | None) -> int | None:
        per_epoch = self.training_feed.batches_per_epoch
        return batches and stepper.cadence.windows_in(batches, per_epoch)

    @contextmanager
    def training(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.engine.installed())
            if self.config.optimizations.sync_batch_norm and self.collectives.size > 1:
                stack.enter_context(batch_norm.synchronised(self.context.distributed.all_gather))
            yield

    def _start_schedules(self, stepper: Stepper) -> None:
        def steps_at(unit: str, amount: int) -> int:
            if (steps := self.steps_in(stepper, self.batches_in(unit, amount))) is None:
                raise UsageError(
                    f"optimizers.{stepper.name}.schedule: the training data has no length, so an "
                    "epoch's steps are unknown. Give the length in batches or records."
                )
            return steps

        if stepper.setup:
            with naming_recipe_errors(stepper.name):
                stepper.setup.start(self.steps_in(stepper, self.total_batches), steps_at)

    def _check_batch_size(self, loader: Any) -> None:
        asked, size = self.config.hyperparameters.get("global_batch_size"), self.collectives.size
        found = self.training_feed.batch_size
        if asked and found and found != asked:
            self.notify(
                f"the training loader's global batch is {found}, but global_batch_size is {asked}. "
                "A loader's `batch_size` is per rank: use `context.get_per_slot_batch_size()`."
            )
        sampler = getattr(loader, "batch_sampler", None)
        is_cut = not (found or getattr(loader, "sharded", 0) or isinstance(loader, DealingLoader))
        share = getattr(sampler, "batch_size", None)
        if asked and is_cut and share != asked and share == self.context.get_per_slot_batch_size():
            raise HarnessError(
                f"{type(sampler).__name__} makes batches of {share}, which would be cut again "
                f"among {size} ranks. Give a batch sampler `context.get_global_batch_size()`."
            )

    def _warn_of_unused(self) -> None:
        steppers, roster = self.engine.steppers, self.engine.sync.roster
        for name in sorted(self.config.optimizers.keys() - {each.name for each in steppers}):
            self.notify(f"optimizers.{name} is unused: the trial never builds it.")
        idle = [
            name
            for name, owner, p in zip(roster.names, roster.owners, roster.parameters, strict=True)
            if p.requires_grad and not owner
        ]
        if idle:
            more = f" and {len(idle) - 3} more" if len(idle) > 3 else ""
            self.notify(f"trainable, but in no optimizer: {', '.join(idle[:3])}{more}.")


@contextmanager
def open_session(job: Job, collectives: Collectives, observer: Observer) -> Iterator[Session]:
    with enter_project(job.project):
        session = Session(job, collectives, observer)
        with session.cleanup:
            session.prepare(session.make_trial())
            yield session


def _check(trial: Any, context: TrialContext) -> None:
    name = type(trial).__name__
    if not isinstance(trial, Trial):
        raise UsageError(f"entrypoint: {name} is not a subclass of `harness.Trial`.")
    if not context.optimizers:
        raise HarnessError(
            f"{name} has no optimizer. Call `context.build_optimizer` or `context.wrap_optimizer` "
            "in its constructor."
        )
    if defines(trial, "evaluate_batch") == defines(trial, "evaluate_full_dataset"):
        raise HarnessError(f"{name} must define one of `evaluate_batch`, `evaluate_full_dataset`.")


def defines(trial: Trial, method: str) -> bool:
    return getattr(type(trial), method) is not getattr(Trial, method)
