"""Restores schedulers and optimizers' settings, and lets changed hyperparameters take effect."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from harness.errors import UsageError
from harness.optim import ManagedOptimizer
from harness.torch_internals import tree_leaves, tree_map, tree_map_only
from harness.training.held.summary import bound_values, can_store, scalars_in
from harness.training.run_state import RunState
from optimizer_registry import Family

State = dict[str, Any]
Settings = list[dict[str, Any]]
"""The plain values in each of an optimizer's groups, and among its attributes."""

_AS_BUILT = "<as built>"  # stands in a stored state for an object that the constructor gives
_OF_THIS_PROCESS = "fused", "foreach", "capturable", "params", "param_names"
_MISSING = (
    "the checkpoint has the scheduler `{}`, which the trial lacks. If a hook makes it during "
    "training, make it again in the trial's `load_state_dict`."
)
_SHAPING_STATE = "amsgrad", "centered"


class Hyperparameters:
    """A checkpoint has the values that each was built with, so that a change to those is seen."""

    def __init__(self, run: RunState, schedulers: Callable[[], State]) -> None:
        self._run, self._schedulers = run, schedulers
        self._settings = {each.name: _settings(each) for each in run.engine.optimizers}
        self._built = {name: _numbers_in(each) for name, each in schedulers().items()}
        self._unclaimed: State = {}
        self._loaded: list[tuple[ManagedOptimizer, Settings]] = []

    def state_dict(self) -> State:
        states = {name: _storable(each.state_dict()) for name, each in self._schedulers().items()}
        wrapped = enumerate(self._run.schedulers)
        return {
            "schedulers": [[states.pop(f"scheduler_{n}"), each.counted] for n, each in wrapped],
            "attributes": states,
            "built_with": {
                "optimizers": self._settings,
                "schedulers": self._built,
                "latest": {each.name: _settings(each) for each in self._run.engine.optimizers},
            },
        }

    @contextmanager
    def loading(
        self, state: State, optimizers: State, changes: Mapping[str, list[Any]]
    ) -> Iterator[None]:
        """Around the loading of the optimizers. `changes` are the experiment file's."""
        run, record = self._run, state.get("built_with", {})
        stored = {f"scheduler_{n}": each for n, (each, _) in enumerate(state["schedulers"])}
        stored |= {name: each for name, each in state["attributes"].items() if each}
        for scheduler, (_, counted) in zip(run.schedulers, state["schedulers"], strict=False):
            scheduler.counted = counted
        olds = _old_numbers(changes, (stored, optimizers))
        schedulers = {name: each for name, each in self._schedulers().items() if name in stored}
        self._unclaimed = {name: each for name, each in stored.items() if name not in schedulers}
        new = {n: self._built.get(n) or _numbers_in(each) for n, each in schedulers.items()}
        old = {n: record.get("schedulers", {}).get(n) or _undone(new[n], olds) for n in new}
        # A scheduler that is built with `last_epoch` set to the resumed batch has not changed.
        placed = [
            name for name in new if old[name].get("last_epoch") != new[name].get("last_epoch")
        ]
        old |= {name: new[name] for name in placed}

        plans = []
        for optimizer in run.engine.optimizers:
            own = {name: each for name, each in schedulers.items() if _schedules(each, optimizer)}
            now = self._settings.get(optimizer.name) or _settings(optimizer)
            before = record.get("optimizers", {}).get(optimizer.name) or _undone(now, olds)
            before = now if own.keys() & placed else before
            keys = [key for _, key in _differing(before, now)]
            is_new_curve = any(key.endswith(("lr", "_momentum")) for key in keys)
            is_new_curve |= any(old[name] != new[name] for name in own)
            replayed = None
            if is_new_curve and (name := _replayable(own)):
                replayed = _replay(own[name], stored[name], optimizer)
                schedulers = {n: each for n, each in schedulers.items() if n not in own}
            plans.append((optimizer, before, now, replayed))
        for name, scheduler in schedulers.items():
            loaded = _filled(stored[name], scheduler.state_dict())
            scheduler.load_state_dict(_merged(old[name], new[name], loaded))
        yield
        for optimizer, before, now, replayed in plans:
            latest = record.get("latest", {}).get(optimizer.name) or _settings(optimizer)
            self._tell(optimizer, latest, _take_effect(optimizer, before, now, replayed))
        for name in new:
            keys = [key for _, key in _differing([old[name]], [new[name]])]
            if shown := [_in_words(k, new[name], old[name]) for k in keys if _is_argument(k)]:
                run.notify(f"from batch {run.progress.batches:,}, {name} has {', '.join(shown)}.")
        self._loaded = [(each, _settings(each)) for each in run.engine.optimizers]

    def load_late_schedulers(self) -> None:
        """Load those that `on_training_start` made, and undo the rate that making them set."""
        for name, stored in self._unclaimed.items():
            if not (scheduler := self._schedulers().get(name)):
                self._run.notify(_MISSING.format(name))
                continue
            scheduler.load_state_dict(_filled(stored, scheduler.state_dict()))
            for optimizer, settings in self._loaded:
                if _schedules(scheduler, optimizer):
                    _write(optimizer, settings, _differing(settings, _settings(optimizer)))

    def _tell(self, optimizer: ManagedOptimizer, latest: Settings, keys: set[str]) -> None:
        now = _settings(optimizer)
        shown: dict[str, str] = {}
        for place, key in _differing(latest, now):
            if key in keys and _is_argument(key):
                shown.setdefault(key, _in_words(key, now[place], latest[place]))
        if shown:
            step = optimizer.position.closed - optimizer.position.dropped
            self._run.notify(
                f"from step {step:,} (batch {self._run.progress.batches:,}), the optimizer "
                f"{optimizer.name} has {', '.join(shown.values())}."
            )


