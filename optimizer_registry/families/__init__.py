"""How to talk to each shape of optimizer, so that nothing else needs to tell them apart."""

from collections.abc import Callable
from typing import Any, TypeVar

from optimizer_registry.errors import RecipeError
from optimizer_registry.families import fastai_like
from optimizer_registry.families.base import Family
from optimizer_registry.families.holders import Holder, PropertyHolder
from optimizer_registry.families.torch_like import TorchFamily

__all__ = ["Family", "family_of", "register_family"]

FamilyType = TypeVar("FamilyType", bound=type[Family])

_registered: dict[type, type[Family]] = {}


def register_family(optimizer_type: type) -> Callable[[FamilyType], FamilyType]:
    """Declare that the decorated Family describes `optimizer_type` and its subclasses."""

    def decorate(family: FamilyType) -> FamilyType:
        _registered[optimizer_type] = family
        return family

    return decorate


def family_of(optimizer: Any) -> Family:
    """A uniform view of `optimizer`, whichever library made it."""
    if (family := _recognize(optimizer, outer=())) is None:
        name = type(optimizer).__name__
        raise RecipeError(
            f"a {name} is no optimizer that the registry knows: it needs step() and either "
            f"param_groups or an optimizer inside; or describe it with "
            f"@registry.register_family({name})"
        )
    return family


def _recognize(optimizer: Any, outer: tuple[Any, ...]) -> Family | None:
    if issubclass(type(optimizer), Family):
        return optimizer
    for ancestor in type(optimizer).__mro__:
        if ancestor in _registered:
            return _registered[ancestor](optimizer)
    if isinstance(optimizer, type) or not callable(getattr(optimizer, "step", None)):
        return None
    held = _held_by(optimizer, (*outer, optimizer))
    if family := fastai_like.recognize(optimizer, held):
        return family
    if held:
        return (PropertyHolder if PropertyHolder.fits(optimizer) else Holder)(optimizer, held)
    if isinstance(getattr(optimizer, "param_groups", None), list):
        return TorchFamily(optimizer)
    return None


def _held_by(optimizer: Any, outer: tuple[Any, ...]) -> dict[str, Family]:
    """The optimizers among an object's attributes, alone or in lists, each counted once."""
    held: dict[str, Family] = {}
    seen = {id(ancestor) for ancestor in outer}
    for attribute, value in getattr(optimizer, "__dict__", {}).items():
        listed = isinstance(value, list | tuple)
        for index, item in enumerate(value if listed else [value]):
            # A scheduler also has step() and an optimizer inside, but no zero_grad().
            if id(item) in seen or not callable(getattr(item, "zero_grad", None)):
                continue
            seen.add(id(item))
            if family := _recognize(item, outer):
                held[f"{attribute}.{index}" if listed else attribute] = family
    return held
