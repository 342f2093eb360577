"""Rewrites the list of keys in experiment-file.md from the models. Run it after changing one."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from harness.config import Config
from harness.config.explain import is_model, members
from harness.config.models import Distributed, Optimizations, Period, Resources, Searcher
from harness.config.ranges import KINDS
from optimizer_registry.spec import Group, OptimizerSpec, Schedule, Span

PAGE = Path(__file__).with_name("experiment-file.md")
MARKER = "<!-- The rest is written by `python docs/experiment_file.py`. -->"

# These are long, or have several uses. Any other model's keys are listed under the key that has it.
SECTIONS = (
    *(Searcher, Optimizations, Resources, Distributed, Period),
    *(OptimizerSpec, Group, Schedule, Span),
)

_WORDS = {int: "integer", float: "number", bool: "boolean", str: "text", Any: "any"}


def render() -> str:
    prose = PAGE.read_text("utf-8").partition(MARKER)[0]
    parts = [prose + MARKER, "## The top level", "\n".join(_keys(Config))]
    for model in SECTIONS:
        parts += [f"## {_title(model)}", _one_line(model.__doc__), "\n".join(_keys(model))]
    parts += ["## Types of hyperparameter", "\n".join(_hyperparameter_types())]
    return "\n\n".join(parts) + "\n"


def _hyperparameter_types() -> Iterator[str]:
    for name, model in KINDS.items():
        yield f"- `type: {name}`: {_one_line(model.__doc__)}"
        yield from (f"  {line}" for line in _keys(model, skip="type"))


def _keys(model: type[BaseModel], skip: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        if name == skip:
            continue
        nested = [each for each in _models_in(field.annotation) if each not in SECTIONS]
        meaning = _one_line(field.description or (nested[0].__doc__ if nested else None))
        facts = ", ".join(filter(None, [_kind_unless_plain(field), _default(field)]))
        yield f"- `{name}`" + (f" ({facts})" if facts else "") + (f": {meaning}" if meaning else "")
        yield from (f"  {line}" for each in nested for line in _keys(each))


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    for member in members(annotation):
        if is_model(member):
            yield member
        elif get_origin(member) in (dict, list):
            yield from _models_in(get_args(member)[-1])


def _kind_unless_plain(field: FieldInfo) -> str:
    """A default shows that a value is a number, a boolean or text."""
    is_plain = all(member in _WORDS for member in members(field.annotation))
    return "" if is_plain and _default(field).startswith("default") else _kind(field.annotation)


def _kind(annotation: Any) -> str:
    return " or ".join(filter(None, map(_member, members(annotation))))


def _member(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if is_model(kind):
        return f"[{_title(kind).lower()}](#{_title(kind).lower()})" if kind in SECTIONS else ""
    if origin is Literal:
        return ", ".join(map(_code, arguments))
    if origin in (dict, list, tuple):
        container = "mapping" if origin is dict else "list"
        items = "" if arguments[-1] is Any else _kind(arguments[-1])
        return f"{container} of {items}" if items else container
    return _WORDS[kind]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    is_empty = value in (None, "", [], {}) or isinstance(value, BaseModel)
    return "" if is_empty else f"default {_code(value)}"


def _title(model: type[BaseModel]) -> str:
    return model.__name__.removesuffix("Spec")


def _one_line(text: str | None) -> str:
    return re.sub(r"\s+", " ", text or "").strip().replace("<", "&lt;")


def _code(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
