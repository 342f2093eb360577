"""From a recipe or a whole spec to a working optimizer."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from optimizer_registry import sharding
from optimizer_registry.calls import Call, plan_call
from optimizer_registry.checks import SpecPlan, check
from optimizer_registry.errors import RecipeError, suggestion, under
from optimizer_registry.families import Family, family_of, hypers
from optimizer_registry.grouping import Freezer, Selection, exempt_from_decay, select, subdivide
from optimizer_registry.parameters import ParameterInfo, ParameterSource
from optimizer_registry.setups import Setup
from optimizer_registry.signatures import check_names, unknown_argument
from optimizer_registry.spec import OptimizerSpec, Takes
from optimizer_registry.wrappers import Combined, wrap

_HARNESS_ONLY = ("clip", "combine", "aggregation_frequency")


def build(name: str, params: Any, /, **args: Any) -> Any:
    """Call the recipe `name` on a module, on parameters, or on groups of them."""
    spec = OptimizerSpec(recipe=name, args=args)
    source = ParameterSource(params)
    plan = SpecPlan(plan_call(name, args), [])
    return _build_one(spec, plan.call, select(spec, plan, source), source, None)


def assemble(
    spec: OptimizerSpec | Mapping[str, Any], params: Any, *, shard: tuple[int, int] | None = None
) -> Setup:
    """Build what one entry of `optimizers:` describes, calling each factory once.

    With `shard=(rank, ranks)`, the optimizer covers only this rank's share of the parameters.
    """
    spec = _validated(spec)
    if ignored := [key for key in _HARNESS_ONLY if getattr(spec, key) not in (None, 1)]:
        warnings.warn(
            f"registry.assemble ignores {' and '.join(map(repr, ignored))}, which only the harness "
            "carries out. Do that in your own loop, and leave it out of the spec.",
            stacklevel=2,
        )
    return build_setup(spec, params, shard=shard)


def build_setup(spec: OptimizerSpec, params: Any, *, shard: tuple[int, int] | None = None) -> Setup:
    """`assemble`, for a caller that itself clips, combines and accumulates gradients."""
    plan, source = check(spec), ParameterSource(params)
    selections = select(spec, plan, source)
    freezer = Freezer(spec, selections)
    by_call: dict[Call, list[Selection]] = {}
    for group in subdivide(spec, selections, source):
        by_call.setdefault(group.call, []).append(group)

    owners = _partition(spec, plan, source, freezer, shard) if shard else None
    share = {p for p, rank in owners.items() if rank == shard[0]} if owners and shard else None
    optimizers, groups = [], []
    for call, own in by_call.items():
        with under(*_path_of(call, plan)):
            optimizers.append(_build_one(spec, call, own, source, share))
            family = family_of(optimizers[-1])
            if shard:
                sharding.require_independent(call.recipe.name, family)
            if family.needs_closure and len(by_call) > 1:
                raise RecipeError(f"{call.recipe.name} cannot step with others", ("recipe",))
        kept = shard or _has_groups(family, [group.tensors for group in own])
        groups += own if kept else _found_groups(family, call)

    optimizer = optimizers[0] if len(optimizers) == 1 else Combined(optimizers)
    for index, wrapper in enumerate(spec.wrappers):
        with under("wrappers", index):
            optimizer = wrap(optimizer, wrapper)
    setup = Setup(spec, optimizer, groups, freezer, owners, shard or (0, 1))
    setup.on_epoch(0)
    setup.family.train()
    return setup


def _validated(spec: OptimizerSpec | Mapping[str, Any]) -> OptimizerSpec:
    try:
        return OptimizerSpec.model_validate(spec)
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden" and len(first["loc"]) == 1:
            message = f"unknown key{suggestion(str(first['loc'][0]), OptimizerSpec.model_fields)}"
        raise RecipeError(message, first["loc"]) from None


def _path_of(call: Call, plan: SpecPlan) -> tuple[str | int, ...]:
    return () if call is plan.call else ("groups", [own for own, _ in plan.groups].index(call))


def _partition(
    spec: OptimizerSpec,
    plan: SpecPlan,
    source: ParameterSource,
    freezer: Freezer,
    shard: tuple[int, int],
) -> dict[Tensor, int]:
    rank, ranks = shard
    if not 0 <= rank < ranks:
        raise ValueError(f"shard is (rank, ranks), got {shard}")
    for call in plan.calls:
        path = (*_path_of(call, plan), "recipe")
        if call.couples_parameters:
            raise sharding.refuse(f"{call.recipe.name} couples all parameters", *path)
        if "module" in (call.takes, call.core.takes):
            raise sharding.refuse(f"{call.recipe.name} takes a whole module, not a share", *path)
    for index, wrapper in enumerate(spec.wrappers):
        if wrapper.sam:
            raise sharding.refuse("sam couples all parameters", "wrappers", index)
    return sharding.partition(source.tensors, freezer.never_trained(source.tensors), ranks)


def _build_one(
    spec: OptimizerSpec,
    call: Call,
    groups: Sequence[Selection],
    source: ParameterSource,
    share: set[Tensor] | None,
) -> Any:
    """Call one recipe on its groups. Groups stay, even if empty, so that all ranks' agree."""
    lists = [[p for p in group.tensors if share is None or p in share] for group in groups]
    grouped = len(groups) > 1 or bool(groups[0].args) or not lists[0]

    def first_for(takes: Takes) -> Any:
        if takes == "module":
            with under("takes"):
                return source.require_module(call.recipe.name)
        if not grouped:
            return list(lists[0])
        if takes == "lists":
            return [list(tensors) for tensors in lists]
        return [{**g.args, "params": list(own)} for g, own in zip(groups, lists, strict=True)]

    optimizer = call.run(first_for, [tensor for group in groups for tensor in group.tensors])
    with under("recipe"):
        family = family_of(optimizer)
    if call.core.takes != "module":
        _configure(spec, family, groups, lists)
    return optimizer


