"""`harness recipes`: the optimizers that a YAML file can name."""

from pathlib import Path
from typing import Annotated

import typer

from harness.errors import UsageError


def recipes(
    name: Annotated[
        str | None, typer.Argument(help="A recipe, or module:callable, to show in full.")
    ] = None,
    modules: Annotated[
        list[str] | None,
        typer.Option("--import", metavar="MODULE", help="A module that registers more recipes."),
    ] = None,
) -> None:
    """List the optimizer recipes, or show one's arguments and YAML."""
    from harness.project import enter_project
    from optimizer_registry import RecipeError, manual
    from optimizer_registry.importing import find_module

    with enter_project(Path.cwd()):
        try:
            for module in modules or ():
                find_module(module, UsageError)
            print(manual.page(name) if name else manual.listing())
        except RecipeError as error:
            raise UsageError(error.message) from None
        except ModuleNotFoundError as error:
            raise UsageError(f"--import needs {error.name!r}; install its package") from None
    if not name:
        print("\nAny module:callable is a recipe too. `harness recipes NAME` shows its arguments.")
