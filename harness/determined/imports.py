"""Lends our modules the name `determined`, for as long as a project runs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.determined.errors import Absent, Unsupported
from harness.project import forgetting_imports

STAND_IN = str(Path(__file__).with_name("standin"))
_HOMES = {
    "determined": "harness.determined",
    "determined.core": "harness.determined.core",
    "determined.errors": "harness.determined.errors",
    "determined.horovod": "harness.determined.horovod",
    "determined.pytorch": "harness.determined.pytorch",
    "determined.pytorch.samplers": "harness.determined.samplers",
    "determined.tensorboard": "harness.determined.tensorboard",
    "determined.tensorboard.metric_writers": "harness.determined.tensorboard",
    "determined.tensorboard.metric_writers.pytorch": "harness.determined.tensorboard",
    "determined.transformers": "harness.determined.transformers",
}
_REFUSED_ON_USE = {
    "determined.experimental": "it needs a Determined master",
    "determined.util": "it is Determined's own toolbox",
}
_OTHER_APIS = {
    "determined": ("keras", "estimator", "searcher"),
    "determined.pytorch": ("deepspeed", "dsat", "lightning", "experimental"),
}


@contextmanager
def standing_in() -> Iterator[None]:
    """Make `import determined` find us. A real one is back in its place afterwards."""
    if STAND_IN in sys.path:
        yield
        return
    real = _unload()
    sys.path.insert(0, STAND_IN)
    try:
        yield
    finally:
        with suppress(ValueError):  # The project's own code may have rewritten the path.
            sys.path.remove(STAND_IN)
        with suppress(ValueError):
            sys.meta_path.remove(_FINDER)
        _unload()
        sys.modules.update(real)


def take_the_name() -> None:
    """Called by the stand-in as it is imported, to be replaced by a package of aliases."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    del sys.modules["determined"]
    import_module("determined")


@contextmanager
def import_from_path(path: str | os.PathLike[str]) -> Iterator[None]:
    """Import from a folder, such as a checkpoint's `code`, whose modules may share our names.

    They may import `determined`.
    """
    entry = os.path.abspath(path)
    has_its_own = os.path.isfile(os.path.join(entry, "determined", "__init__.py"))
    with nullcontext() if has_its_own else standing_in(), forgetting_imports(Path(entry)):
        sys.path.insert(0, entry)
        try:
            yield
        finally:
            sys.path.remove(entry)


class _Aliases(MetaPathFinder, Loader):
    """Makes each module of `determined` that a project imports, from ours or as a refusal."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "determined":
            return None
        if name not in _HOMES and not _reason_to_refuse(name):
            raise Unsupported(name)
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        home = import_module(_HOMES[name]) if name in _HOMES else None
        for special in ("__all__", "__version__"):
            if hasattr(home, special):
                setattr(module, special, getattr(home, special))
        vars(module)["__getattr__"] = partial(_attribute, name, home)


_FINDER = _Aliases()


def _attribute(module: str, home: ModuleType | None, name: str) -> Any:
    path = f"{module}.{name}"
    if path in _HOMES or path in _REFUSED_ON_USE or name in _OTHER_APIS.get(module, ()):
        return import_module(path)
    if not name.startswith("_") or name in getattr(home, "__all__", ()):
        if reason := _reason_to_refuse(module):
            return Absent(path, reason)
        if hasattr(home, name):
            return getattr(home, name)
    raise AttributeError(f"{path} is not among the names of Determined that the harness offers")


def _reason_to_refuse(name: str) -> str | None:
    return _REFUSED_ON_USE.get(".".join(name.split(".")[:2]))


def _unload() -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] == "determined"]
    return {name: sys.modules.pop(name) for name in names}
