"""The `cbs` of fastai's Optimizer: reading them from YAML, and checking that they can work."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from fastai import optimizer as fastai

from optimizer_registry.errors import RecipeError, suggestion, under
from optimizer_registry.importing import import_callable
from optimizer_registry.signatures import Signature, check_names, unknown_argument

Callback = Callable[..., Any]

STATISTICS = {
    "grad_avg": "average_grad",
    "sqr_avg": "average_sqr_grad",
    "step": "step_stat",
    "local_lr": "larc_layer_lr",
}
"""Each key of a parameter's state, and the callback that computes it."""

_STEPPERS = (
    "sgd_step", "momentum_step", "rms_prop_step", "adam_step",
    "radam_step", "qhadam_step", "larc_step", "lamb_step",
)  # fmt: skip
_KNOWN: dict[str, Callback] = {
    name: getattr(fastai, name)
    for name in ("weight_decay", "l2_reg", *STATISTICS.values(), *_STEPPERS)
}


def unbind(callback: Callback) -> tuple[Callback, Mapping[str, Any]]:
    """A callback's function, and the keywords bound to it."""
    if isinstance(callback, partial) and not callback.args:
        return callback.func, callback.keywords
    return callback, {}


def _name(callback: Callback) -> str:
    function, _ = unbind(callback)
    return getattr(function, "__name__", type(function).__name__)


def _is_known(callback: Callback) -> bool:
    return unbind(callback)[0] in _KNOWN.values()


def parse(listed: Any) -> list[Callback]:
    """Callbacks from names, module:function references, and {name: arguments}."""
    callbacks = []
    for index, item in enumerate(listed if isinstance(listed, list | tuple) else [listed]):
        with under(index):
            callbacks.append(_parse_one(item))
    return callbacks


def _parse_one(item: Any) -> Callback:
    if callable(item):
        return item
    if isinstance(item, str):
        item = {item: {}}
    name, bound = next(iter(item.items())) if isinstance(item, dict) and item else (None, None)
    if not isinstance(name, str) or len(item) > 1 or not isinstance(bound, dict | None):
        raise RecipeError(
            f"expected a callback such as sgd_step, my_module:my_step or "
            f"{{average_grad: {{dampening: true}}}}, got {item!r}"
        )
    if ":" not in name and name not in _KNOWN:
        raise RecipeError(f"fastai has no callback {name!r}{suggestion(name, _KNOWN)}")
    function = _KNOWN.get(name) or import_callable(name)
    with under(name):
        check_names(name, list(map(str, bound or ())), Signature(function).named)
    return partial(function, **bound) if bound else function


def default_hypers(callbacks: Sequence[Callback]) -> dict[str, Any]:
    """The defaults that the callbacks declare.

    fastai itself overlooks those of a callback with arguments, and those spelled `_defaults`.
    """
    overlooked: dict[str, Any] = {}
    declared: dict[str, Any] = {}
    for callback in callbacks:
        function, _ = unbind(callback)
        overlooked.update(getattr(function, "_defaults", {}) | getattr(function, "defaults", {}))
        declared.update(getattr(callback, "defaults", {}))
    bound = {key for callback in callbacks for key in unbind(callback)[1]}
    return {key: value for key, value in overlooked.items() if key not in bound} | declared


def hypers_read(callbacks: Sequence[Callback]) -> list[str]:
    named = (name for callback in callbacks for name in Signature(callback).named)
    return [name for name in dict.fromkeys(named) if name not in (*STATISTICS, "do_wd")]


def check_chain(callbacks: Sequence[Callback], given: Collection[str]) -> None:
    """Refuse a chain that would fail at its first step, or silently ignore a setting."""
    hypers = {*given, *default_hypers(callbacks)}
    readable = [*hypers_read(callbacks), *default_hypers(callbacks)]
    for name in given:
        if name not in readable:
            raise _unread(name, readable)
    for index, callback in enumerate(callbacks):
        with under("cbs", index):
            _check_callback(callback, callbacks[:index], hypers)
    if all(map(_is_known, callbacks)) and not any(_name(c) in _STEPPERS for c in callbacks):
        raise RecipeError(
            f"no callback changes the weights; end the list with one of {', '.join(_STEPPERS)}",
            ("cbs",),
        )


def _unread(name: str, readable: Collection[str]) -> RecipeError:
    readers = {"wd": "weight_decay or l2_reg", "mom": "average_grad", "sqr_mom": "average_sqr_grad"}
    if name in readers:
        return RecipeError(f"no callback reads {name!r}; add {readers[name]} to cbs", (name,))
    return unknown_argument("fastai.Optimizer with these cbs", name, readable)


def _check_callback(callback: Callback, earlier: Sequence[Callback], hypers: set[str]) -> None:
    name, signature = _name(callback), Signature(callback)
    if not signature.open:
        raise RecipeError(f"{name} must accept **kwargs: fastai passes all state and settings")
    if clashes := hypers & unbind(callback)[1].keys():
        raise RecipeError(
            f"the optimizer's {min(clashes)!r} would override the one given to {name}; "
            "set it in the optimizer's args only"
        )
    if not all(map(_is_known, earlier)):
        return  # The user's own callback may compute anything.
    for needed in signature.required:
        if needed in STATISTICS and STATISTICS[needed] not in map(_name, earlier):
            raise RecipeError(
                f"{name} needs {needed!r}, which nothing before it computes; "
                f"put {STATISTICS[needed]} before it"
            )
        if needed not in STATISTICS and needed not in hypers:
            raise RecipeError(f"{name} needs {needed!r}; add it to the optimizer's args")