def _take_effect(
    optimizer: ManagedOptimizer, before: Settings, now: Settings, replayed: Settings | None
) -> set[str]:
    """Change the loaded settings as the built ones have changed. Returns those that may have."""
    settings, places = _settings(optimizer), _differing(before, now)
    for place, (old, new) in enumerate(zip(before, now, strict=False)):
        # A warm-up may start from zero, where the rate itself does not show the change.
        if old.get("initial_lr") != new.get("initial_lr") and "lr" in old and "initial_lr" in old:
            old, new = (each | {"lr": each.get("initial_lr")} for each in (old, new))
            places.append((place, "lr"))
        gains_momentum = "alpha" in old and not old.get("momentum") and new.get("momentum")
        for key in [*_SHAPING_STATE, *["momentum"] * bool(gains_momentum)]:
            if (place, key) in places:
                raise UsageError(
                    f"the optimizer {optimizer.name} has {key}={new[key]}, and its checkpoint has "
                    f"the state for {key}={old[key]}. Change that back, or start a new run with "
                    "`initial_weights`."
                )
        settings[place] = _merged(old, new, settings[place])
    if replayed:
        moved = [(place, "lr") for place, group in enumerate(replayed) if "lr" in group]
        for place, key in (moved := moved + _differing(now, replayed)):
            settings[place][key] = replayed[place][key]
        places += moved
    _write(optimizer, settings, [(place, key) for place, key in places if key in settings[place]])
    if optimizer.setup and places:  # Its schedules start from the new values already.
        optimizer.setup.load_state_dict(optimizer.setup.state_dict())
    return {key for _, key in places}


def _merged(old: Any, new: Any, loaded: Any) -> Any:
    """`loaded`, as if built with `new` and not `old`. A decayed rate keeps its proportion."""
    if old == new:
        return loaded
    if isinstance(loaded, dict) and type(old) is type(new) is dict:
        both = old.keys() & new.keys()
        return {k: _merged(old[k], new[k], v) if k in both else v for k, v in loaded.items()}
    if hasattr(loaded, "shape"):
        return loaded
    if old == loaded:
        return new
    sides = old, new, loaded
    if all(isinstance(each, list | tuple) and len(each) == len(loaded) for each in sides):
        return type(loaded)(map(_merged, *sides))
    is_scalable = isinstance(loaded, float) and all(isinstance(n, int | float) for n in sides)
    return loaded / old * new if is_scalable and old else loaded


def _replayable(schedulers: State) -> str | None:
    """The name of the one that governs the rate, if that depends on nothing but the step."""
    inner = {id(leaf) for each in schedulers.values() for leaf in tree_leaves(vars(each))}
    match [(name, each) for name, each in schedulers.items() if id(each) not in inner]:
        case [(name, LRScheduler() as only)] if not isinstance(only, ReduceLROnPlateau):
            return name
    return None


