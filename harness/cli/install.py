"""`harness install-horovod` and `harness doctor`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from harness.errors import HarnessError

if TYPE_CHECKING:
    from harness.install.doctor import Diagnosis

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}
_PERCENT_PER_LINE = 20


def install_horovod(
    source: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Build from this copy of Horovod's source release."),
    ] = None,
    nccl: Annotated[
        bool | None,
        typer.Option(
            "--nccl/--no-nccl",
            help="Build with NCCL, or without. By default: with it where a GPU and nvcc exist.",
            show_default=False,
        ),
    ] = None,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Compile again, whatever is installed or cached.")
    ] = False,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="Compilers to run at once. By default: one for each core."),
    ] = None,
    if_possible: Annotated[
        bool,
        typer.Option("--if-possible", help="Where a build tool is missing, say so and succeed."),
    ] = False,
) -> None:
    """Build and install Horovod for the installed torch."""
    from harness.collectives.horovod_status import horovod_status
    from harness.install.doctor import try_allreduce
    from harness.install.installer import MissingTools, ensure_horovod

    console = Console(markup=False, highlight=False)

    def say(message: str) -> None:
        console.print(message, soft_wrap=True)

    try:
        with _progress(console) as show:
            ensure_horovod(
                nccl=nccl, archive=source, rebuild=rebuild, jobs=jobs, say=say, on_progress=show
            )
    except MissingTools as error:
        if not if_possible:
            raise
        say(f"{error} Until then, runs use torch.distributed.")
        return
    if _report(try_allreduce("horovod", on_gpus=horovod_status().nccl), console):
        raise HarnessError(
            "Horovod is installed but does not work. Try `harness install-horovod --rebuild`, "
            "or set `distributed.backend: torch`."
        )


def doctor() -> None:
    """Say what works here, and how to mend the rest."""
    from harness.install.doctor import examine

    if problems := _report(examine(), Console(markup=False, highlight=False)):
        raise HarnessError(f"Needs mending: {', '.join(problems)}.")


def _report(diagnoses: Iterable["Diagnosis"], console: Console) -> list[str]:
    """Prints diagnoses as they come, and returns the subjects that have a problem."""
    problems = []
    with console.status("Checking"):
        for diagnosis in diagnoses:
            verdict = Text(f"{diagnosis.verdict:<9}", style=_STYLES[diagnosis.verdict])
            label = Text.assemble(verdict, f"{diagnosis.subject:<25} ")
            if console.is_terminal:
                row = Table.grid()
                row.add_column(no_wrap=True)
                row.add_column(overflow="fold")
                row.add_row(label, Text(diagnosis.detail))
                console.print(row)
            else:
                console.print(label + diagnosis.detail, soft_wrap=True)
            if diagnosis.verdict == "problem":
                problems.append(diagnosis.subject)
    return problems


@contextmanager
def _progress(console: Console) -> Iterator[Callable[[str, int | None], None]]:
    """A bar on a terminal; elsewhere a line for each step, and for each fifth of it."""
    if not console.is_terminal:
        printed = set()

        def print_line(step: str, percent: int | None) -> None:
            milestone = (step, (percent or 0) // _PERCENT_PER_LINE)
            if milestone not in printed:
                printed.add(milestone)
                console.print(f"  {step}" if percent is None else f"  {step} {percent}%")

        yield print_line
        return

    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    with Progress(*columns, TimeElapsedColumn(), console=console, transient=True) as bar:
        task = bar.add_task("Checking", total=None)

        def move_bar(step: str, percent: int | None) -> None:
            bar.update(task, description=step, completed=percent, total=100 if percent else None)

        yield move_bar
