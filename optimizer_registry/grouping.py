"""Sorting parameters into groups, and deciding when each is frozen."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from optimizer_registry.calls import Call
from optimizer_registry.checks import SpecPlan
from optimizer_registry.errors import KeyPath, RecipeError, suggestion, under
from optimizer_registry.families.hypers import spread
from optimizer_registry.layers import layers_from_output
from optimizer_registry.parameters import ParameterInfo, ParameterSource
from optimizer_registry.spec import Group, OptimizerSpec


@dataclass(frozen=True)
class Selection:
    """Parameters that share a recipe and its settings."""

    name: str
    members: list[ParameterInfo]
    call: Call
    args: dict[str, Any] = field(default_factory=dict)
    thaws_at: float = 0
    """The epoch from which its group's own keys let it train."""
    path: KeyPath = ()
    """Where the spec lists it."""
    detail: str = ""
    """What sets it apart from the rest of its group, once that has been subdivided."""
    lr_scale: float = 1
    decays: bool = True

    @property
    def tensors(self) -> list[Tensor]:
        return [member.tensor for member in self.members]


def select(spec: OptimizerSpec, plan: SpecPlan, source: ParameterSource) -> list[Selection]:
    """The groups as the user thinks of them: those listed, then the rest."""
    if source.ready_groups and spec.groups:
        raise RecipeError("the parameters came in groups already; pass the module", ("groups",))
    selections = [
        Selection(str(args.get("name", f"group {index}")), members, plan.call, args)
        for index, (members, args) in enumerate(source.ready_groups)
    ] or list(_listed_groups(spec, plan, source))
    for call in dict.fromkeys(selection.call for selection in selections):
        places = [place for place, selection in enumerate(selections) if selection.call is call]
        for name, ends in call.core.slices.items():
            for place, value in zip(places, spread(ends, len(places)), strict=True):
                own = selections[place]
                selections[place] = replace(own, args={name: value, **own.args})
    return selections


def _listed_groups(
    spec: OptimizerSpec, plan: SpecPlan, source: ParameterSource
) -> Iterator[Selection]:
    rest = source.members
    for index, (group, (call, args)) in enumerate(zip(spec.groups, plan.groups, strict=True)):
        with under("groups", index):
            _check_selectors(group, source.members)
            members = [member for member in rest if _fits(group, member)]
            if not members:
                taken = any(_fits(group, member) for member in source.members)
                raise RecipeError(
                    "earlier groups took all of this group's parameters; move it up"
                    if taken
                    else "no parameter meets all of this group's conditions"
                )
        chosen = set(members)
        rest = [member for member in rest if member not in chosen]
        selectors = group.match or group.type or [f"{ndim}-d" for ndim in group.ndim]
        name = group.name or ",".join(selectors) or f"group {index}"
        thaws_at = math.inf if group.frozen else group.frozen_until_epoch
        yield Selection(name, members, call, args, thaws_at, ("groups", index))
    if rest:
        yield Selection("rest" if spec.groups else "all", rest, plan.call)


def _class_name(name: str) -> str:
    return name.replace(":", ".").rpartition(".")[2]


def _fits(group: Group, member: ParameterInfo) -> bool:
    return (
        (not group.match or any(map(member.matches, group.match)))
        and (not group.type or not member.type_names().isdisjoint(map(_class_name, group.type)))
        and (not group.ndim or member.tensor.ndim in group.ndim)
        and not any(map(member.matches, group.exclude))
    )


def _check_selectors(group: Group, members: Sequence[ParameterInfo]) -> None:
    if group.ndim and any(is_lazy(member.tensor) for member in members):
        raise RecipeError("lazy modules have no shape yet; run one batch through first", ("ndim",))
    names = [name for member in members for name in member.names]
    for key, patterns in (("match", group.match), ("exclude", group.exclude)):
        for pattern in patterns:
            if not any(member.matches(pattern) for member in members):
                modules = filter(None, (name.rpartition(".")[0] for name in names))
                hint = suggestion(pattern, [*modules, *names]) or f"; {_PASS_THE_MODULE}"
                raise RecipeError(f"{pattern!r} matches no parameter{hint}", (key,))
    types = sorted({name for member in members for name in member.type_names()} - {"object"})
    for name in map(_class_name, group.type):
        if name not in types:
            hint = suggestion(name, types) or f"; {_PASS_THE_MODULE}"
            raise RecipeError(f"no parameter belongs to a {name}{hint}", ("type",))


