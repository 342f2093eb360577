"""`--set lr=0.1,0.01` is a sweep in Hydra, and mere text in YAML. This says how to run one."""

from __future__ import annotations

import json
import re
import shlex
import warnings
from typing import Any

from harness.config import scalars
from harness.config.problems import Problem
from harness.config.references import SECTION
from optimizer_registry.errors import KeyPath

_SEARCHED = SECTION, "data", "optimizers", "optimizations", "reproducibility", "callbacks"
_ITEM = r"[^\s,\[\]{}]+"
_SEVERAL = re.compile(rf"{_ITEM}(\s*,\s*{_ITEM})+,?")
_BRACKETED = re.compile(r"(?:choice)?\((.*)\)")  # Python's tuple, and Hydra's other spelling


def check_is_one_value(path: KeyPath, text: str, container: Any) -> None:
    """Before `text` replaces what `container` has at the end of `path`.

    Several values are refused where text cannot be meant, and get a warning where it may be.
    """
    if path[0] not in _SEARCHED or not _SEVERAL.fullmatch(text):
        return
    old = container.get(path[-1]) if isinstance(container, dict) else container[path[-1]]
    if isinstance(old, str) and "," in old:
        return
    items, key = _items_of(text), ".".join(map(str, path))
    is_nameable = path[0] == SECTION and isinstance(container, dict) and "type" not in container
    grid = f"  to try each in a grid: {_grid(key, items, is_nameable)}"
    as_list = f"  for a list: {_flags(f'{key}=[{_listed(items)}]')}"
    as_text = f"  for the text itself: {_flags(f'{key}={json.dumps(text, ensure_ascii=False)}')}"
    if not (path[0] in (SECTION, "data") or "args" in path) or path[1:] == ("global_batch_size",):
        raise Problem(path, f"takes one value, not several\n{grid}")
    remedies = "\n".join([grid, as_list, as_text])
    if not _may_be_text(path, old, items):
        is_decimal = isinstance(old, float) and re.fullmatch(r"[-+]?[0-9]+,[0-9]+", text)
        point = f" (for a decimal, write {text.replace(',', '.')})" if is_decimal else ""
        raise Problem(path, f"takes one value, not several{point}\n{remedies}")
    warnings.warn(f"--set {key}: {text!r} is taken as one text.\n{remedies}", stacklevel=1)


def _items_of(text: str) -> list[str]:
    """Placeholders, if commas do not separate values, as in `range(1,5)` or `1,other.key=2`."""
    inside = found[1] if (found := _BRACKETED.fullmatch(text)) else text
    return ["FIRST", "SECOND"] if re.search("[()=]", inside) else re.findall(_ITEM, inside)


def _may_be_text(path: KeyPath, old: Any, items: list[str]) -> bool:
    if old is not None and not (isinstance(old, str) and old.startswith("${")):
        return isinstance(old, str)
    return path[0] == "data" or any(isinstance(scalars.meaning(item), str) for item in items)


def _grid(key: str, items: list[str], is_hyperparameter: bool) -> str:
    choices = f"{{type: categorical, vals: [{_listed(items)}]}}"
    if is_hyperparameter:
        return _flags("searcher.name=grid", f"{key}={choices}")
    name = f"{SECTION}.{key.replace('.', '_')}"
    return _flags("searcher.name=grid", f"{name}={choices}", f"{key}=${{{name}}}")


def _listed(items: list[str]) -> str:
    return ", ".join(items)


def _flags(*overrides: str) -> str:
    return " ".join(f"--set {shlex.quote(each)}" for each in overrides)
