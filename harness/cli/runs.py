"""`harness ls`, `show`, `compare`, `report` and `export`: the commands that read runs."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from harness.cli.options import AsJson, Best, Force
from harness.errors import UsageError

DEFAULT_FOLDER = Path("runs")

Runs = Annotated[
    list[Path], typer.Argument(metavar="RUN...", help="Runs, searches, or folders of them.")
]


def ls(
    folder: Annotated[
        Path, typer.Argument(help="A folder of runs, or a search to list the trials of.")
    ] = DEFAULT_FOLDER,
    as_json: AsJson = False,
) -> None:
    """List runs, oldest first, with their state and best result."""
    from harness.runs import summary, tables

    if not folder.is_dir() and folder != DEFAULT_FOLDER:
        raise UsageError(f"{folder} is not a folder. Give one that holds runs.")
    entries = sorted(summary.find(folder), key=lambda entry: entry.as_json()["created"] or 0)
    if summary.is_run_or_search(folder) and isinstance(search := entries[0], summary.SearchSummary):
        _print([t.as_json() for t in search.trials] if as_json else tables.trial_listing(search))
    elif as_json:
        _print([entry.as_json() for entry in entries])
    else:
        _print(tables.listing(entries) if entries else f"There are no runs in {folder}.")


def show(
    run: Annotated[Path, typer.Argument(help="The folder of a run or a search.")],
    as_json: AsJson = False,
) -> None:
    """Show a run: its state, results, hyperparameters, code and machine."""
    from harness.runs import RunFolder, summary, tables

    entry = summary.read(run)
    if isinstance(entry, summary.SearchSummary):
        trials = {"trials": [trial.as_json() for trial in entry.trials]}
        _print(entry.as_json() | trials if as_json else tables.search_details(entry))
    else:
        more = {"config": entry.config, "provenance": RunFolder(run).provenance()}
        _print(entry.as_json() | more if as_json else tables.run_details(entry))


def compare(
    runs: Runs,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, a row for each run.")] = False,
) -> None:
    """Show what differed between runs, and what came of it."""
    from harness.runs import summary, tables

    if as_json and as_csv:
        raise UsageError("Give --json or --csv, not both.")
    found = [run for run in summary.runs_of(summary.gather(runs)) if run.config]
    if len(found) < 2:
        raise UsageError("Give two or more runs to compare, or a search. For one, use `show`.")
    as_text = tables.comparison_csv if as_csv else tables.comparison
    _print(tables.compare(found) if as_json else as_text(found))


def report(
    runs: Runs,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The page to write: by default, report.html in RUN, or here."
        ),
    ] = None,
) -> None:
    """Write one HTML page of curves and results, which works offline."""
    from harness.runs.report import write_report

    default = (runs[0] if len(runs) == 1 else Path()) / "report.html"
    _print(f"Wrote {write_report(runs, output or default)}")


def export(
    source: Annotated[
        str, typer.Argument(help="A checkpoint, a run (its latest) or a search (its best).")
    ],
    output: Annotated[Path, typer.Argument(help="A file ending in .safetensors or .pt.")],
    best: Best = False,
    model: Annotated[
        int | None, typer.Option(help="Take only this one of several models, counting from 0.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Take the weights being trained, not their average.")
    ] = False,
    trainable: Annotated[
        bool, typer.Option("--trainable", help="Take only what the run has trained or changed.")
    ] = False,
    force: Force = False,
) -> None:
    """Write a checkpoint's weights as a plain file that needs no harness."""
    from harness.runs.files import require_free

    require_free(output, force)
    from harness.runs.checkpoints import export_weights, open_checkpoint

    notify = partial(typer.echo, err=True)
    checkpoint = open_checkpoint(source, best=best, notify=notify)
    models = export_weights(
        checkpoint, output, model=model, averaged=not raw, trainable=trainable, notify=notify
    )
    what = "the trained weights" if trainable else "the weights"
    what += "" if len(models) == 1 else f" of {len(models)} models"
    _print(f"Wrote {what} of {checkpoint.location} to {output}")


def _print(result: str | list[Any] | dict[str, Any]) -> None:
    from harness.runs.files import to_strict_json

    typer.echo(result if isinstance(result, str) else json.dumps(to_strict_json(result), indent=2))
