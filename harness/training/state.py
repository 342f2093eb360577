"""Everything that a run needs to go on as if it had never stopped, as the parts of a checkpoint."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from harness import randomness
from harness.errors import UsageError
from harness.optim import to_host
from harness.runs.checkpoints import Checkpoint
from harness.training.session import Session
from harness.training.weights import (
    load_loose_parameters,
    load_models,
    model_states,
)
from optimizer_registry import RecipeError

Parts = dict[str, Any]


def capture(session: Session) -> Parts | None:
    """The parts, on rank 0. All ranks call this."""
    run, collectives = session.run, session.run.collectives
    run.engine.check(run.progress.batches)
    run.training_metrics.merge()
    with run.engine.evaluation_weights() as differ:
        is_needed = differ and collectives.rank == 0
        for_evaluation = copy.deepcopy(_weights(session, "evaluation_")) if is_needed else {}
    shared, own = run.engine.state_dict()
    ranks = collectives.gather_object(to_host(_own_state(session) | {"engine": own}))
    if ranks is None:
        return None
    extra: dict[str, Any] = {}
    session.callbacks.call("on_checkpoint_save_start", extra)
    return {
        **_weights(session),
        **for_evaluation,
        "optimizers": shared,
        "trial": extra,
        "loop": {
            **run.progress.state_dict(),
            "first_batches": run.first_batches,
            "unreported": run.training_metrics.merged,
            "schedulers": [[each.state_dict(), each.counted] for each in run.schedulers],
            "attributes": {name: each.state_dict() for name, each in _unwrapped(session).items()},
        },
        **{f"rank-{rank}": state for rank, state in enumerate(ranks)},
    }


def restore(session: Session, checkpoint: Checkpoint | None) -> None:
    """All ranks call this. Only rank 0 has the checkpoint, so no file system need be shared."""
    run, collectives, context = session.run, session.run.collectives, session.context

    def load(part: str) -> Any:
        return collectives.broadcast_object(checkpoint.load(part) if checkpoint else None)

    location, stored_ranks = collectives.broadcast_object(
        (checkpoint.location, checkpoint.info["ranks"]) if checkpoint else ("", 0)
    )
    same_ranks = stored_ranks == collectives.size
    # On another number of ranks all go on from rank 0's state, and rank 0 takes all the sums.
    own: Parts = {}
    inherited = []
    for rank in range(stored_ranks):
        state = load(f"rank-{rank}")
        if rank == (collectives.rank if same_ranks else 0):
            own = state
        if collectives.rank == (rank if same_ranks else 0):
            inherited.append(state)

    session.callbacks.call("on_checkpoint_load_start", load("trial"))
    loop = load("loop")
    run.first_batches = loop.get("first_batches", {})  # for optimizers that the trial builds again
    session.trial.load_state_dict(own["trial"])
    load_models(context.models, load("models"), location)
    load_loose_parameters(run.engine, load("parameters"))
    _restore_loop(session, loop)
    with _blaming(location):
        engines = [state["engine"] for state in inherited]
        run.engine.load_state_dict(load("optimizers"), engines, same_ranks)
    for state in inherited:
        run.reducers.absorb(state["reducers"], is_own=same_ranks)
    _restore_own(session, own)
    if not same_ranks:
        session.reseed_rank()


@contextmanager
def _blaming(location: str) -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        raise UsageError(f"{location}: {error.message}.") from None


def _weights(session: Session, prefix: str = "") -> Parts:
    loose = session.run.engine.loose_parameters()
    return {
        f"{prefix}models": model_states(session.context.models),
        f"{prefix}parameters": {name: parameter.data for name, parameter in loose.items()},
    }


def _own_state(session: Session) -> Parts:
    # Rank 0's buffers are with the models. The others' have seen other samples.
    models = session.context.models if session.run.collectives.rank else []
    return {
        "random": randomness.get_state(session.context.device),
        "trial": session.trial.state_dict(),
        "stream": session.training_feed.state_dict(),
        "callbacks": {name: each.state_dict() for name, each in session.callbacks.by_name.items()},
        "reducers": session.run.reducers.state_dict(),
        "modes": [[m.training for m in model.modules()] for model in session.context.models],
        "buffers": [
            {name: state[name] for name, _ in model.named_buffers() if name in state}
            for model, state in zip(models, model_states(models), strict=True)
        ],
    }


def _restore_own(session: Session, own: Parts) -> None:
    models = session.context.models
    for model, buffers in zip(models, own["buffers"], strict=False):
        model.load_state_dict(buffers, strict=False)
    for model, modes in zip(models, own["modes"], strict=True):
        for module, is_training in zip(model.modules(), modes, strict=False):
            module.training = is_training
    for name, callback in session.callbacks.by_name.items():
        if name in own["callbacks"]:
            callback.load_state_dict(own["callbacks"][name])
    session.training_feed.load_state_dict(own.get("stream"))
    randomness.set_state(own["random"], session.context.device)


def _restore_loop(session: Session, loop: Parts) -> None:
    run = session.run
    run.progress.load_state_dict(loop)
    run.training_metrics.merged = loop["unreported"]
    for scheduler, (state, counted) in zip(run.schedulers, loop["schedulers"], strict=False):
        scheduler.load_state_dict(state)
        scheduler.counted = counted
    for name, each in _unwrapped(session).items():
        if loop["attributes"].get(name):
            each.load_state_dict(loop["attributes"][name])


def _unwrapped(session: Session) -> dict[str, Any]:
    """Schedulers and scalers that the trial keeps as attributes, and steps by itself."""
    kinds = torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler
    wrapped = {id(each.scheduler) for each in session.run.schedulers}
    return {
        name: value
        for name, value in vars(session.trial).items()
        if isinstance(value, kinds) and id(value) not in wrapped
    }
