"""Stands between torch's functions and their callers, however those have imported them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch


@contextmanager
def diverted(
    function: Callable[..., Any], through: Callable[..., Any], breaks_graphs: bool = False
) -> Iterator[None]:
    """Make `function(...)` call `through(original, ...)`.

    Its code is replaced, and not its name in a module, which `from ... import` would have copied.
    Compiled code calls the original, unless it `breaks_graphs`.
    """
    target = inspect.unwrap(function)
    code, defaults = target.__code__, target.__kwdefaults__
    original = FunctionType(code, target.__globals__, target.__name__, target.__defaults__)
    original.__kwdefaults__ = defaults
    target.__signature__ = inspect.signature(original)  # torch.compile binds arguments by it
    detour = torch.compiler.disable(partial(through, original))
    ways = detour, detour if breaks_graphs else original, torch.compiler.is_compiling
    target.__code__, target.__kwdefaults__ = _take_detour.__code__, {"_ways": ways}
    try:
        yield
    finally:
        target.__code__, target.__kwdefaults__ = code, defaults
        del target.__signature__


def _take_detour(*args: Any, _ways: Any, **options: Any) -> Any:
    """This runs among the diverted function's globals, so it uses none."""
    eager, compiled, is_compiling = _ways
    return (compiled if is_compiling() else eager)(*args, **options)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
