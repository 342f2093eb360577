"""Validates against a pydantic model, and says what is wrong in the file's own terms."""

from __future__ import annotations

import re
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from harness.config import scalars
from harness.config.extending import KEY as EXTENDS
from harness.config.models import Config
from harness.config.problems import Problem, shown
from optimizer_registry.errors import KeyPath, dotted, nearest, suggestion

Model = TypeVar("Model", bound=BaseModel)

_KINDS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "string": "text",
    "list": "a list",
    "tuple": "a list",
    "dict": "a mapping",
    "model": "a mapping",
}
_BOUNDS = {
    "greater_than": "must be greater than {gt:.15g}",
    "greater_than_equal": "must be at least {ge:.15g}",
    "less_than": "must be less than {lt:.15g}",
    "less_than_equal": "must be at most {le:.15g}",
}
_YAML_1_1_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_EXAMPLES = {
    "searcher": "searcher: {metric: loss, max_length: {epochs: 10}}",
    "max_length": "max_length: {epochs: 10}",
    "recipe": "recipe: torch.AdamW",
    "base": "base: 10",
}


def validate(model: type[Model], data: Any) -> tuple[Model | None, list[Problem]]:
    """The model, or else every problem with `data`."""
    try:
        return model.model_validate(data), []
    except ValidationError as failure:
        errors = failure.errors(include_url=False)

    # A union fails once for each of its members, so the errors at one key are merged. "Wrong kind
    # of value" is dropped if another member accepted the kind and found a more precise fault.
    problems: list[Problem] = []
    mismatches: dict[KeyPath, list[ErrorDetails]] = {}
    for error in errors:
        path = _written_path(error, data)
        if _expectation(error):
            mismatches.setdefault(path, []).append(error)
        else:
            problems.append(_problem(error, path, model))
    reported = {problem.path for problem in problems}
    entered = {path[:length] for path in (*reported, *mismatches) for length in range(len(path))}
    problems += [
        Problem(path, _mismatch(errors))
        for path, errors in mismatches.items()
        if path not in reported and path not in entered
    ]
    return None, _without_duplicates(problems)


def _written_path(error: ErrorDetails, data: Any) -> KeyPath:
    """The error's place without the names of union members, or keys that a short form implies."""
    path = []
    key: Any
    for key in error["loc"]:
        if (isinstance(data, dict) and key in data) or (
            isinstance(data, list) and isinstance(key, int) and key < len(data)
        ):
            path.append(key)
            data = data[key]
    if error["type"] == "missing" and path[-1:] != list(error["loc"][-1:]):
        path.append(error["loc"][-1])
    return tuple(path)


def _expectation(error: ErrorDetails) -> str | None:
    """What was expected, if the error is that the value is of the wrong kind."""
    kind, _, fault = error["type"].partition("_")
    if kind == "literal":
        return str(error["ctx"]["expected"]).replace("False", "false")
    return _KINDS.get(kind) if fault in ("type", "parsing", "from_float", "number") else None


def _mismatch(errors: list[ErrorDetails]) -> str:
    value = errors[0]["input"]
    expected = " or ".join(dict.fromkeys(str(_expectation(error)) for error in errors))
    if errors[0]["loc"][-1:] == ("[key]",):
        return f"a name here must be {expected}; put it in quotes"
    return f"expected {expected}, not {shown(value)}{_remedy(value, expected)}"


def _remedy(value: Any, expected: str) -> str:
    if not isinstance(value, str):
        if expected == "text" and isinstance(value, int | float):
            return "; put it in quotes"
        return ""
    if hint := suggestion(value, re.findall(r"'([^']*)'", expected), None):
        return hint
    if "true or false" in expected and value.lower() in _YAML_1_1_BOOLEANS:
        return f"; write {_YAML_1_1_BOOLEANS[value.lower()]}"
    if value == "None":
        return "; for no value, write null"
    if "number" in expected or "true or false" in expected:
        if not isinstance(scalars.meaning(value), str):
            return "; remove the quotes"
        if re.fullmatch(r"[-+0-9]+([,' ][0-9]+)+(\.[0-9]+)?", value):
            return "; write decimals with a point, and thousands with no separator"
    if expected == "a mapping" and re.match(r"\w+:\S", value):
        return "; put a space after the colon"
    return f"; for a list of one, write [{value[:60]}]" if expected == "a list" else ""


