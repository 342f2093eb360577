"""Recipes by name: built in, registered, or offered by installed packages."""

from __future__ import annotations

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, TypeVar

import torch

from optimizer_registry.errors import RecipeError, suggestion
from optimizer_registry.importing import import_callable
from optimizer_registry.recipes import Recipe
from optimizer_registry.spec import Takes
from optimizer_registry.torch_recipes import TorchRecipe

ENTRY_POINT_GROUP = "trial_harness.recipes"

# Listed here so that naming them does not import fastai.
_FASTAI_NAMES = (
    "Adam", "Lamb", "Larc", "Lookahead", "OptimWrapper", "Optimizer",
    "QHAdam", "RAdam", "RMSProp", "SGD", "ranger",
)  # fmt: skip

Factory = TypeVar("Factory", bound=Callable[..., Any])


_registered: dict[str, Recipe] = {}


def register(
    name: str, *, takes: Takes = "parameters", couples_parameters: bool = False
) -> Callable[[Factory], Factory]:
    """Make the decorated class or function a recipe.

    `takes` is what it receives first: "parameters" (a list, or torch's group dictionaries),
    "lists" (fastai's list of groups) or the "module". Set `couples_parameters` if one
    parameter's update depends on the others, so that sharding it is refused.
    """
    if not isinstance(name, str) or not name or ":" in name:
        raise RecipeError('give the recipe a name without a colon: @registry.register("my.Name")')
    if takes not in ("parameters", "lists", "module"):
        raise RecipeError(f"takes is 'parameters', 'lists' or 'module', not {takes!r}")

    def decorate(factory: Factory) -> Factory:
        earlier = _registered.get(name)
        # A module that is imported again registers its names again.
        if name in _built_in_names() or (earlier and _origin(earlier.factory) != _origin(factory)):
            owner = _origin(earlier.factory) if earlier else "the registry itself"
            raise RecipeError(f"{owner} already has a recipe called {name!r}; choose another name")
        _registered[name] = Recipe(name, factory, takes, couples_parameters)
        return factory

    return decorate


def _origin(factory: Any) -> str:
    return f"{factory.__module__}:{getattr(factory, '__qualname__', repr(factory))}"


def _built_in_names() -> list[str]:
    classes = (
        name
        for name, value in vars(torch.optim).items()
        if isinstance(value, type) and torch.optim.Optimizer in value.__mro__[1:]
    )
    return [*(f"torch.{n}" for n in sorted(classes)), *(f"fastai.{n}" for n in _FASTAI_NAMES)]


def names() -> list[str]:
    """Every recipe's name: built in, registered, and offered by installed packages."""
    added = {*_registered, *entry_points(group=ENTRY_POINT_GROUP).names}
    return list(dict.fromkeys([*_built_in_names(), *sorted(added)]))


def find(name: str) -> Recipe:
    """The recipe with this name, or the one for a module:callable."""
    if name in _registered:
        return _registered[name]
    if ":" in name:
        return _for_callable(name, import_callable(name))
    if name in _built_in_names():
        library, _, attribute = name.partition(".")
        if library == "torch":
            return _for_callable(name, getattr(torch.optim, attribute))
        from optimizer_registry.fastai.recipes import recipe_for

        return recipe_for(name, import_callable(f"fastai.optimizer:{attribute}"))
    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        factory = import_callable(f"{entry_point.module}:{entry_point.attr}")
        return _registered.get(name) or _for_callable(name, factory)
    raise RecipeError(f"no recipe is called {name!r}{_hint(name)}")


def _hint(name: str) -> str:
    known = names()
    last_part = name.rpartition(".")[2].lower()
    if namesakes := [each for each in known if each.rpartition(".")[2].lower() == last_part]:
        return f"; did you mean {' or '.join(map(repr, namesakes))}?"
    return (
        suggestion(name, known, None) or "; `harness recipes` lists them, or write module:callable"
    )


def _for_callable(name: str, factory: Callable[..., Any]) -> Recipe:
    for recipe in _registered.values():
        if recipe.factory is factory and ":" in name:
            return recipe
    module = getattr(factory, "__module__", None) or ""
    if module.startswith("torch.optim"):
        return TorchRecipe(name, factory)
    if module == "fastai.optimizer":
        from optimizer_registry.fastai.recipes import recipe_for

        return recipe_for(name, factory)
    from_fastai = any(c.__module__ == "fastai.optimizer" for c in getattr(factory, "__mro__", ()))
    return Recipe(name, factory, "lists" if from_fastai else "parameters")
