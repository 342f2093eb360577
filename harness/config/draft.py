"""An experiment as it was written, before it is validated."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.config.document import Unreadable, from_python, parse, read_text
from harness.config.problems import ConfigError, Fault, Line, Places, Problem, shown
from optimizer_registry.errors import KeyPath

Source = str | os.PathLike[str] | Mapping[str, Any]


@dataclass
class Draft:
    """A mapping, where each of its keys was written, and the faults that were found so far."""

    raw: dict[Any, Any]
    places: Places
    faults: list[Fault] = field(default_factory=list)
    blanks: set[KeyPath] = field(default_factory=set)
    """The keys that have nothing after their colon."""
    lacks_values: bool = False
    """Whether a variable could not be replaced. Validating would report its key again."""

    def note(self, problem: Problem) -> None:
        self.faults.append(self.places.describe(problem, {}))

    def error(self, *more: Fault) -> ConfigError:
        faults = sorted([*self.faults, *more], key=lambda fault: fault[0])
        return ConfigError.listing(text for _, text in faults)


def draft_of(source: Source) -> Draft:
    """One file or mapping by itself."""
    if not isinstance(source, Mapping):
        return parse_draft(text_of(source), str(source))
    try:
        return Draft(from_python(source).value, Places("experiment"))
    except Problem as problem:
        raise ConfigError(f"experiment: {problem}") from None


def text_of(file: str | os.PathLike[str]) -> str:
    try:
        return read_text(Path(file))
    except Unreadable as error:
        raise ConfigError(f"{file}:{error.line}: {error.message}") from None


def parse_draft(text: str, name: str) -> Draft:
    try:
        document = parse(text)
    except Unreadable as error:
        raise ConfigError(f"{name}:{error.line}: {error.message}") from None
    if document.value is None:
        raise ConfigError(f"{name}:1: the file is empty; `harness init DIR` writes an example")
    if not isinstance(document.value, dict):
        raise ConfigError(
            f"{name}:{document.lines[()]}: expected keys such as 'entrypoint: trial:MyTrial', "
            f"not {shown(document.value)}"
        )
    lines = {path: Line(name, number) for path, number in document.lines.items()}
    faults = [(Line(name, n), f"{name}:{n}: {problem}") for n, problem in document.faults]
    return Draft(document.value, Places(name, lines), faults, document.blanks)
