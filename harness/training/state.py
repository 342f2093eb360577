"""Everything that a run needs to go on as if it had never stopped, as the parts of a checkpoint."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from harness import randomness
from harness.errors import HarnessError, UsageError
from harness.optim import EngineObserver, ManagedOptimizer, to_host
from harness.runs.checkpoints import Checkpoint
from harness.runs.files import differences
from harness.runs.store.encoding import encode
from harness.torch_internals import renamed_like, tree_map_only
from harness.training.held.summary import can_store
from harness.training.session import Session
from harness.training.weights import (
    load_loose_parameters,
    load_models,
    model_states,
)
from optimizer_registry import RecipeError

Parts = dict[str, Any]

_OF_THE_TRIAL = "hyperparameters.", "data.", "optimizers."
_ADVICE = (
    "\nIf a hook changes the models or optimizers during training, make that change again in the "
    "trial's `load_state_dict`."
)


def start_training(session: Session) -> None:
    """Call the hook of that name, and find state that cannot be stored before work is at stake."""
    with session.held.starting(session.training_feed):
        session.callbacks.call("on_training_start")
    with randomness.preserved(session.context.device):
        state: Parts = {}
        with suppress(Exception):  # The trial's state may not exist before its first batch.
            state |= _users_state(session)
        if session.run.collectives.rank == 0:
            optimizers = {o.name: o.family.state_dict() for o in session.run.engine.optimizers}
            state |= {"models": model_states(session.context.models), "optimizers": optimizers}
        _require_storable(session, state)
    session.run.engine.add_observer(_FirstStepCheck())


class _FirstStepCheck(EngineObserver):
    """Refuses an optimizer whose state cannot be stored. Most make theirs at their first step."""

    def __init__(self) -> None:
        self._checked: set[str] = set()

    def on_step(self, optimizer: ManagedOptimizer) -> None:
        if optimizer.name in self._checked:
            return
        self._checked.add(optimizer.name)
        state = optimizer.family.state_dict()
        # Encoding would copy every tensor.
        state = tree_map_only(Tensor, lambda each: None if can_store(each) else each, state)
        try:
            encode(state, optimizer.name)
        except HarnessError as error:
            raise HarnessError(
                f"{error} For a library's optimizer, convert it in the `state_dict` of a subclass, "
                "and back in its `load_state_dict`."
            ) from None


def capture(session: Session) -> Parts | None:
    """The parts, on rank 0. All ranks call this."""
    run, collectives = session.run, session.run.collectives
    run.engine.check(run.progress.batches)
    run.training_metrics.merge()
    with run.engine.evaluation_weights() as differ:
        is_needed = differ and collectives.rank == 0
        for_evaluation = copy.deepcopy(_weights(session, "evaluation_")) if is_needed else {}
    _require_storable(session, users := _users_state(session))
    shared, own = run.engine.state_dict()
    held = session.held.state_dict()
    own_state = _own_state(session) | users | {"engine": own, "held": held}
    ranks = collectives.gather_object(to_host(own_state))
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
            **session.held.hyperparameters.state_dict(),
        },
        **{f"rank-{rank}": state for rank, state in enumerate(ranks)},
    }


def restore(session: Session, checkpoint: Checkpoint | None) -> None:
    """All ranks call this. Only rank 0 has the checkpoint, so no file system need be shared."""
    run, collectives, context = session.run, session.run.collectives, session.context

    def load(part: str) -> Any:
        return collectives.broadcast_object(checkpoint.load(part) if checkpoint else None)

    location, info = collectives.broadcast_object(
        (checkpoint.location, checkpoint.info) if checkpoint else ("", {})
    )
    stored_ranks = info["ranks"]
    changes = differences([info["config"], run.config.model_dump(mode="json")])
    changes = {key: values for key, values in changes.items() if key.startswith(_OF_THE_TRIAL)}
    same_ranks = stored_ranks == collectives.size
    # On another number of ranks all go on from rank 0's state, and rank 0 takes all the sums.
    own: Parts = {}
    inherited = []
    for rank in range(stored_ranks):
        state = load(f"rank-{rank}")
        if rank == 0:
            held_by_first = state.get("held")
        if rank == (collectives.rank if same_ranks else 0):
            own = state
        if collectives.rank == (rank if same_ranks else 0):
            inherited.append(state)

    session.callbacks.call("on_checkpoint_load_start", load("trial"))
    loop = load("loop")
    run.first_batches = loop.get("first_batches", {})  # for optimizers that the trial builds again
    session.trial.load_state_dict(own["trial"])
    load_models(context.models, load("models"), location, _ADVICE)
    load_loose_parameters(run.engine, load("parameters"))
    run.progress.load_state_dict(loop)
    run.training_metrics.merged = loop["unreported"]
    session.held.look()  # for the schedulers that the trial has made again
    optimizers = load("optimizers")
    with _blaming(location), session.held.hyperparameters.loading(loop, optimizers, changes):
        engines = [state["engine"] for state in inherited]
        run.engine.load_state_dict(optimizers, engines, same_ranks)
    for state in inherited:
        run.reducers.absorb(state["reducers"], is_own=same_ranks)
    _restore_own(session, own)
    if own.get("held") and held_by_first:
        session.held.load_state_dict(own["held"], held_by_first, bool(changes), same_ranks)
    if not same_ranks:
        session.reseed_rank()


@contextmanager
def _blaming(location: str) -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        raise UsageError(f"{location}: {error.message}.{_ADVICE}") from None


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
        "stream": session.training_feed.state_dict(),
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
        model.load_state_dict(renamed_like(buffers, model), strict=False)
    for model, modes in zip(models, own["modes"], strict=True):
        # From the end, since compiling a model puts one more module at the start.
        for module, is_training in zip([*model.modules()][::-1], modes[::-1], strict=False):
            module.training = is_training
    for name, callback in session.callbacks.by_name.items():
        if name in own["callbacks"]:
            callback.load_state_dict(own["callbacks"][name])
    session.training_feed.load_state_dict(own.get("stream"))
    randomness.set_state(own["random"], session.context.device)


def _require_storable(session: Session, state: Parts) -> None:
    """All ranks fail alike, and before any has tried to send what cannot be pickled."""
    problem = None
    try:
        for name, value in state.items():
            encode(value, name)
    except HarnessError as error:
        problem = str(error)
    problems = session.run.collectives.allgather_object(problem)
    for rank, found in enumerate(problems):
        if found:
            raise HarnessError(found if all(problems) else f"On rank {rank}: {found}")


def _users_state(session: Session) -> Parts:
    return {
        "trial": session.trial.state_dict(),
        "callbacks": {name: each.state_dict() for name, each in session.callbacks.by_name.items()},
    }
