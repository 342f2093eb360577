"""An experiment file once it is read: a space of hyperparameters, and a Config for each point."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

from harness.config.explain import validate
from harness.config.models import Config
from harness.config.problems import ConfigError, Fault, Places, Problem, prefixes
from harness.config.ranges import Categorical, Constant, Range, declarations, kind_of, stray_ranges
from harness.config.references import SECTION, Substitution, TooLarge, Unavailable, Undrawn
from optimizer_registry.errors import KeyPath

Values = Mapping[tuple[str, ...], Any]
"""A value for some of the searched hyperparameters, by their paths."""

MAX_COMBINATIONS = 64
_FIRST: Values = MappingProxyType({})


class Experiment:
    """What `load` returns. Every choice of every categorical has been validated."""

    def __init__(self, raw: dict[str, Any], project: Path, places: Places) -> None:
        self.raw = raw
        """With its bases, flags and variables, but its ranges and references as written."""
        self.project = project
        """The folder that the entrypoint is imported from."""
        self.space: dict[tuple[str, ...], Range] = {}
        """The searched hyperparameters."""
        self._places = places
        self._constants: dict[KeyPath, Any] = {}
        self._unreadable: dict[KeyPath, Undrawn] = {}
        self._declaration_problems = list(self._read_declarations())

    @cached_property
    def config(self) -> Config:
        """The Config with each range at its first value."""
        return self.resolve()

    def resolve(self, values: Values = _FIRST) -> Config:
        """The Config of one trial. A range that `values` lacks takes its first value."""
        if unknown := [path for path in values if path not in self.space]:
            raise KeyError(f"not searched hyperparameters: {unknown}")
        config, problems = self._attempt(values)
        if config is None or problems:
            raise ConfigError.listing(text for _, text in sorted(self._locate(problems, values)))
        return config

    def error(self, path: KeyPath, message: str, values: Values = _FIRST) -> ConfigError:
        """An error at the line, or the flag, that gave the key its value under `values`."""
        return ConfigError(self._locate([Problem(tuple(path), message)], values)[0][1])

    def points_to_check(self) -> Iterator[Values]:
        """The points at which to check the file: each choice, and both ends of each interval.

        Choices are tried in all their combinations, if there are few.
        """
        choices = {p: each.vals for p, each in self.space.items() if isinstance(each, Categorical)}
        combine = math.prod(map(len, choices.values())) <= MAX_COMBINATIONS
        for combination in itertools.product(*choices.values()) if combine else [()]:
            yield dict(zip(choices, combination, strict=False))
        for path, each in self.space.items():
            if not (combine and path in choices):
                yield from ({path: value} for value in each.values_to_check[1:])

    def faults(self) -> list[Fault]:
        """Everything that is wrong with the file: the line, and the whole message."""
        problems = [*self._declaration_problems, *self._missing_counts()]
        problems += stray_ranges(self.raw.get("optimizers"), ("optimizers",))
        faults = self._locate(problems, None)
        for values in self.points_to_check():
            problems = self._attempt(values)[1]
            faults += self._locate(problems, values)
            if any(isinstance(problem, TooLarge) for problem in problems):
                break
        return faults

    def _read_declarations(self) -> Iterator[Problem]:
        written = self.raw.get(SECTION)
        found = dict(declarations(written)) if isinstance(written, dict) else {}
        for path, declaration in found.items():
            if declaration["type"] == "const" and "val" in declaration:
                self._constants[path] = declaration["val"]
        constants = self._hyperparameters(dict.fromkeys(found, Undrawn()) | self._constants)
        for path, declaration in found.items():
            if problems := self._read_declaration(path, declaration, Substitution(constants)):
                self._unreadable[path] = Undrawn()
                yield from problems

    def _read_declaration(
        self, path: KeyPath, declaration: dict[Any, Any], substitution: Substitution
    ) -> list[Problem]:
        at = (SECTION, *path)
        try:
            kind = kind_of(declaration)
        except Problem as problem:
            return [problem.under(at)]
        # Bounds are needed before any draw. Values keep their references until after it.
        try:
            fields = {
                key: value
                if key == "val" or isinstance(value, list)
                else substitution.apply(value, (*at, key))
                for key, value in declaration.items()
            }
        except TooLarge as problem:
            return [problem]
        if substitution.problems:
            return substitution.problems
        parsed, problems = validate(kind, fields)
        if parsed is None:
            return [problem.under(at) for problem in problems]
        problems = list(stray_ranges(declaration.get("vals"), (*at, "vals")))
        if not problems and not isinstance(parsed, Constant):
            self.space[path] = parsed
        return problems

    def _missing_counts(self) -> Iterator[Problem]:
        searcher = self.raw.get("searcher")
        if isinstance(searcher, dict) and searcher.get("name") == "grid":
            for path, each in self.space.items():
                if not isinstance(each, Categorical) and each.count is None:
                    message = "required by the grid searcher: how many values to try"
                    yield Problem((SECTION, *path, "count"), message)

    def _hyperparameters(self, chosen: Mapping[KeyPath, Any]) -> Any:
        """The `hyperparameters` section, with values in place of declarations."""

        def fill(value: Any, path: KeyPath) -> Any:
            if path in chosen:
                return chosen[path]
            if isinstance(value, dict):
                return {key: fill(item, (*path, key)) for key, item in value.items()}
            return value

        return fill(self.raw.get(SECTION), ())

    def _substitute(self, values: Values) -> tuple[dict[str, Any] | None, Substitution]:
        first = {path: each.values_to_check[0] for path, each in self.space.items()}
        chosen = {**self._constants, **self._unreadable, **first, **values}
        hyperparameters = self._hyperparameters(chosen)
        substitution = Substitution(hyperparameters)
        try:
            return substitution.apply(self.raw | {SECTION: hyperparameters}), substitution
        except TooLarge as problem:
            substitution.problems.append(problem)
            return None, substitution

    def _attempt(self, values: Values) -> tuple[Config | None, list[Problem]]:
        data, substitution = self._substitute(values)
        if data is None:
            return None, substitution.problems
        config, problems = validate(Config, data)
        # A value that could not be made is reported where it is declared, not where it is used.
        excused = substitution.failed | {(SECTION, *path) for path in self._unreadable}
        own = [problem for problem in problems if excused.isdisjoint(prefixes(problem.path))]
        references = [each for each in substitution.problems if not isinstance(each, Unavailable)]
        return config, [*references, *own]

    def _locate(self, problems: list[Problem], values: Values | None) -> list[Fault]:
        """Each problem's line and message. With no `values`, paths are taken as written."""
        sources = dict(self._sources(values)) if problems and values is not None else {}
        return [self._places.describe(problem, sources) for problem in problems]

    def _sources(self, values: Values) -> Iterable[tuple[KeyPath, KeyPath]]:
        """For each value that is written under another key, that key."""
        yield from self._substitute(values)[1].sources.items()
        for path in self._constants:
            yield (SECTION, *path), (SECTION, *path, "val")
        for path, each in self.space.items():
            value = values.get(path, each.values_to_check[0])
            if isinstance(each, Categorical) and value in each.vals:
                yield (SECTION, *path), (SECTION, *path, "vals", each.vals.index(value))
