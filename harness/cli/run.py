"""`harness run` and `harness evaluate`."""

import json
import shlex
import signal
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

from harness.cli.options import (
    AsJson,
    Best,
    ExperimentFile,
    MovedProject,
    Overrides,
    ProjectFolder,
    TrainedRun,
)
from harness.errors import HarnessError

INTERRUPTED = 128 + signal.SIGINT


def run(
    file: ExperimentFile,
    overrides: Overrides = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="DIR", help="The run's folder: by default, runs/NAME-TIME."
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue what is in --output, if anything is.")
    ] = False,
    test: Annotated[
        bool, typer.Option("--test", help="Train and validate one batch, to see that it works.")
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Time the parts of a batch, and write a trace.")
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Train one rank in this process, for pdb or an IDE.")
    ] = False,
    folder: ProjectFolder = None,
) -> None:
    """Train an experiment's trial, or run its search."""
    from harness.api.projects import open_project
    from harness.experiment.result import Aborted, Result
    from harness.formatting import nearby
    from harness.launch.external import external_rank
    from harness.launch.failure import RankFailure
    from harness.launch.streams import make_streams_lossy

    make_streams_lossy()
    overrides = overrides or []
    try:
        project = open_project(file, overrides, project=folder)
        from harness.api.running import run_project  # Slow, so after the file's errors.

        with _post_mortem(project.experiment.project) if debug else nullcontext():
            result = run_project(
                project, output=output, resume=resume, test=test, profile=profile, debug=debug
            )
    except Aborted as aborted:
        result = Result("interrupted", aborted.folder, trials=[], best=None)
    except HarnessError as error:
        if not (rank := external_rank()) or isinstance(error, RankFailure):
            raise
        # All ranks have this error. Rank 0 tells it in full, unless the launcher ends it first.
        print(f"rank {rank}: {str(error).splitlines()[-1]}", file=sys.stderr)
        raise typer.Exit(error.exit_code) from None
    if result.state == "interrupted":
        if result.folder and not test and not external_rank():
            flags = [word for override in overrides for word in ("--set", override)]
            flags += ["--project", str(folder)] if folder else []
            flags += ["--debug"] if debug else []
            words = ["harness", "run", str(file), *flags, "--output", nearby(result.folder)]
            print(f"\nTo resume:\n  {shlex.join([*words, '--resume'])}", file=sys.stderr)
        raise typer.Exit(INTERRUPTED)


def _post_mortem(project: Path) -> AbstractContextManager[None]:
    from harness.launch.post_mortem import post_mortem

    return post_mortem(project)


def evaluate(
    run: TrainedRun,
    on: Annotated[
        Literal["validation", "test"],
        typer.Option(help="The data to evaluate on. A test's result is recorded in the run."),
    ] = "validation",
    overrides: Overrides = None,
    best: Best = False,
    as_json: AsJson = False,
    folder: MovedProject = None,
) -> None:
    """Evaluate a checkpoint on the validation or test data. This imports the project's code."""
    from harness.api import evaluating
    from harness.formatting import printable
    from harness.runs.files import flatten, to_strict_json
    from harness.runs.text import value_text

    with redirect_stdout(sys.stderr):  # What the trial prints is no part of the answer.
        found = evaluating.evaluate(
            run, on=on, project=folder, overrides=overrides or [], best=best
        )
    metrics = to_strict_json(found)
    if as_json:
        print(json.dumps(metrics, indent=2))
        return
    flat = flatten(metrics)
    for name, value in flat.items():
        text = f"{value:.6g}" if isinstance(value, float) else value_text(value, digits=6)
        print(printable(f"{name:<{max(map(len, flat))}}  {text}"))
