"""Replaces `${hyperparameters.name}` by the hyperparameter's value."""

from __future__ import annotations

import json
import re
from typing import Any

from harness.config.document import MAX_DEPTH, MAX_NODES, weight
from harness.config.problems import Problem, shown
from optimizer_registry.errors import KeyPath, dotted, nearest, suggestion

SECTION = "hyperparameters"

_OPENING = re.compile(r"\$\{")
_REFERENCE = re.compile(r"\$\$\{|\$\{(?P<name>[^{}]*)(?P<closed>\})?")
_SHELL_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*([^\w.].*)?")
_FOREIGN_VARIABLE = re.compile(r"(?:(?:oc\.)?env[:.]|ENV\.)?([A-Z_][A-Z0-9_]+)")
_SHELL_SECTIONS = (
    *("entrypoint", "environment", "data", "description"),
    *("checkpoint_storage", "initial_weights"),
)
"""Where `${HOME}` is left for a shell, the trial, or whoever opens the path to expand."""


class Undrawn:
    """Stands for a range that has no value: it is still being read, or it could not be."""


class Unavailable(Problem):
    """A reference leads to an `Undrawn`."""


class TooLarge(Problem):
    """References multiply the file beyond its limits. Nothing more can be substituted."""


class Substitution:
    """One pass over an experiment, given the value of each hyperparameter."""

    def __init__(self, hyperparameters: Any) -> None:
        self.problems: list[Problem] = []
        self.failed: set[KeyPath] = set()
        """Where a reference was left as text, because of one of the problems."""
        self.sources: dict[KeyPath, KeyPath] = {}
        """For each value that was a reference as a whole, the key that it referred to."""
        self._hyperparameters = hyperparameters
        self._following: list[KeyPath] = []
        self._budget = 2 * MAX_NODES  # The file's own values, and as many again.

    def apply(self, value: Any, path: KeyPath = (), depth: int = 0) -> Any:
        """A copy of `value`, which stands at `path`, with its references replaced."""
        self._spend(weight(value), path, depth)
        if isinstance(value, dict):
            return {key: self.apply(item, (*path, key), depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.apply(item, (*path, i), depth + 1) for i, item in enumerate(value)]
        if isinstance(value, Undrawn) and self._following:
            message = f"a range cannot depend on the range {dotted(path)}"
            raise Unavailable(self._following[0], message)
        if not isinstance(value, str) or "${" not in value:
            return value
        try:
            return self._text(value, path, depth)
        except Problem as problem:
            if self._following or isinstance(problem, TooLarge):
                raise
            self.problems.append(problem)
            self.failed.add(path)
            return value

    def _spend(self, nodes: int, path: KeyPath, depth: int) -> None:
        self._budget -= nodes
        start = self._following[0] if self._following else path
        if self._budget < 0:
            raise TooLarge(start, f"references expand to more than {MAX_NODES:,} values")
        if depth > MAX_DEPTH:
            raise TooLarge(start, f"references are nested more than {MAX_DEPTH} deep")

    def _text(self, text: str, path: KeyPath, depth: int) -> Any:
        if name := _whole_reference(text, path):
            self.sources[path], value = self._follow(name, path, depth)
            return value

        def replace(found: re.Match[str]) -> str:
            name = found["name"]
            if name is None:
                return "${"
            if _is_for_the_shell(name, path):
                return found[0]
            if not found["closed"]:
                raise Problem(path, "this ${ is never closed; for the text itself, write $${")
            value = self._follow(name, path, depth)[1]
            if isinstance(value, dict | list):
                raise Problem(path, f"{name} is {shown(value)}, which cannot be part of a text")
            return value if isinstance(value, str) else json.dumps(value)

        return _REFERENCE.sub(replace, text)

    def _follow(self, name: str, path: KeyPath, depth: int) -> tuple[KeyPath, Any]:
        """The key that the reference at `path` names, and its value."""
        if path in self._following:
            circle = self._following[self._following.index(path) :]
            first = circle.index(min(circle, key=dotted))  # One message, whichever key is first.
            circle = [*circle[first:], *circle[: first + 1]]
            raise Problem(circle[0], f"refers to itself: {' -> '.join(map(dotted, circle))}")
        self._following.append(path)
        try:
            self._spend(1, path, depth)
            return self._look_up(name.strip(), path, depth + 1)
        finally:
            self._following.pop()

    def _look_up(self, name: str, path: KeyPath, depth: int) -> tuple[KeyPath, Any]:
        section, _, rest = name.partition(".")
        if section != SECTION or not rest:
            raise Problem(path, self._not_a_reference(name))
        target: KeyPath = (SECTION,)
        value, done = self._hyperparameters, False
        while rest and not isinstance(value, Undrawn):
            if not done and isinstance(value, str) and (inner := _whole_reference(value, target)):
                value, done = self._follow(inner, target, depth)[1], True
            keys = _keys(value)
            # The longest match, because a name may itself contain dots.
            matches = (each for each in _dotted_prefixes(rest) if each in keys)
            if (match := next(matches, None)) is None:
                missing = rest.partition(".")[0]
                hint = suggestion(missing, keys, "names")
                raise Problem(path, f"there is no {shown(missing)} in {dotted(target)}{hint}")
            key = keys[match]
            target, value, rest = (*target, key), value[key], rest[len(match) + 1 :]
        return target, self.apply(escaped(value) if done else value, target, depth)

    def _not_a_reference(self, name: str) -> str:
        start = f"{shown('${' + name + '}')} names no hyperparameter"
        if variable := _FOREIGN_VARIABLE.fullmatch(name):
            return f"{start}; write ${{env.{variable[1]}}}, or $${{ for the text itself"
        if match := nearest(name.rpartition(".")[2], _keys(self._hyperparameters)):
            return f"{start}; did you mean '${{{SECTION}.{match}}}'?"
        return f"{start}; write ${{{SECTION}.NAME}}, or $${{ for the text itself"


def escaped(value: Any, opening: re.Pattern[str] = _OPENING) -> Any:
    """The value from which substitution gives back `value`. Only an `opening` is escaped."""
    if isinstance(value, dict):
        return {key: escaped(item, opening) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item, opening) for item in value]
    return opening.sub("$${", value) if isinstance(value, str) else value


def _whole_reference(text: str, path: KeyPath) -> str | None:
    found = _REFERENCE.fullmatch(text)
    if found and found["closed"] and not _is_for_the_shell(found["name"], path):
        return found["name"]
    return None


def _is_for_the_shell(name: str, path: KeyPath) -> bool:
    return path[0] in _SHELL_SECTIONS and _SHELL_VARIABLE.fullmatch(name) is not None


def _keys(value: Any) -> dict[str, Any]:
    """A collection's keys or indices, by the way that a reference spells them."""
    if isinstance(value, list):
        value = dict.fromkeys(range(len(value)))
    return {str(key): key for key in value} if isinstance(value, dict) else {}


def _dotted_prefixes(name: str) -> list[str]:
    parts = name.split(".", MAX_DEPTH)
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]