def _configure(
    spec: OptimizerSpec, family: Family, groups: Sequence[Selection], lists: list[list[Tensor]]
) -> None:
    """Give each group of a built optimizer its own settings."""
    call = groups[0].call
    if call.core.recipe.follows_learner and spec.no_decay:
        own = set(family.parameters())
        for member in (m for group in groups for m in exempt_from_decay(spec, group)):
            if member.tensor in own:
                _flags_of(family)[member.tensor]["do_wd"] = False
    if all(not group.args and group.decays and group.lr_scale == 1 for group in groups):
        return
    if not _has_groups(family, lists):
        raise RecipeError(
            f"{call.recipe.name} did not keep the groups that it was given; "
            "if it expects a list of lists, as fastai does, add 'takes: lists'",
            ("recipe",),
        )
    for group, built in zip(groups, family.param_groups, strict=True):
        _check_group_args(group, family, built)
        if call.core.takes == "lists":
            for name, value in group.args.items():
                hypers.write(built, name, value)
        if not group.decays:
            hypers.write(built, "wd", 0.0)
        if group.lr_scale != 1:
            built["lr"] = built["lr"] * group.lr_scale


def _flags_of(family: Family) -> Any:
    """The state of the fastai optimizer inside whatever holds it."""
    while inner := getattr(family, "inner", None):
        family = inner[0]
    return family.optimizer.state


def _check_group_args(group: Selection, family: Family, built: Mapping[str, Any]) -> None:
    """What `check` could not know of a recipe that is not built in."""
    name = group.call.core.recipe.name
    with under(*group.path, "args"):
        if group.call.core.takes != "lists":
            check_names(name, group.args, family.defaults, open=True)
            return
        for key in group.args:
            if key != "name" and not hypers.locate(built, key):
                raise unknown_argument(name, key, family.defaults)


def _has_groups(family: Family, lists: Sequence[Sequence[Tensor]]) -> bool:
    built = [list(map(id, tensors)) for tensors in family.parameter_lists()]
    return built == [list(map(id, tensors)) for tensors in lists]


def _found_groups(family: Family, call: Call) -> list[Selection]:
    """The groups of a factory that formed its own."""
    return [
        Selection(f"group {index}", [ParameterInfo(tensor) for tensor in tensors], call)
        for index, tensors in enumerate(family.parameter_lists())
    ]
