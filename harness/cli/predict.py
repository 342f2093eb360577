"""`harness predict`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.options import Best, Force, MovedProject, Overrides, TrainedRun


def predict(
    run: TrainedRun,
    output: Annotated[
        Path, typer.Argument(help="A file ending in .npy, .npz, .csv, .jsonl or .parquet.")
    ],
    overrides: Overrides = None,
    best: Best = False,
    force: Force = False,
    folder: MovedProject = None,
) -> None:
    """Write a trained trial's output for every sample. This imports the project's code."""
    from harness.runs.files import require_free

    require_free(output, force)  # before the seconds that importing torch takes
    from harness.api.predicting import write_predictions
    from harness.formatting import count

    with redirect_stdout(sys.stderr):  # What the trial prints is no part of the answer.
        samples = write_predictions(
            run, output, force=force, best=best, project=folder, overrides=overrides or []
        )
    if samples:
        print(f"Wrote the outputs for {count(samples, 'sample')} to {output}")
