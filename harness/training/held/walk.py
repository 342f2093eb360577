"""A bounded walk over the objects that a trial, its callbacks, its models and its data hold."""

import enum
import logging
import random
import site
import sys
import sysconfig
import threading
from collections import ChainMap, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import PurePath
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from harness.randomness import GENERATORS
from harness.torch_internals import uncompiled
from harness.training.held.summary import SCALARS, Summary, bound_values, identity, scalars_in
from harness.training.reducers import MetricReducer

LOADER, VALIDATION_LOADER = "loader", "validation_loader"
SCHEDULER = "scheduler_"

_OURS = "harness", "optimizer_registry"
_USERS = "self", "callbacks"  # roots that are entered even if they have a `state_dict`
_MOST_OBJECTS = 2_000  # under each root, not counting modules
_MOST_ITEMS = 500  # A longer container is taken as one value.
_NOT_ENTERED = (
    *(type, ModuleType, FunctionType, MethodType, enum.Enum, PurePath, np.ndarray, Tensor),
    *(logging.Logger, threading.Thread, random.SystemRandom, MetricReducer),
)
_LARGE = nn.Module, Tensor
_THROUGH_OURS = (
    *("loader", "dataset", "sampler", "batch_sampler", "generator", "collate_fn"),
    "_scheduler",
)
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}
_INSTALLED = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()


class Via(enum.Enum):
    """How an owner gives a value."""

    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    STATE = enum.auto()
    """By its `state_dict`, or a generator's equivalent."""


@dataclass
class Slot:
    """A place that holds a value."""

    owner: str
    via: Via
    key: Any
    value: Any
    home: str | None = None
    """The name under which the object in it was first found. None for plain data."""

    @cached_property
    def summary(self) -> Summary:
        return Summary((self.home, identity(self.value)) if self.home else self.value)

    @cached_property
    def scalars(self) -> dict[Any, Any]:
        """Of a `state_dict`, which tends to hold the constructor's arguments too."""
        return scalars_in(self.value) if self.via is Via.STATE else {}


class Walk:
    """Names each object after the first slot that it is found in, as in `self.heads[0]`.

    `managed` objects, which are stored elsewhere, are not entered. Objects keep the names that they
    had in an `earlier` walk, so that a second name for one may move on to another.
    """

    slots: dict[str, Slot]
    objects: MutableMapping[str, Any]

    def __init__(
        self, roots: Mapping[str, Any], managed: Mapping[str, Any], earlier: "Walk | None" = None
    ) -> None:
        self.roots = {name: root for name, root in roots.items() if root is not None}
        self.managed = set(map(id, managed.values()))
        self._named: Mapping[str, Any] = {**managed, **self.roots}
        known = earlier.objects if earlier else {}
        self._homes = {id(each): name for name, each in known.items()}
        self._homes |= {id(each): name for name, each in reversed([*self._named.items()])}
        while displaced := self._walk():
            self._homes = {key: name for key, name in self._homes.items() if key not in displaced}

    def again_from(self, *roots: str) -> "Walk":
        others = {name: each for name, each in self._named.items() if name not in roots}
        return Walk({root: self.roots.get(root) for root in roots}, others, self)

    def summarised(self) -> "Walk":
        """Take every slot's summary now, to compare with later, and keep no layer alive."""
        for slot in self.slots.values():
            _ = slot.summary, slot.scalars
            if slot.home and isinstance(slot.value, _LARGE):
                slot.value = None
        self._named, self.objects = _weakly(self._named), _weakly(self.objects)
        return self

    def keep_objects(self, is_wanted: Callable[[str], bool]) -> None:
        self.objects = _weakly({n: each for n, each in self.objects.items() if is_wanted(n)})

    def _walk(self) -> set[int]:
        """Returns the objects whose names others have taken."""
        self.slots, self.objects = {}, dict(self._named)
        homes = dict(self._homes)
        seen = self.managed | set(map(id, self.roots.values()))
        holders, displaced = {name: key for key, name in homes.items()}, set()
        for root in self.roots:
            queue, budget = deque([root]), _MOST_OBJECTS
            while queue:
                owner = queue.popleft()
                for label, slot in self._slots_of(owner):
                    name, value = owner + label, slot.value
                    self.slots[name] = slot
                    if id(value) not in homes and _is_data(slot):
                        continue
                    if id(value) not in homes and name in holders:
                        displaced.add(holders[name])
                    # Objects that all share, such as functions, have no one home.
                    is_shared = isinstance(value, _NOT_ENTERED) and id(value) not in homes
                    slot.home = name if is_shared else homes.setdefault(id(value), name)
                    if not is_shared and id(value) not in seen:
                        seen.add(id(value))
                        self.objects[slot.home] = value
                        budget -= not isinstance(value, nn.Module)
                        if budget > 0 or isinstance(value, nn.Module) or has_state(value):
                            queue.append(slot.home)
        return displaced & self._homes.keys()

    def _slots_of(self, name: str) -> Iterator[tuple[str, Slot]]:
        key: Any
        owner = self.objects[name]
        kind = type(owner)
        is_whole = has_state(owner) and not (name in self.roots and name.startswith(_USERS))
        if is_whole and not is_scheduler(owner):
            is_stream = name in self.roots or isinstance(owner, IterableDataset)
            if not (is_stream and is_in_data(name)):  # The feed stores the place in a stream.
                yield ".state_dict()", Slot(name, Via.STATE, None, state_of(owner))
            return
        for key, value in _attributes(owner).items():
            slot = Slot(name, Via.ATTRIBUTE, key, uncompiled(value))
            if isinstance(owner, nn.Module):
                is_wanted = not (isinstance(value, Tensor) and id(value) in self.managed)
            elif is_whole:  # A scheduler's state has its data, but not its objects.
                is_wanted = not (is_library(kind) or _is_data(slot))
            else:
                is_private = is_library(kind) and key.startswith("_") and not is_ours(kind)
                is_wanted = not is_private or (name in self.roots and name.startswith(SCHEDULER))
            if is_wanted:
                yield f".{key}", slot
            # A replay of the data moves the generators that its functions use, whoever holds them.
            for number, each in enumerate(_generators_of(value) if is_in_data(name) else ()):
                yield f".{key}.generators[{number}]", Slot(name, Via.ATTRIBUTE, None, each)
        base: Any = next((k for k in (dict, list, tuple, deque) if isinstance(owner, k)), None)
        # The base's methods, since a subclass may load its items when asked for them.
        if base and base.__len__(owner) <= _MOST_ITEMS:
            for key, value in (
                dict.items(owner) if base is dict else enumerate(base.__iter__(owner))
            ):
                label = repr(key) if Summary(key).is_plain else identity(key)
                yield (
                    f"[{self._homes.get(id(key), label)}]",
                    Slot(name, Via.ITEM, key, uncompiled(value)),
                )


