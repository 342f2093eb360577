"""Checking arguments against a factory's signature, without calling it."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from inspect import Parameter
from typing import Any

from optimizer_registry.errors import RecipeError, suggestion
from optimizer_registry.families.hypers import locate, spellings

_NEVER_NEGATIVE = ("lr", "eps", "wd", "weight_decay", "mom", "momentum", "sqr_mom")
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Signature:
    """A callable's first parameter, its other named ones, and whether it takes any others."""

    def __init__(self, factory: Callable[..., Any]) -> None:
        try:
            listed = list(inspect.signature(factory).parameters.values())
        except ValueError:  # A compiled class may have none.
            listed = [
                Parameter("a", Parameter.VAR_POSITIONAL),
                Parameter("k", Parameter.VAR_KEYWORD),
            ]
        self.first = listed[0] if listed else None
        self.named = {each.name: each for each in listed[1:] if each.kind in _NAMED}
        self.open = any(each.kind is Parameter.VAR_KEYWORD for each in listed)

    @property
    def required(self) -> list[str]:
        return [name for name, each in self.named.items() if each.default is each.empty]


def unknown_argument(owner: str, name: str, known: Collection[str]) -> RecipeError:
    synonym = locate(known, name)
    hint = suggestion(synonym[0] if synonym else name, known) or "; remove it"
    return RecipeError(f"{owner} takes no {name!r}{hint}", (name,))


def check_names(
    owner: str, names: Collection[str], known: Collection[str], *, open: bool = False
) -> None:
    """Refuse unknown names; where any name may be valid (`open`), only the likely misspellings."""
    for name in names:
        if name in known:
            continue
        is_synonym = any(spelling in known for spelling in spellings(name))
        if not open or is_synonym or get_close_matches(name, known, cutoff=0.9):
            raise unknown_argument(owner, name, known)


def check_required(owner: str, required: Collection[str], given: Collection[str]) -> None:
    if missing := [name for name in required if name not in given]:
        raise RecipeError(f"{owner} needs {' and '.join(map(repr, missing))} among its args")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def check_values(args: Mapping[str, Any], named: Mapping[str, Parameter]) -> None:
    """Refuse values that are plainly of the wrong kind, going by their names and defaults."""
    for name, value in args.items():
        default = named[name].default if name in named else None
        if expected := _expectation(name, value, default):
            raise RecipeError(f"expected {expected}, got {value!r}", (name,))


def _expectation(name: str, value: Any, default: Any) -> str | None:
    if isinstance(default, bool):
        return None if value in (True, False, None) else "true or false"
    if isinstance(default, tuple) and all(map(is_number, default)):
        listed = isinstance(value, list | tuple) and len(value) == len(default)
        fits = listed and not any(isinstance(item, str) for item in value)
        return None if fits else f"a list of {len(default)} numbers"
    if name in _NEVER_NEGATIVE or is_number(default):
        if isinstance(value, str | bool | dict) or (value is None and default is not None):
            return "a number"
        if name in _NEVER_NEGATIVE and is_number(value) and not 0 <= value < math.inf:
            return "a finite number that is not negative"
    return None
