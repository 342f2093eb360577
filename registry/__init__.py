"""Optimizers by name, for any PyTorch script.

    optimizer = registry.build("fastai.Adam", model, lr=1e-3, wd=0.01)

The code is in `optimizer_registry`, so that a project's own `registry` module can shadow this one.
"""

from optimizer_registry import (
    Family,
    OptimizerSpec,
    RecipeError,
    Setup,
    assemble,
    build,
    family_of,
    names,
    register,
    register_family,
)

__all__ = [
    "Family",
    "OptimizerSpec",
    "RecipeError",
    "Setup",
    "assemble",
    "build",
    "family_of",
    "names",
    "register",
    "register_family",
]
