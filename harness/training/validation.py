"""One pass over the validation data, which leaves no trace on the training."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch

from harness import randomness
from harness.training.callbacks import overrides
from harness.training.data.feed import AsGiven, Feed
from harness.training.data.loader import DataLoader, to_torch
from harness.training.metrics import held, plain, reduce_validation
from harness.training.session import Session
from harness.training.trial import Trial


class Validation:
    """Evaluates a session's trial, as often as it is run."""

    def __init__(self, session: Session) -> None:
        self._session, self._run = session, session.run
        self._uses_collectives: bool | None = None

    @cached_property
    def _feed(self) -> Feed:
        return self._session.feed(self._session.validation_loader, "validation")

    def run(self, switch_weights: bool = True) -> dict[str, Any]:
        session, run, reducers = self._session, self._run, self._run.reducers
        run.collectives.heartbeat.mark(run.progress.batches, "validation")
        run.engine.check(run.progress.batches)
        run.engine.equalize_buffers()
        with self._evaluating(switch_weights):
            reducers.reset()
            session.callbacks.call("on_validation_start")
            by_batch = overrides(session.trial, Trial, "evaluate_batch")
            metrics = self._by_batch() if by_batch else self._all_at_once()
            metrics |= reducers.reduce(for_training=False)
            reducers.reset()
        return {name: plain(value) for name, value in metrics.items()}

    @contextmanager
    def _evaluating(self, switch_weights: bool) -> Iterator[None]:
        context = self._session.context
        # Each module's own mode, so that a BatchNorm that the trial froze stays frozen.
        modes = [(m, m.training) for model in context.models for m in model.modules()]
        roots = [(model, model.training) for model in context.models]
        for model in context.models:
            model.eval()
        try:
            with (
                self._run.engine.evaluation_weights() if switch_weights else nullcontext(),
                randomness.preserved(context.device),
                torch.no_grad(),
                self._run.engine.autocast(),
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
        outputs = []
        session.callbacks.call("on_validation_epoch_start")
        for index, share in enumerate(self._feed.epoch(0)):
            run.collectives.heartbeat.mark(run.progress.batches, "validation")
            if share.samples or self._might_be_awaited():
                calls = run.trial_collectives
                batch = session.to_device(share.data)
                with run.idle_unless(share.samples):
                    returned = evaluate(batch, index) if takes_index else evaluate(batch)
                self._uses_collectives = self._uses_collectives or run.trial_collectives > calls
                if share.samples:
                    outputs.append((held(returned, "evaluate_batch"), share.samples))
            if run.job.test:
                break
        session.callbacks.call("on_validation_epoch_end", [metrics for metrics, _ in outputs])
        return reduce_validation(run.collectives, outputs, session.trial.evaluation_reducer())

    def _might_be_awaited(self) -> bool:
        """A rank with no sample sits a batch out, unless `evaluate_batch` talks to other ranks."""
        if self._uses_collectives is None:
            return self._run.trial_collectives > 0
        return self._uses_collectives

    def _all_at_once(self) -> dict[str, Any]:
        session, run = self._session, self._run
        metrics: dict[str, Any] = {}
        if run.collectives.rank == 0:
            loader = session.validation_loader
            loader = loader.loader if isinstance(loader, AsGiven) else loader
            loader = to_torch(loader) if isinstance(loader, DataLoader) else loader
            metrics = held(session.trial.evaluate_full_dataset(loader), "evaluate_full_dataset")
        return run.collectives.broadcast_object({k: plain(v) for k, v in metrics.items()})
