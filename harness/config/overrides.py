"""Applies `--set key.path=value` to a parsed experiment."""

from __future__ import annotations

import re
import shlex
from typing import Any

from harness.config.document import MAX_DEPTH, Unreadable, parse
from harness.config.extending import KEY as EXTENDS
from harness.config.models import Period
from harness.config.problems import Places, Problem, misspelt, shown
from harness.config.sweeps import check_is_one_value
from optimizer_registry.errors import KeyPath, dotted

_AMOUNTS = (("searcher", "max_length"), ("min_validation_period",), ("min_checkpoint_period",))


def flag_text(override: str) -> str:
    """The flag as messages name it."""
    plain = override.isprintable() and len(override) <= 200
    return f"--set {shlex.quote(override) if plain else shown(override)}"


def apply_override(raw: dict[Any, Any], override: str, places: Places) -> None:
    """Edits `raw`, and notes in `places` which keys now come from the flag. Raises Problem."""
    key, equals, text = override.partition("=")
    names = re.sub(r"\[([0-9]+)\]", r".\1", key.strip()).split(".")
    if not equals or not all(names) or len(names) > MAX_DEPTH:
        raise Problem((), "expected KEY=VALUE, such as hyperparameters.lr=0.01")
    if names[0] == EXTENDS:
        raise Problem((), "flags apply after the bases are read; write `extends` in the file")
    value = _value(text)
    if names[0] == "checkpoint_storage" and isinstance(raw.get(names[0]), str):
        raw[names[0]] = {"url": raw[names[0]]}

    container: Any = raw
    path: KeyPath = ()
    while True:
        key, names = _next_key(container, names, path, places)
        if path in _AMOUNTS and key in Period.model_fields:
            container.clear()  # A new unit replaces the file's.
        path = (*path, key)
        if not names:
            break
        if (container.get(key) if isinstance(container, dict) else container[key]) is None:
            container[key] = {}
            places.flags[path] = flag_text(override)
        container = container[key]
    if value == text.strip():  # Text, and not in quotes.
        check_is_one_value(path, value, container)
    container[key] = value
    for table in (places.lines, places.flags):
        for replaced in [each for each in table if each[: len(path)] == path]:
            del table[replaced]
    places.flags[path] = flag_text(override)


def _value(text: str) -> Any:
    if text.strip() == "-":  # YAML would read a list of one null.
        return "-"
    try:
        document = parse(text)
    except Unreadable as error:
        raise Problem((), f"the value is read as YAML: {error.message}") from None
    if document.faults:
        raise document.faults[0][1]
    return document.value


def _next_key(
    container: Any, names: list[str], path: KeyPath, places: Places
) -> tuple[Any, list[str]]:
    """The key of `container` that `names` starts with, and the names that remain."""
    name, rest = names[0], names[1:]
    is_number = re.fullmatch(r"[0-9]{1,9}", name)
    if isinstance(container, list):
        if not is_number or int(name) >= len(container):
            message = f"is a list of {len(container)}, counted from 0, so it has no {shown(name)}"
            raise Problem(path, message)
        return int(name), rest
    if not isinstance(container, dict):
        raise Problem(path, f"is {shown(container)}, so it has no {shown(name)}; set it as a whole")
    for length in range(len(names), 0, -1):  # A key may itself contain dots.
        if (key := ".".join(names[:length])) in container:
            return key, names[length:]
    if path[:1] == ("hyperparameters",) and "type" not in container:
        _refuse_misspelling(name, [key for key in container if (*path, key) in places.lines], path)
    return (int(name) if is_number else name), rest


def _refuse_misspelling(name: str, written: list[Any], path: KeyPath) -> None:
    """Any name is a valid hyperparameter, so a misspelt one would silently change nothing."""
    if match := misspelt(name, written):
        raise Problem(
            (*path, name),
            f"not in the file's {dotted(path)}, where a name this close to another must be "
            f"declared; did you mean {match!r}?",
        )
