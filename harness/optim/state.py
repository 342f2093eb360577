"""The engine's part of a checkpoint: what all ranks share, and what each has alone.

The keys here and in each `state_dict` are the stored format, whatever the code calls things.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from torch import Tensor

from harness.collectives import Collectives
from harness.errors import HarnessError, UsageError
from harness.optim.gradients import get_grads, zeros_for
from harness.optim.precision import LossScaler
from harness.optim.replicas import ParameterIndex
from harness.optim.stepper import Stepper
from harness.optim.sync import GradientSync
from harness.optim.window import GradSum
from harness.runs.store.encoding import encode
from harness.runs.store.transfer import Delivery
from harness.torch_internals import set_grad, uncompiled_name
from optimizer_registry import RecipeError
from optimizer_registry.families.state import adopting

State = dict[str, Any]

_ADVICE = (
    "If a hook changes the optimizers during training, make that change again in the trial's "
    "`load_state_dict`. To start from the weights alone, set `initial_weights` in a new run."
)


def capture(
    steppers: Sequence[Stepper], sync: GradientSync, scaler: LossScaler | None, reduce: str
) -> tuple[State, State]:
    index = sync.index
    grads = {i: g.detach() for i, g in enumerate(get_grads(index.parameters)) if g is not None}
    # A deferring trial carries no gradient into the next batch; but zeros still differ from None.
    zeroed = [i for i, grad in grads.items() if not grad.is_sparse]
    zeroed = [i for i in zeroed if sync.deferring or not grads[i].any()]
    shared = {
        "names": index.names,
        "trainable": [parameter.requires_grad for parameter in index.parameters],
        "grads": {} if sync.deferring else {i: grads[i] for i in sorted(grads.keys() - zeroed)},
        "sync": sync.state_dict(),
        "scaler": scaler and scaler.state_dict(),
        "optimizers": {each.name: _capture_optimizer(each, sync) for each in steppers},
    }
    own = {
        "zeroed": zeroed,
        # One that defers because it was told to may well carry a gradient, which is its own.
        "grads": grads if sync.deferring and reduce == "once_per_window" else {},
        "windows": {each.name: each.window.sums.state_dict() for each in steppers},
        "calls": {each.name: each.calls.state_dict() for each in steppers},
        "tasks": {each.name: each.tasks.state_dict() for each in steppers if each.tasks},
        # Not stored here: merged, they are the state that `shared` lacks.
        "shards": {e.name: e.family.state_dict() for e in steppers if e.update.is_sharded},
    }
    return shared, own


def restore(
    steppers: Sequence[Stepper],
    sync: GradientSync,
    scaler: LossScaler | None,
    shared: State,
    own: Sequence[State],
    same_ranks: bool,
) -> None:
    if (names := [each.name for each in steppers]) != list(shared["optimizers"]):
        raise UsageError(
            f"the checkpoint has the optimizers {list(shared['optimizers'])}, but the trial has "
            f"{names}. {_ADVICE}"
        )
    own_names = {uncompiled_name(name): name for name in sync.index.names}
    shared = shared | {"names": [own_names.get(uncompiled_name(n), n) for n in shared["names"]]}
    for stepper in steppers:
        _regain_groups(stepper, sync.index, shared)
    sync.index.renumber(shared["names"])
    parameters = sync.index.parameters
    for stepper in steppers:
        stepper.renumber()
        _restore_optimizer(stepper, sync.index, shared["optimizers"][stepper.name])
        _restore_sums(stepper, sync, shared["optimizers"][stepper.name], own, same_ranks)
    for parameter, trainable in zip(parameters, shared["trainable"], strict=False):
        parameter.requires_grad = trainable
    if scaler and shared["scaler"]:
        scaler.load_state_dict(shared["scaler"])

    _set_grads(parameters, shared["grads"])
    zeroed = [index for state in own for index in state["zeroed"]]
    for index in zeroed if same_ranks else sync.collectives.broadcast_object(zeroed):
        set_grad(parameters[index], zeros_for(parameters[index]))
    if same_ranks:
        _set_grads(parameters, own[0]["grads"])
        sync.load_state_dict(shared["sync"])
        for stepper in steppers if "calls" in own[0] else ():
            stepper.calls.load_state_dict(own[0]["calls"][stepper.name])
    if not same_ranks or "pieces" in shared:
        # How the trial treats `.grad` is found out again, which takes a whole window.
        sync.observe_until(max(each.position.end + each.position.length for each in steppers) - 1)


def equalize_optimizer(stepper: Stepper, collectives: Collectives, always: bool = False) -> None:
    """Give every rank the state of rank 0's optimizer, if that has tensors or `always`."""
    if collectives.size == 1 or stepper.update.is_sharded:
        return
    state, snapshot = stepper.family.state_dict(), None
    with suppress(HarnessError):  # State that cannot be stored is refused when training starts.
        snapshot = None if collectives.rank else encode(state, stepper.name)
    del state
    if not collectives.broadcast_object(bool(snapshot and (always or snapshot.tensors))):
        return
    delivery = Delivery(collectives, snapshot)
    if collectives.rank == 0:
        delivery.receive_tensors(())
        return
    stepper.family.release_state()
    with adopting(host_stays=True):
        stepper.family.load_state_dict(delivery.receive())


