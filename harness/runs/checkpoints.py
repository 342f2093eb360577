"""Checkpoints as users name them, and plain weights for use without the harness."""

from __future__ import annotations

import json
import os
import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch

from harness.errors import UsageError
from harness.formatting import count
from harness.runs.best import Notify, best_checkpoint, best_trial
from harness.runs.files import reason, replacing, writing
from harness.runs.folder import RECORD_FILE, RunFolder
from harness.runs.locations import batch_of
from harness.runs.paths import existing_or_expanded
from harness.runs.storage import Storage
from harness.runs.store.checkpoint import MANIFEST, Checkpoint, DamagedCheckpoint
from harness.runs.store.store import CheckpointStore
from harness.runs.store.tensor_file import stream_tensors
from harness.runs.summary import SEARCH_FILE, read_search
from harness.runs.trainable import StateDict, leaving_out, left_out_of, require_any, trained_parts

__all__ = [
    "Checkpoint",
    "CheckpointStore",
    "DamagedCheckpoint",
    "export_weights",
    "load_weights",
    "open_checkpoint",
]

SAFETENSORS_SUFFIX = ".safetensors"
TORCH_SUFFIXES = (".pt", ".pth", ".bin")

_IN_NO_MODEL = (
    "The export leaves out {parameters} that an optimizer has, but no wrapped model does. "
    "`harness.load_trial` restores those too. To export them from later runs, put them in a module "
    "and give it to `wrap_model`."
)


def open_checkpoint(
    location: str | os.PathLike[str], *, best: bool = False, notify: Notify = warnings.warn
) -> Checkpoint:
    """Open a checkpoint, a run's latest (or `best`) one, or the best of a search.

    `notify` is told when the checkpoint is not the one that was asked for.
    """
    storage = Storage(existing_or_expanded(location))
    try:
        names = storage.names()
    except Exception as error:  # Each file system has exceptions of its own.
        raise UsageError(f"Cannot open {location}: {reason(error)}.") from None
    if MANIFEST in names:
        return Checkpoint(storage)
    if SEARCH_FILE in names:
        trial = best_trial(read_search(Path(storage.location)), notify)
        return open_checkpoint(trial, best=True, notify=notify)
    if RECORD_FILE in names:
        folder = RunFolder(storage.location)
        found = best_checkpoint(folder, notify) if best else folder.checkpoints().latest(notify)
    elif best:
        raise UsageError(f"{location} is not a run's folder, so it has no best checkpoint.")
    elif names and batch_of(storage.location) is not None:
        return Checkpoint(storage)  # It says that its manifest is missing.
    else:
        found = CheckpointStore(storage.location).latest(notify)
    if found:
        return found
    raise UsageError(f"There is no checkpoint in {location}. Give a run's folder or a checkpoint.")


def load_weights(
    location: str | os.PathLike[str], notify: Notify = warnings.warn
) -> list[StateDict]:
    """Each model's state dict, from whatever `open_checkpoint` opens or from a file of weights."""
    path = Storage(existing_or_expanded(location)).location
    folder, _, name = path.rpartition("/")
    if not name.endswith((SAFETENSORS_SUFFIX, *TORCH_SUFFIXES)) or os.path.isdir(path):
        return _evaluation_weights(open_checkpoint(location, notify=notify))
    try:
        with Storage(folder or "/").open(name) as file:
            is_safetensors = name.endswith(SAFETENSORS_SUFFIX)
            return _read_safetensors(file.read()) if is_safetensors else _read_torch(file)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{location} is not plain weights, and loading it could run code. "
            "Save the model's state_dict() alone."
        ) from None
    except Exception as error:  # A broken file fails in any number of ways.
        raise UsageError(f"Cannot read weights from {location}: {reason(error)}.") from None


def export_weights(
    checkpoint: Checkpoint,
    output: Path,
    *,
    model: int | None = None,
    averaged: bool = True,
    trainable: bool = False,
    notify: Notify = warnings.warn,
) -> list[StateDict]:
    """Write the weights of every model, or of one, in the format that `output`'s suffix names."""
    if output.suffix not in (SAFETENSORS_SUFFIX, *TORCH_SUFFIXES):
        raise UsageError(f"Cannot tell which format {output} is: end it in .safetensors or .pt.")
    models = _evaluation_weights(checkpoint) if averaged else checkpoint.load("models")
    if loose := "parameters" in checkpoint.parts and checkpoint.load("parameters"):
        notify(_IN_NO_MODEL.format(parameters=count(len(loose), "parameter")))
    if trainable:
        models = trained_parts(checkpoint, models, notify)
    if model is not None:
        if not 0 <= model < len(models):
            raise UsageError(
                f"There is no model {model}: {checkpoint.location} has {len(models)}, "
                "numbered from 0 in the order of the trial's wrap_model calls."
            )
        models = [models[model]]
    if trainable:
        require_any(models, checkpoint)
    with writing(output), replacing(output) as file:
        if output.suffix == SAFETENSORS_SUFFIX:
            file.writelines(_as_safetensors(models))
        else:
            torch.save(models[0] if len(models) == 1 else models, file)
    return models


def _evaluation_weights(checkpoint: Checkpoint) -> list[StateDict]:
    averaged = "evaluation_models" in checkpoint.parts
    return checkpoint.load("evaluation_models" if averaged else "models")


def _as_safetensors(models: list[StateDict]) -> Iterator[bytes | memoryview]:
    """Several models are named as in a `ModuleList`: `0.weight`, `1.weight`."""
    tensors = {}
    for index, state in enumerate(models):
        for key, value in state.items():
            if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
                raise UsageError(f"{key} is not a dense tensor, so export to a .pt file instead.")
            # A tied weight is written under each of its names, so that strict loading works.
            tensors[key if len(models) == 1 else f"{index}.{key}"] = value
    codes = {dtype: _code_of(dtype) for dtype in {each.dtype for each in tensors.values()}}
    metadata = {"format": "pt", "models": str(len(models))}
    if any(left_out := [left_out_of(state) for state in models]):
        metadata["left_out"] = json.dumps(left_out)
    return stream_tensors(tensors, codes, metadata)


def _code_of(dtype: torch.dtype) -> str:
    """As the installed library names it, which knows more types with each release."""
    with suppress(KeyError):
        content = safetensors.torch.save({"one": torch.empty(1, dtype=dtype, device="cpu")})
        if (entry := _header_of(content)["one"])["shape"] == [1]:  # and not two packed values
            return str(entry["dtype"])
    raise UsageError(f"Safetensors has no {dtype}, so export to a .pt file instead.")


def _header_of(content: bytes) -> Any:
    return json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])


def _read_safetensors(content: bytes) -> list[StateDict]:
    tensors = safetensors.torch.load(content)
    metadata = _header_of(content).get("__metadata__") or {}
    models: list[StateDict] = [tensors]
    if (number := metadata.get("models", "1")) != "1" and number.isdigit():
        models = [{} for _ in range(int(number))]
        for name, tensor in tensors.items():
            index, _, key = name.partition(".")
            models[int(index)][key] = tensor
    if "left_out" not in metadata:
        return models
    left_out = json.loads(metadata["left_out"])
    return [leaving_out(state, dict(each)) for state, each in zip(models, left_out, strict=True)]


def _read_torch(file: BinaryIO) -> list[StateDict]:
    loaded = torch.load(file, map_location="cpu", weights_only=True)
    models = loaded if isinstance(loaded, list) else [loaded]
    if not all(isinstance(state, Mapping) for state in models):
        raise ValueError("it holds neither a state dict nor a list of them")
    return models
