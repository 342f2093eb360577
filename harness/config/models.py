"""The keys of an experiment file. Their descriptions are the manual's and the schema's text."""

from __future__ import annotations

import re
import sys
from typing import Annotated, Any, Literal, cast

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    model_serializer,
    model_validator,
)

from harness.config.fields import (
    Count,
    Flag,
    Number,
    PositiveCount,
    Section,
    Text,
    is_command,
    without_nulls,
)
from harness.config.problems import Problem, shown
from optimizer_registry.importing import OBJECT_NAME
from optimizer_registry.spec import Frequency, OptimizerSpec

MAX_SLOTS = 4096
MAX_THREADS = 1024


class _Amount(Section):
    """A number in exactly one unit. Each unit is a field."""

    @model_validator(mode="before")
    @classmethod
    def _has_a_unit(cls, value: Any) -> Any:
        if isinstance(value, dict | cls):
            return value
        number = value if type(value) is int else 10
        raise ValueError(f"give a unit, as in {{epochs: {number}}} or {{batches: {number}}}")

    @model_validator(mode="after")
    def _has_one_unit(self) -> _Amount:
        if len(self._given()) != 1 and not isinstance(self, _OpenLength):
            raise ValueError(f"give exactly one of {', '.join(type(self).model_fields)}")
        return self

    @model_serializer
    def _given(self) -> dict[str, Any]:
        return {unit: value for unit, value in self if value is not None}

    @property
    def unit(self) -> str:
        return next(iter(self._given()))

    @property
    def value(self) -> int:
        return cast(int, getattr(self, self.unit))


class Length(_Amount):
    """An amount of training, in exactly one unit."""

    batches: PositiveCount | None = Field(
        default=None,
        description="Batches, whatever the accumulation: these are not optimizer steps.",
    )
    records: PositiveCount | None = Field(default=None, description="Samples, over all ranks.")
    epochs: PositiveCount | None = Field(default=None, description="Passes over the training data.")

    @property
    def is_open(self) -> bool:
        """Whether the file leaves the length to its script. That is written as `{}`."""
        return not self._given()


class _OpenLength(Length):
    """The length of a file that gives none: more epochs than any script asks for."""

    @property
    def unit(self) -> str:
        return "epochs"

    @property
    def value(self) -> int:
        return sys.maxsize


class Period(_Amount):
    """How often something is done, in exactly one unit. Zero means never."""

    batches: Count | None = Field(default=None, description="Every so many batches.")
    records: Count | None = Field(
        default=None, description="Every so many samples, over all ranks."
    )
    epochs: Count | None = Field(default=None, description="Every so many epochs.")
    minutes: Annotated[Number, Field(ge=0)] | None = Field(
        default=None, description="Every so many minutes of training; may be a fraction."
    )


_NOT_WITH_PIECES = {
    "sync_batch_norm": "under micro_batch_size, BatchNorm takes its statistics from one piece",
    "gradient_compression": "under micro_batch_size, gradients are sent as they are",
}


