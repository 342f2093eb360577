"""A script that `python` runs: it trains in this process, into a new folder under `runs/`.

`core.init` builds on `harness.script.standalone`. `pytorch.init` cannot, because that records a run
as soon as it is entered, and the length and periods of this one are known only at `fit`.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from harness import randomness
from harness.config import Config, load
from harness.config.references import escaped
from harness.determined import cluster
from harness.determined.cluster import Host
from harness.determined.training import Training
from harness.determined.translation import Translation
from harness.determined.units import Fit
from harness.devices import has_gpu
from harness.errors import UsageError
from harness.experiment import recap
from harness.experiment.display import Display
from harness.experiment.resume import new_folder
from harness.formatting import nearby
from harness.job import Interrupted, Job, Outcome
from harness.launch.placement import Placement
from harness.launch.this_process import as_rank, heeding_signals
from harness.launch.trial import recording
from harness.runs import RunFolder
from harness.runs.lock import lock_folder
from harness.script.standalone import standalone_run
from harness.training.run_state import RunState


@contextmanager
def standalone_trainer(
    hparams: dict[str, Any] | None,
    exp_conf: dict[str, Any] | None,
    distributed: Any,
) -> Iterator[Host]:
    """For `pytorch.init`. The run begins at `fit`, and leaves no folder without one."""
    with ExitStack() as stack:
        collectives = stack.enter_context(as_rank(_placement(exp_conf, distributed)))
        if distributed and distributed.size > collectives.size:
            raise UsageError("distributed=: start the script with torchrun or `horovodrun --gloo`.")
        config = local_config(hparams, exp_conf, collectives.size)
        folder = collectives.broadcast_object(
            Path() if collectives.rank else new_folder(config.name)
        )
        # Seeding is the script's business. If it has seeded torch, the order of samples repeats.
        seed = collectives.broadcast_object(torch.initial_seed() % 2**32)
        if collectives.rank == 0:
            stack.callback(_remove_if_empty, folder)
        display = Display(config.searcher.metric, quiet=bool(collectives.rank), bars=False)
        job = Job(config, Path.cwd(), folder, seed)
        translation = Translation(length_from="script", is_managed=False)
        with randomness.preserved(collectives.device):
            training = Training(
                translation, RunState(job, collectives, partial(display.observe, 1))
            )
        stack.enter_context(closing(training.context))
        training.context.state.exp_conf = exp_conf
        cluster.host = Host(training.context, partial(_fit, training, display), training.master)
        stack.callback(setattr, cluster, "host", None)
        yield cluster.host


@contextmanager
def standalone_core() -> Iterator[Host]:
    """For `core.init`. The run begins at once."""
    fields = local_config(None, None).model_dump(include={"name", "checkpoint_storage"})
    experiment = load(escaped(fields | {"entrypoint": ["python3", *sys.argv]}))
    with ExitStack() as stack:
        with randomness.preserved():
            placement = _placement(None, None)
            script = stack.enter_context(standalone_run(experiment, placement=placement))
        training = Training(Translation(is_managed=False, has_own_loop=True), script.run)
        master = stack.enter_context(closing(training.master))
        cluster.host = Host(training.context, training.fit, master)
        stack.callback(setattr, cluster, "host", None)
        leaving = None
        try:
            yield cluster.host
        except SystemExit as exit:
            if (leaving := exit).code:
                raise
        script.outcome = training.outcome or master.end()
        if script.outcome.state == "interrupted":
            raise Interrupted
        if leaving:
            raise leaving


def local_config(
    hparams: dict[str, Any] | None, exp_conf: dict[str, Any] | None, ranks: int = 1
) -> Config:
    """As much of a config as there is without an experiment file. `fit` gives the length."""
    given = exp_conf or {}
    searcher, script = given.get("searcher") or {}, Path(sys.argv[0])
    judging = {key: searcher.get(key) for key in ("metric", "smaller_is_better")}
    fields = {
        "name": given.get("name") or script.stem.strip("-") or None,
        "entrypoint": ["python3", *sys.argv] if script.is_file() else None,
        "hyperparameters": hparams,
        "data": given.get("data"),
        "searcher": judging | {"max_length": {"batches": 1}},
        "resources": {"slots_per_trial": ranks},
        "checkpoint_policy": "all",
        "checkpoint_storage": {"save_trial_latest": sys.maxsize},
    }
    return Config.model_validate(json.loads(json.dumps(fields, default=repr, skipkeys=True)))


def _fit(training: Training, display: Display, trial: Any, fit: Fit) -> None:
    run = training.run_state
    if fit.latest_checkpoint:
        training.start_from(fit.latest_checkpoint, "resume")
    # With no metric to judge by, Determined takes every validation for the best.
    is_best = fit.checkpoint_policy == "best"
    training.configure(replace(fit, checkpoint_policy=None) if is_best else fit)
    with ExitStack() as stack:
        stop = stack.enter_context(heeding_signals(run.collectives))
        stop.listeners.append(display.announce_stop)
        if run.collectives.rank == 0:
            stack.enter_context(_recording(training, display))
        outcome = training.run(trial, fit, needs_metric=False)
    if outcome.state == "interrupted":
        display.say(f"To resume, pass latest_checkpoint={outcome.checkpoint!r} to `fit`.")
        raise Interrupted


@contextmanager
def _recording(training: Training, display: Display) -> Iterator[None]:
    run = training.run_state
    job, ranks = run.job, run.collectives
    with lock_folder(job.folder):
        run.amend_job(start=RunFolder(job.folder).create(run.config, job.project, job.seed))
        folder = RunFolder(job.folder, run.job.start)
        folder.update(backend=ranks.name, ranks=ranks.size, device=ranks.device.type)
        display.say(f"Starting {run.config.name} in {nearby(folder.path)}", "bold")
        with recording(folder) as finish:
            yield
            assert isinstance(training.outcome, Outcome)
            finish(training.outcome)
    recap.report_and_show(display, run.config, folder.path, training.outcome)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _placement(exp_conf: dict[str, Any] | None, distributed: Any) -> Placement:
    # A script may take any time between its collectives, unless it sets a limit.
    timeout = ((exp_conf or {}).get("distributed") or {}).get("timeout")
    device = "cuda" if has_gpu() else "cpu"
    # Never Horovod: a script that has started it owns it.
    placement = Placement(backend="torch", device=device, timeout=timeout and float(timeout))
    if dist.is_initialized() and dist.get_world_size() > 1:  # The script has dealt out the GPUs.
        own = (
            distributed.local_rank if distributed else os.environ.get("LOCAL_RANK", dist.get_rank())
        )
        return replace(placement, gpus=(int(own),), share_gpus=True)
    return placement
