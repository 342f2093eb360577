"""One pass over the validation data, which leaves no trace on the training."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch

from harness import randomness
from harness.errors import HarnessError, add_note
from harness.training.array_metrics import tell_of_pictures
from harness.training.buffers import OwnBuffers
from harness.training.callbacks import overrides
from harness.training.data.batches import Share
from harness.training.data.feed import Feed, unmarked
from harness.training.data.loader import DataLoader, to_torch
from harness.training.data_sets import Loaders, mean_over_sets, qualified
from harness.training.metrics import ValidationMetrics, check_reduced_names, held, plain
from harness.training.session import Session
from harness.training.share_calls import ShareCalls
from harness.training.trial import Trial
from harness.training.weights import evaluation_weights

_JUDGED_BY_MEAN = (
    "searcher.metric is {metric!r}, which names no validation set, so the run is judged by its "
    "mean over the sets. To judge it by one, set `searcher.metric: {example}`."
)
_NO_METRICS = (
    "the data set {name!r} gave no metrics. Is it empty, smaller than a batch with `drop_last`, or "
    "a generator that can be read only once?"
)


class _TakesAllSets(Exception):
    """`evaluate_full_dataset` expects the whole dict of loaders, which earlier releases passed."""


@dataclass
class _DataSet:
    """One loader, and what is kept from one pass over it to the next."""

    name: str | None
    loader: Any
    calls: ShareCalls
    feed: Feed | None = None


class Validation:
    """Evaluates a session's trial, as often as it is run: by default, on its validation data."""

    def __init__(self, session: Session, loaders: Loaders | None = None) -> None:
        self._session, self._run = session, session.run
        self.buffers = OwnBuffers([])
        self.kind = "validation"
        """What the names of images and texts begin with."""
        self.change_data(loaders or session.validation_loaders)

    def change_data(self, loaders: Loaders) -> None:
        self._sets = [
            _DataSet(name, each, ShareCalls(self._session)) for name, each in loaders.items()
        ]
        # Data that cannot be cut is refused now, and not after hours of training.
        if self._is_by_batch and (self._run.cuttings or None not in loaders):
            for each in self._sets:
                with self._on(each):
                    self._feed_of(each)

    def run(self, switch_weights: bool = True) -> dict[str, Any]:
        """The metrics that the run is judged by."""
        metrics, metric = self.measure(switch_weights), self._run.config.searcher.metric
        names = [each.name for each in self._sets]
        if metric not in metrics and (mean := mean_over_sets(metrics, names, metric)) is not None:
            example = next(q for name in names if (q := qualified(name, metric)) in metrics)
            text = _JUDGED_BY_MEAN.format(metric=metric, example=example)
            self._run.agreement.tell("judged by mean", text)
            metrics[metric] = mean
        return metrics

    def measure(self, switch_weights: bool = True) -> dict[str, Any]:
        """The metrics of each set in turn."""
        with self.evaluating(switch_weights):
            with suppress(_TakesAllSets):
                return self._each_set()
            self._run.reducers.reset()
            self.change_data({None: {each.name: unmarked(each.loader) for each in self._sets}})
            return self._each_set()

    def _each_set(self) -> dict[str, Any]:
        run = self._run
        metrics: dict[str, Any] = {}
        from_batches: list[ValidationMetrics] = []
        for each in self._sets:
            with self._on(each):
                if self._is_by_batch:
                    from_batches.append(self._by_batch(each))
                    found = from_batches[-1].reduce(run.agreement.tell)
                else:
                    found = self._all_at_once(each)
                found |= run.reducers.reduce(for_training=False)
                run.reducers.reset()
            if each.name and not found:
                run.agreement.tell(("no metrics", each.name), _NO_METRICS.format(name=each.name))
            metrics |= {qualified(each.name, name): plain(v) for name, v in found.items()}
        check_reduced_names(from_batches)
        return metrics

    @contextmanager
    def evaluating(self, switch_weights: bool = True) -> Iterator[None]:
        """Around a pass over the data, with the models in evaluation mode. `end` follows."""
        session, run, reducers = self._session, self._run, self._run.reducers
        run.collectives.heartbeat.mark(run.progress.batches, "validation")
        run.engine.check(run.progress.batches)
        self.buffers = OwnBuffers(session.context.models)
        run.engine.equalize_buffers()  # All evaluate rank 0's model, which checkpoints hold.
        with self._in_evaluation_mode(switch_weights), run.media.under(self.kind):
            reducers.reset()
            self._call("on_validation_start")
            yield
            reducers.reset()

    def end(self, metrics: dict[str, Any]) -> None:
        """Go back to training. Until then, callbacks may read what was added up in buffers."""
        with self._run.media.under(self.kind):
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

    @property
    def _is_by_batch(self) -> bool:
        return overrides(self._session.trial, Trial, "evaluate_batch")

    @contextmanager
    def _on(self, data_set: _DataSet) -> Iterator[None]:
        """Around the work on one set, which draws the random numbers that it would draw alone."""
        run = self._run
        run.data_set = data_set.name
        prefix = f"{self.kind}/{data_set.name}" if data_set.name else self.kind
        try:
            with randomness.preserved(run.collectives.device), run.media.under(prefix):
                yield
        except Exception as error:
            where = f"This was in the data set {data_set.name!r}."
            if not self._is_by_batch:
                where += " `evaluate_full_dataset` gets the loader of each set in turn."
            if data_set.name and type(error) is HarnessError:  # which is shown without its notes
                error.args = (f"{error}\n{where}",)
            elif data_set.name:
                add_note(error, where)
            raise
        finally:
            run.data_set = None

    def _feed_of(self, data_set: _DataSet) -> Feed:
        if data_set.feed is None:
            data_set.feed = self._session.feed(data_set.loader, "validation", data_set.name)
        return data_set.feed

    def _shares(self, data_set: _DataSet) -> Iterator[Share]:
        """This rank's share of each batch. One without samples has a stand-in."""
        run, shares = self._run, self._feed_of(data_set).epoch(0)
        for share in self._session.held.watching(shares, ("validation", data_set.name)):
            run.collectives.heartbeat.mark(run.progress.batches, "validation")
            yield share
            if run.job.test:
                return

    def _by_batch(self, data_set: _DataSet) -> ValidationMetrics:
        session, run = self._session, self._run
        evaluate: Callable[..., Any] = session.trial.evaluate_batch
        takes_index = len(inspect.signature(evaluate).parameters) > 1
        metrics = ValidationMetrics(run.collectives, session.trial.evaluation_reducer())
        self._call("on_validation_epoch_start")
        for index, share in enumerate(self._shares(data_set)):
            call = (lambda batch, i=index: evaluate(batch, i)) if takes_index else evaluate
            for returned in data_set.calls.on(share, index, call):
                metrics.add(index, returned)
        data_set.calls.end()
        self._call("on_validation_epoch_end", metrics.outputs)
        return metrics

    def _all_at_once(self, data_set: _DataSet) -> dict[str, Any]:
        collectives = self._run.collectives
        own = None if collectives.rank else self._evaluate_alone(data_set)
        if (metrics := collectives.broadcast_object(own)) is None:
            raise _TakesAllSets
        return metrics

    def _evaluate_alone(self, data_set: _DataSet) -> dict[str, Any] | None:
        """None if the trial takes the set's loader for the dict of all of them."""
        session, run = self._session, self._run
        loader = unmarked(data_set.loader)
        loader = to_torch(loader) if isinstance(loader, DataLoader) else loader
        with run.collectives.group.alone(), session.held.loading(("validation", data_set.name)):
            try:
                returned = session.trial.evaluate_full_dataset(loader)
            except (AttributeError, TypeError) as error:
                if data_set.name and _was_used_as_dict(loader, error):
                    return None
                raise
        metrics = held(returned, "evaluate_full_dataset")
        tell_of_pictures(metrics, None, run.agreement.tell)
        return {name: plain(value) for name, value in metrics.items()}


def _was_used_as_dict(loader: Any, error: Exception) -> bool:
    if isinstance(error, AttributeError):
        return error.obj is loader and hasattr(dict, error.name or "")
    kind = type(loader).__name__
    return str(error).startswith((f"{kind!r} object is not subscriptable", f"{kind} indices must"))
