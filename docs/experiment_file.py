"""Rewrites the tables of experiment-file.md from the models. Run it after changing a model."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from harness.config import Config
from harness.config.explain import is_model, members
from harness.config.ranges import KINDS

PAGE = Path(__file__).with_name("experiment-file.md")
MARKER = "<!-- The rest is written by `python docs/experiment_file.py`. -->"

_WORDS = {int: "integer", float: "number", bool: "boolean", str: "text", Any: "any"}


def render() -> str:
    prose = PAGE.read_text("utf-8").partition(MARKER)[0]
    parts = [prose + MARKER, "## Keys", _table(Config)]
    for model in _sections(Config, set()):
        parts += [f"### {_title(model)}", _summary(model), _table(model)]
    parts.append("## Types of hyperparameter")
    for name, model in KINDS.items():
        parts += [f"### `type: {name}`", _summary(model), _table(model, skip="type")]
    return "\n\n".join(part for part in parts if part) + "\n"


def _sections(annotation: Any, seen: set[Any]) -> Iterator[type[BaseModel]]:
    """Every model below `annotation`, once, each followed by those inside it."""
    for member in members(annotation):
        if member in seen:
            continue
        if not is_model(member):
            inner = get_args(member) if get_origin(member) in (dict, list) else ()
        else:
            seen.add(member)
            if member is not Config:
                yield member
            inner = tuple(field.annotation for field in member.model_fields.values())
        for each in inner:
            yield from _sections(each, seen)


def _table(model: type[BaseModel], skip: str = "") -> str:
    rows = [("Key", "Value", "Default", "Meaning"), ("---",) * 4]
    rows += [
        (f"`{name}`", _kind(field.annotation), _default(field), _one_line(field.description))
        for name, field in model.model_fields.items()
        if name != skip
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _kind(annotation: Any) -> str:
    return " or ".join(map(_member, members(annotation)))


def _member(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if is_model(kind):
        return f"[{_title(kind).lower()}](#{_title(kind).lower().replace(' ', '-')})"
    if origin is Literal:
        return ", ".join(map(_code, arguments))
    if origin in (dict, list, tuple):
        container = "mapping" if origin is dict else "list"
        return container if arguments[-1] is Any else f"{container} of {_kind(arguments[-1])}"
    return _WORDS[kind]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if value in (None, "", [], {}) or isinstance(value, BaseModel) else _code(value)


def _title(model: type[BaseModel]) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", " ", model.__name__.removesuffix("Spec")).capitalize()


def _summary(model: type[BaseModel]) -> str:
    return _one_line(model.__doc__)


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "\\|").replace("<", "&lt;")


def _code(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
