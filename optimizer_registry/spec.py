"""One entry of a YAML file's `optimizers:` section, as data. Importing this loads no torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from optimizer_registry.errors import suggestion

Takes = Literal["parameters", "lists", "module"]


class _Model(BaseModel):
    """A part of a spec: immutable, and strict about unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


def _shorthand(expand: Callable[[Any], Any], accepted: Any) -> BeforeValidator:
    return BeforeValidator(expand, json_schema_input_type=accepted)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _is_int(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _int_or_by_epoch(value: Any) -> int | dict[int, int]:
    if _is_int(value):
        return int(value)
    if not isinstance(value, dict):
        raise ValueError(f"expected a whole number or {{starting epoch: number}}, got {value!r}")
    # JSON turns the epochs into strings.
    if not all(str(epoch).isdecimal() and _is_int(number) for epoch, number in value.items()):
        raise ValueError("map starting epochs to whole numbers, as in {0: 1, 5: 4}")
    table = dict(sorted((int(epoch), number) for epoch, number in value.items()))
    if 0 not in table:
        raise ValueError("give the value for epoch 0 too, as in {0: 1, 5: 4}")
    return table


def _frequency(value: Any) -> int | dict[int, int]:
    value = _int_or_by_epoch(value)
    if min(value.values() if isinstance(value, dict) else [value]) < 1:
        raise ValueError("a step needs at least 1 batch")
    return value


Frequency = Annotated[int | dict[int, int], BeforeValidator(_frequency)]
"""Batches per optimizer step: one number, or one for each starting epoch."""

ByEpoch = Annotated[int | dict[int, int], BeforeValidator(_int_or_by_epoch)]
Names = Annotated[list[str], _shorthand(_listed, str | list[str])]
Dimensions = Annotated[list[NonNegativeInt], _shorthand(_listed, int | list[int])]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Clip(_Model):
    """Gradient clipping, applied once per step to the global gradient."""

    norm: PositiveFloat | None = None
    """Scale the gradient down to this total 2-norm."""
    value: PositiveFloat | None = None
    """Clamp every element to this magnitude."""

    @model_validator(mode="after")
    def _one_way(self) -> Clip:
        if (self.norm is None) == (self.value is None):
            raise ValueError("give either 'norm' or 'value', as in {norm: 1.0}")
        return self


class Group(_Model):
    """Parameters with settings of their own. A parameter joins the first group that it fits."""

    name: str | None = None
    """What plans and logs call this group."""
    match: Names = []
    """Patterns of parameter or module names, such as 'head' or '*.bias'."""
    type: Names = []
    """Classes of module, such as LayerNorm."""
    ndim: Dimensions = []
    """Numbers of dimensions: 2 for matrices, [0, 1] for scalars and vectors."""
    exclude: Names = []
    """Patterns of names to leave to later groups."""
    recipe: str | None = None
    """Another recipe for these parameters; it inherits none of the optimizer's args."""
    args: dict[str, Any] = {}
    """Hyperparameters that differ from the optimizer's."""
    frozen: bool = False
    """Never train these parameters."""
    frozen_until_epoch: NonNegativeInt = 0
    """Train these parameters from this epoch on."""

    @model_validator(mode="after")
    def _frozen_one_way(self) -> Group:
        if self.frozen and self.frozen_until_epoch:
            raise ValueError("give either 'frozen' or 'frozen_until_epoch'")
        return self


class LayerDecay(_Model):
    """A learning rate that shrinks by `rate` with each layer away from the output."""

    rate: Annotated[float, Field(gt=0, le=1)]
    layers: Names = []
    """Patterns of module names, input first; each match is a layer. Default: the model's blocks."""


class Span(_Model):
    """A stretch of training, in one unit. A bare number means optimizer steps."""

    steps: NonNegativeInt | None = None
    batches: NonNegativeInt | None = None
    records: NonNegativeInt | None = None
    epochs: NonNegativeInt | None = None
    fraction: Fraction | None = None
    """A share of the whole run."""

    @model_validator(mode="after")
    def _one_unit(self) -> Span:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("give exactly one of steps, batches, records, epochs and fraction")
        return self


def _steps(value: Any) -> Any:
    if isinstance(value, float) and 0 < value < 1:
        raise ValueError(f"a number counts steps; for a share write {{fraction: {value}}}")
    return value if isinstance(value, dict | Span) else {"steps": value}


Steps = Annotated[Span, _shorthand(_steps, int | Span)]

_CURVE_KEYS = {
    "constant": (),
    "linear": ("length", "end", "end_factor"),
    "cosine": ("length", "end", "end_factor"),
    "step": ("every", "at", "factor"),
    "one_cycle": ("length", "pct_start", "div", "div_final", "moms"),
    "flat_cos": ("length", "pct_start", "div_final"),
    "plateau": ("metric", "smaller_is_better", "factor", "patience", "threshold", "end"),
}
_TORCH_SCHEDULER_KEYS = ("args", "every")


def _known_curve(name: str) -> str:
    if name not in _CURVE_KEYS and not name.startswith("torch.") and ":" not in name:
        hint = suggestion(name, [*_CURVE_KEYS, "torch.<Scheduler>"])
        if name.endswith("LR"):
            hint = f"; did you mean 'torch.{name}'?"
        raise ValueError(f"no schedule is called {name!r}{hint}")
    return name


class Schedule(_Model):
    """How one hyperparameter moves from each group's own value."""

    name: Annotated[str, AfterValidator(_known_curve)]
    """constant, linear, cosine, step, one_cycle, flat_cos, plateau or torch.<Scheduler>."""
    warmup: Steps | None = None
    """A linear rise before the curve starts."""
    warmup_from: float | None = None
    """The value at which the rise starts."""
    length: Steps | None = None
    """When the curve ends, warm-up included. Default: the end of the run."""
    end: float | None = None
    """The last value; for plateau, the lowest."""
    end_factor: Annotated[float, Field(ge=0)] | None = None
    """The last value, as a multiple of each group's own."""
    every: Steps | None = None
    """The time between drops, or between a torch scheduler's steps."""
    at: Annotated[list[Steps], _shorthand(_listed, Steps | list[Steps])] | None = None
    """The times of the drops."""
    factor: PositiveFloat | None = None
    """What each drop multiplies by. Default: 0.1."""
    pct_start: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the length before the descent. Default: 0.25, or 0.75 for flat_cos."""
    div: PositiveFloat | None = None
    """The peak over the first value. Default: 25."""
    div_final: PositiveFloat | None = None
    """The peak over the last value. Default: 1e5."""
    moms: tuple[float, float, float] | Literal[False] | None = None
    """Momentum at the start, the peak and the end, or false. Default: [0.95, 0.85, 0.95]."""
    metric: str | None = None
    """The validation metric to watch. Default: the searcher's."""
    smaller_is_better: bool | None = None
    patience: NonNegativeInt | None = None
    """Validations without improvement to sit out before a drop. Default: 10."""
    threshold: Annotated[float, Field(ge=0)] | None = None
    """The relative change that counts as an improvement. Default: 1e-4."""
    args: dict[str, Any] | None = None
    """A torch scheduler's arguments."""

    @property
    def is_torch(self) -> bool:
        return self.name not in _CURVE_KEYS

    @model_validator(mode="after")
    def _keys_fit_the_curve(self) -> Schedule:
        known = (*_CURVE_KEYS.get(self.name, _TORCH_SCHEDULER_KEYS), "warmup", "warmup_from")
        for key, value in self:
            if value is not None and key not in ("name", *known):
                raise ValueError(f"{self.name} takes no {key!r}; it takes {', '.join(known)}")
        if self.name == "step" and (self.every is None) == (self.at is None):
            raise ValueError("step needs either 'every' or 'at', as in every: {epochs: 30}")
        if self.end is not None and self.end_factor is not None:
            raise ValueError("give either 'end' or 'end_factor'")
        if self.warmup_from is not None and self.warmup is None:
            raise ValueError("'warmup_from' needs a 'warmup'")
        return self


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _by_hyperparameter(value: Any) -> Any:
    alone = isinstance(value, str | Schedule) or (isinstance(value, dict) and "name" in value)
    return {"lr": value} if alone else {} if value is None else value


NamedSchedule = Annotated[Schedule, _shorthand(_named, str | Schedule)]
ScheduleTable = Annotated[
    dict[str, NamedSchedule],
    _shorthand(_by_hyperparameter, NamedSchedule | dict[str, NamedSchedule]),
]


class LookaheadArgs(_Model):
    """Slow weights that follow the fast ones, and replace them every few steps."""

    k: PositiveInt = 6
    """Steps between moves of the slow weights."""
    alpha: Fraction = 0.5
    """How far the slow weights move towards the fast ones."""


class SamArgs(_Model):
    """Sharpness-aware minimization."""

    rho: PositiveFloat = 0.05
    """The radius of the neighbourhood."""
    adaptive: bool = False
    """Scale the neighbourhood by each weight's magnitude (ASAM)."""


class EmaArgs(_Model):
    """An exponential moving average of the weights."""

    decay: Fraction = 0.999
    """The share of the average that each step keeps."""
    warmup: bool = False
    """Keep at most (1 + step) / (10 + step), so that early weights are soon forgotten."""


class Wrapper(_Model):
    """One wrapper: its name, or {name: arguments}."""

    lookahead: LookaheadArgs | None = None
    sam: SamArgs | None = None
    ema: EmaArgs | None = None

    @model_validator(mode="after")
    def _one_name(self) -> Wrapper:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("give one wrapper per item, as in [lookahead, {ema: {decay: 0.99}}]")
        return self


def _with_arguments(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value not in Wrapper.model_fields:
        raise ValueError(f"no wrapper is called {value!r}{suggestion(value, Wrapper.model_fields)}")
    return {value: {}}


def _rate(value: Any) -> Any:
    return value if isinstance(value, dict | LayerDecay) else {"rate": value}


NamedWrapper = Annotated[
    Wrapper, _shorthand(_with_arguments, Literal["lookahead", "sam", "ema"] | Wrapper)
]


class OptimizerSpec(_Model):
    """An optimizer with its groups, schedules and wrappers."""

    recipe: str
    """A name from `harness recipes`, or module:callable."""
    args: dict[str, Any] = {}
    """The factory's arguments."""
    takes: Takes | None = None
    """What the factory receives first. Default: what the recipe was registered with."""
    groups: list[Group] = []
    """Parameters with settings of their own; the rest form a last group."""
    no_decay: list[Literal["norms", "biases"]] = []
    """Parameters to exempt from weight decay. [norms, biases] is what fastai's Learner does."""
    layer_decay: Annotated[LayerDecay, _shorthand(_rate, float | LayerDecay)] | None = None
    freeze_to: ByEpoch | None = None
    """Freeze the groups before this one (-1 is the last), optionally by starting epoch."""
    train_norms: bool = True
    """Whether norm layers keep training under `freeze_to`, as in fastai's Learner."""
    schedule: ScheduleTable = {}
    """A schedule for the learning rate, or {hyperparameter: schedule}."""
    wrappers: list[NamedWrapper] = []
    """lookahead, sam and ema, innermost first."""
    clip: Clip | None = None
    combine: Literal["sum", "mean", "pcgrad"] | None = None
    """How the gradients of a list of losses become one."""
    aggregation_frequency: Frequency | None = None
    """Batches per step for this optimizer. Default: optimizations.aggregation_frequency."""
