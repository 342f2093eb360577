"""The `harness` command. Only the command that runs is imported, so that mistakes show at once."""

import gc
import io
import os
import sys
import warnings
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperGroup

from harness.errors import HarnessError, UsageError

# Each command, in the order of the help, and the module here that has a function of its name.
COMMANDS = {
    "init": "project",
    "check": "project",
    "verify": "verify",
    "run": "run",
    "evaluate": "run",
    "predict": "predict",
    "ls": "runs",
    "show": "runs",
    "compare": "runs",
    "report": "runs",
    "export": "runs",
    "recipes": "recipes",
    "schema": "project",
    "install-horovod": "install",
    "doctor": "install",
}

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_format_warning = warnings.formatwarning


class _LazyCommands(TyperGroup):
    """Imports a command's module only when that command is asked for."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        # An unknown name loads them all, for typer to suggest the nearest.
        for name in {cmd_name} & COMMANDS.keys() or COMMANDS:
            module = import_module(f"{__name__}.{COMMANDS[name]}")
            single = typer.Typer(add_completion=False, rich_markup_mode=None)
            single.command(name)(getattr(module, name.replace("-", "_")))
            self.add_command(typer.main.get_command(single))
        return super().get_command(ctx, cmd_name)


app = typer.Typer(
    name="harness",
    cls=_LazyCommands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.callback()
def _harness() -> None:
    """Train PyTorch trials from a YAML file, to the same weights on any number of ranks."""


def _plain_warning(message: Warning | str, category: type[Warning], file: str, *rest: Any) -> str:
    """The harness's own warnings are for the user, who has no use for their source line."""
    is_ours = category is UserWarning and file.startswith(_PACKAGE)
    return f"{message}\n" if is_ours else _format_warning(message, category, file, *rest)


def main() -> None:
    warnings.formatwarning = _plain_warning  # type: ignore[assignment]
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # Its encoding may lack a name's letters.
    try:
        app(prog_name="harness")
    except HarnessError as error:
        print(error, file=sys.stderr)
        if isinstance(error, UsageError):
            gc.freeze()  # The garbage collection at exit would add a tenth to the wait.
        sys.exit(error.exit_code)
    except OSError as error:
        if error.filename is None:
            raise
        print(f"Cannot use {error.filename}: {error.strerror}.", file=sys.stderr)
        sys.exit(UsageError.exit_code)
