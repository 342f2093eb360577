"""The `harness` command. Commands import what is heavy when they run, so that help is quick."""

import sys

import typer

from harness.cli import install, project, run, runs
from harness.errors import HarnessError

app = typer.Typer(
    name="harness",
    help="Train PyTorch trials from a YAML file, with a serial loop's weights on any ranks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(run.run)
app.command()(run.evaluate)
app.command()(install.install_horovod)
app.command()(install.doctor)


@app.callback()
def _harness() -> None:
    pass


for command in runs.ls, runs.show, runs.compare, runs.report, runs.export:
    app.command()(command)
for command in project.init, project.check, project.schema:
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="harness")
    except HarnessError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
