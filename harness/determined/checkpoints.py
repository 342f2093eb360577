"""Reads Determined's checkpoints without running code from them, and shows ours in their form."""

import json
import pickle
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from harness import randomness
from harness.determined.context import PyTorchTrialContext
from harness.determined.detection import MEMO, MEMO_FORMAT, state_file
from harness.determined.origin import Origin
from harness.determined.translation import Translation
from harness.errors import UsageError
from harness.runs.checkpoints import open_checkpoint
from harness.runs.files import reason
from harness.training import state, weights
from harness.training.session import Session

State = dict[str, Any]

PROGRESS_KEYS = ("steps_completed", "batches_trained", "latest_batch")
"""What Determined's releases have called the number of batches so far."""
_OLD_KEYS = {
    "model_state_dict": "models_state_dict",
    "optimizer_state_dict": "optimizers_state_dict",
    "lr_scheduler": "lr_schedulers_state_dict",
}


def memo(trial_class: type, translation: Translation) -> State:
    """What our checkpoints need, beyond their config, to build the trial again."""
    name = f"{trial_class.__module__}:{trial_class.__qualname__}"
    known = {"class": name, "ignored": translation.ignored, "variables": translation.variables}
    return {MEMO: {"format": MEMO_FORMAT, **known}}


def current_state(context: PyTorchTrialContext) -> State:
    return {
        "models_state_dict": [model.state_dict() for model in context.models],
        "optimizers_state_dict": [optimizer.state_dict() for optimizer in context.optimizers],
        "lr_schedulers_state_dict": [each.state_dict() for each in context.lr_schedulers],
    }


def read(location: str) -> State:
    """A checkpoint of either kind, as the dict in Determined's `state_dict.pth`."""
    if file := state_file(location):
        return _read_file(file)
    checkpoint = open_checkpoint(location)
    engine = checkpoint.load("optimizers")
    return checkpoint.load("trial") | {
        "models_state_dict": checkpoint.load("models"),
        "optimizers_state_dict": [each["state"] for each in engine["optimizers"].values()],
        "lr_schedulers_state_dict": [each for each, _ in checkpoint.load("loop")["schedulers"]],
        "scaler_state_dict": engine["scaler"],
        "callbacks": checkpoint.load("rank-0")["callbacks"],
    }


def read_on_all_ranks(context: PyTorchTrialContext) -> State:
    """The trial's origin. Rank 0 reads it, so that no file system need be shared."""
    ranks = context.distributed
    return ranks.broadcast({} if ranks.rank else read(str(context.state.origin.location)))


def batches_in(file: Path) -> int:
    """How far the trial had got when Determined wrote this state."""
    for name in ("metadata.json", "trial_state.pkl", "workload_sequencer.pkl"):
        with suppress(Exception), file.with_name(name).open("rb") as stream:
            known = json.load(stream) if name.endswith(".json") else _PlainUnpickler(stream).load()
            return int(next(known[key] for key in PROGRESS_KEYS if key in known))
    raise UsageError(
        f"{file.parent} has no readable metadata.json or trial_state.pkl to say how far training "
        "had got. Start from it with searcher.source_checkpoint_uuid instead."
    )


def load_models(models: Sequence[nn.Module], stored: State, location: str) -> None:
    states = stored["models_state_dict"]
    for model, each in zip(models, states, strict=False):
        # DistributedDataParallel's prefix.
        if each.keys() != model.state_dict().keys() and all(k.startswith("module.") for k in each):
            nn.modules.utils.consume_prefix_in_state_dict_if_present(each, "module.")
    weights.load_models(models, states, location)


def restore(session: Session, origin: Origin) -> None:
    """Load as much as `origin.use` says. All ranks call this."""
    run, context, location = session.run, session.context, str(origin.location)
    assert isinstance(context, PyTorchTrialContext)
    is_ours = context.distributed.broadcast(state_file(location) is None)
    if is_ours and origin.use == "resume":
        state.restore(session, None if run.collectives.rank else open_checkpoint(location))
        run.progress.metric_rows = 0  # They are in the other run's folder.
        return
    stored = read_on_all_ranks(context)
    if origin.use == "weights":
        return load_models(context.models, stored, location)
    session.callbacks.call("on_checkpoint_load_start", stored)
    load_models(context.models, stored, location)
    optimizers = [each.family for each in run.engine.optimizers] if is_ours else context.optimizers
    _load_each(optimizers, stored, "optimizers", location)
    _load_each(context.lr_schedulers, stored, "lr_schedulers", location)
    if (scaler := run.engine.scaler) and stored.get("scaler_state_dict"):
        scaler.load_state_dict(stored["scaler_state_dict"])
    for name, callback in session.callbacks.by_name.items():
        if name in stored.get("callbacks", ()):
            callback.load_state_dict(stored["callbacks"][name])
    # Determined derives these counts from the batch's index, and so does not store them.
    per_epoch = session.training_feed.batches_per_epoch
    run.progress.seek(origin.batches, per_epoch)
    run.engine.seek(origin.batches, run.progress.epoch)
    for scheduler in run.schedulers:
        scheduler.seek(origin.batches, per_epoch)
    if generators := stored.get("rng_state"):
        found = {ours: generators[key] for key, ours in _GENERATORS.items() if key in generators}
        randomness.set_state(found, context.device)
        session.reseed_rank()


_GENERATORS = {
    "random_rng_state": "python",
    "np_rng_state": "numpy",
    "cpu_rng_state": "torch",
    "gpu_rng_state": "cuda",
}


def _load_each(targets: Sequence[Any], stored: State, kind: str, location: str) -> None:
    states = stored.get(f"{kind}_state_dict", [])
    advice = "To start from its weights alone, set `initial_weights`."
    if len(states) != len(targets):
        raise UsageError(
            f"{location} has {len(states)} {kind}, but the trial wraps {len(targets)}. {advice}"
        )
    for target, each in zip(targets, states, strict=True):
        try:
            target.load_state_dict(each)
        except (ValueError, LookupError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            message = f"{location} does not fit the trial's {kind}: {problem}. {advice}"
            raise UsageError(message) from None


def _read_file(file: Path) -> State:
    try:
        with torch.serialization.safe_globals(_numpy_types()):
            stored = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A broken file fails in any number of ways.
        if name := re.search(r"GLOBAL (\S+)", str(error)):
            raise UsageError(
                f"{file} holds a {name[1]}, and loading that could run code. If you trust the "
                "file, load it yourself and save it again with tensors and plain values alone."
            ) from None
        problem = "it is not plain data" if isinstance(error, pickle.PickleError) else reason(error)
        raise UsageError(f"Cannot read {file}: {problem}.") from None
    for old, new in _OLD_KEYS.items() if isinstance(stored, dict) else ():
        if old in stored:
            stored[new] = [stored.pop(old)]
    if not isinstance(stored, dict) or "models_state_dict" not in stored:
        raise UsageError(f"{file} has no models_state_dict, so no PyTorchTrial wrote it.")
    return stored


def _numpy_types() -> list[Any]:
    """Arrays and scalars of numbers, under the names of both numpy 1 and numpy 2."""
    makers: list[Any] = [np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    named = [
        (maker, f"numpy.{core}.multiarray.{maker.__name__}")
        for maker in makers
        for core in ("core", "_core")
    ]
    codes = "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
    return [np.ndarray, np.dtype, *named, *{type(np.dtype(code)) for code in codes}]


class _PlainUnpickler(pickle.Unpickler):
    """Refuses every class and function, so that it can run no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
