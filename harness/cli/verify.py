"""`harness verify`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from harness.cli.options import ExperimentFile, Overrides, ProjectFolder

if TYPE_CHECKING:
    from harness.config import Experiment


def verify(
    file: ExperimentFile,
    overrides: Overrides = None,
    ranks: Annotated[
        int | None,
        typer.Option(
            min=2, metavar="N", help="Ranks to compare with one: by default the file's, or 2."
        ),
    ] = None,
    steps: Annotated[
        int, typer.Option(min=1, metavar="K", help="Optimizer steps in each run.")
    ] = 3,
    own_precision: Annotated[
        bool,
        typer.Option("--own-precision", help="Do not widen to float64: less memory, less keen."),
    ] = False,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Neither validate nor try a checkpoint.")
    ] = False,
    folder: ProjectFolder = None,
) -> None:
    """Check that ranks, accumulation and resuming leave the result unchanged.

    Trains a few steps on 1 rank and on N, and exits with 1 if the weights or the validation
    metrics differ, or if a resumed run does. Accumulated batches are compared with one large
    batch too, which is only reported. Nothing is kept.
    """
    from harness.api.projects import open_project

    project = open_project(file, overrides or (), project=folder)
    options = {"ranks": ranks, "steps": steps, "float64": not own_precision}
    options["weights_only"] = weights_only
    with project.entered():
        if not _passes(project.to_verify(), trial=project.make_trial, **options):
            raise typer.Exit(1)


def _passes(experiment: "Experiment", **options: Any) -> bool:
    """Prints each finding as it comes. `options` are those of `verification.verify`."""
    from rich.console import Console

    from harness.formatting import brief
    from harness.verify import report, verification

    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    searched = ", with the first value of each range" if experiment.space else ""
    console.print(f"Verifying {brief(experiment.config.name)}{searched}", style="bold")
    findings = []
    with console.status("Loading the trial") as status:
        for finding in verification.verify(
            experiment, on_run=lambda run: status.update(report.activity(run)), **options
        ):
            findings.append(finding)
            console.print()
            console.print(report.render(finding, min(console.width, 100)))
    outcomes = [each.agrees for each in findings if isinstance(each, verification.OutcomeFinding)]
    ranks_agree = not isinstance(findings[0], verification.Finding) or findings[0].agrees
    return ranks_agree and False not in outcomes
