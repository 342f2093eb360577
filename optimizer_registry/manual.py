"""The text of `harness recipes`: what there is, and how to write each in YAML."""

import textwrap
from inspect import Parameter
from typing import Any

import yaml

from optimizer_registry.catalog import find, names
from optimizer_registry.errors import RecipeError
from optimizer_registry.recipes import Recipe

_WIDTH = 100
_ADAM_CHAIN = [
    "weight_decay",
    {"average_grad": {"dampening": True}},
    "average_sqr_grad",
    "step_stat",
    "adam_step",
]
_EXAMPLE_ARGS: dict[str, dict[str, Any]] = {
    "fastai.Optimizer": {"lr": 0.001, "wd": 0.01, "cbs": _ADAM_CHAIN},
    "fastai.OptimWrapper": {"opt": "torch.AdamW", "lr": 0.001},
    "fastai.Lookahead": {"opt": {"recipe": "fastai.Adam", "args": {"lr": 0.001}}},
}


def listing() -> str:
    """One line for each recipe."""
    known = names()
    column = max(map(len, known)) + 2
    lines = [f"{name:<{column}}{_summary(name, _WIDTH - column)}".rstrip() for name in known]
    return "\n".join(lines)


def _summary(name: str, width: int) -> str:
    try:
        return textwrap.shorten(find(name).summary, max(width, 40), placeholder=" ...")
    except RecipeError as error:  # One broken package must not hide the other recipes.
        return f"(unavailable: {error.message})"


def page(name: str) -> str:
    """A recipe's arguments with their defaults, and an entry to paste into a YAML file."""
    recipe = find(name)
    rows = [(key, _default(each)) for key, each in recipe.signature.named.items()]
    if recipe.signature.open:
        rows.append(("...", "any others, by name"))
    column = max((len(key) for key, _ in rows), default=0) + 2
    table = [f"  {key:<{column}}{default}" for key, default in rows] or ["  none"]
    title = textwrap.fill(f"{name}: {recipe.summary}" if recipe.summary else name, _WIDTH)
    return "\n".join([title, "", "Arguments and defaults:", *table, "", snippet(recipe)])


def snippet(recipe: Recipe) -> str:
    named = recipe.signature.named
    args = _EXAMPLE_ARGS.get(recipe.name) or dict.fromkeys(recipe.signature.required, "...")
    if "lr" in named:
        default = named["lr"].default
        args["lr"] = default if isinstance(default, int | float) else 0.001
    lines = ["optimizers:", "  main:", f"    recipe: {_yaml(recipe.name)}"]
    if args:
        lines += ["    args:", *(f"      {key}: {_yaml(value)}" for key, value in args.items())]
    return "\n".join(lines)


def _default(parameter: Parameter) -> str:
    return "(required)" if parameter.default is parameter.empty else _yaml(parameter.default)


def _yaml(value: Any) -> str:
    try:
        return yaml.safe_dump([value], default_flow_style=True, width=10 * _WIDTH).strip()[1:-1]
    except yaml.YAMLError:
        return getattr(value, "__name__", repr(value))
