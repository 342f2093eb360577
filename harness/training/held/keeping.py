"""Stores what has changed since the trial was built, and names what has and cannot be stored."""

import copy
import enum
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness import randomness
from harness.errors import UsageError
from harness.optim import fingerprint, to_host
from harness.torch_internals import tree_any_only, tree_map_only, uncompiled
from harness.training.data.batches import Share
from harness.training.data.feed import Feed
from harness.training.data.indexed import IndexedFeed
from harness.training.held.hyperparameters import Hyperparameters, can_store, families_in
from harness.training.held.summary import SCALARS, Summary
from harness.training.held.walk import (
    LOADER,
    Slot,
    Via,
    Walk,
    has_state,
    is_library,
    is_ours,
    is_resource,
    is_scheduler,
    is_stream,
    set_state,
)
from harness.training.run_state import RunState

Entries = dict[str, dict[str, Any]]
"""What is stored of each slot, by its name."""

_VALIDATION_LOADER = "validation_loader"
_MOST_ITEMS, _MOST_BYTES_OF_DATA = 500_000, 64 << 20
_CACHE_ITEMS, _CACHE_BYTES = 2_000, 1 << 20
_REMEDY = (
    "Return what it takes to make it again from the `state_dict` of the trial or of a callback, "
    "and make it again in `load_state_dict`."
)


