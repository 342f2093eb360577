"""The engine's part of a checkpoint: what all ranks share, and what each has alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from harness.errors import UsageError
from harness.optim.engine import Engine
from harness.optim.gradients import get_grads, set_grad
from harness.optim.replicas import to_host
from harness.optim.stepper import Stepper
from harness.optim.window import Window

State = dict[str, Any]

_PLACE = ("window_start", "window_end", "windows_closed", "length")
_COUNTS = ("steps", "skipped", "grad_norm", "draws")


def capture(engine: Engine) -> tuple[State, State]:
    """The shared state, which is whole on rank 0 only, and this rank's. All ranks call this."""
    sync, scaler = engine.sync, engine.runtime.scaler
    roster = sync.roster
    grads = {i: g.detach() for i, g in enumerate(get_grads(roster.parameters)) if g is not None}
    # A deferring trial carries no gradient into the next batch; but zeros still differ from None.
    zeroed = [i for i, grad in grads.items() if not grad.is_sparse]
    zeroed = [i for i in zeroed if sync.deferring or not grads[i].any()]
    # One that defers because it was told to may well carry a gradient, which is this rank's own.
    is_forced = sync.deferring and engine.runtime.settings.reduce == "once_per_window"
    shared = {
        "names": roster.names,
        "trainable": [parameter.requires_grad for parameter in roster.parameters],
        "grads": {} if sync.deferring else {i: grads[i] for i in sorted(grads.keys() - zeroed)},
        "sync": sync.state_dict(),
        "scaler": scaler and scaler.state_dict(),
        "optimizers": {each.name: _capture_optimizer(engine, each) for each in engine.steppers},
    }
    own = {
        "zeroed": zeroed,
        "grads": grads if is_forced else {},
        "windows": {each.name: each.window.state_dict() for each in engine.steppers},
        "tasks": {each.name: each.tasks.state_dict() for each in engine.steppers if each.tasks},
    }
    return shared, own


def restore(engine: Engine, shared: State, own: Sequence[State], same_ranks: bool) -> None:
    """`own` are the stored ranks' states that this rank takes over: on the same ranks, its own."""
    sync, roster = engine.sync, engine.sync.roster
    if (names := [each.name for each in engine.steppers]) != list(shared["optimizers"]):
        raise UsageError(
            f"the checkpoint has the optimizers {list(shared['optimizers'])}, but the trial has "
            f"{names}. To start from its weights alone, set `initial_weights` in a new run."
        )
    _regain_groups(engine, shared)
    roster.renumber(shared["names"])
    parameters = roster.parameters
    for stepper in engine.steppers:
        stepper.refresh(renumbered=True)
        _restore_optimizer(stepper, shared["optimizers"][stepper.name])
    for parameter, trainable in zip(parameters, shared["trainable"], strict=False):
        parameter.requires_grad = trainable
    _set_grads(parameters, shared["grads"])
    if engine.runtime.scaler and shared["scaler"]:
        engine.runtime.scaler.load_state_dict(shared["scaler"])
    for state in own:
        _absorb(engine, state)
    if same_ranks:
        _set_grads(parameters, own[0]["grads"])
        sync.load_state_dict(shared["sync"])
    else:
        _share_out(engine, own)


def equalize_optimizers(engine: Engine) -> None:
    """Give every rank the state that rank 0's optimizers start with, without stepping them."""
    collectives = engine.sync.collectives
    for stepper in engine.steppers if collectives.size > 1 else ():
        if not stepper.update.is_sharded:
            state = stepper.family.state_dict()
            has_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves(state))
            first = collectives.broadcast_object(to_host(state) if has_tensors else None)
            if first is not None and collectives.rank:
                stepper.family.load_state_dict(first)


def _capture_optimizer(engine: Engine, stepper: Stepper) -> State:
    setup, roster = stepper.setup, engine.sync.roster
    if setup and stepper.update.is_sharded:
        shards = engine.sync.collectives.gather_object(to_host(setup.export_shard()))
        state, groups = shards and setup.merge_shards(shards), []
    else:
        state = stepper.family.state_dict()
        groups = [roster.indices(group["params"]) for group in stepper.family.param_groups]
    return {
        "state": state,
        "groups": groups,
        "setup": setup and setup.state_dict(),
        "closures_trusted": stepper.closures.are_trusted,
        "task_cosine": stepper.tasks and stepper.tasks.cosine,
        **{name: getattr(stepper, name) for name in _PLACE},
        **{name: getattr(stepper.update, name) for name in _COUNTS},
    }


def _restore_optimizer(stepper: Stepper, state: State) -> None:
    if stepper.setup and stepper.update.is_sharded:
        stepper.setup.load_merged(state["state"])
    else:
        stepper.family.load_state_dict(state["state"])
    if stepper.setup and state["setup"] is not None:
        stepper.setup.load_state_dict(state["setup"])
    stepper.closures.are_trusted = state["closures_trusted"]
    if stepper.tasks:
        stepper.tasks.cosine = state["task_cosine"]
    for name in _PLACE:
        setattr(stepper, name, state[name])
    for name in _COUNTS:
        setattr(stepper.update, name, state[name])


def _regain_groups(engine: Engine, shared: State) -> None:
    """Add the groups that the trial added during training. Their settings come with the state."""
    roster = engine.sync.roster
    by_name = dict(zip(roster.names, roster.parameters, strict=True))
    for stepper in engine.steppers:
        if not hasattr(stepper.optimizer, "add_param_group"):
            continue  # Loading its state will say if any are missing.
        groups = shared["optimizers"][stepper.name]["groups"]
        for group in groups[len(stepper.family.param_groups) :]:
            names = [shared["names"][index] for index in group]
            if all(name in by_name for name in names):  # or renumbering will name the missing one
                stepper.optimizer.add_param_group({"params": [by_name[name] for name in names]})


def _absorb(engine: Engine, state: State) -> None:
    parameters = engine.sync.roster.parameters
    _zero(parameters, state["zeroed"])
    for stepper in engine.steppers:
        stepper.window.absorb(state["windows"][stepper.name], parameters)
        if stepper.tasks:
            stepper.tasks.absorb(state["tasks"].get(stepper.name, []), parameters)


def _share_out(engine: Engine, own: Sequence[State]) -> None:
    """On a new number of ranks: rank 0 has taken over all sums, and the others have none."""
    parameters, collectives = engine.sync.roster.parameters, engine.sync.collectives
    _zero(parameters, collectives.broadcast_object([i for state in own for i in state["zeroed"]]))
    for stepper in engine.steppers:
        has_sums = collectives.broadcast_object(stepper.window.weight > 0)
        stepper.window.is_local = has_sums and collectives.size > 1
        if stepper.tasks:
            tasks = collectives.broadcast_object(len(stepper.tasks.state_dict()))
            stepper.tasks.absorb([Window().state_dict()] * tasks, parameters)
    # How the trial treats `.grad` is found out again, which takes a whole window.
    engine.watched_until = max(each.window_end + each.length for each in engine.steppers) - 1


def _set_grads(parameters: Sequence[Tensor], grads: dict[int, Tensor]) -> None:
    for index, grad in grads.items():
        set_grad(parameters[index], grad.to(parameters[index].device))


def _zero(parameters: Sequence[Tensor], indices: Sequence[int]) -> None:
    for index in indices:
        set_grad(parameters[index], torch.zeros_like(parameters[index]))
