"""The checks that need the project's code, made before any rank starts."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import optimizer_registry
from harness.config import Config, ConfigError, Experiment, Problem
from harness.config.problems import shown
from harness.errors import HarnessError, InvalidHP, UsageError
from harness.job import Job
from harness.launch.tracebacks import user_traceback
from harness.project import (
    ObjectNotFound,
    enter_project,
    forgetting_imports,
    import_object,
)
from harness.runs.paths import existing_or_expanded, expand
from optimizer_registry.errors import KeyPath
from optimizer_registry.importing import OBJECT_NAME

if TYPE_CHECKING:
    from harness.training.offline import Plan


def preflight(experiment: Experiment, *, resuming: bool = False) -> None:
    """Imports the trial and its callbacks, and checks each optimizer under every choice.

    Raises a ConfigError that lists the faults of the file, or a HarnessError with the user's
    traceback if the project's own code fails as it is imported.
    """
    faults: list[str] = []
    with enter_project(experiment.project), forgetting_imports(experiment.project):
        checker = _Checker(needs_weights=not resuming)
        for values in experiment.points_to_check():
            problems = checker.problems(experiment.resolve(values))
            faults += [str(experiment.error(each.path, each.message, values)) for each in problems]
    if faults:
        raise ConfigError.listing(faults)


def check_storage(experiment: Experiment, *, resuming: bool = False) -> None:
    """Whether `checkpoint_storage` names a place at all. Nothing is written there."""
    config = experiment.config
    if not (url := config.checkpoint_storage.url):
        return
    from harness.runs.ownership import storage_root  # fsspec is slow to import.
    from harness.runs.storage import Storage

    try:
        root = storage_root(config, experiment.project) if resuming else None
        Storage(root or expand(url, config.environment.by_name))
    except UsageError as error:
        raise experiment.error(("checkpoint_storage", "url"), str(error)) from None


def require_entrypoint(experiment: Experiment) -> None:
    if experiment.config.entrypoint is None:
        raise experiment.error(("entrypoint",), "required: the trial, as in trial:MyTrial")


def dry_run(
    experiment: Experiment,
    trial: Callable[..., Any] | None = None,
    make_plan: Callable[[Job], Plan] | None = None,
) -> tuple[Config, Plan]:
    """Builds a trial in this process, with the first hyperparameters that it accepts."""
    from harness.training.offline import describe

    if trial is None:
        require_entrypoint(experiment)
    project = experiment.project
    with enter_project(project), forgetting_imports(project), TemporaryDirectory() as scratch:
        for values in experiment.points_to_check():
            config = experiment.resolve(values)
            seed = config.reproducibility.experiment_seed
            job = Job(config, project, Path(scratch), seed, trial=trial)
            try:
                return config, (make_plan or describe)(job)
            except InvalidHP as error:
                rejection = error
            except Problem as error:  # The trial knows no lines.
                raise experiment.error(error.path, error.message, values) from None
            except HarnessError:
                raise
            except (Exception, SystemExit) as error:
                raise _user_failure("building the trial failed", error) from None
    raise HarnessError(f"the trial rejected every set of hyperparameters tried: {rejection}")


class _Checker:
    """Checks what a config names, and each distinct optimizer only once."""

    def __init__(self, needs_weights: bool) -> None:
        self._needs_weights = needs_weights
        self._seen: set[str] = set()

    def problems(self, config: Config) -> Iterator[Problem]:
        """What is wrong with `config`, other than what an earlier one shared with it."""
        # The entrypoint comes first: importing it registers the project's own recipes.
        if no_trial := _check_entrypoint(config.entrypoint):
            yield no_trial
        for name, spec in config.optimizers.items():
            problem = _check_optimizer(name, spec) if self._is_new(name, spec) else None
            if problem and not (no_trial and problem.path[-1] == "recipe"):
                yield problem
        for name, callback in config.callbacks.items():
            path = ("callbacks", name, "callback")
            if ":" in callback.callback and (problem := _check_callable(callback.callback, path)):
                yield problem
        if self._needs_weights and (problem := _check_weights(config)):
            yield problem

    def _is_new(self, name: str, spec: optimizer_registry.OptimizerSpec) -> bool:
        key = repr((name, spec))
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def _check_weights(config: Config) -> Problem | None:
    try:
        weights = existing_or_expanded(config.initial_weights or "", config.environment.by_name)
    except UsageError as error:
        return Problem(("initial_weights",), str(error))
    if weights and "://" not in weights and not os.path.exists(weights):
        return Problem(("initial_weights",), f"{Path(weights).absolute()} does not exist")
    return None


def _check_entrypoint(entrypoint: str | list[str] | None) -> Problem | None:
    if not isinstance(entrypoint, str) or " " in entrypoint:
        return None  # A command, or a trial that is given in Python.
    if not OBJECT_NAME.fullmatch(entrypoint) and os.path.isfile(entrypoint):
        if entrypoint.endswith(".py") and not entrypoint.startswith("./"):
            example = f"{entrypoint.removesuffix('.py').replace('/', '.')}:MyTrial"
            return Problem(("entrypoint",), f"name the trial's class too, as in {example}")
        return None
    if problem := _check_callable(entrypoint, ("entrypoint",)):
        return problem
    found = import_object(entrypoint)
    call = partial(found.__init__, "self") if inspect.isclass(found) else found
    try:
        with suppress(ValueError):  # Not everything that can be called has a signature.
            inspect.signature(call).bind_partial("context")
    except TypeError:
        message = "takes no context; name a subclass of `harness.Trial` whose constructor does"
        return Problem(("entrypoint",), f"{shown(entrypoint)} {message}")
    return None


def _check_callable(reference: str, path: KeyPath) -> Problem | None:
    try:
        found = import_object(reference)
    except ObjectNotFound as error:
        return Problem(path, str(error))
    except (Exception, SystemExit) as error:
        raise _user_failure(f"importing {reference} failed", error) from None
    if not callable(found):
        return Problem(path, f"{shown(reference)} is a {type(found).__name__}, not a class")
    return None


def _check_optimizer(name: str, spec: optimizer_registry.OptimizerSpec) -> Problem | None:
    try:
        optimizer_registry.check(spec)
    except optimizer_registry.RecipeError as error:
        return Problem(("optimizers", name, *error.path), error.message)
    except (Exception, SystemExit) as error:
        raise _user_failure(f"importing what optimizers.{name} names failed", error) from None
    return None


def _user_failure(what: str, error: BaseException) -> HarnessError:
    return HarnessError(f"{what}:\n{user_traceback(error)}")
