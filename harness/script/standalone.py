"""A script that `python`, torchrun, horovodrun or srun has started makes its run itself."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from harness import randomness
from harness.collectives import Collectives
from harness.config import Config, Experiment, load
from harness.config.amend import amend, as_single
from harness.config.fields import is_command
from harness.config.references import escaped
from harness.devices import has_gpu
from harness.errors import HarnessError, UsageError
from harness.experiment import recap
from harness.experiment.display import Display
from harness.experiment.preflight import check_storage
from harness.experiment.resume import check_folder, new_folder, review_changes
from harness.formatting import nearby
from harness.job import Event, Interrupted, Job, Started, Validated
from harness.launch.placement import Placement
from harness.launch.this_process import as_rank, heeding_signals
from harness.launch.torchrun import prepare_for_restarts
from harness.launch.trial import recording
from harness.runs import RunFolder
from harness.runs.lock import LOCK_FILE, lock_folder
from harness.runs.paths import existing_or_expanded
from harness.script import notices
from harness.script.host import ScriptHost, current_host, hosting
from harness.script.project import refuse_micro_batches
from harness.system import temporary_environment
from harness.training.run_state import RunState
from harness.training.threads import settled_threads

Settings = str | os.PathLike[str] | Mapping[str, Any] | None
_FLAGS_AS_ARGUMENTS = {"--resume": "`resume=True`", "--output": "`output=`"}
_our_seed: int | None = None
"""The seed that an earlier run has set in this process, as in a notebook: not the script's own."""


@contextmanager
def attach(
    source: Settings = None,
    *,
    overrides: Sequence[str] = (),
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
) -> Iterator[ScriptHost]:
    """The run of the command that has started this script, or else a run with these settings."""
    if not (host := current_host()):
        with standalone_run(_load(source, overrides), output, resume) as host:
            host.has_called_init = True
            yield host
        return
    if host.has_called_init:
        raise HarnessError(
            "`harness.init()` was called twice, but a run is one trial. Use the first context for "
            "all of the script's loops."
        )
    host.has_called_init = True
    if isinstance(source, Mapping):
        notices.tell_of_unread_settings(host.run, source)
    yield host


@contextmanager
def standalone_run(
    experiment: Experiment,
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
    placement: Placement | None = None,
) -> Iterator[ScriptHost]:
    """Joins the ranks and heeds signals. Rank 0 holds the folder, and writes record and report."""
    if resume and output is None:
        raise UsageError("`resume=True` needs the folder: add `output=`.")
    refuse_micro_batches(experiment)
    config = experiment.config
    resumed = Path(existing_or_expanded(output)) if resume and output is not None else None
    prepare_for_restarts(Placement.from_config(config), resumed)
    with ExitStack() as stack:
        stack.enter_context(temporary_environment(config.environment.by_name))
        collectives = stack.enter_context(as_rank(placement or _placement(config)))
        display = Display(config.searcher.metric, quiet=bool(collectives.rank), bars=False)
        stack.enter_context(heeding_signals(collectives)).listeners.append(display.announce_stop)
        config = _as_started(config, collectives.size, display)
        job = Job(config, experiment.project, Path(), config.reproducibility.experiment_seed)
        claimed: Any = None
        if collectives.rank == 0:
            try:
                claimed = stack.enter_context(_claiming(experiment, job, output, resume, display))
            except UsageError as error:
                claimed = _for_a_script(error)
        if isinstance(claimed := collectives.broadcast_object(claimed), UsageError):
            raise claimed
        folder = RunFolder(claimed.folder, claimed.start)
        observer = partial(_observe, folder, display)
        with _own_seed_kept(collectives):
            host = ScriptHost(RunState(claimed, collectives, observer), is_managed=False)
        if collectives.rank == 0:
            stack.enter_context(_recording(host, folder, display))
        stack.enter_context(settled_threads(host.run))
        yield stack.enter_context(hosting(host))


def _load(source: Settings, overrides: Sequence[str]) -> Experiment:
    names_a_script = []

    def name_this_script(raw: dict[str, Any]) -> dict[str, Any]:
        if is_command(raw.get("entrypoint")):
            names_a_script.append(True)
        else:
            raw["entrypoint"] = escaped(["python", *sys.argv])
        if raw.get("name") is None and (stem := Path(sys.argv[0]).stem.strip("-")):
            raw["name"] = escaped(stem)
        return raw

    experiment = load({} if source is None else source, overrides, adapt=name_this_script)
    if not names_a_script:
        experiment.project = Path.cwd()  # which the command line's paths start from
    return experiment


