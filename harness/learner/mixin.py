"""The methods of a `Learner` that wrapping replaces."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from fastai.callback.progress import CSVLogger
from fastai.learner import CancelEpochException, Learner
from fastcore.xtras import join_path_file
from fastprogress import fastprogress

from harness.errors import HarnessError
from harness.learner.fitting import Fitting, Purpose
from harness.script.loop import ScriptLoop
from harness.training.context import TrialContext
from harness.training.overriding import overriding

T = TypeVar("T")


def wrap(context: TrialContext, script: ScriptLoop, learn: Any) -> Any:
    if not isinstance(learn, Learner):
        raise HarnessError(f"`wrap_learner` takes a fastai Learner, not a {type(learn).__name__}.")
    if not isinstance(learn, LearnerMixin):
        vars(learn)["_fitting"] = fitting = Fitting(context, script, learn)
        learn.__class__ = _with_mixin(learn.__class__)
        fitting.optimizers.take_recipe()
    elif vars(learn)["_fitting"].script is not script:
        raise HarnessError("this Learner belongs to another `harness.init()`. Make a new one.")
    return learn


@cache
def _with_mixin(kind: type) -> type:
    return type(kind.__name__, (LearnerMixin, kind), {"unwrapped_class": kind})


class LearnerMixin(Learner):
    """Goes before the Learner's own class. Outside `fit`, each rank evaluates by itself."""

    unwrapped_class: type
    _fitting: Fitting
    model: Any
    opt: Any

    # Training

    def create_opt(self) -> None:
        self._fitting.optimizers.create(super().create_opt)

    def _with_events(self, f: Callable[[], None], event_type: str, *rest: Any) -> None:
        run = partial(super()._with_events, f, event_type, *rest)
        if event_type != "fit":
            return run()
        with _without_console_bars():
            self._fitting.fit(run)

    def _do_fit(self) -> None:
        with self._fitting.epochs() as epochs:
            for self.epoch in epochs:
                self._with_events(self._do_epoch, "epoch", CancelEpochException)

    def _do_epoch_train(self) -> None:
        with self._fitting.with_purpose(Purpose.TRAINING):
            super()._do_epoch_train()

    def _do_epoch_validate(self, ds_idx: int = 1, dl: Any = None) -> None:
        # `validate` and `get_preds` name their loader, and a logger may call them on one rank.
        run = partial(super()._do_epoch_validate, ds_idx, dl)
        self._fitting.validate(run, is_of_fit=dl is None)

    def all_batches(self) -> None:
        if self._fitting.purpose is Purpose.ALONE:
            return super().all_batches()
        self.n_iter = len(self.dl)
        self._fitting.all_batches()

    def _do_one_batch(self) -> None:
        if not (shared := self._fitting.shared_forward()):
            return super()._do_one_batch()
        model = self.model

        def forward(*args: Any, **options: Any) -> Any:
            self.model = model  # before any callback runs
            return shared(model, *args, **options)

        self.model = forward
        try:
            super()._do_one_batch()
        finally:
            self.model = model

    def _backward(self) -> None:
        self._fitting.backward()

    def _step(self) -> None:
        self._fitting.step()

    def _call_one(self, event_name: str) -> None:
        rank = self._fitting.rank
        for callback in self.cbs if rank else ():
            if isinstance(callback, CSVLogger):
                callback.run = False
        with _seen_as(rank), redirect_stdout(io.StringIO()) if rank else nullcontext():
            super()._call_one(event_name)
        if event_name == "after_loss":
            self._fitting.agree_on_loss()

    # Files

    def save(self, file: Any, **options: Any) -> Any:
        return self._write(super().save, file, **options)

    def save_encoder(self, file: Any) -> None:
        self._write(super().save_encoder, file)

    def export(self, *args: Any, **options: Any) -> None:
        # fastai builds a new optimizer afterwards, which the other ranks would not have.
        with overriding(self, opt=None), overriding(self._fitting.optimizers, may_create=False):
            self._write(super().export, *args, **options)

    def load(self, file: Any, *args: Any, **options: Any) -> Any:
        return self._read(super().load, file, *args, **options)

    def load_encoder(self, file: Any, *args: Any, **options: Any) -> Any:
        return self._read(super().load_encoder, file, *args, **options)

    def _write(self, write: Callable[..., T], *args: Any, **options: Any) -> T:
        """fastai writes on rank 0 only. A resumed script has written the file already."""
        fitting = self._fitting
        rank = 0 if fitting.is_in_lr_find else fitting.rank  # Each has a temporary folder.
        with _seen_as(1 if fitting.script.pending else rank):  # Rank 1 writes nothing.
            return write(*args, **options)

    def _read(self, read: Callable[..., T], file: Any, *args: Any, **options: Any) -> T:
        """Rank 0 reads the file for all: it may have only just written it, or on its own disk."""
        fitting = self._fitting
        is_shared = fitting.run.collectives.size > 1 and not fitting.script.is_over
        if is_shared and isinstance(file, str | Path) and not fitting.is_in_lr_find:
            content: bytes | OSError = b""
            try:
                if fitting.rank == 0:
                    content = join_path_file(file, self.path / self.model_dir, ".pth").read_bytes()
            except OSError as error:
                content = error
            if isinstance(content := fitting.run.collectives.broadcast_object(content), OSError):
                raise content
            file = io.BytesIO(content)
        with _seen_as(fitting.rank):
            return read(file, *args, **options)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy is a plain Learner, which loads where the harness is not installed."""
        state = Learner.__getstate__(self) | {"opt": None}
        del state["_fitting"]
        return object.__new__, (self.unwrapped_class,), state


@contextmanager
def _seen_as(rank: int) -> Iterator[None]:
    """Shows fastai this rank in a world of one, or it would gather what is whole already."""
    before = {name: os.environ.get(name) for name in ("RANK", "WORLD_SIZE")}
    os.environ.update(RANK=str(rank), WORLD_SIZE="1")
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def _without_console_bars() -> Iterator[None]:
    """The run shows its own progress. fastai's table stays."""
    bar = fastprogress.ConsoleProgressBar
    fill, bar.fill = bar.fill, ""  # Even a hidden bar prints this once.
    try:
        with overriding(fastprogress, NO_BAR=True):
            yield
    finally:
        bar.fill = fill
