"""Hyperparameters as Determined declares them: constants and ranges, nested at will."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from harness.config.fields import Integer, Number, PositiveCount, Section
from harness.config.problems import Problem, shown
from optimizer_registry.errors import KeyPath, suggestion

_GRID_COUNT = "Evenly spaced values, ends included, that `grid` tries; it needs this."


class _Interval(Section):
    """A range of numbers between two bounds."""

    minval: float
    maxval: float
    count: PositiveCount | None = Field(default=None, description=_GRID_COUNT)

    @model_validator(mode="after")
    def _is_not_empty(self) -> _Interval:
        if self.minval >= self.maxval:
            raise Problem(("maxval",), f"must be greater than minval, {self.minval:g}")
        return self

    @property
    def values_to_check(self) -> list[Any]:
        """The values at which a file is checked. The first stands in where none was drawn."""
        return [self.minval, self.maxval]


class IntRange(_Interval):
    """A whole number, drawn uniformly."""

    type: Literal["int"] = "int"
    minval: Integer = Field(description="The least value.")
    maxval: Integer = Field(description="The greatest value.")


class DoubleRange(_Interval):
    """A real number, drawn uniformly."""

    type: Literal["double"] = "double"
    minval: Number = Field(description="The least value.")
    maxval: Number = Field(description="The greatest value.")


class LogRange(_Interval):
    """`base` to a power that is drawn uniformly."""

    type: Literal["log"] = "log"
    minval: Number = Field(description="The least exponent: -5 for 1e-5.")
    maxval: Number = Field(description="The greatest exponent.")
    base: Number = Field(gt=0, description="Usually 10 or 2.")

    @model_validator(mode="after")
    def _bounds_are_exponents(self) -> LogRange:
        if 0 < self.minval <= 0.01 and self.minval < self.maxval <= 1 and self.base > 1:
            low, high = (math.log(bound, self.base) for bound in (self.minval, self.maxval))
            raise Problem(
                ("minval",),
                f"a log range's bounds are exponents; for {self.minval:g} to {self.maxval:g}, "
                f"write minval: {low:.3g} and maxval: {high:.3g}",
            )
        for key in ("minval", "maxval"):
            if (exponent := getattr(self, key)) * math.log10(self.base) > 300:
                power = f"{self.base:g} to the power {exponent:g}"
                raise Problem((key,), f"a log range's bounds are exponents, and {power} overflows")
        return self

    @property
    def values_to_check(self) -> list[Any]:
        return [self.base**self.minval, self.base**self.maxval]


class Categorical(Section):
    """One of a list of values."""

    type: Literal["categorical"] = "categorical"
    vals: Annotated[list[Any], Field(min_length=1)] = Field(
        description="The choices: numbers, text, lists or mappings."
    )

    @property
    def values_to_check(self) -> list[Any]:
        return self.vals


class Constant(Section):
    """A value, in long form. Only a mapping that has a `type` key of its own needs it."""

    type: Literal["const"] = "const"
    val: Any = Field(description="The value.")

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, value: Any) -> Any:
        return value  # Here null is a value like any other.


Range = IntRange | DoubleRange | LogRange | Categorical

KINDS: dict[str, type[Range | Constant]] = {
    "const": Constant,
    "int": IntRange,
    "double": DoubleRange,
    "log": LogRange,
    "categorical": Categorical,
}
_OTHER_NAMES = {"float": "double", "uniform": "double", "choice": "categorical"}


def declarations(group: dict[Any, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each mapping that has a `type`, in a tree of hyperparameters."""
    for name, value in group.items():
        if isinstance(value, dict) and "type" in value:
            yield (*path, name), value
        elif isinstance(value, dict):
            yield from declarations(value, (*path, name))


def kind_of(declaration: dict[Any, Any]) -> type[Range | Constant]:
    name = declaration["type"]
    if isinstance(name, str) and name in KINDS:
        return KINDS[name]
    if declaration.keys() & {"minval", "maxval", "val", "vals"}:
        hint = suggestion(_OTHER_NAMES.get(str(name), name), KINDS, "types")
    else:
        hint = "; if this mapping is itself the value, write {type: const, val: {type: ...}}"
    raise Problem(("type",), f"{shown(name)} is not a type of hyperparameter{hint}")


def stray_ranges(value: Any, path: KeyPath) -> Iterator[Problem]:
    """Ranges written where nothing would search them, and a mapping would be passed on."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return
    if str(value.get("type")) in KINDS and value.keys() & {"minval", "vals"}:
        yield Problem(
            path,
            "a range is not searched here; give it a name of its own under hyperparameters, "
            "and write ${hyperparameters.NAME} here",
        )
    else:
        for key, item in value.items():
            yield from stray_ranges(item, (*path, key))
