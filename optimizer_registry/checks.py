"""Everything about a spec that can be checked without a model."""

from dataclasses import dataclass
from typing import Any

import torch

from optimizer_registry.calls import Call, plan_call, resolve
from optimizer_registry.errors import RecipeError, under
from optimizer_registry.families.hypers import locate
from optimizer_registry.signatures import check_values, unknown_argument
from optimizer_registry.spec import Group, OptimizerSpec, Schedule
from optimizer_registry.torch_schedulers import plan_scheduler


@dataclass(frozen=True)
class SpecPlan:
    """The factory calls that a spec asks for."""

    call: Call
    groups: list[tuple[Call, dict[str, Any]]]
    """For each listed group, the call that builds its optimizer and its own settings."""

    @property
    def calls(self) -> list[Call]:
        return list(dict.fromkeys([self.call, *(call for call, _ in self.groups)]))


def check(spec: OptimizerSpec) -> SpecPlan:
    """Raise a RecipeError for the first mistake in `spec`. No factory is called."""
    call = plan_call(spec.recipe, spec.args, spec.takes)
    groups = []
    for index, group in enumerate(spec.groups):
        with under("groups", index):
            if group.name and group.name in (other.name for other in spec.groups[:index]):
                raise RecipeError(f"another group is called {group.name!r}", ("name",))
            groups.append(_plan_group(group, call))
    plan = SpecPlan(call, groups)
    _check_grouping(spec, plan)
    _check_wrappers(spec, plan)
    for name, schedule in spec.schedule.items():
        with under("schedule", name):
            _check_schedule(name, schedule, plan)
    return plan


def _plan_group(group: Group, call: Call) -> tuple[Call, dict[str, Any]]:
    if group.recipe:
        own = plan_call(group.recipe, group.args)
        if own.core.takes == "module":
            raise RecipeError(f"{group.recipe} takes a whole module, not a group", ("recipe",))
        return own, {}
    recipe = call.core.recipe
    with under("args"):
        args = recipe.with_tuples(resolve(group.args))
        if (hypers := call.hypers) is not None:
            for name in args:
                if name not in hypers:
                    raise _cannot_vary(name, call)
            check_values(args, recipe.signature.named)
    return call, args


def _cannot_vary(name: str, call: Call) -> RecipeError:
    recipe, hypers = call.core.recipe, call.hypers or ()
    place = locate(recipe.signature.named, name)
    if place is None or place[0] in hypers:
        return unknown_argument(recipe.name, name, hypers)
    if place[0] == "mom":
        message = (
            f"{recipe.name} built with mom: 0 has no momentum to change; set 'mom' in its args"
        )
    else:
        message = f"{name!r} is fixed when {recipe.name} is built; give the group its own recipe"
    return RecipeError(message, (name,))


def _check_grouping(spec: OptimizerSpec, plan: SpecPlan) -> None:
    core = plan.call.core
    if core.takes == "module":
        uses = {
            "groups": any(group.args or group.recipe for group in spec.groups),
            "no_decay": spec.no_decay,
            "layer_decay": spec.layer_decay,
            "args": core.slices,
        }
        for key in filter(uses.get, uses):
            raise RecipeError(
                f"{core.recipe.name} takes the module and forms its own groups, "
                "so settings for groups cannot reach it",
                (key,),
            )
    known = [call.hypers for call in plan.calls]
    if spec.no_decay and all(hypers is not None and not locate(hypers, "wd") for hypers in known):
        raise RecipeError(f"{core.recipe.name} has no weight decay to turn off", ("no_decay",))


def _check_wrappers(spec: OptimizerSpec, plan: SpecPlan) -> None:
    searches = any(call.core.recipe.factory is torch.optim.LBFGS for call in plan.calls)
    if searches and (spec.groups or spec.layer_decay):
        key = "groups" if spec.groups else "layer_decay"
        raise RecipeError("LBFGS works on all parameters as one vector, and has no groups", (key,))
    seen = set()
    for index, wrapper in enumerate(spec.wrappers):
        [name] = wrapper.model_dump(exclude_none=True)
        if name in seen:
            raise RecipeError(f"{name} is listed twice", ("wrappers", index))
        if name == "sam" and searches:
            raise RecipeError(
                "sam cannot wrap LBFGS, which has its own search", ("wrappers", index)
            )
        seen.add(name)


def _check_schedule(name: str, schedule: Schedule, plan: SpecPlan) -> None:
    if all(call.hypers is not None and not locate(call.hypers, name) for call in plan.calls):
        raise RecipeError(_cannot_vary(name, plan.call).message)
    if schedule.every and not any(value for _, value in schedule.every):
        raise RecipeError("'every' must be more than zero", ("every",))
    if schedule.is_torch:
        plan_scheduler(schedule.name, schedule.args or {})
