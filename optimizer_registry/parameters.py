"""A model's parameters, with what groups can select them by."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from optimizer_registry.errors import RecipeError
from optimizer_registry.torch_internals import NormBase, children, uncompiled

_LEARNER_NORMS = (NormBase, nn.LayerNorm)


@dataclass(eq=False)
class ParameterInfo:
    """One parameter. A tied one has several names."""

    tensor: Tensor
    names: list[str] = field(default_factory=list)
    modules: list[nn.Module] = field(default_factory=list)
    """The modules that contain it, at any depth."""

    def matches(self, pattern: str) -> bool:
        """Whether the pattern fits its name, or the name of a module that contains it."""
        return any(fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*") for n in self.names)

    def type_names(self) -> set[str]:
        return {kind.__name__ for module in self.modules for kind in type(module).__mro__}

    def is_norm(self, as_learner: bool) -> bool:
        if any(isinstance(module, _LEARNER_NORMS) for module in self.modules):
            return True
        # By name too, for the many models that write their own RMSNorm.
        suffixes = ("GroupNorm", "LayerNorm", "RMSNorm")
        return not as_learner and any(name.endswith(suffixes) for name in self.type_names())

    def is_bias(self, as_learner: bool) -> bool:
        attributes = [name.rpartition(".")[2] for name in self.names]
        return any(own == "bias" if as_learner else "bias" in own.split("_") for own in attributes)


def size_of(tensor: Tensor) -> int:
    """The number of elements; none yet for a lazy module's parameter."""
    return 0 if is_lazy(tensor) else tensor.numel()


class ParameterSource:
    """What the user handed over: modules, parameters, named parameters or ready-made groups."""

    def __init__(self, given: Any) -> None:
        self.module: nn.Module | None = given if isinstance(given, nn.Module) else None
        self.ready_groups: list[tuple[list[ParameterInfo], dict[str, Any]]] = []
        self._members: dict[int, ParameterInfo] = {}
        if isinstance(given, nn.Module | Tensor):
            self._add(given, "")
        elif isinstance(given, Mapping):
            for name, item in given.items():
                self._add(item, str(name))
        elif isinstance(given, Iterable) and not isinstance(given, set | frozenset | str):
            self._add_items(list(given))
        else:
            raise RecipeError(f"expected a module or a list of parameters, got {_a(given)}")
        self.members = list(self._members.values())
        if not self.members:
            raise RecipeError("there are no parameters to optimize")

    @property
    def tensors(self) -> list[Tensor]:
        return [member.tensor for member in self.members]

    def require_module(self, purpose: str) -> nn.Module:
        if self.module is None:
            raise RecipeError(f"{purpose} needs the module itself, not a list of its parameters")
        return self.module

    def _add_items(self, items: list[Any]) -> None:
        for index, item in enumerate(items):
            if isinstance(item, nn.Module | Tensor) or _is_named(item):
                self._add(item, str(index) if isinstance(item, nn.Module) else "")
                continue
            settings = dict(item) if isinstance(item, Mapping) else {"params": item}
            listed = settings.pop("params", None)
            listed = [listed] if isinstance(listed, Tensor) else listed
            if isinstance(listed, str) or not isinstance(listed, Iterable):
                raise RecipeError(f"expected a parameter or a group of them, got {_a(item)}")
            members = [member for each in listed for member in self._add(each, "")]
            self.ready_groups.append((members, settings))
        grouped = sum(len(members) for members, _ in self.ready_groups)
        if self.ready_groups and grouped != len(self._members):
            raise RecipeError("with ready-made groups, each parameter must be in exactly one")

    def _add(self, item: Any, name: str) -> list[ParameterInfo]:
        if _is_named(item):
            name, item = item
        if not isinstance(item, nn.Module | Tensor):
            raise RecipeError(f"expected a parameter or a module, got {_a(item)}")
        found = _walk(item, name, ()) if isinstance(item, nn.Module) else [(name, item, ())]
        added = []
        for own_name, tensor, modules in found:
            member = self._members.setdefault(id(tensor), ParameterInfo(tensor))
            member.names += [own_name] if own_name else []
            member.modules += modules
            added.append(member)
        return added


def _a(value: Any) -> str:
    return f"a {type(value).__name__}"


def _is_named(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def _walk(
    module: nn.Module, prefix: str, outer: tuple[nn.Module, ...]
) -> Iterator[tuple[str, Tensor, tuple[nn.Module, ...]]]:
    module = uncompiled(module)
    modules = (*outer, module)
    dot = f"{prefix}." if prefix else ""
    for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
        yield dot + name, tensor, modules
    for name, child in children(module).items():
        if child is not None and not any(child is ancestor for ancestor in modules):
            yield from _walk(child, dot + name, modules)
