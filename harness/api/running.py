"""`harness.run`: everything that the command of that name does."""

from __future__ import annotations

import os
import tempfile
from bdb import BdbQuit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from harness.api.projects import Folder, Source, open_project
from harness.config import Config, Experiment
from harness.config.amend import amend, as_single
from harness.errors import HarnessError, UsageError
from harness.experiment.debug import check_can_debug, for_debugging, importing_here
from harness.experiment.display import Display
from harness.experiment.preflight import check_storage, preflight, require_entrypoint
from harness.experiment.project import Project
from harness.experiment.result import Aborted, Result
from harness.experiment.resume import check_folder, new_folder
from harness.experiment.runner import Runner
from harness.experiment.single import follow_single, run_single
from harness.formatting import nearby, pairs
from harness.launch.external import external_rank
from harness.launch.ranks import Placement, check_placement
from harness.launch.signals import StopRequest, graceful_stop
from harness.launch.streams import lossy_streams
from harness.launch.torchrun import prepare_for_restarts
from harness.launch.trial import Work, dismiss_external_ranks, train, warm_up
from harness.runs.lock import LOCK_FILE, lock_folder
from harness.runs.paths import existing_or_expanded
from harness.runs.summary import is_run_or_search
from harness.search.slots import check_gpus, check_ranks_fit


def run(
    source: Source,
    *,
    project: Folder = None,
    trial: Callable[..., Any] | None = None,
    overrides: Sequence[str] = (),
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
    test: bool = False,
    profile: bool = False,
    quiet: bool = False,
    debug: bool = False,
) -> Result:
    """Train an experiment's trial, or run its search.

    Args:
        source: A YAML file, or the mapping that one would hold.
        project: The folder of the code. By default the file's, or the working directory.
        trial: Makes the trial from its context, in place of `entrypoint`: usually its class.
        overrides: Each as `key.path=value`, as for `--set`.
        output: The run's folder. By default, a new one under `runs/`.
        resume: Continue what `output` holds, if it holds anything.
        test: Train and validate one batch of one trial. Nothing is kept unless `output` is given.
        profile: Time the parts of a batch, and write a trace.
        quiet: Show no progress and no summary.
        debug: Train one rank of one trial in this process, and raise the trial's own exceptions.

    Raises:
        UsageError: The experiment or the folder cannot be used as given.
        HarnessError: The trial failed, or every trial of the search did.
    """
    opened = open_project(source, overrides, project=project, trial=trial)
    folder = None if output is None else Path(output)
    flags = {"resume": resume, "test": test, "profile": profile, "quiet": quiet, "debug": debug}
    return run_project(opened, trial=trial, output=folder, **flags)


def run_project(project: Project, *, output: Path | None, **options: Any) -> Result:
    """`run`, for a caller that has opened the file."""
    with lossy_streams(), project.entered():
        output = output and Path(existing_or_expanded(output))
        return _run(project.to_train(output), project.work, output=output, **options)


def _run(
    experiment: Experiment,
    work: Work | None,
    *,
    trial: Callable[..., Any] | None = None,
    output: Path | None = None,
    resume: bool = False,
    test: bool = False,
    profile: bool = False,
    quiet: bool = False,
    debug: bool = False,
) -> Result:
    config = experiment.config
    if debug:
        check_can_debug(output)
        config = for_debugging(config)
    is_search = config.searcher.name != "single" and not test
    if trial is None:
        require_entrypoint(experiment)
    if is_search and external_rank() is not None:
        raise experiment.error(
            ("searcher", "name"),
            "a search starts its own trials, so it cannot be a rank of horovodrun, torchrun or "
            "srun; run the command by itself",
        )
    if resume and (test or output is None):
        problem = "cannot be combined with --test" if test else "needs the folder: add --output DIR"
        raise UsageError(f"--resume {problem}.")

    if not test:
        prepare_for_restarts(Placement.from_config(config), output if resume else None)

    rank = external_rank()
    if rank is None and not debug:
        check_ranks_fit(experiment)
    # A rank's output goes to its log as well, where a bar would be noise. It would cover a prompt.
    bars = rank is None and not debug
    display = Display(config.searcher.metric, quiet=quiet or bool(rank), bars=bars)
    runner = Runner(experiment, display, work or train, trial, test, profile, debug)
    if rank:
        return follow_single(runner, _single_config(runner), output)
    with _telling_external_ranks(runner, HarnessError):
        if not debug:
            warm_up(config)
        check_placement(Placement.from_config(config))
        if output is not None and not os.path.exists(output / LOCK_FILE):
            # Locking would leave a file in a folder that may not be ours to use.
            check_folder(output, search=is_search, resume=resume)
        resuming = resume and output is not None and is_run_or_search(output)
        if not test:
            check_storage(experiment, resuming=resuming)
        if not debug:
            preflight(experiment, resuming=resuming and not is_search)
        if is_search:
            check_gpus(config)
    with _telling_external_ranks(runner, UsageError), _folder(config.name, output, test) as folder:
        try:
            with importing_here(experiment, resuming=resuming) if debug else nullcontext():
                keep = output is not None or not test
                return _run_in(folder, runner, is_search, resume, keep=keep)
        except (KeyboardInterrupt, BdbQuit) as error:
            where = error.__traceback__ if debug else None  # `%debug` then shows where it was.
            raise Aborted(folder).with_traceback(where) from None


@contextmanager
def _telling_external_ranks(runner: Runner, refusal: type[HarnessError]) -> Iterator[None]:
    """Under an external launcher, the other ranks wait for rank 0 even if it refuses to start."""
    try:
        yield
    except refusal as error:
        config = runner.experiment.config
        dismiss_external_ranks(runner.job(config, Path()), Placement.from_config(config), error)
        raise


@contextmanager
def _folder(name: str, output: Path | None, temporary: bool) -> Iterator[Path]:
    if output is not None:
        yield Path(os.path.abspath(output))
    elif temporary:
        with tempfile.TemporaryDirectory(prefix="harness-", ignore_cleanup_errors=True) as scratch:
            yield Path(scratch)
    else:
        yield new_folder(name)


def _run_in(folder: Path, runner: Runner, is_search: bool, resume: bool, *, keep: bool) -> Result:
    display = runner.display
    # A debugger needs Ctrl-C for itself.
    signals = nullcontext(StopRequest()) if runner.debug else graceful_stop()
    with lock_folder(folder), signals as stop:
        resuming = check_folder(folder, search=is_search, resume=resume)
        where = f"in {nearby(folder)}" if keep else "one batch of training and one of validation"
        verb = "Testing" if runner.test else "Resuming" if resuming else "Starting"
        display.say(f"{verb} {runner.experiment.config.name}{'' if keep else ':'} {where}", "bold")
        stop.listeners.append(display.announce_stop)
        if not is_search:
            return run_single(runner, _single_config(runner), folder, resuming=resuming, keep=keep)
        from harness.search.search import Search  # Optuna is slow to import.

        return Search(runner, folder, resuming=resuming).run(lambda: stop.requested)


def _single_config(runner: Runner) -> Config:
    experiment = runner.experiment
    config = experiment.config
    if experiment.space:
        from harness.search.sampling import Random, values_at  # Optuna is slow to import.

        point = Random(experiment.space, config.reproducibility.experiment_seed).draw(1)
        values = values_at(point, experiment.space)
        runner.display.say(f"Drew {pairs({'.'.join(path): x for path, x in values.items()})}")
        config = experiment.resolve(values)
    if runner.test:
        config = amend(as_single(config), {"checkpoint_storage.url": None, "max_restarts": 0})
    return for_debugging(config) if runner.debug else config
