"""Tells a Determined project from a native one, without importing either."""

import ast
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from harness.determined.entrypoint import is_command

_SIGNS = ("determined.", "harness.determined.", "harness.pytorch.")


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