class Optimizations(Section):
    """How gradients are computed, accumulated and exchanged."""

    aggregation_frequency: Frequency = Field(
        default=1,
        description="Batches per optimizer step: a number, or by starting epoch, `{0: 1, 5: 4}`.",
    )
    average_aggregated_gradients: Flag = Field(
        default=True,
        description="Step on the mean of the accumulated gradients; false takes their sum.",
    )
    micro_batch_size: PositiveCount | Literal["auto"] | None = Field(
        default=None,
        description="Samples in one call of `train_batch`. A number gives the same bits on any "
        "number of ranks; `auto` takes smaller pieces when memory runs out.",
    )
    reduce: Literal["auto", "every_backward", "once_per_window", "at_step"] = Field(
        default="auto",
        description="When ranks exchange gradients under accumulation. `auto` does it once per "
        "window, unless the trial reads or edits `.grad`.",
    )
    precision: Literal["fp32", "bf16", "fp16"] = Field(
        default="fp32", description="Mixed precision; `fp16` also scales the loss."
    )
    non_finite_loss: Literal["stop", "skip"] = Field(
        default="stop",
        description="Whether a NaN or infinite loss ends the trial, or skips the step.",
    )
    sync_batch_norm: Flag = Field(
        default=False, description="Take BatchNorm's statistics over all ranks."
    )
    gradient_compression: Flag = Field(
        default=False,
        description="Send gradients as 16 bits. Results then depend on the number of ranks.",
    )
    compile: Flag = Field(default=False, description="Compile wrapped models with `torch.compile`.")
    shard_optimizer: Flag = Field(
        default=False, description="Keep on each rank only its share of the optimizer's state."
    )
    tensor_fusion_threshold: Number = Field(
        default=25.0,
        ge=0,
        description="The most megabytes of gradients in one message between ranks.",
    )
    tensor_fusion_cycle_time: Annotated[Number, Field(ge=0)] | None = Field(
        default=None,
        description="Milliseconds between Horovod's looks for work. Unset, it wakes on request.",
    )

    @property
    def has_fixed_pieces(self) -> bool:
        return isinstance(self.micro_batch_size, int)

    @model_validator(mode="after")
    def _pieces_stand_alone(self) -> Optimizations:
        for key, reason in _NOT_WITH_PIECES.items():
            if self.micro_batch_size and getattr(self, key):
                raise Problem((key,), f"{reason}. Remove it, or micro_batch_size")
        return self


class Resources(Section):
    """The ranks and devices to use."""

    slots_per_trial: Annotated[Count, Field(le=MAX_SLOTS)] = Field(
        default=1,
        description="Ranks that train one trial, each on a GPU if any; 0 is one CPU process. "
        f"At most {MAX_SLOTS}; on one machine, 256 or one per core.",
    )
    min_slots: PositiveCount | None = Field(
        default=None,
        description="The fewest ranks with which a trial goes on when machines are lost, over "
        "`distributed.hosts` or under torchrun. Unset, it needs all of `slots_per_trial`.",
    )
    max_slots: PositiveCount | None = Field(
        default=None, description="The most slots that a search's trials use at once."
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        default="auto", description="`auto` takes GPUs where there are any."
    )
    share_gpus: Flag = Field(default=False, description="Allow more ranks than GPUs.")
    cpu_threads: Annotated[PositiveCount, Field(le=MAX_THREADS)] | None = Field(
        default=None,
        description="torch's threads in each rank. Unset, a resumed run keeps its own; a new one "
        "shares out the cores, or takes 1 under a fixed `micro_batch_size`.",
    )

    @model_validator(mode="after")
    def _a_trial_fits(self) -> Resources:
        if self.max_slots is not None and self.max_slots < self.slots_per_trial:
            message = f"no trial would fit: it is less than slots_per_trial, {self.slots_per_trial}"
            raise Problem(("max_slots",), message)
        if self.min_slots is not None and self.min_slots > max(self.slots_per_trial, 1):
            message = f"it is more than slots_per_trial, {self.slots_per_trial}, which is the most"
            raise Problem(("min_slots",), f"{message} that a trial uses; raise that")
        if self.slots_per_trial == 0 and self.device == "cuda":
            raise Problem(("slots_per_trial",), "0 means no GPU, but device is cuda; use 1 or more")
        return self


def _shaped(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}, not {shown(text)}")
        return text

    return AfterValidator(check)


Host = Annotated[str, _shaped(r"[^\s-]\S*:[1-9][0-9]*", "host:slots, such as node1:4")]


class Distributed(Section):
    """How ranks reach each other."""

    backend: Literal["auto", "horovod", "torch"] = Field(
        default="auto",
        description="`auto` takes Horovod where it is installed, and else torch.distributed. "
        "`horovod` never falls back.",
    )
    shared_memory: Flag | None = Field(
        default=None,
        description="Whether ranks that are all on one machine sum CPU tensors through shared "
        "memory instead of the back end. By default they do under `backend: auto` only.",
    )
    timeout: Number = Field(
        default=1800.0,
        gt=0,
        description="Seconds without progress on any rank before the trial fails as hung.",
    )
    hosts: list[Host] = Field(default=[], description="Machines to run on, each as `host:slots`.")
    host_timeout: Number = Field(
        default=120.0,
        ge=4,
        le=86400,
        description="Seconds that another machine may be out of reach before it counts as lost.",
    )