def _problem(error: ErrorDetails, path: KeyPath, model: type[BaseModel]) -> Problem:
    kind, context = error["type"], error.get("ctx", {})
    if isinstance(cause := context.get("error"), Problem):
        return cause.under(path)
    if cause is not None:
        return Problem(path, str(cause))
    if kind in ("extra_forbidden", "invalid_key"):
        return Problem(path, _unknown_key(error, model))
    if kind == "missing":
        if isinstance(path[-1], int):
            return Problem(path[:-1], "the list is too short")
        example = _EXAMPLES.get(path[-1])
        return Problem(path, f"required, as in {example}" if example else "required")
    if kind in _BOUNDS:
        return Problem(path, f"{_BOUNDS[kind].format(**context)}, not {shown(error['input'])}")
    if kind.endswith("too_short") and context["min_length"] == 1:
        return Problem(path, "must not be empty")
    if kind == "too_long":
        return Problem(path, f"expected {context['max_length']} items, not {len(error['input'])}")
    return Problem(path, re.sub(r"^\w+ should", "must", error["msg"]))


def _unknown_key(error: ErrorDetails, model: type[BaseModel]) -> str:
    *around, key = error["loc"]
    known = [name for each in _models_at(model, around) for name in each.model_fields]
    if model is Config and not around:
        known.append(EXTENDS)  # It is gone by now, so it is no field.
    if not nearest(key, known, cutoff=0.85) and (place := _where_it_belongs(key, model)):
        return f"unknown key here; did you mean {dotted(place)!r}?"
    if "recipe" in known and not nearest(key, known, cutoff=0.75):
        return f"unknown key here; did you mean {dotted(('args', key))!r}?"
    return f"unknown key{suggestion(key, known, 'keys here')}"


def _without_duplicates(problems: list[Problem]) -> list[Problem]:
    """A misspelt key is one mistake, though it also leaves the right key missing."""
    meant = {
        (*problem.path[:-1], *found[1].split("."))
        for problem in problems
        if (found := re.fullmatch(r"unknown key; did you mean '(.*)'\?", problem.message))
    }
    return [p for p in problems if not (p.path in meant and p.message.startswith("required"))]


def _where_it_belongs(key: Any, model: type[BaseModel]) -> KeyPath | None:
    """Where a misplaced key belongs: among the model's own keys, or one section down."""
    if key in model.model_fields:
        return (key,)
    if key == "global_batch_size":
        return ("hyperparameters", key)
    for section in model.model_fields:
        if any(key in inner.model_fields for inner in _models_at(model, [section])):
            return (section, key)
    return None


def _models_at(model: type[BaseModel], location: list[Any]) -> list[type[BaseModel]]:
    annotations: list[Any] = [model]
    for key in location:
        inner = [member for each in annotations for member in members(_inside(each, key))]
        annotations = inner or annotations  # Or else `key` names a union's member.
    return [each for each in annotations if is_model(each)]


def _inside(annotation: Any, key: Any) -> Any:
    if is_model(annotation):
        field = annotation.model_fields.get(key)
        return field and field.annotation
    return get_args(annotation)[-1] if get_origin(annotation) in (dict, list) else None


def members(annotation: Any) -> list[Any]:
    """The types that an annotation allows, without null."""
    if get_origin(annotation) is Annotated:
        return members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [member for each in get_args(annotation) for member in members(each)]
    return [] if annotation in (None, type(None)) else [annotation]


def is_model(annotation: Any) -> bool:
    return hasattr(annotation, "model_fields")
