"""What is wrong with an experiment, and where the user wrote it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.errors import UsageError
from harness.formatting import shortened
from optimizer_registry.errors import KeyedError, KeyPath, dotted, nearest

MAX_LISTED = 30


class ConfigError(UsageError):
    """The experiment cannot run as written. Each line names a place and a fault."""

    @classmethod
    def listing(cls, faults: Iterable[str]) -> ConfigError:
        lines = list(dict.fromkeys(faults))
        if len(lines) > MAX_LISTED:
            lines[MAX_LISTED:] = [f"and {len(lines) - MAX_LISTED} more"]
        return cls("\n".join(lines))


class Problem(KeyedError, UsageError, ValueError):
    """A fault at a key, not yet tied to a line. In a validator, the path is relative."""

    def __init__(self, path: KeyPath, message: str) -> None:
        super().__init__(path, message)
        self.path, self.message = path, message

    def under(self, keys: KeyPath) -> Problem:
        return Problem((*keys, *self.path), self.message)


class Line(NamedTuple):
    """A line of the experiment's file, or of one that it extends."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


NO_LINE = Line("", 0)
Fault = tuple[Line, str]
"""A line to sort by, and the whole message."""


@dataclass
class Places:
    """Where each key was written: on a line of a file, or in a flag."""

    file: str
    lines: dict[KeyPath, Line] = field(default_factory=dict)
    flags: dict[KeyPath, str] = field(default_factory=dict)
    variables: dict[KeyPath, str] = field(default_factory=dict)
    """The environment variable that went into a key's value."""

    def of(self, path: KeyPath) -> str:
        """The place of a key, or of the nearest key around it that was written."""
        for around in prefixes(path):
            if around in self.flags:
                return self.flags[around]
            if around in self.lines:
                return str(self.lines[around])
        return self.file

    def describe(self, problem: Problem, sources: Mapping[KeyPath, KeyPath]) -> Fault:
        """The problem, at its place.

        `sources` says which values were written under another key. A fault inside such a value
        is placed where the value was written; a fault of the whole value, where it is used.
        """
        written = _trace(problem.path, sources, whole=False)
        origin = _trace(problem.path, sources, whole=True)
        note = ""
        if origin[: len(written)] == written:  # A choice or a constant, under its own name.
            written = origin
        else:
            note = f" (its value is {dotted(origin)}, from {self.of(origin)})"
        if not note and written[:1] != problem.path[:1]:
            note = f" (written at {dotted(written)})"
        if origin in self.variables:
            note += f" (with the environment variable {self.variables[origin]})"
        line = next((self.lines[each] for each in prefixes(written) if each in self.lines), NO_LINE)
        return line, f"{self.of(written)}: {problem}{note}"


def _trace(path: KeyPath, sources: Mapping[KeyPath, KeyPath], *, whole: bool) -> KeyPath:
    remaining = dict(sources)  # Each is followed once, so that the walk ends.
    while around := next((p for p in prefixes(path)[0 if whole else 1 :] if p in remaining), None):
        path = (*remaining.pop(around), *path[len(around) :])
    return path


def prefixes(path: KeyPath) -> list[KeyPath]:
    """The path and all that enclose it, longest first."""
    return [path[:length] for length in range(len(path), -1, -1)]


def paths_in(value: Any, path: KeyPath) -> Iterator[KeyPath]:
    """`path`, and that of everything inside its value."""
    yield path
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from paths_in(item, (*path, key))


def misspelt(name: str, known: Iterable[Any]) -> str | None:
    """The known name that `name` is close to. Names that differ in a number are both meant."""
    match = nearest(name, known, cutoff=0.8)
    return match if match and re.sub(r"[0-9]", "", match) != re.sub(r"[0-9]", "", name) else None


def shown(value: Any) -> str:
    """A value as a message quotes it."""
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    if isinstance(value, str):
        return repr(shortened(value))
    return json.dumps(value) if value is None or isinstance(value, bool) else shortened(str(value))
