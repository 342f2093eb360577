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
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.config.fields import is_command
from harness.errors import UsageError
from harness.runs.files import refuse_newer_format
from harness.runs.paths import existing_or_expanded

if TYPE_CHECKING:
    from harness.runs.checkpoints import Checkpoint

STATE_FILE = "state_dict.pth"
MEMO, MEMO_FORMAT = "harness.determined", 1
LITERAL_SECTIONS = "data", "description", "entrypoint", "hyperparameters", "name"
"""Determined has no references, so there `${name}` is the project's own business."""
_SIGNS = ("determined.", "harness.determined.", "harness.pytorch.")
_START = re.compile(
    r"""-m\s+(?!determined\.|torch\.distributed\.)(?P<module>[\w.]+)
    | (--trial[=\s]\s*|determined\.exec\.harness\s+)(?P<trial>[\w.]+):
    | (?<!\S)(['"](?P<quoted>[^'"]+\.py)['"] | (?P<script>[^\s=]+\.py))(?!\S)""",
    re.VERBOSE,
)


def needs_translation(raw: dict[str, Any], home: Path) -> bool:
    """A trial that has been rewritten for the harness does too, if it uses old checkpoints."""
    entrypoint, weights = raw.get("entrypoint"), raw.get("initial_weights")
    is_old = isinstance(weights, str) and state_file(weights, home)
    starts_there = entrypoint and (is_old or "latest_checkpoint" in raw)
    return bool(starts_there) or is_determined(entrypoint, home)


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


def is_pytorch_trial(trial: Any) -> bool:
    """Whether this is such a class, or a `partial` of one."""
    bases = getattr(getattr(trial, "func", trial), "__mro__", ())
    return any(each.__module__ == "harness.determined.trial" for each in bases)


def is_determined(entrypoint: Any, folder: Path) -> bool:
    """Whether its code imports Determined's names; or it is a command that does not use ours."""
    if not (start := start_of(entrypoint)):
        return is_command(entrypoint)
    if is_command(entrypoint) and re.search(r"\bdetermined\.(launch|exec)\.", str(entrypoint)):
        return True
    names = [f"{name}." for module in modules_of(start, folder) for name in _imported_in(module)]
    if any(name.startswith(_SIGNS) for name in [f"{start}.", *names]):
        return True
    return is_command(entrypoint) and not any(name.startswith("harness.") for name in names)


def start_of(entrypoint: Any) -> str | Path | None:
    """The module or the script that the project's own code begins with, past any launcher."""
    if not is_command(entrypoint):
        return entrypoint.partition(":")[0] if isinstance(entrypoint, str) else None
    text = entrypoint if isinstance(entrypoint, str) else " ".join(entrypoint)
    if not (found := _START.search(text)):
        return None
    script = found["script"] or found["quoted"]
    if script and isinstance(entrypoint, list):  # Its name may have spaces.
        script = next(word for word in entrypoint if script in word)
    return Path(os.path.expandvars(script)) if script else found["module"] or found["trial"]


def has_code(start: str | Path, folder: Path) -> bool:
    """Whether the script or the module would be found if this were the project's folder."""
    if isinstance(start, Path):
        return os.path.isfile(folder / start)
    top = start.partition(".")[0]
    # An editable install has a finder of its own.
    is_installed = top in sys.modules or (top.isidentifier() and find_spec(top))
    return bool(is_installed or _places_of(top, folder))


@dataclass(frozen=True)
class Module:
    """One of a project's files, parsed."""

    name: str
    package: list[str]
    file: Path
    tree: ast.Module


def modules_of(start: str | Path, folder: Path) -> Iterator[Module]:
    """A script, or the module of that name; and then the project's modules that it leads to."""
    top, roots = "", [folder]
    if isinstance(start, Path):
        waiting, roots = [], [(folder / start).parent, folder]
        if script := _parse("__main__", [], folder / start):
            yield script
            waiting = _imported_in(script)
    else:
        top, waiting = start.partition(".")[0], [start, f"{start}.__main__"]
    outside = [Path(place).parent for place in _places_of(top, folder) if place]
    seen = {""}
    while waiting:
        name = waiting.pop(0)
        parts = name.split(".")
        if name in seen or parts[0] in ("harness", "determined"):
            continue
        seen.add(name)
        waiting.append(".".join(parts[:-1]))
        # Outside the project, only the entrypoint's own package is followed.
        for root in dict.fromkeys(roots + outside if parts[0] == top else roots):
            for file, package in ((parts[-1] + ".py", parts[:-1]), ("__init__.py", parts)):
                if module := _parse(name, package, root.joinpath(*package, file)):
                    yield module
                    waiting += _imported_in(module)


def imported_by(node: ast.AST, module: Module) -> list[str]:
    """The full name of each thing that a statement imports."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    base = module.package[: len(module.package) + 1 - node.level] if node.level else []
    source = [*base, node.module] if node.module else base
    return [".".join([*source, alias.name]) for alias in node.names]


def _places_of(package: str, folder: Path) -> list[str]:
    spec = package.isidentifier() and PathFinder.find_spec(package, [str(folder), *sys.path])
    return list(spec.submodule_search_locations or [spec.origin or ""]) if spec else []


def _imported_in(module: Module) -> list[str]:
    return [name for node in ast.walk(module.tree) for name in imported_by(node, module)]


def _parse(name: str, package: list[str], file: Path) -> Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Module(name, package, file, ast.parse(file.read_bytes()))
    except (OSError, SyntaxError, ValueError):  # Importing it will say what is wrong.
        return None
