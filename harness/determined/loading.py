"""`load_trial_from_checkpoint_path`, for Determined's checkpoints and for ours."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness import randomness
from harness.collectives import SingleProcess
from harness.config.fields import is_command
from harness.determined import checkpoints, cluster, ranks
from harness.determined.adapter import original_of
from harness.determined.context import DeterminedState, PyTorchTrialContext
from harness.determined.detection import memo_of, state_file
from harness.determined.errors import refuse_build_model
from harness.determined.imports import import_from_path
from harness.determined.standalone import local_config
from harness.determined.translation import Translation
from harness.determined.usage import read_usage
from harness.errors import UsageError
from harness.job import Job
from harness.project import import_object
from harness.runs.checkpoints import open_checkpoint
from harness.runs.files import reason
from harness.training import offline
from harness.training.context import TrialContext
from harness.training.run_state import RunState
from harness.training.trial import Trial


class CheckpointLoadContext(PyTorchTrialContext):
    """Enough of a context to build a trial in one process."""

    def __init__(
        self,
        hparams: dict[str, Any] | None = None,
        exp_conf: dict[str, Any] | None = None,
        *,
        device: str = "cpu",
    ) -> None:
        job = Job(local_config(hparams, exp_conf), Path.cwd(), Path.cwd(), seed=0)
        with randomness.preserved():
            run = RunState(job, SingleProcess(device))
        state = DeterminedState(run, Translation(), hparams=hparams or {}, exp_conf=exp_conf)
        super().__init__(state)


def load_trial_from_checkpoint_path(
    path: str | os.PathLike[str],
    trial_class: type | None = None,
    trial_kwargs: dict[str, Any] | None = None,
    torch_load_kwargs: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """The trial, with its models' weights, on the CPU. Options for `torch.load` have no effect.

    Without `trial_class`, this imports and runs the checkpoint's code: load only what you trust.
    """
    source = _of_determined(file.parent) if (file := state_file(path)) else _of_ours(path)
    context = CheckpointLoadContext(source.hparams, source.exp_conf)
    return _build(path, source, context, trial_class, trial_kwargs or {})


def load_trial(
    path: str | os.PathLike[str],
    project: str | os.PathLike[str] | None,
    trial: Callable[..., Any] | None,
    device: str,
) -> Any:
    """For `harness.load_trial`. A script of one of our runs is run as far as `fit`."""
    if file := state_file(path):
        source = _of_determined(file.parent)
        source = replace(source, code=Path(project)) if project else source
        context = CheckpointLoadContext(source.hparams, source.exp_conf, device=device)
        loaded = _build(path, source, context, trial, {})
        for model in context.models:
            model.eval()
        return loaded
    checkpoint = open_checkpoint(path, notify=lambda _: None)
    memo = memo_of(checkpoint) or {}
    if not (trial or checkpoint.info["config"]["entrypoint"]):
        raise UsageError(
            f"{path} names no trial class. Give it: `load_trial(path, trial=MyTrial)`."
        )
    folder = Path(project or checkpoint.info["project"])
    if not (trial or folder.is_dir()):
        raise UsageError(f"The code of {path} is not in {folder}. Give its folder as `project=`.")
    translation = Translation(memo["ignored"], memo["variables"])

    def make(native: TrialContext) -> Trial:
        return ranks.build(translation, native, trial)[0]

    try:
        with translation.surroundings():
            loaded = offline.load_trial(path, project=project, trial=make, device=device)
    finally:
        cluster.host = None
    return original_of(loaded)


def _build(
    path: str | os.PathLike[str],
    source: _Source,
    context: CheckpointLoadContext,
    make: Callable[..., Any] | None,
    options: dict[str, Any],
) -> Any:
    stored = checkpoints.read(os.fspath(path))
    if make:
        trial = make(context, **options)
    elif refusal := read_usage(source.trial, source.code).refusal:
        raise refusal
    elif not source.trial or source.trial.startswith("__main__:") or is_command(source.trial):
        raise UsageError(
            f"{path} names no class that can be imported. Import it inside "
            "`with det.import_from_path(FOLDER)`, and pass it as `trial_class=`; "
            "`harness.load_trial` calls that `trial=`."
        )
    else:
        with import_from_path(source.code):
            trial = import_object(source.trial)(context, **options)
    refuse_build_model(trial, context.models)
    checkpoints.load_models(context.models, stored, os.fspath(path))
    return trial


@dataclass(frozen=True)
class _Source:
    """What a checkpoint says of how to build its trial again."""

    trial: str | None
    code: Path
    hparams: dict[str, Any] | None
    exp_conf: dict[str, Any] | None


def _of_determined(folder: Path) -> _Source:
    known: dict[str, Any] = {}
    for file in filter(Path.is_file, (folder / "metadata.json", folder / "load_data.json")):
        try:
            known |= json.loads(file.read_bytes())
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(f"Cannot read {file}: {reason(error)}.") from None
    config = known.get("experiment_config")
    trial = known.get("trial_cls_spec") or (config or {}).get("entrypoint")
    return _Source(trial, folder / "code", known.get("hparams"), config)


def _of_ours(path: str | os.PathLike[str]) -> _Source:
    checkpoint = open_checkpoint(path)
    if (memo := memo_of(checkpoint)) is None:
        raise UsageError(f"{path} is not a PyTorchTrial's. Use `harness.load_trial`.")
    config = checkpoint.info["config"] | {k: v for k, v in memo["ignored"].items() if "." not in k}
    folder = Path(checkpoint.info["project"])
    return _Source(memo["class"], folder, config["hyperparameters"], config)
