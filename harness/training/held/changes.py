"""How what a trial holds differs from what its constructor gave, in a form that can be stored."""

import enum
import operator
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from harness.errors import UsageError
from harness.training.held.summary import can_store
from harness.training.held.walk import (
    Slot,
    Via,
    Walk,
    has_state,
    is_in_data,
    is_library,
    is_resource,
    set_state,
)

Entry = dict[str, Any]
Entries = dict[str, Entry]
"""What is stored of each slot, by its name."""

_MOST_ITEMS, _MOST_BYTES_OF_DATA = 500_000, 64 << 20
_CACHE_ITEMS, _CACHE_BYTES = 2_000, 1 << 20


class Baseline:
    """The slots as they were built."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk.summarised()
        self.kept: set[str] = set()
        """Slots that have been stored or restored, and so are stored from then on."""
        self.set_by_loading: set[str] = set()
        """Slots of the data that were seen to change while a batch was loaded."""

    def has_changed(self, name: str, slot: Slot) -> bool:
        built = self.walk.slots.get(name)
        if not built or slot.summary.differs_from(built.summary):
            return True
        # Another tensor may differ where the sample did not look.
        has_tensors = slot.summary.bytes > 0 and slot.via is not Via.STATE
        return has_tensors and slot.value is not built.value

    def adopt(self, name: str, slot: Slot) -> None:
        """Count this as built."""
        self.walk.slots[name] = slot
        self.walk.objects.update({slot.home: slot.value} if slot.home else {})

    def rebase(self, walk: Walk, root: str) -> dict[str, Slot]:
        """Count what `root` now names as built, but for the objects that were there before.

        Returns the slots that are new.
        """
        old, new = self.walk, walk.summarised()

        def is_under(name: str) -> bool:
            return name == root or name.startswith((f"{root}.", f"{root}["))

        def is_new(name: str, slot: Slot) -> bool:
            is_same_owner = old.objects.get(slot.owner) is new.objects.get(slot.owner)
            return name == root or (is_under(name) and not is_same_owner)

        slots = {name: slot for name, slot in old.slots.items() if not is_new(name, slot)}
        added = {name: slot for name, slot in new.slots.items() if is_new(name, slot)}
        self.kept -= {name for name, slot in old.slots.items() if is_new(name, slot)}
        new.keep_objects(lambda name: is_under(name) or name in old.objects)
        new.slots, self.walk = slots | added, new
        return added

    def changes(self, walk: Walk) -> tuple[Entries, dict[str, str]]:
        """What is to be stored, and the digests of what would be lost."""
        entries: Entries = {}
        lost: dict[str, str] = {}
        made, ignored = set(), set()  # new objects that bear on training, and all others
        incomplete: set[str] = set()  # owners of what is left out
        caching: set[str] = set()
        for name, slot in walk.slots.items():
            if slot.owner in ignored:
                ignored.add(name)
            elif not (self.has_changed(name, slot) or name in self.kept):
                if is_iterator(slot.value) and not is_in_data(name) and _is_users(slot, walk):
                    lost[name] = slot.summary.digest  # It may have moved, unseen.
            elif self._is_cache(name, slot):
                ignored.add(name)
                (caching if name in self.set_by_loading else incomplete).add(slot.owner)
            elif entry := self._entry(name, slot, walk):
                entries[name] = entry
            elif slot.owner in made:  # as part of something that is named, or made again
                made.add(name)
            else:
                (made if _bears_on_training(slot) else ignored).add(name)
                incomplete.add(slot.owner)
                if name in made and _is_users(slot, walk) and not _is_layer(slot.value, walk):
                    lost[name] = slot.summary.digest
        # A flag or an index may say that what was left out is there, so it is left out too.
        for name in list(entries):
            slot = walk.slots[name]
            if slot.owner in caching and name in self.set_by_loading:
                # It is the cache's bookkeeping; but in a stream it may as well count epochs.
                is_lost = isinstance(walk.objects[slot.owner], IterableDataset)
            elif slot.owner in caching and slot.summary.may_be_sampled:
                is_lost = True  # Loading may have changed it unseen.
            elif slot.owner in incomplete and (is_in_data(name) or _is_flag(slot)):
                is_lost = True
            else:
                continue
            del entries[name]
            lost |= {name: slot.summary.digest} if is_lost else {}
        self.kept |= entries.keys()
        return entries | self._deletions(walk), lost

    def _deletions(self, walk: Walk) -> Entries:
        found = {}
        for name, slot in self.walk.slots.items():
            is_missing = name not in walk.slots and name.startswith(tuple(walk.roots))
            owner = walk.objects.get(slot.owner) if is_missing else None
            if slot.via is Via.ITEM:
                is_gone = isinstance(owner, dict) and slot.key not in owner
            else:
                is_gone = owner is not None and slot.key and not hasattr(owner, slot.key)
            if is_gone and not str(slot.key).startswith("_"):  # A lazy module drops its own hooks.
                found[name] = {"owner": slot.owner, "is_deleted": True}
        return found

    def _entry(self, name: str, slot: Slot, walk: Walk) -> Entry | None:
        value, built = slot.value, self.walk.slots.get(name)
        entry = {"owner": slot.owner, "key": slot.key if can_store(slot.key) else None}
        entry |= {"is_item": slot.via is Via.ITEM, "built": built and built.summary.digest}
        if slot.home:
            is_known = slot.home in self.walk.objects or id(value) in walk.managed
            is_pointer = slot.home != name or name in self.kept
            return entry | {"object": slot.home} if is_known and is_pointer else None
        if isinstance(value, enum.Enum):
            is_known = bool(built and type(built.value) is type(value))
            return entry | {"member": value.name} if is_known else None
        is_too_large = is_in_data(name) and slot.summary.bytes > _MOST_BYTES_OF_DATA
        if is_too_large or slot.summary.items > _MOST_ITEMS:
            return None
        in_place = bool(built and built.value is value)
        value = dict(value) if in_place and isinstance(value, dict) else value
        entry |= {"value": value, "in_place": in_place}
        entry |= {"built_scalars": built.scalars} if built and built.scalars else {}
        return entry if can_store(value) else None

    def _is_cache(self, name: str, slot: Slot) -> bool:
        """Samples that a data set keeps once it has loaded them, or the file that it has open."""
        is_large = slot.summary.items > _CACHE_ITEMS or slot.summary.bytes > _CACHE_BYTES
        if name in self.set_by_loading and (is_large or slot.home) and not has_state(slot.value):
            return True
        return is_in_data(name) and "cache" in str(slot.key).lower()

    def is_built_otherwise(self, name: str, entry: Entry) -> bool:
        """Whether a plain value starts from another than in the run that stored it."""
        if not (entry.get("built") and (built := self.walk.slots.get(name))):
            return False
        owner = self.walk.objects.get(built.owner)
        is_weights = isinstance(built.value, nn.Parameter)
        has_state_dict = built.via is Via.STATE and hasattr(owner, "state_dict")
        return built.summary.digest != entry["built"] and not (is_weights or has_state_dict)

    def new_arguments(self, name: str, entry: Entry) -> dict[Any, Any]:
        """What a `state_dict` now starts from, where that is not what it started from before."""
        now = built.scalars if (built := self.walk.slots.get(name)) else {}
        before = entry.get("built_scalars", {})
        return {key: now[key] for key in before if key in now and now[key] != before[key]}

    def restore(self, entries: Entries, walk: Walk) -> list[str]:
        """Returns the names of what has no place in the trial as it is."""
        objects, missing = {**self.walk.objects, **walk.objects}, []
        for name, entry in entries.items():
            if entry["owner"] not in objects:
                missing.append(entry["owner"])
            elif _put(entry, walk.slots.get(name), objects):
                self.kept.add(name)
            else:
                missing.append(name)
        return missing


def _put(entry: Entry, slot: Slot | None, objects: dict[str, Any]) -> bool:
    owner, current, value = objects[entry["owner"]], slot and slot.value, entry.get("value")
    if "is_deleted" in entry:
        if slot:
            (operator.delitem if slot.via is Via.ITEM else delattr)(owner, slot.key)
        return True
    if "object" in entry and (value := objects.get(entry["object"])) is None:
        return False
    if "member" in entry:
        if not isinstance(current, enum.Enum):
            return False
        value = type(current)[entry["member"]]
    if slot and slot.via is Via.STATE:
        try:
            set_state(owner, value)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(f"the checkpoint does not fit `{slot.owner}`: {error}") from None
        return True
    is_in_place = entry.get("in_place") or isinstance(current, nn.Parameter)
    if "value" in entry and is_in_place and _overwrite(current, value):
        return True
    if (key := slot.key if slot else entry["key"]) is None:
        return False
    try:
        if entry["is_item"]:
            owner[key] = value
        else:
            setattr(owner, key, value)
    except (AttributeError, IndexError, TypeError):  # a tuple, say
        return False
    return True


def _overwrite(current: Any, value: Any) -> bool:
    """In place, for the sake of whatever else refers to it."""
    if isinstance(current, Tensor) and isinstance(value, Tensor):
        if isinstance(current, nn.UninitializedParameter | nn.UninitializedBuffer):
            current.materialize(value.shape)
        if (current.shape, current.dtype) == (value.shape, value.dtype) and all(current.stride()):
            current.data.copy_(value)
        else:
            current.data = value.to(current.device)
    elif isinstance(current, np.ndarray) and current.shape == np.shape(value):
        current[...] = value
    elif isinstance(current, dict | set) and isinstance(value, dict | set):
        current.clear()
        current.update(value)
    elif isinstance(current, list | deque) and isinstance(value, list | deque):
        current.clear()
        current.extend(value)
    else:
        return False
    return True


def is_iterator(value: Any) -> bool:
    is_stored = isinstance(value, weakref.ProxyTypes) or has_state(value)
    return isinstance(value, Iterator) and not (is_resource(value) or is_stored)


def _bears_on_training(slot: Slot) -> bool:
    """Not a file that was opened, nor a library's passive object, such as a distribution."""
    value = slot.value
    if is_iterator(value):
        return not is_in_data(slot.owner)  # A replay makes the data's again.
    is_active = has_state(value) or callable(value)
    is_container = isinstance(value, dict | list | tuple | deque)
    return not slot.home or is_active or is_container or not is_library(type(value))


def _is_flag(slot: Slot) -> bool:
    return isinstance(slot.value, bool) and slot.key != "training"


def _is_users(slot: Slot, walk: Walk) -> bool:
    """Not a library's own workings."""
    owner, kind = walk.objects[slot.owner], type(slot.value)
    # A layer may make a helper from its own module at its first call, as torchvision's poolers do.
    is_helper = isinstance(owner, nn.Module) and kind.__module__ == type(owner).__module__
    is_helper &= not (isinstance(slot.value, nn.Module) or has_state(slot.value))
    return not (is_library(type(owner)) and (is_helper or str(slot.key).startswith("_")))


def _is_layer(value: Any, walk: Walk) -> bool:
    """Of a wrapped model. Loading the weights will say if it is missing."""
    return isinstance(value, nn.Module) and any(id(p) in walk.managed for p in value.parameters())
