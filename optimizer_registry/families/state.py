"""Turning an optimizer's state into plain data, and back."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimizer_registry.errors import RecipeError
from optimizer_registry.torch_internals import SCHEDULER_FLAG

State = dict[str, Any]

_PARAMETER_KEY = "parameter #"
_adopts = ContextVar("adopts", default=False)
_host_stays = ContextVar("host_stays", default=False)


@contextmanager
def adopting(host_stays: bool) -> Iterator[None]:
    """Inside, a family keeps the tensors that it loads, and copies only those that must move.

    `host_stays` says that a tensor on the host was kept there on purpose, as by offloading.
    """
    adopts, stays = _adopts.set(True), _host_stays.set(host_stays)
    try:
        yield
    finally:
        _adopts.reset(adopts)
        _host_stays.reset(stays)


def plain(value: Any, parameters: Sequence[Tensor] = ()) -> Any:
    """`value` in built-in containers and numbers. Tensors are not copied.

    Where one of `parameters` is a dictionary's key, its position stands in for it.
    """
    names = {id(tensor): f"{_PARAMETER_KEY}{index}" for index, tensor in enumerate(parameters)}

    def convert(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Mapping):
            return {names.get(id(key), key): convert(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(convert, value))
        if isinstance(value, list) or type(value).__name__ == "L":  # fastcore's list
            return list(map(convert, value))
        return value

    return convert(value)


def copied(value: Any, parameters: Sequence[Tensor] = (), like: Tensor | None = None) -> Any:
    """The inverse of `plain`, sharing no memory with it; tensors move to where `like` is."""
    by_name = {f"{_PARAMETER_KEY}{index}": tensor for index, tensor in enumerate(parameters)}

    def convert(value: Any, like: Tensor | None) -> Any:
        if isinstance(value, Tensor):
            is_kept = _adopts.get() and _is_in_place(value, like)
            return value if is_kept else _copy_beside(value.detach(), like)
        if isinstance(value, Mapping):
            return {
                by_name.get(key, key): convert(item, by_name.get(key, like))
                for key, item in value.items()
            }
        if isinstance(value, deque):
            return deque((convert(item, like) for item in value), value.maxlen)
        if isinstance(value, list | tuple):
            return type(value)(convert(item, like) for item in value)
        return value

    return convert(value, like)


def device_of(parameters: Sequence[Tensor]) -> Tensor | None:
    """A `like` for state that belongs to no parameter in particular."""
    return torch.empty(0, device=parameters[0].device) if parameters else None


def _is_in_place(tensor: Tensor, like: Tensor | None) -> bool:
    if like is None or tensor.device != like.device:
        return like is None or (tensor.is_cpu and _host_stays.get())
    is_alike = tensor.shape == like.shape and tensor.layout == like.layout == torch.strided
    return not is_alike or tensor.stride() == torch.empty_like(like, device="meta").stride()


def _copy_beside(tensor: Tensor, like: Tensor | None) -> Tensor:
    if like is None:
        return tensor.clone()
    if tensor.shape == like.shape and tensor.layout == like.layout:
        # Fused kernels walk a parameter and its statistics in memory order.
        return torch.empty_like(like, dtype=tensor.dtype).copy_(tensor)
    return tensor.to(like.device, copy=True)


def is_data(value: Any) -> bool:
    """Whether `value` can be stored without pickling code."""
    if isinstance(value, Mapping):
        return all(map(is_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_data, value))
    simple = isinstance(value, int | float | str | Tensor | np.generic | None)
    return simple and not isinstance(value, Enum)


def counters(optimizer: Any) -> State:
    """Numbers and tensors kept as attributes, which state_dict() methods tend to forget."""
    if type(optimizer).__module__.startswith("torch."):
        return {}
    return {
        name: plain(value)
        for name, value in getattr(optimizer, "__dict__", {}).items()
        if _is_numeric(value) and name != SCHEDULER_FLAG
    }


def restore_counters(optimizer: Any, saved: State, parameters: Sequence[Tensor]) -> None:
    vars(optimizer).update(copied(saved, like=device_of(parameters)))


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_numeric, value))
    if isinstance(value, Tensor):
        return not value.requires_grad and not isinstance(value, torch.nn.Parameter)
    return isinstance(value, int | float | np.number)


def require_same(what: str, saved: object, current: object) -> None:
    if saved != current:
        raise RecipeError(
            f"the saved state does not fit this optimizer: {what} was {saved} and is now "
            f"{current}; restore the recipe and groups that it was saved with"
        )


def chunks(items: Sequence[Any], sizes: Sequence[int]) -> list[list[Any]]:
    """Cut `items` into consecutive lists of these sizes."""
    require_same("the number of parameters", len(items), sum(sizes))
    remaining = iter(items)
    return [[next(remaining) for _ in range(size)] for size in sizes]