class EarlyStopping(Section):
    """Ends a trial whose metric has stopped improving."""

    patience: PositiveCount = Field(
        description="Validations in a row without improvement that end the trial."
    )
    min_delta: Number = Field(
        default=0.0, ge=0, description="The least change that is an improvement."
    )


class Searcher(Section):
    """Which trials run, for how long, and how they are judged."""

    name: Literal["single", "random", "grid", "adaptive_asha", "tpe"] = Field(
        default="single", description="How hyperparameters are chosen; `single` runs one trial."
    )
    metric: Text = Field(
        default="loss", description="The validation metric that says which is best."
    )
    smaller_is_better: Flag = Field(
        default=True, description="False for a metric such as accuracy."
    )
    max_length: Length = Field(
        description="How long a trial trains, as in `{epochs: 10}`. A script may set its own."
    )
    max_trials: PositiveCount | None = Field(
        default=None,
        description="How many trials to run. `random`, `adaptive_asha` and `tpe` need it.",
    )
    max_concurrent_trials: Count = Field(
        default=16, description="The most trials that run at once; 0 is as many as the slots allow."
    )
    mode: Literal["aggressive", "standard", "conservative"] = Field(
        default="standard", description="`adaptive_asha`: how readily poor trials are stopped."
    )
    divisor: Number = Field(
        default=4.0, gt=1, description="`adaptive_asha`: one trial in this many passes each rung."
    )
    max_rungs: PositiveCount = Field(
        default=5, description="`adaptive_asha`: the most lengths at which trials are compared."
    )
    bracket_rungs: list[PositiveCount] = Field(
        default=[],
        description="`adaptive_asha`: the number of rungs in each bracket, in place of `mode`.",
    )
    early_stopping: EarlyStopping | None = Field(
        default=None, description="End a trial whose metric has stopped improving."
    )

    @model_validator(mode="after")
    def _has_an_end(self) -> Searcher:
        if self.name not in ("single", "grid") and self.max_trials is None:
            raise Problem(("max_trials",), f"required by the {self.name} searcher")
        if self.name == "adaptive_asha" and self.max_length.is_open:
            raise Problem(("max_length",), "required by the adaptive_asha searcher, for its rungs")
        return self


class Reproducibility(Section):
    """What makes a run repeatable."""

    experiment_seed: Annotated[Count, Field(lt=2**32)] = Field(
        default=0, description="Seeds the weights, the order of samples, and a search's draws."
    )


class CheckpointStorage(Section):
    """Where checkpoints go, and how many stay."""

    url: Text | None = Field(
        default=None,
        description="A folder or an fsspec URL (`s3://...`), in place of the run's folder. "
        "`~` and `$NAME` are expanded.",
    )
    save_trial_latest: Count = Field(
        default=2, description="How many of the newest checkpoints to keep."
    )
    save_trial_best: Count = Field(
        default=1, description="How many of the best checkpoints to keep."
    )


class CallbackSpec(Section):
    """A callback to build for each trial."""

    callback: Annotated[
        str, _shaped(f"mlflow|wandb|{OBJECT_NAME.pattern}", "module:Class, mlflow or wandb")
    ] = Field(description="`module:Class`, `mlflow` or `wandb`.")
    args: dict[str, Any] = Field(default={}, description="The constructor's arguments.")


Variable = Annotated[str, _shaped(r"[^\s=\x00]+=[^\x00]*", "NAME=value")]


class Environment(Section):
    """What each rank's process starts with."""

    environment_variables: list[Variable] = Field(default=[], description="Each as `NAME=value`.")

    @property
    def by_name(self) -> dict[str, str]:
        entries = (entry.partition("=") for entry in self.environment_variables)
        return {name: value for name, _, value in entries}


