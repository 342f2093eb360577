"""Reads an experiment file, and writes one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from harness.config import scalars
from harness.config.draft import Draft, Source, draft_of
from harness.config.experiment import Experiment
from harness.config.extending import with_bases
from harness.config.models import Config
from harness.config.overrides import apply_override, flag_text
from harness.config.problems import NO_LINE, Problem
from harness.config.references import SECTION, escaped
from harness.config.variables import with_variables

Adapt = Callable[[dict[str, Any]], dict[str, Any]]


def load(
    source: Source,
    overrides: Sequence[str] = (),
    *,
    project: Path | None = None,
    adapt: Adapt | None = None,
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
    draft = with_variables(read(source, overrides, project))
    return validated(draft, project or folder_of(source), adapt)


def folder_of(source: Source) -> Path:
    return Path.cwd() if isinstance(source, Mapping) else Path(source).parent


def read(source: Source, overrides: Sequence[str], project: Path | None) -> Draft:
    """The source on top of its bases, and the overrides on top of that."""
    if isinstance(source, Mapping):
        draft = with_bases(draft_of(source), None, project or Path())
    else:
        draft = with_bases(draft_of(source), Path(source), Path(source).parent)
    for override in overrides:
        try:
            apply_override(draft.raw, override, draft.places)
        except Problem as problem:
            draft.faults.append((NO_LINE, f"{flag_text(override)}: {problem}"))
    return draft


def validated(draft: Draft, project: Path, adapt: Adapt | None) -> Experiment:
    if draft.lacks_values:
        raise draft.error()
    try:
        raw = adapt(draft.raw) if adapt else draft.raw
    except Problem as problem:
        raise draft.error(draft.places.describe(problem, {})) from None
    experiment = Experiment(raw, Path(project).resolve(), draft.places)
    if (faults := experiment.faults()) or draft.faults:
        raise draft.error(*faults)
    return experiment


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