def _placement(config: Config) -> Placement:
    placement = replace(Placement.from_config(config), hosts=())
    if dist.is_initialized() and dist.get_world_size() > 1:  # The script has dealt out the GPUs.
        own = (int(os.environ.get("LOCAL_RANK", 0)),) if has_gpu() else None
        return replace(placement, backend="torch", gpus=own, share_gpus=True)
    return placement


def _as_started(config: Config, ranks: int, display: Display) -> Config:
    """Without what only `harness run` can give, which the user is told."""
    slots, lacking = config.resources.slots_per_trial, []
    if slots > 1 and not (config.resources.min_slots or slots) <= ranks <= slots:
        lacking.append(f"resources.slots_per_trial (this is {ranks}, not {slots})")
    if config.searcher.name != "single":
        lacking.append("the search (this is one trial, with the first value of each range)")
    if config.max_restarts:
        lacking.append("max_restarts")
    if lacking:
        display.warn(f"Only `harness run` acts on {' and '.join(lacking)}.")
    resources = {"resources.slots_per_trial": ranks if slots or ranks > 1 else 0}
    bounds = dict.fromkeys(["resources.min_slots", "resources.max_slots"])
    return amend(as_single(config), resources | bounds)


@contextmanager
def _claiming(
    experiment: Experiment,
    job: Job,
    output: str | os.PathLike[str] | None,
    resume: bool,
    display: Display,
) -> Iterator[Job]:
    """Hold the run's folder. Yields the job that writes to it."""
    config = job.config
    path = Path(existing_or_expanded(output)).absolute() if output else new_folder(config.name)
    if not os.path.exists(path / LOCK_FILE):  # Locking would leave a file in another's folder.
        check_folder(path, search=False, resume=resume)
    with lock_folder(path):
        folder = RunFolder(path)
        resuming = check_folder(path, search=False, resume=resume)
        check_storage(experiment, resuming=resuming)
        display.say(
            f"{'Resuming' if resuming else 'Starting'} {config.name} in {nearby(path)}", "bold"
        )
        if resuming:
            # The command line may well differ, as by a flag that says to resume.
            review_changes(
                folder, amend(config, {"entrypoint": folder.config().entrypoint}), display
            )
            for remark in folder.claim_checkpoints(config, job.project):
                display.warn(remark)
        yield replace(job, folder=path, start=folder.create(config, job.project, job.seed))


def _for_a_script(error: UsageError) -> UsageError:
    text = str(error)
    for flag, argument in _FLAGS_AS_ARGUMENTS.items():
        text = text.replace(flag, argument)
    return UsageError(text)


@contextmanager
def _own_seed_kept(collectives: Collectives) -> Iterator[None]:
    """A script that has seeded torch draws what it would have drawn without the harness."""
    global _our_seed
    seed = torch.initial_seed()  # 64 random bits, if nobody has seeded
    has_seeded = collectives.broadcast_object(seed < 2**32 and seed != _our_seed)
    with randomness.preserved(collectives.device) if has_seeded else nullcontext():
        yield
    _our_seed = None if has_seeded else torch.initial_seed()
    random.setstate(collectives.broadcast_object(random.getstate()))  # PCGrad shuffles with it.


@contextmanager
def _recording(host: ScriptHost, folder: RunFolder, display: Display) -> Iterator[None]:
    leaving = None
    with recording(folder) as finish:
        try:
            yield
        except SystemExit as exit:
            if exit.code and not isinstance(exit, Interrupted):
                raise
            leaving = exit
        finish(outcome := host.final_outcome())
    recap.report_and_show(display, host.run.config, folder.path, outcome)
    if leaving:
        raise leaving


def _observe(folder: RunFolder, display: Display, event: Event) -> None:
    if isinstance(event, Started):
        folder.update(backend=event.backend, ranks=event.ranks, device=event.device)
    elif isinstance(event, Validated):
        folder.update(**event.results())
    display.observe(1, event)
