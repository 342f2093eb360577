"""The arguments and options that several commands have."""

from pathlib import Path
from typing import Annotated

import typer

ExperimentFile = Annotated[Path, typer.Argument(metavar="FILE", help="The experiment file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change one key, as in hyperparameters.lr=0.1."
    ),
]
ProjectFolder = Annotated[
    Path | None,
    typer.Option("--project", metavar="DIR", help="The code's folder, if it is not the file's."),
]
MovedProject = Annotated[
    Path | None,
    typer.Option("--project", metavar="DIR", help="The code's folder, if it has moved."),
]
TrainedRun = Annotated[str, typer.Argument(help="A run, a search, or one checkpoint.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Best = Annotated[
    bool, typer.Option("--best", help="Take the run's best checkpoint, not its latest.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace OUTPUT if it exists.")]