class Held:
    """One rank's. Make it once the trial is built, and before anything is loaded."""

    def __init__(
        self,
        run: RunState,
        trial: Any,
        callbacks: Mapping[str, Any] | None = None,
        loader: Any = None,
        validation_loader: Any = None,
    ) -> None:
        self._run, self._loaders = run, {LOADER: loader, _VALIDATION_LOADER: validation_loader}
        named = {f"callbacks[{name!r}]": each for name, each in (callbacks or {}).items()}
        self._users: dict[str, Any] = {}
        for name, each in ({"self": trial} | named).items():
            if not is_ours(type(each)):
                self._users[name] = each
            elif hasattr(each, "original"):  # Determined's
                self._users[f"{name}.original"] = each.original
        self._first = self._latest = self._walk(None)
        self._built = {name: slot.summary for name, slot in self._first.slots.items()}
        self._loaded: dict[str, Any] = {}
        self._at_epoch_start: Entries = {}
        self._after_replay: Entries = {}
        self._length = _length_of(loader)
        self._keeps_built = False
        self.hyperparameters = Hyperparameters(run, self._schedulers)
        run.engine.audit_too(self._unwrapped_modules)

    # Storing

    def state_dict(self) -> dict[str, Any]:
        """All ranks call this."""
        self._latest = self._walk(self._first)
        entries, lost = self._changes(self._latest)
        # A `state_dict` may well cover them under other names. Resuming will show whether it did.
        if not self._has_state_dict():
            self._tell(lost, "changes during training and is not in the checkpoint, so a resumed "
                f"run would differ from an unbroken one. {_REMEDY}")  # fmt: skip
        entries |= self._after_replay
        # Ranks mostly hold the same average or teacher, and one copy is enough.
        collectives = self._run.collectives
        if collectives.size > 1:
            values = {name: entry.get("value") for name, entry in entries.items()}
            own = {n: (v.shape, fingerprint(v)) for n, v in values.items() if _is_large(v)}
            first = collectives.broadcast_object(own)
            for name in own if collectives.rank else ():
                if own[name] == first.get(name):
                    entries[name] = entries[name] | {"value": None, "as_rank_0": True}
        at_start = self._at_epoch_start if self._run.progress.batches_in_epoch else {}
        return {"values": entries, "at_epoch_start": at_start, "lost": lost, "length": self._length}

    def epoch(self, feed: Feed) -> Iterator[Share]:
        """What is left of it. A replay starts from the data's state at the epoch's start."""
        epoch, skip = self._run.progress.epoch, self._run.progress.batches_in_epoch
        if not skip:
            entries, _ = self._changes(self._walk(self._first, only_data=True))
            self._at_epoch_start = copy.deepcopy(to_host(entries))
        if not self._after_replay:
            return feed.epoch(epoch, skip)
        # A feed replays only when it is asked for a batch, so it is asked for the last one again.
        shares = feed.epoch(epoch, skip - 1)
        next(shares, None)
        self._restore(self._after_replay)
        self._after_replay = {}
        return shares

    def _changes(self, walk: Walk) -> tuple[Entries, dict[str, str]]:
        """What is to be stored, and the digests of what is lost."""
        entries: Entries = {}
        lost, left_out = {}, set()
        for name, slot in walk.slots.items():
            owner, built = walk.objects[slot.owner], self._built.get(name)
            if slot.owner in left_out:  # It is part of something that is made again, or named.
                left_out.add(name)
                if name in walk.objects or not _is_named(slot.owner, owner):
                    continue
            is_same = built and not slot.summary.differs_from(built)
            is_replaced = built and slot.value is not self._first.slots[name].value
            is_sampled = slot.summary.bytes and slot.via is not Via.STATE
            if is_same and not (is_replaced and is_sampled):
                if slot.owner in self._users and _is_iterator(slot.value):
                    lost[name] = slot.summary.digest  # which may have moved, unseen
            elif not _is_cache(name, slot, built) and (entry := self._entry(name, slot)):
                entries[name] = entry
            elif slot.owner not in left_out:
                left_out.add(name)
                if self._matters(name, slot, owner):
                    lost[name] = slot.summary.digest
        # A flag may say that the missing thing has been made; in data, a number may say which.
        incomplete = {walk.slots[n].owner for n in left_out if n in walk.slots} - left_out
        for name, entry in list(entries.items()):
            is_flag = isinstance(entry.get("value"), bool) and entry["key"] != "training"
            if entry["owner"] in incomplete and (is_flag or _is_in_data(name)):
                lost[name] = walk.slots[name].summary.digest
                del entries[name]
        return entries, lost

    def _entry(self, name: str, slot: Slot) -> dict[str, Any] | None:
        value, first = slot.value, self._first.slots.get(name)
        entry = {"owner": slot.owner, "key": slot.key if can_store(slot.key) else None}
        entry |= {"built": first and self._built[name].digest, "is_item": slot.via is Via.ITEM}
        if slot.home:
            is_known = slot.home != name and slot.home in self._first.objects | self._managed()
            return entry | {"object": slot.home} if is_known else None
        if isinstance(value, enum.Enum):
            is_known = bool(first and type(first.value) is type(value))
            return entry | {"member": value.name} if is_known else None
        summary = slot.summary
        is_too_large = _is_in_data(name) and summary.bytes > _MOST_BYTES_OF_DATA
        if is_too_large or summary.items > _MOST_ITEMS:
            return None
        in_place = bool(first and first.value is value)
        value = dict(value) if in_place and isinstance(value, dict) else value
        on_gpu = tree_any_only(Tensor, lambda tensor: tensor.is_cuda, value)
        entry |= {"value": value, "in_place": in_place, "on_gpu": on_gpu}
        return entry if can_store(value) else None

    def _matters(self, name: str, slot: Slot, owner: Any) -> bool:
        """Whether to name a change. Not a library's own workings, nor a file that was opened."""
        value = slot.value
        if is_library(type(owner)) and str(slot.key).startswith("_"):
            return False
        if not slot.home:
            return not _is_cache(name, slot, self._built.get(name))
        if isinstance(value, nn.Module):  # Loading the weights will say if a layer is missing.
            managed = set(map(id, self._managed().values()))
            return not any(id(parameter) in managed for parameter in value.parameters())
        if _is_in_data(name) and _is_iterator(value):
            return False
        return _is_named(name, value)

    # Restoring

    def load_state_dict(
        self, own: dict[str, Any], first: dict[str, Any], has_new_settings: bool, same_ranks: bool
    ) -> None:
        """After the user's own `load_state_dict`s. It takes effect once training starts."""
        for name, entry in own["values"].items():
            if entry.get("as_rank_0"):
                entry["value"] = first["values"][name]["value"]
        for name, slot in self._walk(self._first).slots.items():
            if slot.owner in self._users and not slot.home:
                built = self._built.get(name)
                if not built or slot.summary.differs_from(built):  # They have seen to it.
                    own["values"].pop(name, None)
        self._loaded, self._keeps_built = own, has_new_settings or not same_ranks
        if (
            same_ranks
            and None not in (lengths := (own["length"], self._length))
            and len({*lengths}) > 1
        ):
            self._run.agreement.tell(
                "length",
                f"the training data had a length of {lengths[0]:,} at the checkpoint, and has "
                f"{lengths[1]:,} now. The epoch goes on from the same batch of another order, so "
                "samples may be repeated or left out. Restore the data, or start a new run with "
                "`initial_weights`.",
            )

    def load_for_evaluation(self, own: dict[str, Any] | None) -> None:
        values = own["values"] if own else {}
        self._restore(
            {name: entry for name, entry in values.items() if not name.startswith(LOADER)}
        )

    @contextmanager
    def starting(self, feed: Feed) -> Iterator[None]:
        """Around `on_training_start`, which runs again on resuming and must not undo it."""
        before, weights = self._walk(self._first), self._weights()
        summaries = {name: slot.summary for name, slot in before.slots.items()}
        yield
        if self._loaded and weights != self._weights():
            self._tell(
                [name for name, writes in self._weights().items() if writes != weights.get(name)],
                "was changed by `on_training_start`, which runs again on resuming, after the "
                "checkpoint is loaded. Change it only `if context.get_initial_batch() == 0`.",
            )
        # What the hook makes, it makes again: objects, and facts such as the time.
        self._latest = self._walk(self._first)
        for name, slot in self._latest.slots.items():
            is_set = name not in summaries or slot.summary.differs_from(summaries[name])
            if is_set and (slot.home or isinstance(slot.value, SCALARS)):
                self._first.slots[name], self._built[name] = slot, slot.summary
                self._first.objects |= {slot.home: slot.value} if slot.home else {}
        self.hyperparameters.note_built()
        if self._loaded:
            self._resume(feed, self._loaded)
            self._loaded = {}

    def _resume(self, feed: Feed, state: dict[str, Any]) -> None:
        entries, progress = state["values"], self._run.progress
        if isinstance(feed, IndexedFeed):
            feed.draw_until(progress.epoch)
        objects = self._latest.objects.items()
        seeks = any(n.startswith(LOADER) and is_stream(n, o) and has_state(o) for n, o in objects)
        if progress.batches_in_epoch and not seeks:
            self._at_epoch_start = state["at_epoch_start"]
            latest = {name: entries.pop(name) for name in list(entries) if name.startswith(LOADER)}
            if Summary(latest).digest != Summary(self._at_epoch_start).digest:
                self._after_replay = latest
            entries |= copy.deepcopy(self._at_epoch_start)
        missing = self._restore(entries)
        slots, has_state_dict = self._walk(self._first).slots, self._has_state_dict()
        for name, digest in state["lost"].items():
            slot = slots.get(name)
            is_unseen = slot and _is_iterator(slot.value) and not has_state_dict
            if not slot or slot.summary.digest != digest or is_unseen:
                missing.append(name)
        self._tell(missing, "is not as it was at the checkpoint, so this run differs from an "
            f"unbroken one. {_REMEDY}")  # fmt: skip

    def _restore(self, entries: Entries) -> list[str]:
        """Returns what could not be found."""
        walk, missing, rebuilt = self._walk(self._first), [], []
        objects = self._first.objects | walk.objects
        with randomness.preserved(self._run.collectives.device), torch.no_grad():
            for name, entry in entries.items():
                slot, built = walk.slots.get(name), self._built.get(name)
                owner = objects.get(entry["owner"])
                is_new = built and entry["built"] and built.digest != entry["built"]
                is_weights = (
                    isinstance(owner, nn.Module) and slot and isinstance(slot.value, Tensor)
                )
                has_state_dict = slot and slot.via is Via.STATE and hasattr(owner, "state_dict")
                if is_new and self._keeps_built and not (is_weights or has_state_dict):
                    rebuilt.append(name)
                elif owner is None or not self._put(name, entry, owner, slot, objects):
                    missing.append(entry["owner"] if owner is None else name)
        self._tell(rebuilt, "is built with another value than before, and goes on from that, not "
            "from the checkpoint's.")  # fmt: skip
        return missing

    def _put(
        self,
        name: str,
        entry: dict[str, Any],
        owner: Any,
        slot: Slot | None,
        objects: dict[str, Any],
    ) -> bool:
        current, value = slot and slot.value, entry.get("value")
        if "object" in entry and (value := objects.get(entry["object"])) is None:
            return False
        if "member" in entry:
            if not isinstance(current, enum.Enum):
                return False
            value = type(current)[entry["member"]]
        if entry.get("on_gpu"):
            value = tree_map_only(Tensor, lambda t: t.to(self._run.collectives.device), value)
        if slot and slot.via is Via.STATE:
            try:
                set_state(owner, value)
            except (LookupError, RuntimeError, TypeError, ValueError) as error:
                raise UsageError(f"the checkpoint does not fit {slot.owner}: {error}") from None
            return True
        is_parameter = isinstance(current, Tensor) and current.requires_grad and current.is_leaf
        is_parameter |= isinstance(current, nn.Parameter)
        if (entry.get("in_place") or is_parameter) and _overwrite(current, value):
            return True
        key = slot.key if slot else entry["key"]
        try:
            owner.__setitem__(key, value) if entry["is_item"] else setattr(owner, key, value)
        except (AttributeError, IndexError, TypeError):  # a tuple, say
            return False
        return key is not None

    # Looking

    def _walk(self, earlier: Walk | None, only_data: bool = False) -> Walk:
        models = {f"model_{n}": uncompiled(each) for n, each in enumerate(self._run.engine.models)}
        wrapped = {f"scheduler_{n}": each.scheduler for n, each in enumerate(self._run.schedulers)}
        loaders = {name: each for name, each in self._loaders.items() if each is not None}
        roots, managed = models | loaders | self._users | wrapped, self._managed()
        if only_data:
            managed |= {name: root for name, root in roots.items() if name != LOADER}
            roots = {LOADER: roots[LOADER]}
        with randomness.preserved(self._run.collectives.device):
            return Walk(roots, managed, earlier)

    def _managed(self) -> dict[str, Any]:
        """What other parts of the checkpoint hold."""
        engine = self._run.engine
        found: dict[str, Any] = {}
        for number, model in enumerate(engine.models):
            state = uncompiled(model).state_dict(prefix=f"model_{number}.", keep_vars=True)
            found |= {name: value for name, value in state.items() if isinstance(value, Tensor)}
        for each, wrapped in zip(engine.optimizers, engine.wrapped_optimizers, strict=True):
            found |= {each.name: wrapped, f"{each.name}.optimizer": each.optimizer}
            found |= {
                f"{each.name}#{n}": f.optimizer for n, f in enumerate(families_in(each.family))
            }
            found |= {f"{each.name}[{n}]": p for n, p in enumerate(each.live_parameters())}
        return found

    def _weights(self) -> dict[str, int]:
        parameters = self._run.engine.named_parameters().items()
        return {name: hash((Summary(p).digest,)) for name, p in parameters if self._loaded}

    def _schedulers(self, again: bool) -> dict[str, Any]:
        """Those that are not wrapped."""
        objects = (self._walk(self._first) if again else self._latest).objects.items()
        found = {name.removeprefix("self."): each for name, each in objects if is_scheduler(each)}
        ours = {id(each.scheduler) for each in self._run.schedulers} | set(
            map(id, self._users.values())
        )
        return {name: each for name, each in found.items() if id(each) not in ours}

    def _unwrapped_modules(self) -> Iterator[tuple[str, nn.Module]]:
        objects = self._latest.objects
        for name, slot in self._latest.slots.items():
            is_top = slot.home == name and not isinstance(objects[slot.owner], nn.Module)
            if is_top and isinstance(slot.value, nn.Module):
                yield _shown(name), slot.value

    def _has_state_dict(self) -> bool:
        return any(getattr(each, "state_dict", dict)() for each in self._users.values())

    def _tell(self, names: Iterable[str], text: str) -> None:
        names = list(dict.fromkeys(names))
        outermost = [
            n for n in names if not any(n != o and n.startswith(o + ".") for o in names[:50])
        ]
        if outermost:
            more = f" (and {len(outermost) - 3} more)" if len(outermost) > 3 else ""
            shown = ", ".join(f"`{_shown(name)}`" for name in outermost[:3])
            self._run.agreement.tell(("held", outermost[0]), f"{shown}{more} {text}")


