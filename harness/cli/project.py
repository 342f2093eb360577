"""`harness init`, `harness check` and `harness schema`: the commands for writing an experiment."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.options import ExperimentFile, Overrides, ProjectFolder
from harness.errors import UsageError

_TEMPLATE = Path(__file__).with_name("template")


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it does not exist.")],
) -> None:
    """Write a small project that runs."""
    files = {
        name: (_TEMPLATE / name).read_text("utf-8") for name in ("trial.py", "experiment.yaml")
    }
    files["experiment.schema.json"] = f"{_schema_text()}\n"
    try:
        if taken := [name for name in files if os.path.lexists(folder / name)]:
            raise UsageError(f"{folder} already has {', '.join(taken)}; name another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, "utf-8")
    except FileExistsError:
        raise UsageError(f"{folder} is a file; name a folder.") from None
    except OSError as error:
        raise UsageError(f"{folder}: cannot write there: {error.strerror}") from None
    experiment = shlex.quote(str(folder / "experiment.yaml"))
    print(f"Wrote {', '.join(files)} in {folder}. Next:")
    print(f"  harness check {experiment}")
    print(f"  harness run {experiment}")


def check(
    file: ExperimentFile,
    overrides: Overrides = None,
    folder: ProjectFolder = None,
) -> None:
    """Validate an experiment and print its plan. Nothing is trained."""
    from harness.api.projects import open_project

    project = open_project(file, overrides or (), project=folder)

    from harness.cli.plan import plan_lines  # Slow, so after the file's errors.
    from harness.experiment.preflight import check_storage, preflight

    with project.entered():
        check_storage(project.experiment)
        preflight(project.experiment)
        config, plan = project.dry_run()
    print(*plan_lines(project.experiment, config, plan), sep="\n")
    print(f"\n{file} is valid.")


def schema() -> None:
    """Print a JSON Schema of experiment files, for editors."""
    print(_schema_text())


def _schema_text() -> str:
    from harness.config.schema import json_schema

    return json.dumps(json_schema(), indent=2)
