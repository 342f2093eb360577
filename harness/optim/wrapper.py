"""The optimizer that a trial holds. It contains the real one, and never copies or rebuilds it."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from harness.torch_internals import SCALER_QUERY, STEPPED_FLAG
from optimizer_registry import Family

# torch's schedulers write these on the object that they are given. Passed on, the first would
# make the inner `step` call ours for ever.
_KEPT_HERE = frozenset({"step", STEPPED_FLAG})


class Stepping(Protocol):
    """What stands behind the wrapper: a `Stepper`, or a layer's own that leads to one."""

    optimizer: Any
    family: Family

    def step(
        self,
        closure: Callable[[], Any] | None,
        clip_grads: None,
        args: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any: ...

    def zero_grad(self, *args: Any, **options: Any) -> None: ...

    def refresh(self) -> None: ...

    def note_foreign_scaler(self) -> None: ...


class WrappedOptimizer(torch.optim.Optimizer):
    """Passes every attribute through. It is an `Optimizer` only because schedulers insist."""

    _stepper: Stepping

    def __init__(self, stepper: Stepping) -> None:
        self.__dict__["_stepper"] = stepper

    def step(self, *args: Any, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        if args and (callable(args[0]) or (args[0] is None and len(args) == 1)):
            closure, args = args[0], args[1:]
        return self._stepper.step(closure, None, args, options)

    def zero_grad(self, *args: Any, **options: Any) -> None:
        self._stepper.zero_grad(*args, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._stepper.optimizer.add_param_group(param_group)
        self._stepper.refresh()

    def state_dict(self) -> dict[str, Any]:
        return self._own_or_family("state_dict")()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._own_or_family("load_state_dict")(state_dict)

    @property
    def param_groups(self) -> Any:  # type: ignore[override]
        return self._stepper.family.param_groups

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self._stepper.family.defaults

    def __getattr__(self, name: str) -> Any:
        if name == SCALER_QUERY:  # Answering no makes the scaler unscale before it steps.
            self._stepper.note_foreign_scaler()
            return False
        if name in _KEPT_HERE or name == "_stepper" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._stepper.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _KEPT_HERE:
            self.__dict__[name] = value
        else:
            setattr(self._stepper.optimizer, name, value)

    def __delattr__(self, name: str) -> None:
        if name in self.__dict__:
            del self.__dict__[name]
        else:
            delattr(self._stepper.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a wrapped optimizer cannot be pickled or copied; use its `state_dict()`")

    def __repr__(self) -> str:
        return f"WrappedOptimizer({self._stepper.optimizer!r})"

    def _own_or_family(self, name: str) -> Callable[..., Any]:
        own = getattr(self._stepper.optimizer, name, None)
        return own if callable(own) else getattr(self._stepper.family, name)