def _capture_optimizer(stepper: Stepper, sync: GradientSync) -> State:
    setup = stepper.setup
    if stepper.update.is_sharded:
        state, groups = None, {"groups": [], "whole_groups": _groups_of(stepper, sync.index)}
    else:
        state, groups = stepper.family.state_dict(), {"groups": _groups_of(stepper, sync.index)}
    return {
        "state": state,
        **groups,
        "setup": setup and setup.state_dict(),
        "task_cosine": stepper.tasks and stepper.tasks.cosine,
        **stepper.closures.state_dict(),
        **stepper.window.state_dict(),
        **stepper.update.state_dict(),
    }


def _groups_of(stepper: Stepper, index: ParameterIndex) -> list[list[int]]:
    """The numbers of each group's parameters, on whichever rank."""
    if stepper.setup and stepper.update.is_sharded:
        return list(map(index.numbers_of, stepper.setup.parameter_lists()))
    return [index.numbers_of(group["params"]) for group in stepper.family.param_groups]


def _in_own_order(stepper: Stepper, index: ParameterIndex, state: State) -> State:
    """Optimizers load by position, so each parameter's state is moved to where it is now."""
    stored, groups = state.get("whole_groups") or state["groups"], _groups_of(stepper, index)
    if stored == groups or len(stored) != len(groups):  # Loading will say if groups are missing.
        return state["state"]
    if strays := sorted({*chain(*stored)} ^ {*chain(*groups)}):
        holder = "checkpoint" if strays[0] in chain(*stored) else "trial"
        raise UsageError(
            f"the optimizer {stepper.name} has {index.names[strays[0]]} only in the {holder}. "
            + _ADVICE
        )
    try:
        shared, entries = stepper.family.split_state(state["state"], list(map(len, stored)))
    except RecipeError:
        raise UsageError(
            f"the optimizer {stepper.name} has its parameters in another order than in the "
            f"checkpoint, and its state cannot be rearranged. Restore the order. {_ADVICE}"
        ) from None
    by_number = dict(zip(chain(*stored), chain(*entries), strict=True))
    return stepper.family.join_state(shared, [[by_number[n] for n in group] for group in groups])


def _restore_optimizer(stepper: Stepper, index: ParameterIndex, state: State) -> None:
    if stepper.setup:
        stepper.setup.load_merged(_in_own_order(stepper, index, state))
        if state["setup"] is not None:
            stepper.setup.load_state_dict(state["setup"])
    else:
        stepper.family.load_state_dict(_in_own_order(stepper, index, state))
    for part in (stepper.closures, stepper.window, stepper.update):
        part.load_state_dict(state)


def _restore_sums(
    stepper: Stepper, sync: GradientSync, shared: State, own: Sequence[State], same_ranks: bool
) -> None:
    windows = [state["windows"][stepper.name] for state in own]
    tasks = [state["tasks"].get(stepper.name, []) for state in own]
    if not same_ranks:  # Rank 0 takes over all sums. The others need only know that there are some.
        found = any(each["weight"] for each in windows), max(map(len, tasks), default=0)
        has_sums, task_count = sync.collectives.broadcast_object(found)
        is_local, empty = has_sums and sync.collectives.size > 1, GradSum().state_dict()
        windows = [each | {"is_local": is_local} for each in windows or [empty]]
        tasks = tasks or [[empty] * task_count]
    for window, by_task in zip(windows, tasks, strict=True):
        stepper.window.sums.absorb(window, sync.index.parameters)
        if stepper.tasks:
            stepper.tasks.absorb(by_task, shared["task_cosine"])


def _regain_groups(stepper: Stepper, index: ParameterIndex, shared: State) -> None:
    """Add the groups that the trial added during training. Their settings come with the state."""
    if not hasattr(stepper.optimizer, "add_param_group"):
        return  # Loading its state will say if any are missing.
    by_name = dict(zip(index.names, index.parameters, strict=True))
    for group in shared["optimizers"][stepper.name]["groups"][len(stepper.family.param_groups) :]:
        names = [shared["names"][number] for number in group]
        if all(name in by_name for name in names):  # or renumbering will name the missing one
            stepper.optimizer.add_param_group({"params": [by_name[name] for name in names]})


def _set_grads(parameters: Sequence[Tensor], grads: dict[int, Tensor]) -> None:
    for index, grad in grads.items():
        set_grad(parameters[index], grad.to(parameters[index].device))
