"""Tells Determined's projects and checkpoints from native ones, without importing their code.

This is all of the package that a native command loads.
"""

from __future__ import annotations

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import UsageError
from harness.runs.files import refuse_newer_format
from harness.runs.paths import existing_or_expanded

if TYPE_CHECKING:
    from harness.runs.checkpoints import Checkpoint

STATE_FILE = "state_dict.pth"
MEMO, MEMO_FORMAT = "harness.determined", 1
_SIGNS = ("determined.", "harness.determined.", "harness.pytorch.")


def needs_translation(raw: dict[str, Any], home: Path) -> bool:
    """A trial that has been rewritten for the harness does too, if it uses old checkpoints."""
    entrypoint, weights = raw.get("entrypoint"), raw.get("initial_weights")
    is_old = isinstance(weights, str) and state_file(weights, home)
    starts_there = entrypoint and (is_old or "latest_checkpoint" in raw)
    return bool(starts_there) or is_determined(entrypoint, home)


def is_command(entrypoint: Any) -> bool:
    if isinstance(entrypoint, list):
        return bool(entrypoint) and all(isinstance(word, str) for word in entrypoint)
    # `trial: MyTrial` is a slip, which has a better message waiting for it.
    return isinstance(entrypoint, str) and bool(re.match(r"\s*(\./|\S*[^\s:]\s+\S)", entrypoint))


def state_file(location: str | os.PathLike[str], home: Path = Path()) -> Path | None:
    """The file with the state, if `location` is a checkpoint of Determined's or that file."""
    try:
        path = home / existing_or_expanded(location)
    except UsageError:  # An unset variable, which whoever opens the location reports.
        return None
    candidates = [path] if path.name == STATE_FILE else []
    candidates += [path / STATE_FILE, path / "determined" / STATE_FILE]
    return next(filter(os.path.isfile, candidates), None)


def memo_of(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """What one of our checkpoints says of its `PyTorchTrial`. None for a native trial's."""
    stored = checkpoint.load("rank-0")["trial"]
    if found := stored.get(MEMO) if isinstance(stored, dict) else None:
        refuse_newer_format(found["format"], MEMO_FORMAT, f"Checkpoint {checkpoint.location}")
    return found


def is_determined(entrypoint: Any, folder: Path) -> bool:
    """Whether the entrypoint is a command, or a class whose code imports Determined's names."""
    if is_command(entrypoint):
        return True
    if not isinstance(entrypoint, str):
        return False
    module = entrypoint.partition(":")[0]
    top = module.partition(".")[0]
    roots = [folder]
    if top.isidentifier() and (spec := PathFinder.find_spec(top, [str(folder), *sys.path])):
        places = spec.submodule_search_locations or [spec.origin or ""]
        roots += [Path(place).parent for place in places if place]
    waiting, seen = [module], set()
    while waiting:
        name = waiting.pop()
        if f"{name}.".startswith(_SIGNS):
            return True
        if name not in seen and (package := name.partition(".")[0]) != "harness":
            seen.add(name)
            # Outside the project, only the entrypoint's own package is followed.
            for root in roots if package == top else roots[:1]:
                waiting += _imported_by(name, root)
    return False


def _imported_by(module: str, root: Path) -> Iterator[str]:
    parts = module.split(".")
    yield ".".join(parts[:-1])
    for file, package in ((parts[-1] + ".py", parts[:-1]), ("__init__.py", parts)):
        for node in _statements(root.joinpath(*package, file)) if module else ():
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) + 1 - node.level] if node.level else []
                source = [*base, node.module] if node.module else base
                yield from (".".join([*source, alias.name]) for alias in node.names)


def _statements(file: Path) -> Iterator[ast.AST]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.walk(ast.parse(file.read_bytes()))
    except (OSError, SyntaxError, ValueError):  # Importing it will say what is wrong.
        return iter(())
