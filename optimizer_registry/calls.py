"""A recipe with its arguments: checked, imported and ready to be called once."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from optimizer_registry.catalog import find
from optimizer_registry.errors import RecipeError, under
from optimizer_registry.recipes import Args, Recipe
from optimizer_registry.signatures import check_names
from optimizer_registry.spec import Takes

_SLICE = re.compile(r"slice\((.*)\)")


@dataclass(frozen=True, eq=False)
class Call:
    """A recipe with its checked arguments."""

    recipe: Recipe
    takes: Takes
    args: dict[str, Any]
    slices: dict[str, slice] = field(default_factory=dict)
    """Arguments to spread over the groups; `args` has their last values."""
    nested: dict[str, Call] = field(default_factory=dict)
    """The argument, if any, that is itself a built optimizer."""

    @property
    def core(self) -> Call:
        """The innermost call, whose optimizer has the groups."""
        return next((inner.core for inner in self.nested.values()), self)

    @property
    def hypers(self) -> Collection[str] | None:
        """What groups and schedules can set, if that is known before building."""
        if self.nested and not self.recipe.built_in:
            return None
        return self.core.recipe.hypers(self.core.args)

    @property
    def couples_parameters(self) -> bool:
        inner = (call.couples_parameters for call in self.nested.values())
        return self.recipe.couples_parameters or any(inner)

    def run(self, first_for: Callable[[Takes], Any], tensors: Sequence[Tensor]) -> Any:
        """Build the optimizer. `first_for` supplies a factory's first argument."""
        args = dict(self.args)
        for name, inner in self.nested.items():
            with under("args", name):
                args[name] = inner.run(first_for, tensors)
        first = self.recipe.signature.first
        positional: tuple[Any, ...]
        if first and first.name in self.nested:
            positional = (args.pop(first.name),)
        elif self.nested and first and first.default is not first.empty:
            positional = ()
        else:
            positional = (first_for(self.takes),)
        try:
            return self.recipe.create(positional, args, tensors)
        except (ValueError, RuntimeError, AssertionError) as error:
            if not self.recipe.built_in:
                raise  # The traceback leads into the user's own code.
            raise RecipeError(f"{self.recipe.name} refused: {error}", ("args",)) from error


def plan_call(name: str, args: Args, takes: Takes | None = None) -> Call:
    """Look a recipe up and check its arguments. Errors are at 'recipe' or below 'args'."""
    with under("recipe"):
        recipe = find(name)
        if recipe.signature.first is None:
            raise RecipeError(f"{name} must take the parameters as its first argument")
    if takes not in (None, recipe.takes) and recipe.built_in:
        raise RecipeError(f"{name} does not take {takes}; remove 'takes'", ("takes",))
    with under("args"):
        nested = _nested_calls(args)
        values: dict[str, Any] = {}
        slices: dict[str, slice] = {}
        for key, value in args.items():
            with under(key):
                if key == recipe.factory_arg and isinstance(value, str):
                    value = find(value).factory
                if spread := _as_slice(value):
                    slices[key] = spread
                values[key] = spread.stop if spread else nested.get(key) or resolve(value)
        first = recipe.signature.first.name
        if first in nested:
            del values[first]
        elif recipe.wraps:
            raise RecipeError(f"{name} needs {first!r}, as in {first}: {{recipe: ..., args: ...}}")
        elif first in values:
            raise RecipeError(f"{name} receives its {first!r} from the model; remove it", (first,))
        return Call(recipe, takes or recipe.takes, recipe.prepare(values), slices, nested)


def _nested_calls(args: Args) -> dict[str, Call]:
    nested: dict[str, Call] = {}
    for key, value in args.items():
        if isinstance(value, Mapping) and "recipe" in value:
            with under(key):
                if nested:
                    raise RecipeError("only one argument can be a built optimizer")
                name, inner_args = _reference(value, "recipe", "takes")
                if (takes := value.get("takes")) not in (None, "parameters", "lists", "module"):
                    raise RecipeError("expected parameters, lists or module", ("takes",))
                nested[key] = plan_call(name, inner_args, takes)
    return nested


def _reference(value: Mapping[str, Any], kind: str, *optional: str) -> tuple[str, Args]:
    check_names(f"a nested {kind}", list(map(str, value)), (kind, "args", *optional))
    name, args = value[kind], value.get("args") or {}
    if not isinstance(name, str):
        raise RecipeError(f"expected a recipe's name or module:callable, got {name!r}", (kind,))
    if not isinstance(args, Mapping) or not all(isinstance(key, str) for key in args):
        raise RecipeError(f"expected a mapping of names to values, got {args!r}", ("args",))
    return name, args


def resolve(value: Any) -> Any:
    """`value`, with each {factory: name, args: ...} in it replaced by that callable."""
    if isinstance(value, list):
        return [_resolve_at(index, item) for index, item in enumerate(value)]
    if type(value) is not dict:
        return value
    if "factory" not in value:
        return {key: _resolve_at(key, item) for key, item in value.items()}
    name, args = _reference(value, "factory")
    with under("factory"):
        recipe = find(name)
    with under("args"):
        signature = recipe.signature
        known = [*signature.named, *([signature.first.name] if signature.first else [])]
        check_names(name, args, known, open=signature.open)
        bound = recipe.with_tuples(resolve(dict(args)))
    return partial(recipe.factory, **bound) if bound else recipe.factory


def _resolve_at(key: Any, value: Any) -> Any:
    with under(key):
        return resolve(value)


def _as_slice(value: Any) -> slice | None:
    """Read `slice(1e-5, 1e-3)`, {slice: [1e-5, 1e-3]} or a slice itself."""
    if isinstance(value, slice):
        return value
    if isinstance(value, str) and (match := _SLICE.fullmatch(value)):
        ends = match[1].split(",")
    elif isinstance(value, Mapping) and list(value) == ["slice"]:
        ends = value["slice"] if isinstance(value["slice"], list) else [value["slice"]]
    else:
        return None
    try:
        numbers = [float(end) for end in ends]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) not in (1, 2) or not all(number > 0 for number in numbers):
        raise RecipeError("a slice has one or two positive numbers, as in slice(1e-5, 1e-3)")
    return slice(*numbers)
