"""One rank's trial, built and ready: its context, its callbacks and its data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from harness import randomness
from harness.collectives import Collectives
from harness.config import Problem
from harness.errors import HarnessError, UsageError
from harness.job import Job, Observer
from harness.optim import Engine, EngineObserver, ManagedOptimizer
from harness.project import enter_project, import_object
from harness.training.callbacks import Callbacks, overrides
from harness.training.context import SHARDED_MODEL, TrialContext, naming_recipe_errors
from harness.training.data.base import Feed, FeedContext
from harness.training.data.batches import has_arrays
from harness.training.data.feed import make_feed
from harness.training.data.lengths import Extent
from harness.training.data.loader import DataLoader, DealingLoader, set_batch_sizes
from harness.training.data_sets import Loaders, build_loaders
from harness.training.held import HeldState
from harness.training.initial_weights import InitialWeights
from harness.training.own_split import whole_loader
from harness.training.run_state import RunState
from harness.training.script_trial import AwaitedFeed, ScriptTrial
from harness.training.threads import settled_threads
from harness.training.trial import Trial


def _has_grad(parameter: Tensor) -> bool:
    return parameter.grad is not None


class Session:
    """A trial that is ready to train: with its callbacks, its data, and equal replicas."""

    def __init__(self, run: RunState, context: TrialContext, trial: Any) -> None:
        self.is_script = isinstance(trial, ScriptTrial)
        """A script gives its data as it goes, and starts its schedules once it has."""
        if not self.is_script:
            _check(trial, context)
        self.run, self.context = run, context
        self.trial: Trial = trial
        self.initial_weights = InitialWeights(run)
        self.cleanup = ExitStack()
        self.cleanup.callback(set_batch_sizes, {})
        self.callbacks = Callbacks(context, trial.build_callbacks(), run)
        self._feeds: dict[tuple[str, str | None], Feed] = {}
        self.cleanup.callback(self._close_feeds)
        self.training_feed: Feed = AwaitedFeed()
        self.validation_loaders: Loaders = {}
        loader = None
        if not self.is_script:
            loader = self._feed_from(whole_loader(self.build_training_loader, run))
            self.validation_loaders = build_loaders(trial.build_validation_data_loader, run)

        run.engine.prepare()
        run.libraries.holders = [trial, *self.callbacks.by_name.values(), *context.models]
        if not self.is_script:
            for optimizer in run.engine.optimizers:
                self.start_schedules(optimizer, self.extent, 0, self.total_batches)
            run.on_late_optimizer = self._start_late
            self._enter_training_mode()
        if self.callbacks.any_defines("on_optimizer_step_end"):
            run.engine.add_observer(_StepHook(run.engine, self.callbacks))

        shared = randomness.PrivateStream(randomness.get_state(context.device), context.device)
        for model in context.models:
            randomness.initialise_lazily_from(shared, model)
        self.reseed_rank()
        as_built = self.validation_loaders.get(None, self.validation_loaders or None)
        self.held = HeldState(run, trial, self.callbacks.by_name, loader, as_built)

    def change_data(self) -> None:
        """Train from now on with the loader that a script has just given."""
        earlier, loader = self.training_feed, self._feed_from(self.build_training_loader())
        if isinstance(earlier, AwaitedFeed):
            self.training_feed.load_state_dict(earlier.state_dict())
        self.held.change_loader(loader, self.training_feed)

    def build_training_loader(self) -> Any:
        return self.trial.build_training_data_loader()

    @property
    def batch_length(self) -> Callable[[Any], int] | None:
        """The trial's own `get_batch_length`, if it has one."""
        is_own = overrides(self.trial, Trial, "get_batch_length")
        return self.trial.get_batch_length if is_own else None

    def load_initial_weights(self) -> None:
        if location := self.run.config.initial_weights:
            self.initial_weights.load(location)

    def begin_epoch(self) -> None:
        progress = self.run.progress
        progress.begin_epoch()
        self.training_feed.begin_epoch(progress.epoch)
        for optimizer in self.run.engine.optimizers:
            if optimizer.setup:
                optimizer.setup.on_epoch(progress.epoch)
        self.callbacks.call("on_training_epoch_start", progress.epoch)

    def show_schedules(self, metrics: dict[str, Any]) -> None:
        """Give a validation's metrics to the plateau schedules."""
        searcher = self.run.config.searcher
        for optimizer in self.run.engine.optimizers:
            if setup := optimizer.setup:
                with naming_recipe_errors(optimizer.name):
                    setup.on_validation(metrics, searcher.metric, searcher.smaller_is_better)

    def to_device(self, batch: Any) -> Any:
        if not self.run.moves_batches:
            return batch
        if self.run.converts_arrays is None:
            self.run.converts_arrays = has_arrays(batch)
        return self.context.to_device(batch)

    def reseed_rank(self) -> None:
        """Make dropout and noise differ. Python's `random` stays equal: PCGrad shuffles with it."""
        if (rank := self.run.collectives.rank) and not self.run.cuttings:  # Pieces have seeds.
            torch.manual_seed(randomness.derive(self.run.job.seed, rank, self.run.progress.batches))

    def feed(self, loader: Any, purpose: str, name: str | None = None) -> Feed:
        """It replaces an earlier one for that purpose, and the data set of that name."""
        if earlier := self._feeds.pop((purpose, name), None):
            earlier.close()
        feed = self._feeds[purpose, name] = make_feed(loader, self.feed_context(purpose))
        return feed

    def feed_context(self, purpose: str) -> FeedContext:
        run, is_training = self.run, purpose == "training"
        seed = randomness.derive(run.job.seed, purpose)
        tell, cutting = run.agreement.tell, run.cuttings.get(purpose)
        return FeedContext(
            run.collectives, seed, is_training, self.batch_length, tell, cutting, run.job.debug
        )

    @property
    def extent(self) -> Extent:
        return Extent(self.training_feed.batch_size, self.training_feed.batches_per_epoch)

    def batches_in(self, unit: str, amount: float, extent: Extent | None = None) -> int | None:
        """None for epochs of data that has no length."""
        asked = self.run.config.hyperparameters.get("global_batch_size")
        return (extent or self.extent).batches_in(unit, amount, asked)

    @property
    def total_batches(self) -> int | None:
        length = self.run.config.searcher.max_length
        if length.is_open or (length.unit == "records" and not self._feeds):
            return None
        return self.batches_in(length.unit, length.value)

    def steps_in(self, optimizer: ManagedOptimizer, batches: int | None) -> int | None:
        per_epoch = self.training_feed.batches_per_epoch
        return batches and optimizer.accumulation.windows_in(batches, per_epoch)

    @contextmanager
    def training(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.run.engine.installed())
            if self.run.config.optimizations.sync_batch_norm and self.run.collectives.size > 1:
                stack.enter_context(self.run.libraries.sharing_statistics())
            yield

    def tell_of_unbuilt(self) -> None:
        run = self.run
        for name in sorted(run.config.optimizers.keys() - {o.name for o in run.engine.optimizers}):
            run.notify(f"optimizers.{name} is unused: the trial has not built it.")

    def tell_of_untrained(self, gets_gradient: Callable[[Tensor], bool] = _has_grad) -> None:
        held, named = self._held_parameters(), self.run.engine.named_parameters().items()
        if idle := [name for name, p in named if id(p) not in held and gets_gradient(p)]:
            more = f" and {len(idle) - 3} more" if len(idle) > 3 else ""
            text = f"trainable, but in no optimizer: {', '.join(idle[:3])}{more}."
            self.run.agreement.tell("untrained", text)

    def _start_late(self, optimizer: ManagedOptimizer) -> None:
        """Its schedules span what is left of the run."""
        progress = self.run.progress
        start = self.run.first_batches.setdefault(optimizer.name, progress.batches)
        self.start_schedules(optimizer, self.extent, start, self.total_batches)
        if optimizer.setup:
            optimizer.setup.on_epoch(progress.epoch)

    def start_schedules(
        self, optimizer: ManagedOptimizer, extent: Extent, start: int, end: int | None
    ) -> None:
        """They span the batches from `start` to `end`."""

        def steps_until(batch: int) -> int:
            return optimizer.accumulation.windows_in(batch, extent.batches_per_epoch, start)

        def steps_at(unit: str, amount: int) -> int:
            if (batches := self.batches_in(unit, amount, extent)) is None:
                raise Problem(
                    ("optimizers", optimizer.name, "schedule"),
                    "the training data has no length, so an epoch's steps are unknown. Give the "
                    "length in batches or records.",
                )
            return steps_until(start + batches)

        if optimizer.setup:
            with naming_recipe_errors(optimizer.name):
                optimizer.setup.start(end and steps_until(end), steps_at)

    def _feed_from(self, loader: Any) -> Any:
        stated_length = loader.stated_length if isinstance(loader, DataLoader) else None
        self.training_feed = self.feed(loader, "training")
        self._check_batch_size(loader)
        self._check_length(stated_length)
        return loader

    def _close_feeds(self) -> None:
        for feed in self._feeds.values():
            feed.close()

    def _enter_training_mode(self) -> None:
        """Pretrained models come in eval mode. A teacher, which is not trained, stays as it is."""
        held = self._held_parameters()
        for model in self.context.models:
            is_trained = any(p.requires_grad and id(p) in held for p in model.parameters())
            if is_trained and not model.training:
                model.train()

    def _check_batch_size(self, loader: Any) -> None:
        asked, size = (
            self.run.config.hyperparameters.get("global_batch_size"),
            self.run.collectives.size,
        )
        found = self.training_feed.batch_size
        if asked and found and found != asked and not self.is_script:
            self.run.notify(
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

    def _check_length(self, stated: int | None) -> None:
        found = self.training_feed.batches_per_epoch
        if stated not in (None, found):
            text = (
                f"`len` of the training loader was {stated} on rank {self.run.collectives.rank}, "
                f"but an epoch has {found} batches. Size a schedule with "
                "`context.count_steps(loader)`."
            )
            self.run.agreement.tell("length", text)
        if (foreseen := self.run.foreseen_lengths) and found not in foreseen:
            text = (
                f"`count_steps` reckoned with {min(foreseen)} batches in an epoch, but the "
                f"training loader has {found}. Give it that loader, with the per-slot batch size; "
                "and say `sharded=True` if the data splits itself by rank."
            )
            self.run.agreement.tell("length", text)

    def _held_parameters(self) -> set[int]:
        return {id(p) for each in self.run.engine.optimizers for p in each.live_parameters()}


class _StepHook(EngineObserver):
    """Calls `on_optimizer_step_end`."""

    def __init__(self, engine: Engine, callbacks: Callbacks) -> None:
        self._engine, self._callbacks = engine, callbacks

    def on_step(self, optimizer: ManagedOptimizer) -> None:
        wrapped = self._engine.wrapped_optimizers[self._engine.optimizers.index(optimizer)]
        self._callbacks.call("on_optimizer_step_end", wrapped)


@contextmanager
def open_session(job: Job, collectives: Collectives, observer: Observer) -> Iterator[Session]:
    with enter_project(job.project), settled_threads(run := RunState(job, collectives, observer)):
        context = TrialContext(run)
        session = Session(run, context, make_trial(job, context))
        with session.cleanup:
            yield session


def make_trial(job: Job, context: TrialContext) -> Any:
    if job.trial:
        return job.trial(context)
    if job.is_script:
        raise UsageError(
            "entrypoint: a script has no trial that could be built by itself. To validate its "
            "weights, run it with `initial_weights`, and call `context.validate` before its loop. "
            'To record a test result, call `context.validate(..., on="test")` in it. '
            "To predict, load the file from `harness export` in your own code."
        )
    if not isinstance(job.config.entrypoint, str):
        raise UsageError("entrypoint: name the trial's class, as in `trial:MyTrial`.")
    return import_object(job.config.entrypoint)(context)


def _check(trial: Any, context: TrialContext) -> None:
    name = type(trial).__name__
    if not isinstance(trial, Trial):
        raise UsageError(f"entrypoint: {name} is not a subclass of `harness.Trial`.")
    if any(type(p).__name__ == "DTensor" for model in context.models for p in model.parameters()):
        raise UsageError(SHARDED_MODEL)
    if not context.optimizers:
        raise HarnessError(
            f"{name} has no optimizer. Call `context.build_optimizer` or `context.wrap_optimizer` "
            "in its constructor."
        )
    by_batch = overrides(trial, Trial, "evaluate_batch")
    if by_batch == overrides(trial, Trial, "evaluate_full_dataset"):
        raise HarnessError(f"{name} must define one of `evaluate_batch`, `evaluate_full_dataset`.")
