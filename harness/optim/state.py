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

State = dict[str, Any]

_PLACE = ("window_start", "window_end", "windows_closed", "length")
_COUNTS = ("steps", "skipped", "grad_norm")


def capture(engine: Engine) -> tuple[State, State]:
    """The shared state, which is whole on rank 0 only, and this rank's. All ranks call this."""
    sync, scaler = engine.sync, engine.runtime.scaler
    roster = sync.roster
    grads = {i: g.detach() for i, g in enumerate(get_grads(roster.parameters)) if g is not None}
    # A deferring trial carries no gradient into the next batch; but zeros still differ from None.
    zeroed = [i for i, grad in grads.items() if not grad.is_sparse]
    zeroed = [i for i in zeroed if sync.deferring or not grads[i].any()]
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
    for index, grad in shared["grads"].items():
        set_grad(parameters[index], grad.to(parameters[index].device))
    if engine.runtime.scaler and shared["scaler"]:
        engine.runtime.scaler.load_state_dict(shared["scaler"])
    for state in own:
        _absorb(engine, state)
    if same_ranks:
        sync.load_state_dict(shared["sync"])
        return
    zeroed = sync.collectives.broadcast_object([i for state in own for i in state["zeroed"]])
    _zero(parameters, zeroed)
    for stepper in engine.steppers:
        has_sums = sync.collectives.broadcast_object(stepper.window.weight > 0)
        stepper.window.is_local = has_sums and sync.collectives.size > 1


def equalize_optimizers(engine: Engine) -> None:
    """Give every rank the state that rank 0's optimizers start with, without stepping them."""
    collectives = engine.sync.collectives
    for stepper in engine.steppers if collectives.size > 1 else ():
        if not stepper.update.is_sharded:
            state = stepper.family.state_dict()
            has_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves(state))
            state = collectives.broadcast_object(to_host(state) if has_tensors else None)
            if state is not None and collectives.rank:
                stepper.family.load_state_dict(state)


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
    for name in _PLACE:
        setattr(stepper, name, state[name])
    for name in _COUNTS:
        setattr(stepper.update, name, state[name])


def _regain_groups(engine: Engine, shared: State) -> None:
    """Add the groups that the trial added during training. Their settings come with the state."""
    roster = engine.sync.roster
    by_name = dict(zip(roster.names, roster.parameters, strict=True))
    for stepper in engine.steppers:
        for group in shared["optimizers"][stepper.name]["groups"][
            len(stepper.family.param_groups) :
        ]:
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


def _zero(parameters: Sequence[Tensor], indices: Sequence[int]) -> None:
    for index in indices:
        set_grad(parameters[index], torch.zeros_like(parameters[index]))
