"""Optimizers as data. Users import `registry`, the public face of this package.

Names load on first use, so that reading a configuration does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from optimizer_registry.spec import OptimizerSpec, RecipeError

if TYPE_CHECKING:
    from optimizer_registry.assembly import assemble, build
    from optimizer_registry.checks import check
    from optimizer_registry.families import Family, family_of, register_family
    from optimizer_registry.recipes import register
    from optimizer_registry.setups import Setup

__all__ = [
    "Family",
    "OptimizerSpec",
    "RecipeError",
    "Setup",
    "assemble",
    "build",
    "check",
    "family_of",
    "register",
    "register_family",
]

_HOMES = {
    "Family": "families",
    "Setup": "setups",
    "assemble": "assembly",
    "build": "assembly",
    "check": "checks",
    "family_of": "families",
    "register": "recipes",
    "register_family": "families",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
