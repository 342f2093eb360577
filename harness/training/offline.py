"""Uses of a trial that train nothing: describing it, evaluating a checkpoint, loading it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import randomness
from harness.collectives import Collectives, SingleProcess
from harness.config import Config
from harness.errors import HarnessError, UsageError
from harness.job import Event, Job, Notice, Observer
from harness.project import enter_project, forgetting_imports
from harness.runs.checkpoints import Checkpoint, open_checkpoint
from harness.runs.store.transfer import Delivery
from harness.training.callbacks import overrides
from harness.training.context import TrialContext
from harness.training.data_sets import build_loaders
from harness.training.held import HeldState
from harness.training.rank_states import RankStates
from harness.training.run_state import RunState
from harness.training.session import Session, make_trial, open_session
from harness.training.trial import Trial
from harness.training.validation import Validation
from harness.training.weights import load_loose_parameters, receive_models


@dataclass(frozen=True)
class OptimizerPlan:
    """How often one optimizer would step, and its groups."""

    frequency: int | dict[int, int]
    steps: int | None
    groups: list[Any]
    """Empty for an optimizer that the trial built itself."""


@dataclass(frozen=True)
class Plan:
    """What a run would do."""

    global_batch_size: int | None
    batches_per_epoch: int | None
    total_batches: int | None
    optimizers: dict[str, OptimizerPlan]
    notices: list[str]
    epochs: int | None = None
    """What a script's first loop asks for."""
    validation_sets: Sequence[str] = ()
    """Their names, if they have any."""


def describe(job: Job) -> Plan:
    """Build the trial in this process, and say what a run of it would do."""
    events: list[Event] = []
    with open_session(job, SingleProcess(), events.append) as session:
        return plan_of(session, session.total_batches, events)


def plan_of(session: Session, total_batches: int | None, events: list[Event]) -> Plan:
    """`events` are those that the session's run emits."""
    session.tell_of_unbuilt()
    session.tell_of_untrained(lambda parameter: parameter.requires_grad)
    return Plan(
        global_batch_size=session.training_feed.batch_size,
        batches_per_epoch=session.training_feed.batches_per_epoch,
        total_batches=total_batches,
        optimizers={
            optimizer.name: OptimizerPlan(
                frequency=optimizer.accumulation.frequency,
                steps=session.steps_in(optimizer, total_batches),
                groups=list(optimizer.setup.describe()) if optimizer.setup else [],
            )
            for optimizer in session.run.engine.optimizers
        },
        notices=[event.text for event in events if isinstance(event, Notice)],
        validation_sets=list(filter(None, session.validation_loaders)),
    )


@contextmanager
def trained_session(
    job: Job, checkpoint: Checkpoint, collectives: Collectives, observer: Observer
) -> Iterator[Session]:
    """The trial, with the weights that the checkpoint was validated with."""
    with open_session(job, collectives, observer) as session:
        _load_for_evaluation(session.run, session.trial, session.held, checkpoint)
        yield session


def evaluate(
    job: Job, checkpoint: Checkpoint, collectives: Collectives, observer: Observer = lambda _: None
) -> dict[str, Any]:
    with trained_session(job, checkpoint, collectives, observer) as session:
        return Validation(session).run(switch_weights=False)


def test(
    job: Job, checkpoint: Checkpoint, collectives: Collectives, observer: Observer
) -> dict[str, Any]:
    with trained_session(job, checkpoint, collectives, observer) as session:
        if not overrides(session.trial, Trial, "build_test_data_loader"):
            raise UsageError(
                "The trial has no test data. Define `build_test_data_loader` in it, as for "
                "validation. The run need not be trained again."
            )
        loaders = build_loaders(session.trial.build_test_data_loader, session.run)
        if not (metrics := Validation(session, loaders).measure(switch_weights=False)):
            raise HarnessError(
                "the test data gave no metrics. Is it empty, or smaller than a batch with "
                "`drop_last`?"
            )
        return metrics


def load_trial(
    path: str | os.PathLike[str],
    *,
    project: str | os.PathLike[str] | None = None,
    trial: Callable[..., Any] | None = None,
    device: str = "cpu",
) -> Any:
    """The trained trial of a checkpoint, or of a run's latest, with its models in eval mode.

    This imports and runs the code that the checkpoint's `entrypoint` names, so load only runs
    that you trust. Give `project` if that code has moved, or `trial` to supply the class yourself.
    """
    checkpoint = open_checkpoint(path)
    info = checkpoint.info
    folder = Path(project or info["project"]).absolute()
    folder = Path.cwd() if trial and not folder.is_dir() else folder
    job = Job(Config.model_validate(info["config"]), folder, Path.cwd(), info["seed"], trial=trial)
    if not (trial or isinstance(job.config.entrypoint, str)):
        raise UsageError(
            f"{path} names no trial class. Give it: `load_trial(path, trial=MyTrial)`."
        )
    if not folder.is_dir():
        raise UsageError(f"The code of {path} is not in {folder}. Give its folder as `project=`.")
    with forgetting_imports(folder), enter_project(folder), randomness.preserved():
        run = RunState(job, SingleProcess(device))
        loaded = make_trial(job, TrialContext(run))
        _load_for_evaluation(run, loaded, HeldState(run, loaded), checkpoint)
    for model in run.engine.models:
        model.eval()
    return loaded


def _load_for_evaluation(
    run: RunState, trial: Any, held: HeldState, checkpoint: Checkpoint
) -> None:
    """Each rank reads the checkpoint itself."""
    run.media.is_training = False
    alone = SingleProcess(run.collectives.device)

    def delivery(part: str) -> Delivery:
        return Delivery(alone, checkpoint.open_part(part))

    prefix = "evaluation_" if "evaluation_models" in checkpoint.parts else ""
    first = RankStates(alone, [delivery("rank-0")])
    own = first.receive_for_evaluation()
    trial.load_state_dict(own.pop("trial"))
    receive_models(run.engine.models, delivery(f"{prefix}models"), checkpoint.location)
    load_loose_parameters(run.engine, checkpoint.load(f"{prefix}parameters"))
    held.load_for_evaluation(own.get("held"), first.fetch)