_PASS_THE_MODULE = "pass the module itself, not a list of its parameters"


def exempt_from_decay(spec: OptimizerSpec, selection: Selection) -> set[ParameterInfo]:
    as_learner = selection.call.core.recipe.follows_learner
    return {
        member
        for member in selection.members
        if ("norms" in spec.no_decay and member.is_norm(as_learner))
        or ("biases" in spec.no_decay and member.is_bias(as_learner))
    }


def subdivide(
    spec: OptimizerSpec, selections: list[Selection], source: ParameterSource
) -> list[Selection]:
    """The groups as the optimizer needs them: one for each rate and each weight decay."""
    if spec.no_decay and not any(member.modules for member in source.members):
        raise RecipeError(f"to find norms and biases, {_PASS_THE_MODULE}", ("no_decay",))
    with under("layer_decay"):
        depths = layers_from_output(source, spec.layer_decay) if spec.layer_decay else {}
    rate = spec.layer_decay.rate if spec.layer_decay else 1
    parts = []
    for selection in selections:
        # fastai has a flag for each parameter, and needs no groups for this.
        flagged = selection.call.core.recipe.follows_learner
        exempt = set() if flagged else exempt_from_decay(spec, selection)
        alike = defaultdict(list)
        for member in selection.members:
            alike[-depths.get(member, 0), member in exempt].append(member)
        for (depth, is_exempt), members in sorted(alike.items()) or [((0, False), [])]:
            details = [f"layer {depth - 1}"] * bool(depths) + ["no decay"] * is_exempt
            parts.append(
                replace(
                    selection,
                    members=members,
                    detail=", ".join(details),
                    lr_scale=rate**-depth,
                    decays=not is_exempt,
                )
            )
    return parts


class Freezer:
    """Sets requires_grad by epoch, on those parameters only that the spec ever freezes."""

    def __init__(self, spec: OptimizerSpec, selections: Sequence[Selection]) -> None:
        listed = spec.freeze_to if isinstance(spec.freeze_to, dict) else {0: spec.freeze_to or 0}
        self._boundaries = {epoch: _boundary(n, len(selections)) for epoch, n in listed.items()}
        self._rules: list[tuple[Tensor, float, float]] = []
        for place, selection in enumerate(selections):
            as_learner = selection.call.core.recipe.follows_learner
            for member in selection.members:
                if not (member.tensor.is_floating_point() or member.tensor.is_complex()):
                    continue
                own_place = math.inf if spec.train_norms and member.is_norm(as_learner) else place
                if selection.thaws_at or own_place < max(self._boundaries.values()):
                    self._rules.append((member.tensor, own_place, selection.thaws_at))

    def never_trained(self, tensors: Sequence[Tensor]) -> set[Tensor]:
        lowest = min(self._boundaries.values())
        ruled = {p: place < lowest or thaws_at == math.inf for p, place, thaws_at in self._rules}
        return {tensor for tensor in tensors if ruled.get(tensor, not tensor.requires_grad)}

    def apply(self, epoch: int) -> None:
        boundary = self._boundaries[max(start for start in self._boundaries if start <= epoch)]
        for tensor, place, thaws_at in self._rules:
            tensor.requires_grad = place >= boundary and epoch >= thaws_at
            if not tensor.requires_grad:
                tensor.grad = None  # Zeros would still be decayed, and moved by momentum.


def _boundary(index: int, groups: int) -> int:
    if not -groups < index < groups:
        outcome = "everything" if index > 0 else "nothing"
        raise RecipeError(
            f"with {groups} group{'s' * (groups > 1)}, {index} would freeze {outcome}; "
            "list the model's parts under 'groups', input first",
            ("freeze_to",),
        )
    return index % groups