def _weakly(objects: Mapping[str, Any]) -> MutableMapping[str, Any]:
    large = WeakValueDictionary(
        {n: each for n, each in objects.items() if isinstance(each, _LARGE)}
    )
    return ChainMap({name: each for name, each in objects.items() if name not in large}, large)


def _is_data(slot: Slot) -> bool:
    value = slot.value
    if slot.via is Via.STATE or isinstance(value, (*SCALARS, Tensor, enum.Enum)):
        return True
    is_long = type(value) in (list, tuple, dict) and len(value) > _MOST_ITEMS
    is_data = slot.summary.is_plain or is_long
    if not is_data:
        del slot.summary
    return is_data


def _attributes(owner: Any) -> dict[str, Any]:
    """Without running any property."""
    kind: Any = type(owner)
    if is_resource(owner):
        return {}
    found = dict(vars(owner)) if kind.__dictoffset__ else {}
    for name in _slot_names(kind):
        if hasattr(owner, name):
            found[name] = getattr(owner, name)
    if isinstance(owner, nn.Module):
        found = {name: value for name, value in found.items() if name not in _OF_EVERY_MODULE}
        found |= dict(owner.named_parameters(recurse=False))
        return found | dict(owner.named_buffers(recurse=False)) | dict(owner.named_children())
    return (
        {name: found[name] for name in _THROUGH_OURS if name in found} if is_ours(kind) else found
    )


def _generators_of(function: Any) -> list[Any]:
    """Among what it is bound to, and the attributes of that."""
    bound = bound_values(function).values()
    inner = (each for value in bound for each in _attributes(value).values())
    return [each for each in (*bound, *inner) if isinstance(each, GENERATORS)]


@cache
def _slot_names(kind: type) -> list[str]:
    members = (each for base in kind.__mro__ if not is_library(base) for each in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def has_state(value: Any) -> bool:
    """Whether its state is stored whole. A module's `state_dict` omits too much for that."""
    kind = type(value)  # Some objects answer for any attribute.
    has_methods = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    is_whole = has_methods and not (isinstance(value, nn.Module) or is_ours(kind))
    return is_whole or isinstance(value, GENERATORS)


def state_of(owner: Any) -> Any:
    if isinstance(owner, random.Random):
        return owner.getstate()
    if isinstance(owner, np.random.Generator):
        return owner.bit_generator.state
    if isinstance(owner, np.random.RandomState | torch.Generator):
        return owner.get_state()
    try:
        return owner.state_dict()
    except Exception as error:  # It may have none yet. If it never has, it is named.
        return error


def set_state(owner: Any, state: Any) -> None:
    if isinstance(owner, random.Random):
        owner.setstate(state)
    elif isinstance(owner, np.random.Generator):
        owner.bit_generator.state = state
    elif isinstance(owner, np.random.RandomState | torch.Generator):
        owner.set_state(state)
    else:
        owner.load_state_dict(state)


def is_scheduler(value: Any) -> bool:
    """Whether it is a scheduler or a scaler, whose state is the same on all ranks."""
    if not has_state(value) or hasattr(type(value), "zero_grad"):
        return False
    return isinstance(value, torch.amp.GradScaler) or "optimizer" in getattr(value, "__dict__", ())


def is_in_data(name: str) -> bool:
    return name.startswith((LOADER, VALIDATION_LOADER))


def is_resource(value: Any) -> bool:
    """A library's file, connection, writer or progress bar."""
    kind = type(value)
    is_closable = any(hasattr(kind, name) for name in ("close", "flush", "finish", "shutdown"))
    return is_closable and is_library(kind) and not hasattr(kind, "send")


def is_ours(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _OURS


def is_library(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_library_module(kind.__module__, file)


def is_library_module(name: str | None, file: str | None) -> bool:
    if file:
        return str(name).partition(".")[0] in _OURS or file.startswith(_INSTALLED)
    return name in sys.builtin_module_names