def _overwrite(current: Any, value: Any) -> bool:
    """In place, for whatever else refers to it."""
    if isinstance(current, Tensor) and isinstance(value, Tensor):
        if nn.parameter.is_lazy(current):
            current.materialize(value.shape)  # type: ignore[attr-defined]
        if current.shape == value.shape and 0 not in current.stride():
            current.data.copy_(value)
        else:
            current.data = value.to(current.device)
    elif isinstance(current, np.ndarray) and current.shape == np.shape(value):
        current[...] = value
    elif isinstance(current, dict | set):
        current.clear()
        current.update(value)
    elif isinstance(current, list | deque):
        current.clear()
        current.extend(value)
    else:
        return False
    return True


def _is_named(name: str, value: Any) -> bool:
    """Whether an object that was made during training is likely to bear on it."""
    is_active = has_state(value) or callable(value) or _is_iterator(value)
    is_container = isinstance(value, dict | list | tuple | deque)
    return is_active or is_container or not is_library(type(value))


def _is_cache(name: str, slot: Slot, built: Summary | None) -> bool:
    """Samples that a data set keeps once it has loaded them."""
    was_empty = not built or (built.items <= 1 and not built.bytes)
    is_large = slot.summary.items > _CACHE_ITEMS or slot.summary.bytes > _CACHE_BYTES
    return _is_in_data(name) and ((was_empty and is_large) or "cache" in name.lower())


def _is_in_data(name: str) -> bool:
    return name.startswith((LOADER, _VALIDATION_LOADER))


def _is_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and not is_resource(value)


def _is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and value.numel() > 16


def _length_of(loader: Any) -> int | None:
    try:
        return len(getattr(loader, "dataset", loader))
    except (TypeError, NotImplementedError):
        return None


def _shown(name: str) -> str:
    return name.replace(".original", "", 1).removesuffix(".state_dict()")
