"""What may change between a run and its continuation, and which folders may be written to."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config import Config
from harness.errors import UsageError
from harness.experiment.display import Display
from harness.formatting import brief, nearby, slug
from harness.runs.files import differences
from harness.runs.folder import RECORD_FILE, RunFolder
from harness.runs.lock import LOCK_FILE
from harness.runs.summary import SEARCH_FILE
from optimizer_registry.spec import OptimizerSpec

_TO_SAVE_MEMORY = (
    " To fit the same batch into less memory, set `optimizations.micro_batch_size: auto`."
)


@dataclass(frozen=True)
class Change:
    """A setting whose value is not the one that the run last started with."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = (
            "unset" if value is None else brief(repr(value)) for value in (self.old, self.new)
        )
        return f"  {self.key}: {old} -> {new}"


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    return [Change(key, *values) for key, values in differences([old, new]).items()]


def fixed_settings(config: Config) -> dict[str, Any]:
    """The settings that cannot change on resume. A search stores them under these keys."""
    return {
        "entrypoint": config.entrypoint,
        "hyperparameters.global_batch_size": config.hyperparameters.get("global_batch_size"),
        "reproducibility.experiment_seed": config.reproducibility.experiment_seed,
        "searcher.metric": config.searcher.metric,
        "searcher.smaller_is_better": config.searcher.smaller_is_better,
        "optimizers": {name: _layout(spec) for name, spec in config.optimizers.items()},
    }


def refuse_changes(folder: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    if found := changes(old, new):
        resizes = any(change.key == "hyperparameters.global_batch_size" for change in found)
        raise UsageError(
            f"{nearby(folder)} cannot be resumed: what it has saved depends on\n"
            + "".join(f"{change}\n" for change in found)
            + "Change that back, or start a new run; `initial_weights` keeps these weights."
            + (_TO_SAVE_MEMORY if resizes else "")
        )


def review_changes(folder: RunFolder, config: Config, display: Display) -> None:
    """List the changes to a run's config, and refuse those that cannot be."""
    record, earlier = folder.record(), folder.config()
    if record.get("test"):
        raise UsageError(f"{nearby(folder.path)} holds a --test run. Choose another --output.")
    if record.get("checkpoint") or folder.checkpoints().committed():
        refuse_changes(folder.path, fixed_settings(earlier), fixed_settings(config))
    if changed := changes(earlier.model_dump(mode="json"), config.model_dump(mode="json")):
        display.say("\n".join(["Changed since the run last started:", *map(str, changed)]))


def new_folder(name: str) -> Path:
    """Make `runs/<name>-<timestamp>`. Commands that start in the same second get one each."""
    stem = f"{slug(name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    while True:
        folder = Path("runs", next(names)).absolute()
        try:
            folder.parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                folder.mkdir()
                return folder
        except OSError as error:
            message = f"Cannot make {folder}: {error.strerror}. Choose a folder with --output."
            raise UsageError(message) from None


def check_folder(folder: Path, *, search: bool, resume: bool) -> bool:
    """Whether `folder` holds something to resume. Raises if using it would overwrite anything."""
    name = nearby(folder)
    holds_search = os.path.isfile(folder / SEARCH_FILE)
    if not holds_search and not os.path.isfile(folder / RECORD_FILE):
        if taken := [each for each in _WRITTEN if _is_taken(folder, each)]:
            raise UsageError(
                f"{name} is not a run's folder, and a run would overwrite its {taken[0]}. "
                "Choose another --output."
            )
        return False
    held = "a search" if holds_search else "a run"
    if not resume:
        raise UsageError(
            f"{name} already holds {held}. Continue it with --resume, or choose another --output."
        )
    if holds_search != search:
        wanted = "a search" if search else "a single trial"
        raise UsageError(f"{name} holds {held}, but this is {wanted}. Choose another --output.")
    return True


_WRITTEN = (
    *("config.yaml", "best.yaml", "report.html", "metrics.jsonl", "journal.jsonl", "trace.json"),
    *("checkpoints", "tensorboard", "trials"),
)


def _is_taken(folder: Path, name: str) -> bool:
    # A run that was killed while its folder was being made has left only a config and a lock.
    ours = name == "config.yaml" and os.path.exists(folder / LOCK_FILE)
    return os.path.exists(folder / name) and not ours


def _layout(spec: OptimizerSpec) -> dict[str, Any]:
    """What decides the shape of an optimizer's state."""
    selection = {"match", "type", "ndim", "exclude", "recipe"}
    return {
        "recipe": spec.recipe,
        "takes": spec.takes,
        "args": _code_named_in(spec.args),
        "groups": [g.model_dump(include=selection, exclude_defaults=True) for g in spec.groups],
        "no_decay": sorted(spec.no_decay),
        "layer_decay.layers": spec.layer_decay.layers if spec.layer_decay else None,
        "wrappers": [name for each in spec.wrappers for name in each.model_dump(exclude_none=True)],
    }


def _code_named_in(args: Mapping[str, Any]) -> dict[str, Any]:
    """Inner optimizers, and fastai's callbacks, which keep the state."""
    named: dict[str, Any] = {}
    for key, value in args.items():
        if key == "cbs" and isinstance(value, list):
            named[key] = [next(iter(cb), None) if isinstance(cb, dict) else cb for cb in value]
        elif key in ("recipe", "factory"):
            named[key] = value
        elif isinstance(value, dict) and (inner := _code_named_in(value)):
            named[key] = inner
    return named
