"""Paths and URLs as users write them: with `~`, `$NAME` and `${NAME}`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from harness.errors import UsageError

_VARIABLE = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{([^}]+)\})", re.ASCII)


def expand(path: str, variables: Mapping[str, str] = {}) -> str:
    """`variables` come before the environment's. `$$` is a dollar sign."""

    def value(found: re.Match[str]) -> str:
        if not (name := found[1] or found[2]):
            return "$"
        if not name.isidentifier():
            raise UsageError(f"{path} has {found[0]}, but only $NAME and ${{NAME}} are expanded.")
        # An empty one would turn $SCRATCH/runs into /runs.
        if text := variables.get(name, os.environ.get(name)):
            return text
        raise UsageError(
            f"{path} uses the variable {name}, which is not set. Set it, or write $$ for a $."
        )

    return os.path.expanduser(_VARIABLE.sub(value, path))


def existing_or_expanded(path: str | os.PathLike[str], variables: Mapping[str, str] = {}) -> str:
    """For a path that is to be opened: what is there under its very name comes first."""
    path = os.fspath(path)
    literal = os.path.expanduser(path)
    return literal if "$" not in path or exists(literal) else expand(path, variables)


def within(project: Path, path: str) -> str:
    """A URL as it is, and a path made absolute."""
    return path.rstrip("/") if "://" in path else os.path.abspath(project / path)


def exists(location: str) -> bool:
    if "://" not in location:
        return os.path.exists(location)
    from harness.runs.storage import Storage  # Too slow to import for `ls`.

    with suppress(Exception):  # Each file system has exceptions of its own.
        return bool(Storage(location).names())
    return False
