"""The base of every section of an experiment file, and the kinds of value that they share."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Strict, model_validator


class Section(BaseModel):
    """A mapping in the file: immutable, and strict about unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, ser_json_inf_nan="constants")

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, value: Any) -> Any:
        return without_nulls(value, cls)


def without_nulls(value: Any, model: type[BaseModel]) -> Any:
    """Drops the keys of `model` that were left empty, so that they take their defaults."""
    if not isinstance(value, dict):
        return value
    known = model.model_fields
    return {key: item for key, item in value.items() if item is not None or key not in known}


def is_command(entrypoint: Any) -> bool:
    """Whether an entrypoint is a script to run, as against the name of a class."""
    if isinstance(entrypoint, list):
        return bool(entrypoint) and all(isinstance(word, str) for word in entrypoint)
    # `trial: MyTrial` is a slip, which has a better message waiting for it.
    return isinstance(entrypoint, str) and bool(re.match(r"\s*(\./|\S*[^\s:]\s+\S)", entrypoint))


def _whole(value: Any) -> Any:
    """YAML reads 1e4 as a float, and people write it for a count."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


# Strict, because pydantic would otherwise take true for 1, and "off" for false.
Flag = Annotated[bool, Strict()]
Integer = Annotated[int, Strict(), BeforeValidator(_whole)]
Count = Annotated[int, Field(strict=True, ge=0), BeforeValidator(_whole)]
PositiveCount = Annotated[int, Field(strict=True, ge=1), BeforeValidator(_whole)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Text = Annotated[str, Field(strict=True, min_length=1)]
