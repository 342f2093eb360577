"""A JSON Schema of experiment files, for editors."""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import models_json_schema

from harness.config.extending import KEY as EXTENDS
from harness.config.models import Config
from harness.config.ranges import KINDS

_REFERENCE = {
    "description": "A hyperparameter or a variable, as in ${hyperparameters.lr} or ${env.HOME}.",
    "type": "string",
    "pattern": r"\$\{(hyperparameters|env)\.[^{}]+\}",
}
_BASES = {
    "description": "A file, or a list of files, whose keys this one inherits.",
    "type": ["string", "array", "null"],
    "items": {"type": "string"},
}
_ANNOTATIONS = ("description", "default")


def json_schema() -> dict[str, Any]:
    """Config's schema, widened to what a file may hold: ranges, references and empty keys."""
    models = [Config, *KINDS.values()]
    definitions = models_json_schema([(model, "validation") for model in models])[1]["$defs"]
    for model in definitions.values():
        _widen(model)
    root = definitions.pop(Config.__name__)
    root["properties"]["hyperparameters"] = {
        "description": Config.model_fields["hyperparameters"].description,
        "type": ["object", "null"],
        "additionalProperties": _link("Hyperparameter"),
    }
    root["properties"][EXTENDS] = _BASES
    root |= {"if": {"required": [EXTENDS]}, "else": _take_requirements(root, definitions)}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **root,
        "title": "Experiment",
        "description": "An experiment file for trial-harness.",
        "$defs": definitions | {"Hyperparameter": _hyperparameter(), "Reference": _REFERENCE},
    }


def _take_requirements(root: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns the requirements that a base file may meet."""

    def take(model: str) -> dict[str, Any]:
        return {"required": definitions[model].pop("required")}

    sections = {
        "searcher": take("Searcher"),
        "optimizers": {"additionalProperties": take("OptimizerSpec")},
        "callbacks": {"additionalProperties": take("CallbackSpec")},
    }
    return {"required": root.pop("required"), "properties": sections}


def _hyperparameter() -> dict[str, Any]:
    return {
        "if": {"type": "object", "required": ["type"]},
        "then": {
            "properties": {"type": {"enum": list(KINDS)}},
            "allOf": [
                {"if": {"properties": {"type": {"const": name}}}, "then": _link(kind.__name__)}
                for name, kind in KINDS.items()
            ],
        },
        "else": {"additionalProperties": _link("Hyperparameter")},
    }


def _widen(schema: dict[str, Any]) -> None:
    """Lets a reference stand for each value inside `schema`, and null for each optional one."""
    for member in schema.get("anyOf", ()):
        _widen(member)
    for key, inner in schema.get("properties", {}).items():
        optional = key not in schema.get("required", ())
        schema["properties"][key] = _or_reference(inner, optional=optional)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = _or_reference(schema[key])
    if "prefixItems" in schema:
        schema["prefixItems"] = [_or_reference(item) for item in schema["prefixItems"]]


def _or_reference(schema: dict[str, Any], *, optional: bool = False) -> dict[str, Any]:
    _widen(schema)
    schema.pop("title", None)
    annotations = {key: schema.pop(key) for key in _ANNOTATIONS if key in schema}
    members = [*(schema["anyOf"] if schema.keys() == {"anyOf"} else [schema]), _link("Reference")]
    if optional and {"type": "null"} not in members:
        members.append({"type": "null"})
    return annotations | {"anyOf": members}


def _link(name: str) -> dict[str, str]:
    return {"$ref": f"#/$defs/{name}"}
