"""`load_trial_from_checkpoint_path`, for Determined's checkpoints and for ours."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import randomness
from harness.collectives import SingleProcess
from harness.determined import checkpoints
from harness.determined.context import DeterminedState, PyTorchTrialContext
from harness.determined.detection import memo_of, state_file
from harness.determined.imports import import_from_path, standing_in
from harness.determined.standalone import local_config
from harness.determined.translation import Translation
from harness.errors import UsageError
from harness.job import Job
from harness.project import import_object
from harness.runs.checkpoints import open_checkpoint
from harness.runs.files import reason
from harness.training.run_state import RunState


class CheckpointLoadContext(PyTorchTrialContext):
    """Enough of a context to build a trial on the CPU of one process."""

    def __init__(
        self, hparams: dict[str, Any] | None = None, exp_conf: dict[str, Any] | None = None
    ) -> None:
        job = Job(local_config(hparams, exp_conf), Path.cwd(), Path.cwd(), seed=0)
        with randomness.preserved():
            run = RunState(job, SingleProcess())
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
    file = state_file(path)
    source = _of_determined(file.parent) if file else _of_ours(path)
    stored = checkpoints.read(os.fspath(path))
    context = CheckpointLoadContext(source.hparams, source.exp_conf)
    if trial_class:
        trial = trial_class(context, **trial_kwargs or {})
    elif not source.trial or source.trial.startswith("__main__:"):
        raise UsageError(f"{path} names no class that can be imported. Pass `trial_class=`.")
    else:
        with standing_in(), import_from_path(source.code):
            trial = import_object(source.trial)(context, **trial_kwargs or {})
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
