"""Everything that a run needs to go on as if it had never stopped, as the parts of a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from harness import randomness
from harness.errors import HarnessError, UsageError
from harness.optim import EngineObserver, ManagedOptimizer, fingerprint
from harness.runs.checkpoints import Checkpoint
from harness.runs.files import differences
from harness.runs.store.encoding import Snapshot, encode
from harness.runs.store.transfer import SMALL_BYTES, Collection, Delivery, placeholders_in
from harness.runs.trainable import INITIAL_DIGESTS
from harness.torch_internals import renamed_like
from harness.training import shards
from harness.training.rank_states import RankStates
from harness.training.session import Session
from harness.training.torch_metrics import restore_metrics
from harness.training.weights import (
    encode_models,
    evaluation_weights,
    load_loose_parameters,
    model_states,
    receive_models,
)
from optimizer_registry import RecipeError
from optimizer_registry.families.state import adopting

Parts = dict[str, Any]

_OF_THE_TRIAL = "hyperparameters.", "data.", "optimizers."
_ADVICE = (
    "\nIf a hook changes the models or optimizers during training, make that change again in the "
    "trial's `load_state_dict`."
)
SCRIPT_ADVICE = (
    "\nA resumed script skips the epochs that it has done. If one of those changes the models or "
    "optimizers, make the change between two loops, or `if epoch >= n` and it is not made yet."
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
        try:
            encode(optimizer.family.state_dict(), optimizer.name)
        except HarnessError as error:
            raise HarnessError(
                f"{error} For a library's optimizer, convert it in the `state_dict` of a subclass, "
                "and back in its `load_state_dict`."
            ) from None


def capture(session: Session) -> dict[str, Snapshot] | None:
    """The parts, on rank 0, to be saved at once: the others stay here to send their tensors."""
    run, collectives = session.run, session.run.collectives
    run.engine.check(run.progress.batches)
    run.training_metrics.merge()
    collection = Collection(collectives)
    with evaluation_weights(run.engine, collectives) as differ:
        elsewhere = shards.copy_averages(run.engine, collectives, collection)
        averaged = _weights(session, "evaluation_") if differ and collectives.rank == 0 else {}
        averaged = {name: part.copied(elsewhere) for name, part in averaged.items()}
    _require_storable(session, users := _users_state(session))
    shared, own = run.engine.state_dict()
    shards.merge(run.engine, collectives, collection, own.pop("shards"), shared)
    held = session.held.state_dict()
    own_state = _own_state(session) | users | {"engine": own, "held": held}
    ranks = collection.gather(encode(own_state, f"rank-{collectives.rank}"))
    if ranks is None:
        collection.serve()
        return None
    extra: dict[str, Any] = {}
    session.callbacks.call("on_checkpoint_save_start", extra)
    loop = {
        **run.progress.state_dict(),
        "first_batches": run.first_batches,
        "piece_sizes": {purpose: (c.size, c.is_fixed) for purpose, c in run.cuttings.items()},
        "unreported": run.training_metrics.merged,
        INITIAL_DIGESTS: session.initial_weights.digests,
        **session.held.hyperparameters.state_dict(),
    }
    plain = {"optimizers": shared, "trial": extra, "loop": loop}
    parts = {
        **_weights(session),
        **averaged,
        **{name: encode(part, name) for name, part in plain.items()},
        **{f"rank-{rank}": state for rank, state in enumerate(ranks)},
    }
    collection.serve(parts.values())
    return parts


def restore(session: Session, checkpoint: Checkpoint | None) -> None:
    """All ranks call this. Only rank 0 has the checkpoint, so no file system need be shared."""
    run, collectives, context = session.run, session.run.collectives, session.context
    advice = SCRIPT_ADVICE if session.is_script else _ADVICE

    def part(name: str) -> Delivery:
        return Delivery(collectives, checkpoint.open_part(name) if checkpoint else None)

    location, info = collectives.broadcast_object(
        (checkpoint.location, checkpoint.info) if checkpoint else ("", {})
    )
    changes = differences([info["config"], run.config.model_dump(mode="json")])
    changes = {key: values for key, values in changes.items() if key.startswith(_OF_THE_TRIAL)}
    ranks = RankStates(collectives, [part(f"rank-{rank}") for rank in range(info["ranks"])])
    own, inherited = ranks.receive()

    session.callbacks.call("on_checkpoint_load_start", part("trial").receive())
    loop = part("loop").receive()
    run.first_batches = loop.get("first_batches", {})  # for optimizers that the trial builds again
    session.initial_weights.digests = loop.get(INITIAL_DIGESTS)
    session.trial.load_state_dict(own.pop("trial"))
    receive_models(context.models, models := part("models"), location, advice)
    loose = part("parameters")
    load_loose_parameters(run.engine, loose.receive(hosted=placeholders_in(loose.outline)))
    run.progress.load_state_dict(loop)
    run.training_metrics.merged = loop["unreported"]
    session.held.look()  # for the schedulers that the trial has made again
    optimizers = _receive_optimizers(session, part("optimizers"))
    with (
        _blaming(location, advice),
        session.held.hyperparameters.loading(loop, optimizers, changes),
        # Where the weights were on the host too, nothing shows what was meant to stay there.
        adopting(host_stays=models.was_on_device or loose.was_on_device),
    ):
        engines = [state["engine"] for state in inherited]
        run.engine.load_state_dict(optimizers, engines, ranks.are_same)
    for state in inherited:
        run.reducers.absorb(state["reducers"], is_own=ranks.are_same)
    restore_metrics(run.reducers.torchmetrics, [each.get("torchmetrics", []) for each in inherited])
    _restore_own(session, own)
    if own.get("held"):
        session.held.load_state_dict(own["held"], ranks.fetch, bool(changes), ranks.are_same)
    for purpose, (size, was_fixed) in (sizes := loop.get("piece_sizes", {})).items():
        if (cutting := run.cuttings.get(purpose)) and not (cutting.is_fixed or was_fixed):
            cutting.size = size
    if sizes or not ranks.are_same:  # Pieces leave all ranks the same generators.
        session.reseed_rank()


def _receive_optimizers(session: Session, delivery: Delivery) -> Parts:
    run = session.run
    for optimizer in run.engine.optimizers:
        optimizer.family.release_state()  # Some have all of it before their first step.
    return delivery.receive(shards.of_others(run.engine, run.collectives.rank, delivery.outline))


@contextmanager
def _blaming(location: str, advice: str) -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        raise UsageError(f"{location}: {error.message}.{advice}") from None


def _weights(session: Session, prefix: str = "") -> dict[str, Snapshot]:
    loose = {name: each.data for name, each in session.run.engine.loose_parameters().items()}
    return {
        f"{prefix}models": encode_models(session.context.models, f"{prefix}models"),
        f"{prefix}parameters": encode(loose, f"{prefix}parameters"),
    }


def _own_state(session: Session) -> Parts:
    return {
        "random": randomness.get_state(session.context.device),
        "stream": session.training_feed.state_dict(),
        "reducers": session.run.reducers.state_dict(),
        "torchmetrics": [each.state_dict() for each in session.run.reducers.torchmetrics],
        "modes": [[m.training for m in model.modules()] for model in session.context.models],
        "buffers": _own_buffers(session),
    }


def _own_buffers(session: Session) -> list[dict[str, Tensor]]:
    """Rank 0's are with the models. The others' have seen other samples, or are left out."""
    models, collectives = session.context.models, session.run.collectives
    if collectives.size == 1:
        return []
    buffers = [
        {name: state[name] for name, _ in model.named_buffers() if name in state}
        for model, state in zip(models, model_states(models), strict=True)
    ]
    large = {
        (number, name): (each.shape, each.dtype, fingerprint(each))
        for number, own in enumerate(buffers)
        for name, each in own.items()
        if each.layout is torch.strided and each.nbytes > SMALL_BYTES
    }
    for (number, name), _ in large.items() & collectives.broadcast_object(large).items():
        del buffers[number][name]
    return buffers if collectives.rank else []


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
