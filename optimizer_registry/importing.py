"""Finds the object that `module:name` names, for recipes and for the harness's entrypoints."""

import re
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from optimizer_registry.errors import RecipeError, nearest, suggestion

# pkgutil.resolve_name would refuse files such as my-trial.py and 01_trial.py, which import well.
_MODULE_NAME = r"[\w-]+(\.[\w-]+)*"
OBJECT_NAME = re.compile(rf"{_MODULE_NAME}:\w+(\.\w+)*")


def find_module(name: str, not_found: Callable[[str], Exception]) -> ModuleType:
    """Raises `not_found` if there is no such module. The module's own errors pass through."""
    try:
        if re.fullmatch(_MODULE_NAME, name):
            return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
    *packages, last = name.removesuffix(".py").split(".")
    match = nearest(last, (file.stem for file in Path(*packages).glob("*.py")))
    if not match:
        hint = f"name a module that is installed, or in {Path.cwd()}"
    elif (meant := ".".join([*packages, match])) != name:
        hint = f"did you mean {meant!r}?"
    else:
        hint = "an installed package hides its folder, so add an __init__.py to the folder"
    raise not_found(f"cannot import {name!r}; {hint}")


def find_object(reference: str, not_found: Callable[[str], Exception]) -> Any:
    if not OBJECT_NAME.fullmatch(reference):
        raise not_found(f"expected module:name, such as my_module:MyClass, not {reference!r}")
    module_name, _, name = reference.partition(":")
    module = find_module(module_name, not_found)
    try:
        return attrgetter(name)(module)
    except AttributeError as error:
        public = (each for each in dir(error.obj) if not each.startswith("_"))
        hint = suggestion(error.name, public, None) or f"; define it in {module}"
        raise not_found(f"{module_name} has no {name!r}{hint}") from None


def import_callable(reference: str) -> Callable[..., Any]:
    """The class or function that a recipe, a scheduler or a callback is named by."""
    try:
        found = find_object(reference, RecipeError)
    except ModuleNotFoundError as error:
        raise RecipeError(f"{reference} needs {error.name!r}; install its package") from error
    if not callable(found):
        raise RecipeError(f"{reference} is a {type(found).__name__}, not a class or function")
    return found
