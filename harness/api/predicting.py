"""`harness.predict`, and what the command of that name does."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from harness.api.projects import Folder
from harness.api.trained import use_checkpoint
from harness.determined.detection import state_file
from harness.errors import HarnessError, UsageError
from harness.launch.external import external_rank
from harness.prediction import ranks
from harness.prediction.columns import JoinedColumns, Splitter
from harness.prediction.file import PredictionFile
from harness.runs.checkpoints import open_checkpoint


def predict(
    location: str | os.PathLike[str],
    *,
    project: Folder = None,
    trial: Callable[..., Any] | None = None,
    overrides: Sequence[str] = (),
    best: bool = False,
) -> Any:
    """What `predict_batch` returns for every sample, in the data's order. Options are `evaluate`'s.

    The result is nested as one batch's output is. Its tensors are on the CPU, joined along their
    first dimension, or in a list of rows if those differ in shape. Under a launcher such as
    torchrun, ranks other than 0 get None.
    """
    columns = JoinedColumns()
    splitter = Splitter(columns.add, _warn)
    _predict_into(splitter, location, best, project=project, trial=trial, overrides=overrides)
    return splitter.nested(columns.joined())


def write_predictions(
    location: str, output: Path, *, force: bool = False, best: bool = False, **options: Any
) -> int:
    """Predict into a file of the format that its suffix names. Returns the number of samples."""
    with closing(PredictionFile(output, force, _warn)) as file:
        splitter = Splitter(file.add, _warn)
        _predict_into(splitter, location, best, **options)
        if splitter.samples:  # which only rank 0 of an external launch has
            file.finish()
    return splitter.samples


def _predict_into(
    splitter: Splitter,
    location: str | os.PathLike[str],
    best: bool,
    trial: Callable[..., Any] | None = None,
    **options: Any,
) -> None:
    if state_file(location):
        raise UsageError(
            f"{location} is a checkpoint of Determined's. Run its project with "
            f"--set initial_weights={location}, and predict with that run."
        )

    def take(event: Any) -> None:
        for output in event.outputs if isinstance(event, ranks.Predicted) else ():
            splitter.add(output)

    checkpoint = open_checkpoint(location, best=best)
    use_checkpoint(location, checkpoint, ranks.predict, trial=trial, on_event=take, **options)
    splitter.flush()
    if not (splitter.samples or external_rank()):
        raise HarnessError("The loader from `build_prediction_data_loader` gave no samples.")


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=1)