class _KnownHyperparameters(Section):
    """The hyperparameters that the harness itself reads."""

    global_batch_size: PositiveCount


def _with_a_valid_batch_size(values: dict[str, Any]) -> dict[str, Any]:
    if values.get("global_batch_size") is None:
        return {name: value for name, value in values.items() if name != "global_batch_size"}
    known = _KnownHyperparameters(global_batch_size=values["global_batch_size"])
    return values | known.model_dump()


def _url_alone(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


Optimizer = Annotated[OptimizerSpec, BeforeValidator(lambda v: without_nulls(v, OptimizerSpec))]
StorageSetting = Annotated[
    CheckpointStorage, BeforeValidator(_url_alone, json_schema_input_type=str | CheckpointStorage)
]


class Config(Section):
    """One trial's settings: an experiment file with a value for each hyperparameter."""

    name: Text = Field(default="experiment", description="What lists and reports call the run.")
    description: str = Field(default="", description="Any text, recorded with the run.")
    labels: list[str] = Field(default=[], description="Tags, recorded with the run.")
    entrypoint: Text | Annotated[list[str], Field(min_length=1)] | None = Field(
        default=None,
        description="The trial, as `module:Class`, imported from the file's folder; "
        "or a script, as `python train.py`.",
    )
    data: dict[str, Any] = Field(
        default={}, description="Anything; read by `context.get_data_config()`."
    )
    hyperparameters: Annotated[dict[str, Any], AfterValidator(_with_a_valid_batch_size)] = Field(
        default={},
        description="Values, or ranges to search; read by `context.get_hparam(name)`. "
        "`global_batch_size` is the samples in one batch over all ranks.",
    )
    optimizers: dict[str, Optimizer] = Field(
        default={}, description="Optimizers by name, for `context.build_optimizer(name, model)`."
    )
    optimizations: Optimizations = Field(
        default_factory=Optimizations, description="Accumulation, precision and speed."
    )
    resources: Resources = Field(default_factory=Resources, description="Ranks and devices.")
    distributed: Distributed = Field(
        default_factory=Distributed, description="Back end and machines."
    )
    searcher: Searcher = Field(description="The length of training, its metric, and any search.")
    reproducibility: Reproducibility = Field(
        default_factory=Reproducibility, description="The seed."
    )
    scheduling_unit: PositiveCount = Field(
        default=100, description="Batches between records of the training metrics."
    )
    min_validation_period: Period | None = Field(
        default=None, description="How often to validate, besides at the end."
    )
    min_checkpoint_period: Period | None = Field(
        default=None, description="How often to save a checkpoint, besides at the end."
    )
    perform_initial_validation: Flag = Field(
        default=False, description="Validate before training too."
    )
    checkpoint_policy: Literal["best", "all", "none"] = Field(
        default="best", description="Which validations are followed by a checkpoint."
    )
    checkpoint_storage: StorageSetting = Field(
        default_factory=CheckpointStorage,
        description="Where checkpoints go. Text alone is the `url`.",
    )
    max_restarts: Count = Field(
        default=0, description="How often a failed trial restarts from its latest checkpoint."
    )
    initial_weights: Text | None = Field(
        default=None,
        description="A checkpoint, a run's folder or a weights file to start from. "
        "`~` and `$NAME` are expanded.",
    )
    callbacks: dict[str, CallbackSpec] = Field(default={}, description="Callbacks by name.")
    environment: Environment = Field(
        default_factory=Environment, description="Environment variables."
    )

    @model_validator(mode="before")
    @classmethod
    def _a_script_may_set_its_length(cls, value: Any) -> Any:
        if not (isinstance(value, dict) and is_command(value.get("entrypoint"))):
            return value
        searcher = {} if value.get("searcher") is None else value["searcher"]
        if not isinstance(searcher, dict) or searcher.get("max_length") not in (None, {}):
            return value
        return value | {"searcher": searcher | {"max_length": _OpenLength()}}
