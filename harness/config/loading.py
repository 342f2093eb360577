"""Reads an experiment file, and writes one."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from harness.config import scalars
from harness.config.document import Document, Unreadable, from_python, parse, read_text
from harness.config.experiment import Experiment
from harness.config.models import Config
from harness.config.overrides import apply_override, flag_text
from harness.config.problems import ConfigError, Places, Problem, shown
from harness.config.references import SECTION, escaped


def load(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    project: Path | None = None,
    adapt: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
) -> Experiment:
    """Reads and validates an experiment, or raises a ConfigError that lists all its faults.

    Args:
        source: A YAML file, or the mapping that one would hold.
        overrides: Each as `key.path=value`, with the value in YAML.
        project: Where the entrypoint is imported from. By default the file's folder, or for a
            mapping the working directory.
        adapt: Rewrites the mapping after the overrides and before validation. It may raise
            `Problem(path, message)`, which is reported at that key's line.
    """
    is_file = not isinstance(source, Mapping)
    name = str(source) if is_file else "experiment"
    document = _read(source, name)
    raw, places = document.value, Places(name, document.lines)

    faults = [(line, f"{name}:{line}: {problem}") for line, problem in document.faults]
    for override in overrides:
        try:
            apply_override(raw, override, places)
        except Problem as problem:
            faults.append((0, f"{flag_text(override)}: {problem}"))
    if adapt is not None:
        try:
            raw = adapt(raw)
        except Problem as problem:
            raise _error([*faults, places.describe(problem, {})]) from None

    folder = project or (Path(name).parent if is_file else Path.cwd())
    experiment = Experiment(raw, Path(folder).resolve(), places)
    if faults := faults + experiment.faults():
        raise _error(faults)
    return experiment


def _read(source: str | os.PathLike[str] | Mapping[str, Any], name: str) -> Document:
    try:
        if isinstance(source, Mapping):
            return from_python(source)
        document = parse(read_text(Path(source)))
    except Unreadable as error:
        raise ConfigError(f"{name}:{error.line}: {error.message}") from None
    except Problem as problem:
        raise ConfigError(f"{name}: {problem}") from None
    if document.value is None:
        raise ConfigError(f"{name}:1: the file is empty; `harness init DIR` writes an example")
    if not isinstance(document.value, dict):
        raise ConfigError(
            f"{name}:{document.lines[()]}: expected keys such as 'entrypoint: trial:MyTrial', "
            f"not {shown(document.value)}"
        )
    return document


def _error(faults: list[tuple[int, str]]) -> ConfigError:
    return ConfigError.listing(text for _, text in sorted(faults, key=lambda fault: fault[0]))


def dump_yaml(config: Config) -> str:
    """An experiment file that loads back as `config`, with its defaults written out."""
    data = escaped(config.model_dump(exclude_none=True))
    data[SECTION] = {name: _as_constant(value) for name, value in data[SECTION].items()}
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)


def _as_constant(value: Any) -> Any:
    """Keeps a mapping that has a `type` from being read back as a range."""
    if not isinstance(value, dict):
        return value
    if "type" in value:
        return {"type": "const", "val": value}
    return {name: _as_constant(item) for name, item in value.items()}


class _Dumper(yaml.SafeDumper):
    """Writes text so that it reads back unchanged, in YAML 1.2 as in 1.1."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None
        if not (data.isascii() and data.isprintable()):
            style = '"'
        elif not isinstance(scalars.meaning(data), str) or ":" in data:
            style = "'"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)
