"""`harness.init()`: the trial's context, for a script that has a loop of its own."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from numbers import Integral
from typing import Any, Literal, TypeVar, cast

from harness.config import Length
from harness.errors import HarnessError
from harness.project import import_object
from harness.script.host import ScriptHost
from harness.script.loaders import for_this_rank
from harness.script.loop import ScriptLoop
from harness.script.standalone import Settings, attach
from harness.training.callbacks import Callback
from harness.training.context import Model, TrialContext
from harness.training.data.batches import length_of
from harness.training.data.feed import described
from harness.training.data.loader import set_batch_sizes
from harness.training.held.summary import SCALARS
from harness.training.reducers import Reducer

T = TypeVar("T")


@contextmanager
def init(
    source: Settings = None,
    *,
    overrides: Sequence[str] = (),
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
) -> Iterator[ScriptContext]:
    """Make this script a rank of a run. Under `harness run`, that command's settings win.

    Args:
        source: A YAML file, or the mapping that one would hold. It may leave out any key.
        overrides: Each as `key.path=value`, as for `--set`.
        output: The run's folder. By default, a new one under `runs/`.
        resume: Continue what `output` holds, if it holds anything.
    """
    with attach(source, overrides=overrides, output=output, resume=resume) as host:
        context = ScriptContext(host)
        with context._script.running():  # noqa: SLF001
            yield context


class ScriptContext(TrialContext):
    """A trial's context, and the calls that mark out the epochs and batches of a loop."""

    def __init__(self, host: ScriptHost) -> None:
        super().__init__(host.run)
        set_batch_sizes({})  # No loader is one rank's until the script has asked for its share.
        self._script = ScriptLoop(host, self)

    def epochs(self, count: int | None = None) -> Iterable[int]:
        """As `range(count)`, less what a resumed run has done. By default, to the run's length."""
        if count is None and self._run.config.searcher.max_length.is_open:
            raise HarnessError(
                "give `context.epochs` a number, or the experiment a searcher.max_length."
            )
        if count is not None and not (isinstance(count, Integral) and count >= 0):
            raise ValueError(f"`context.epochs` takes a number of epochs, not {count!r}")
        return _Epochs(self._script, None if count is None else int(count))

    def batches(self, loader: Iterable[T]) -> Iterable[T]:
        """This rank's share of each batch, on its device. `batch_size` is the global batch's."""
        return _Batches(self._script, loader)

    def log(self, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Training metrics, which are averaged over ranks and batches as a trial's are."""
        self._script.log({**(metrics or {}), **named})

    def validate(
        self,
        loader: Iterable[Any],
        evaluate_batch: Callable[..., Mapping[str, Any]],
        reducer: Reducer | Mapping[str, Reducer] = Reducer.AVG,
        *,
        on: Literal["validation", "test"] = "validation",
    ) -> dict[str, Any]:
        """The metrics over every sample, on all ranks. They are recorded, and judge the run.

        A dict of loaders names several sets. With `on="test"` the metrics are recorded as the
        run's test result, and judge nothing.
        """
        if on not in ("validation", "test"):
            raise ValueError(f"`on` is 'validation' or 'test', not {on!r}")
        return self._script.validate(
            loader, _with_own_defaults(evaluate_batch), reducer, on == "test"
        )

    def track(self, **objects: Any) -> None:
        """Keep these in checkpoints: anything with a `state_dict`, a dict, or a plain object.

        A `harness.Callback` gets its hooks called too.
        """
        script = self._script
        for name, value in objects.items():
            if isinstance(value, SCALARS):
                raise HarnessError(
                    f"`track` cannot put a stored {type(value).__name__} back into `{name}`. Keep "
                    f"it in a dict, and track that: `state = {{'{name}': {value!r}}}`."
                )
            if getattr(script.trial.tracked, name, None) is value:
                continue
            if isinstance(value, Callback):
                if script.has_begun:
                    raise HarnessError(f"track the callback `{name}` before the first loop.")
                script.trial.callbacks[name] = value
                continue
            setattr(script.trial.tracked, name, value)
            if script.has_begun:
                script.loop.session.held.add_tracked(name)

    def wrap_model(self, model: Model) -> Model:
        known = len(self.models)
        super().wrap_model(model)
        if self._script.has_begun and len(self.models) > known:
            self._script.loop.session.held.add_latest_model()
        return model

    def wrap_learner(self, learn: T) -> T:
        """Make a fastai `Learner` train through this context. Returns the same object."""
        # By name, since that package imports fastai, and stands above this one.
        return import_object("harness.learner:wrap")(self, self._script, learn)

    def get_per_slot_batch_size(self) -> int:
        """A loader that is given this as its `batch_size` is known to be one rank's."""
        self._script.per_slot_batch_size = share = super().get_per_slot_batch_size()
        return share

    def count_steps(self, loader: Any, optimizer: Any = None, *, epochs: int | None = None) -> int:
        """The real optimizer steps of so many `epochs`, or else of the experiment's length."""
        length = self._run.config.searcher.max_length if epochs is None else Length(epochs=epochs)
        if length.is_open:
            raise HarnessError("give the length too, as in `count_steps(loader, epochs=10)`.")
        loader = for_this_rank(loader, self._run, self._script.per_slot_batch_size)
        return self._count_steps(loader, optimizer, length)


def _with_own_defaults(evaluate: Callable[..., T]) -> Callable[..., T]:
    """Keeps the batch's index out of an optional second parameter, as in `lambda batch, k=5`."""
    parameters = list(inspect.signature(evaluate).parameters.values())
    if len(parameters) < 2 or (second := parameters[1]).name == "batch_idx":
        return evaluate
    is_optional = second.default is not second.empty or second.kind is second.VAR_KEYWORD
    return (lambda batch: evaluate(batch)) if is_optional else evaluate


class _Epochs:
    """Each `for` gets a loop of its own, which notices `break` even if this is kept."""

    def __init__(self, script: ScriptLoop, count: int | None) -> None:
        self._script, self._count = script, count

    def __iter__(self) -> Iterator[int]:
        return self._script.epochs(self._count)

    def __len__(self) -> int:
        if self._count is None:
            raise TypeError("`context.epochs()` has no length without a number")
        return self._count


class _Batches:
    """Has a length, for progress bars and for `total / len(batches)`."""

    def __init__(self, script: ScriptLoop, loader: Iterable[Any]) -> None:
        self._script, self._loader = script, loader

    @property
    def dataset(self) -> Any:
        """The loader's, for functions that are given this in its place."""
        return cast(Any, self._loader).dataset

    def __iter__(self) -> Iterator[Any]:
        with closing(self._script.shares(self._loader)) as shares:
            for share in shares:
                yield share.data

    def __len__(self) -> int:
        if (length := length_of(described(self._loader))) is None:
            raise TypeError(f"{type(self._loader).__name__} has no length")
        return length