def _replay(scheduler: LRScheduler, stored: State, optimizer: ManagedOptimizer) -> Settings:
    """Step it as far as the stored one was, for the values that its new curve has there."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped
        try:
            for _ in range(_steps_in(scheduler.state_dict()), _steps_in(stored)):
                scheduler.step()
        except ValueError as error:
            raise UsageError(
                f"{type(scheduler).__name__} ends before the checkpoint: {error}"
            ) from None
    return _settings(optimizer)


def _steps_in(state: State) -> int:
    """A chain of schedulers has no count of its own."""
    return int(state["last_epoch"]) if "last_epoch" in state else _steps_in(state["_schedulers"][0])


def _schedules(scheduler: Any, optimizer: ManagedOptimizer) -> bool:
    if (under := getattr(scheduler, "optimizer", None)) is None:
        return False
    own = set(map(id, optimizer.live_parameters()))
    return any(id(p) in own for group in under.param_groups for p in group["params"])


def _old_numbers(changes: Mapping[str, list[Any]], stored: Any) -> dict[float, float]:
    """For each new number in the file, the old one, if the checkpoint shows that it was used."""
    used = {leaf for leaf in tree_leaves(stored if changes else ()) if type(leaf) is float}
    pairs = (pair for pair in changes.values() if all(type(n) in (int, float) for n in pair))
    return {new: old for old, new in pairs if old in used and float in (type(old), type(new))}


def _undone(values: Any, olds: Mapping[float, float]) -> Any:
    """What they were built as before, where the checkpoint does not say."""
    return tree_map_only(float, lambda value: olds.get(value, value), values)


def families_in(family: Family) -> list[Family]:
    return [
        family,
        *(each for inner in getattr(family, "inner", ()) for each in families_in(inner)),
    ]


def _places(optimizer: ManagedOptimizer) -> list[MutableMapping[str, Any]]:
    """Groups come last, since more may be added."""
    families = families_in(optimizer.family)
    objects = [optimizer.optimizer, *(each.optimizer for each in families)]
    by_group = zip(*(each.param_groups for each in families), strict=False)
    groups = [group for same in by_group for group in same]
    groups += optimizer.family.param_groups[len(groups) // len(families) :]
    return [*(getattr(each, "__dict__", {}) for each in objects), *groups]


def _settings(optimizer: ManagedOptimizer) -> Settings:
    return [_numbers(place) for place in _places(optimizer)]


def _numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for key in values.keys() - _OF_THIS_PROCESS:
        value = values[key]
        if isinstance(value, Tensor) and key.endswith("lr") and value.numel() == 1:
            value = value.item()
        parts = value if type(value) in (list, tuple) else [value]
        if all(isinstance(part, int | float | str | None) for part in parts):
            found[key] = copy.copy(value)
    return dict(sorted(found.items()))


def _numbers_in(scheduler: Any) -> State:
    """Its state, in a form that `==` can compare."""
    state = copy.deepcopy(_storable(scheduler.state_dict()))
    if isinstance(scheduler, LambdaLR):  # whose state leaves out what its functions are bound to
        state |= {k: v for f in scheduler.lr_lambdas for k, v in _arguments_of(f).items()}
    return tree_map(lambda value: value.tolist() if hasattr(value, "tolist") else value, state)


def _arguments_of(function: Callable[..., Any]) -> State:
    return {f"lr_lambda[{key!r}]": each for key, each in scalars_in(bound_values(function)).items()}


def _differing(first: Settings, second: Settings) -> list[tuple[int, str]]:
    pairs = enumerate(zip(first, second, strict=False))
    return [(n, key) for n, (a, b) in pairs for key in a if key in b and a[key] != b[key]]


def _write(optimizer: ManagedOptimizer, settings: Settings, keys: list[tuple[int, str]]) -> None:
    places = _places(optimizer)
    for place, key in keys:
        if isinstance(current := places[place][key], Tensor):
            current.fill_(settings[place][key])
        else:
            places[place][key] = settings[place][key]


def _is_argument(key: str) -> bool:
    return not key.startswith(("_", "initial_", "base_lrs"))


def _in_words(key: str, new: Mapping[str, Any], old: Mapping[str, Any]) -> str:
    values = tree_map_only(float, lambda value: float(f"{value:.4g}"), (new[key], old[key]))
    return "{} {} in place of {}".format(key, *values)


def _storable(state: Any) -> Any:
    """torch's schedulers put all their attributes in their state, whatever those are."""
    if can_store(state):
        return state
    if type(state) is dict:
        return {key: _storable(value) for key, value in state.items()}
    return list(map(_storable, state)) if type(state) is list else _AS_BUILT


def _filled(stored: Any, built: Any) -> Any:
    if type(stored) is type(built) is dict:
        return {key: _filled(value, built.get(key)) for key, value in stored.items()}
    if type(stored) is type(built) is list and len(stored) == len(built):
        return list(map(_filled, stored, built))
    return built if isinstance(stored, str) and stored == _AS_BUILT else stored
