"""How deep in a model each parameter lies, for layer-wise decay of the learning rate."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from torch import nn

from optimizer_registry.errors import RecipeError, suggestion
from optimizer_registry.parameters import ParameterInfo, ParameterSource
from optimizer_registry.spec import LayerDecay
from optimizer_registry.torch_internals import uncompiled


def layers_from_output(source: ParameterSource, decay: LayerDecay) -> dict[ParameterInfo, int]:
    """0 for the last layer's parameters, 1 for those of the layer before, and so on.

    Parameters in no layer join the layer before them in the model, or else the first; those
    after the last form a layer of their own.
    """
    model = uncompiled(source.require_module("layer_decay"))
    layers = _matching(model, decay.layers) if decay.layers else list(_blocks(model, ""))
    index_of = {name: index for index, name in enumerate(layers)}
    own = [
        next((index_of[outer] for outer in _prefixes(member.names[0]) if outer in index_of), None)
        for member in source.members
    ]
    last = max((place for place, index in enumerate(own) if index is not None), default=-1)
    depths, depth = {}, 0
    for place, (member, index) in enumerate(zip(source.members, own, strict=True)):
        depth = len(layers) if place > last else depth if index is None else index
        depths[member] = depth
    deepest = max(depths.values())
    return {member: deepest - depth for member, depth in depths.items()}


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts))]


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _blocks(module: nn.Module, prefix: str) -> Iterator[str]:
    """The model's children, looking through one level of lists such as a stack of blocks."""
    for name, child in module.named_children():
        if isinstance(child, nn.Sequential | nn.ModuleList) and not prefix:
            yield from _blocks(child, f"{name}.")
        elif _has_parameters(child):
            yield prefix + name


def _matching(model: nn.Module, patterns: list[str]) -> list[str]:
    names = [name for name, module in model.named_modules() if name and _has_parameters(module)]
    layers: dict[str, None] = {}
    for index, pattern in enumerate(patterns):
        matches = [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise RecipeError(
                f"{pattern!r} matches no module with parameters{suggestion(pattern, names)}",
                ("layers", index),
            )
        for name in matches:
            if not any(outer in layers for outer in _prefixes(name)):
                layers[name] = None
    return list(layers)
