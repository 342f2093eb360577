"""One pass over the validation data, which leaves no trace on the training."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from harness import randomness
from harness.training.buffers import OwnBuffers
from harness.training.callbacks import overrides
from harness.training.data.batches import Share
from harness.training.data.feed import AsGiven, Feed
from harness.training.data.loader import DataLoader, to_torch
from harness.training.metrics import ValidationMetrics, held, plain
from harness.training.micro_batches import MicroBatches
from harness.training.session import Session
from harness.training.trial import Trial
from harness.training.weights import evaluation_weights


class Validation:
    """Evaluates a session's trial, as often as it is run."""

    def __init__(self, session: Session) -> None:
        self._session, self._run = session, session.run
        self._uses_collectives: bool | None = None
        self._micro_batches = MicroBatches.of(session)
        self.buffers = OwnBuffers([])
        self._feed: Feed | None = None
        if self._micro_batches and overrides(session.trial, Trial, "evaluate_batch"):
            # Data that cannot be cut is refused now, and not after hours of training.
            session.feed(session.validation_loader, "validation")

    def change_data(self, loader: Any) -> None:
        self._session.validation_loader, self._feed, self._uses_collectives = loader, None, None

    def run(self, switch_weights: bool = True) -> dict[str, Any]:
        with self.evaluating(switch_weights):
            by_batch = overrides(self._session.trial, Trial, "evaluate_batch")
            metrics = self._by_batch() if by_batch else self._all_at_once()
            metrics |= self._run.reducers.reduce(for_training=False)
        return {name: plain(value) for name, value in metrics.items()}

    def shares(self) -> Iterator[Share]:
        """This rank's share of each batch. One without samples has a stand-in."""
        session, run = self._session, self._run
        self._feed = self._feed or session.feed(session.validation_loader, "validation")
        for share in session.held.watching(self._feed.epoch(0), "validation"):
            run.collectives.heartbeat.mark(run.progress.batches, "validation")
            yield share
            if run.job.test:
                return

    @contextmanager
    def evaluating(self, switch_weights: bool = True) -> Iterator[None]:
        """Around the pass. `end` follows."""
        session, run, reducers = self._session, self._run, self._run.reducers
        run.collectives.heartbeat.mark(run.progress.batches, "validation")
        run.engine.check(run.progress.batches)
        self.buffers = OwnBuffers(session.context.models)
        run.engine.equalize_buffers()  # All evaluate rank 0's model, which checkpoints hold.
        with self._in_evaluation_mode(switch_weights):
            reducers.reset()
            self._call("on_validation_start")
            yield
            reducers.reset()

    def end(self, metrics: dict[str, Any]) -> None:
        """Go back to training. Until then, callbacks may read what was added up in buffers."""
        self._call("on_validation_end", metrics)
        self.buffers.put_back()

    def _call(self, hook: str, *args: Any) -> None:
        if self._session.callbacks.any_defines(hook):
            with self.buffers.on_purpose():
                self._session.callbacks.call(hook, *args)

    @contextmanager
    def _in_evaluation_mode(self, switch_weights: bool) -> Iterator[None]:
        context, run = self._session.context, self._run
        # Each module's own mode, so that a BatchNorm that the trial froze stays frozen.
        modes = [(m, m.training) for model in context.models for m in model.modules()]
        roots = [(model, model.training) for model in context.models]
        for model in context.models:
            model.eval()
        try:
            with (
                evaluation_weights(run.engine, run.collectives)
                if switch_weights
                else nullcontext(),
                randomness.preserved(context.device),
                torch.no_grad(),
                run.engine.autocast(),
            ):
                yield
        finally:
            for model, was_training in roots:
                model.train(was_training)  # which a model may override
            for module, was_training in modes:
                module.training = was_training

    def _by_batch(self) -> dict[str, Any]:
        session, run = self._session, self._run
        evaluate: Callable[..., Any] = session.trial.evaluate_batch
        takes_index = len(inspect.signature(evaluate).parameters) > 1
        metrics = ValidationMetrics(run.collectives, session.trial.evaluation_reducer())
        self._call("on_validation_epoch_start")
        for index, share in enumerate(self.shares()):
            if self._micro_batches:
                call = (lambda batch, i=index: evaluate(batch, i)) if takes_index else evaluate
                for piece in self._micro_batches.evaluate(share, index, call):
                    metrics.add_piece(index, piece)
                continue
            with run.on_share(share.samples, share.total_samples) as means:
                if share.samples or self._might_be_awaited():
                    calls, batch = self._collectives_so_far(), session.to_device(share.data)
                    returned = evaluate(batch, index) if takes_index else evaluate(batch)
                    has_called = self._collectives_so_far() > calls
                    self._uses_collectives = self._uses_collectives or has_called
            if share.samples:
                metrics.add(index, returned, means)
        if self._micro_batches:
            self._micro_batches.end_validation()
        self._call("on_validation_epoch_end", metrics.outputs)
        return metrics.reduce(run.agreement.tell)

    def _might_be_awaited(self) -> bool:
        """A rank with no sample sits a batch out, unless `evaluate_batch` talks to other ranks."""
        if self._uses_collectives is None:
            return self._collectives_so_far() > 0
        return self._uses_collectives

    def _collectives_so_far(self) -> int:
        return self._run.trial_collectives + self._run.libraries.collectives

    def _all_at_once(self) -> dict[str, Any]:
        session, run = self._session, self._run
        metrics: dict[str, Any] = {}
        if run.collectives.rank == 0:
            loader = session.validation_loader
            loader = loader.loader if isinstance(loader, AsGiven) else loader
            loader = to_torch(loader) if isinstance(loader, DataLoader) else loader
            with run.collectives.group.alone(), session.held.loading("validation"):
                returned = session.trial.evaluate_full_dataset(loader)
            metrics = held(returned, "evaluate_full_dataset")
        return run.collectives.broadcast_object({k: plain(v) for k, v in metrics.items()})
