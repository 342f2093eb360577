"""Imports from the folder that holds an experiment file."""

from __future__ import annotations

import importlib
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.errors import UsageError
from optimizer_registry.importing import find_object


class ObjectNotFound(UsageError):
    """`module:name` names nothing. Errors inside a module that exists are never this."""


@contextmanager
def enter_project(folder: Path) -> Iterator[None]:
    """Makes `folder` the working directory, and the first place that imports look."""
    previous, entry = os.getcwd(), str(Path(folder).resolve())
    try:
        os.chdir(entry)
    except OSError as error:
        raise UsageError(f"{folder}: cannot enter the project: {error.strerror}") from None
    sys.path.insert(0, entry)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        with suppress(ValueError):  # The project's own code may have rewritten the path.
            sys.path.remove(entry)
        os.chdir(previous)


@contextmanager
def forgetting_imports(folder: Path) -> Iterator[None]:
    """Lets the project's modules load as they would in a new process, and unloads them after.

    Many projects have a `trial.py`, and one process may look at several.
    """
    folder = Path(folder).resolve()
    hidden = _unload({name for name in _top_level_names(folder) if _is_shadowed(name, folder)})
    before = set(sys.modules)
    try:
        yield
    finally:
        added = (name for name in set(sys.modules) - before if "." not in name)
        _unload({name for name in added if _belongs_to(name, folder)})
        sys.modules.update(hidden)


def _unload(packages: set[str]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _top_level_names(folder: Path) -> set[str]:
    return {module.name for module in pkgutil.iter_modules([str(folder)])} - {"__main__"}


def _is_shadowed(name: str, folder: Path) -> bool:
    """Whether the project's module should replace a loaded one of the same name."""
    if name not in sys.modules or _belongs_to(name, folder):
        return False
    if name in sys.stdlib_module_names or name in ("harness", "optimizer_registry"):
        return False
    return name == "registry" or not any(map(_is_installed, _places(name)))


def _belongs_to(name: str, folder: Path) -> bool:
    """Whether a module is the project's own, as against a library in its virtual environment."""
    return any(
        place.is_relative_to(folder) and not _is_installed(place.relative_to(folder))
        for place in _places(name)
    )


def _is_installed(place: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(place.parts)


def _places(name: str) -> list[Path]:
    attributes = getattr(sys.modules[name], "__dict__", {})  # Asking a lazy module would load it.
    places = [*(attributes.get("__path__") or ()), attributes.get("__file__")]
    return [Path(place).resolve() for place in places if isinstance(place, str)]


def import_object(reference: str) -> Any:
    """The object that `module:name` or `module:Outer.Inner` names."""
    return find_object(reference, ObjectNotFound)
