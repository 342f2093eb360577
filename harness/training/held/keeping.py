"""When held state is taken and put back in the course of a run, and what the user is told."""

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from harness import randomness
from harness.optim import fingerprint
from harness.randomness import GENERATORS
from harness.runs.store.encoding import Placeholder
from harness.runs.store.transfer import Sinks, overwrite
from harness.torch_internals import tree_map_only, uncompiled
from harness.training.data.base import Feed
from harness.training.data.batches import Share, length_of
from harness.training.data.indexed import IndexedFeed
from harness.training.held.changes import Baseline, Entries, is_iterator
from harness.training.held.hyperparameters import Hyperparameters, families_in
from harness.training.held.summary import Summary, can_store
from harness.training.held.walk import (
    LOADER,
    SCHEDULER,
    VALIDATION_LOADER,
    Via,
    Walk,
    is_ours,
    is_scheduler,
)
from harness.training.run_state import RunState
from harness.training.schedulers import has_state_dict
from harness.training.script_trial import ScriptTrial

State = dict[str, Any]
Fetch = Callable[[list[Placeholder], Sinks], list[Tensor]]
"""Brings the values that were left in the checkpoint. All ranks call it together."""

_DATA_SET = f"{LOADER}.dataset"
_TRACKED = "tracked"
_REMEDY = (
    "Return what it takes to make it again from the `state_dict` of the trial or of a callback, "
    "and make it again in `load_state_dict`."
)
_UNSTORED = (
    "changes during training and is not in the checkpoint. If training depends on it, a resumed "
    f"run will differ from an unbroken one. {_REMEDY}"
)
_LOST = (
    "is not as it was at the checkpoint. If training depends on it, this run differs from an "
    f"unbroken one. {_REMEDY}"
)
_REBUILT = "is built with another value than before, and goes on from that, not the checkpoint's."
_OF_RANK_0 = (
    "differed between the ranks at the checkpoint. On another number of ranks, all go on from rank "
    "0's. If training depends on it, resume on as many ranks as before."
)
_SET_AGAIN = (
    "was changed by `on_training_start`, which runs again on resuming, after the checkpoint is "
    "loaded. Change it only `if context.get_initial_batch() == 0`."
)
_IN_WORKERS = (
    "is a generator that each loader worker has a copy of, which no checkpoint holds. If samples "
    "draw from it, this run differs from an unbroken one: use the global generators instead."
)
_LENGTH = (
    "the training data had a length of {:,} at the checkpoint, and has {:,} now. The epoch goes on "
    "from the same batch of another order, so samples may be repeated or left out. Restore the "
    "data, or start a new run with `initial_weights`."
)


class HeldState:
    """One rank's held state. Make it once the trial is built, and before anything is loaded."""

    def __init__(
        self,
        run: RunState,
        trial: Any,
        callbacks: Mapping[str, Any] | None = None,
        loader: Any = None,
        validation_loader: Any = None,
    ) -> None:
        self._run, self._loader = run, loader
        self._loaders = {LOADER: loader, VALIDATION_LOADER: validation_loader}
        self._users: dict[str, Any] = {}
        named = {f"callbacks[{name!r}]": each for name, each in (callbacks or {}).items()}
        for name, each in ({"self": trial} | named).items():
            if not is_ours(type(each)):
                self._users[name] = each
            elif hasattr(each, "original"):  # Determined's
                self._users[f"{name}.original"] = each.original
        self._tracked = {_TRACKED: trial.tracked} if isinstance(trial, ScriptTrial) else {}
        self._awaiting_loader: Entries = {}
        self._modules: list[tuple[str, nn.Module]] = []
        self._schedulers: dict[str, Any] = {}
        self._baseline = Baseline(self._look(None))
        self._loaded: State = {}
        self._fetch: Fetch = lambda wanted, into: []
        self._may_be_rebuilt = False
        self._passes: Counter[Hashable] = Counter()
        self._at_epoch_start: Entries = {}
        self._after_replay: Entries = {}
        self._length: int | None = None
        """Of the training data, at the epoch's start."""
        self.hyperparameters = Hyperparameters(run, lambda: self._schedulers)
        run.engine.audit_too(lambda: self._modules)

    def look(self) -> Walk:
        """Find what is held now."""
        return self._look(self._baseline.walk)

    def add_tracked(self, name: str) -> None:
        """Keep what a script has given to `context.track` since the run began.

        It may be made from weights that a resumed script has yet to load, so it is always stored.
        """
        slots = self._baseline.rebase(self.look(), f"{_TRACKED}.{name}")
        self._baseline.kept |= {n for n, s in slots.items() if not s.home and can_store(s.value)}

    def add_latest_model(self) -> None:
        """Keep a model that a script has wrapped since the run began."""
        self._baseline.rebase(self.look(), f"model_{len(self._run.engine.models) - 1}")

    def change_loader(self, loader: Any, feed: Feed) -> None:
        """A script has given its first loader, or another."""
        self._loader = self._loaders[LOADER] = loader
        self._baseline.rebase(self.look(), LOADER)
        self._passes["training"] = 0
        if isinstance(feed, IndexedFeed):
            feed.draw_until(self._run.progress.epoch)
        entries, self._awaiting_loader = self._awaiting_loader, {}
        self._tell(self._restore(entries) if entries else (), _LOST)

    def state_dict(self) -> State:
        """All ranks call this."""
        entries, lost = self._baseline.changes(self.look())
        # A `state_dict` may well cover them under other names. Resuming will show whether it did.
        if lost and not self._has_state_dict():
            self._tell(lost, _UNSTORED)
        entries |= self._after_replay | self._awaiting_loader
        unequal = self._store_once(entries) if self._run.collectives.size > 1 else []
        is_in_epoch = self._run.progress.batches_in_epoch
        return {
            "values": entries,
            "unequal": unequal,
            "at_epoch_start": self._at_epoch_start if is_in_epoch else {},
            "lost": lost,
            "length": self._length if is_in_epoch else _length_of(self._loader),
        }

    def load_state_dict(
        self, own: State, fetch: Fetch, has_new_settings: bool, same_ranks: bool
    ) -> None:
        """After the user's `load_state_dict`s. It takes effect at the end of `starting`."""
        entries, slots, self._fetch = own["values"], self.look().slots, fetch
        for name in list(entries):
            slot = slots.get(name)
            is_plain = slot and not slot.home and slot.owner in self._users
            if slot and is_plain and self._baseline.has_changed(name, slot):
                del entries[name]  # The user has seen to it.
        self._may_be_rebuilt = has_new_settings or not same_ranks
        is_cut_anew = not same_ranks and getattr(self._loader, "sharded", False)
        self._loaded = own | ({"length": None} if is_cut_anew else {})
        self._loaded |= {"unequal": []} if same_ranks else {}

    def load_for_evaluation(self, own: State | None, fetch: Fetch) -> None:
        stored, self._fetch = own["values"] if own else {}, fetch
        entries = {name: each for name, each in stored.items() if not _is_of_loader(name)}
        self._fetch_large_values(entries)
        self._restore(entries)

    @contextmanager
    def starting(self, feed: Feed) -> Iterator[None]:
        """Around `on_training_start`, which runs again on resuming and must not undo that."""
        before, weights = Baseline(self.look()), self._weights()
        yield
        self._tell(
            [name for name, now in self._weights().items() if now != weights.get(name, now)],
            _SET_AGAIN,
        )
        for name, slot in self.look().slots.items():
            # What the hook makes, it makes again. Not so tensors, which may be copies of weights.
            is_made_again = slot.home or not (slot.summary.bytes or slot.via is Via.STATE)
            if is_made_again and before.has_changed(name, slot):
                self._baseline.adopt(name, slot)
        self.hyperparameters.load_late_schedulers()
        if self._loaded:
            self._resume(feed, self._loaded)
            self._loaded = {}

    def epoch(self, feed: Feed) -> Iterator[Share]:
        """The rest of the epoch. A replay starts from the data's state at the epoch's start."""
        epoch, skip = self._run.progress.epoch, self._run.progress.batches_in_epoch
        if not skip:
            self._length = _length_of(self._loader)
            entries, _ = self._baseline.changes(self._look_at(LOADER))
            self._at_epoch_start = copy.deepcopy(tree_map_only(Tensor, Tensor.detach, entries))
        if not self._after_replay:
            return self.watching(feed.epoch(epoch, skip), "training")
        # A feed replays only when it is asked for a batch, so it is asked for the last one again.
        next(shares := self.watching(feed.epoch(epoch, skip - 1), "training"), None)
        self._restore(self._after_replay)
        self._after_replay = {}
        return shares

    def watching(self, shares: Iterator[Share], purpose: Hashable) -> Iterator[Share]:
        """The same shares. What loading the first one changes shows which values are caches."""
        with self.loading(purpose):
            first = list(islice(shares, 1))
        yield from chain(first, shares)

    @contextmanager
    def loading(self, purpose: Hashable) -> Iterator[None]:
        """Around the loading of samples. A cache shows in the first pass, its hits in the next."""
        self._passes[purpose] += 1
        if self._passes[purpose] > 2:
            yield
            return
        before = Baseline(self._look_at(*self._loaders))
        yield
        for name, slot in self._look_at(*self._loaders).slots.items():
            if ".dataset" in name and slot.via is not Via.STATE and before.has_changed(name, slot):
                self._baseline.set_by_loading.add(slot.owner if slot.via is Via.ITEM else name)

    def _store_once(self, entries: Entries) -> list[str]:
        """Leave out tensors that equal rank 0's, such as a teacher's. Returns those that do not."""
        values: State = {name: entry.get("value") for name, entry in entries.items()}
        own = {n: (v.shape, _digest(v)) for n, v in values.items() if _is_dense(v)}
        first, *others = self._run.collectives.allgather_object(own)
        for name in first if self._run.collectives.rank else ():
            if own.get(name) == first[name]:
                entries[name] = entries[name] | {"value": None, "as_rank_0": True}
        return [name for name in first if any(each.get(name) != first[name] for each in others)]

    def _resume(self, feed: Feed, state: State) -> None:
        entries, progress = state["values"], self._run.progress
        if self._may_be_rebuilt:  # Otherwise only a value such as the time is built differently.
            rebuilt = [
                n for n, each in entries.items() if self._baseline.is_built_otherwise(n, each)
            ]
            for name in rebuilt:
                del entries[name]
                state["at_epoch_start"].pop(name, None)
            for name, entry in entries.items():
                for key, value in self._baseline.new_arguments(name, entry).items():
                    entry["value"][key] = value
                    rebuilt.append(f"{name}[{key!r}]")
            self._tell(rebuilt, _REBUILT)
            self._tell([name for name in state["unequal"] if name in entries], _OF_RANK_0)
        self._fetch_large_values(entries)
        if isinstance(feed, IndexedFeed):
            feed.draw_until(progress.epoch)
        if progress.batches_in_epoch:
            self._at_epoch_start = state["at_epoch_start"]
            latest = {name: entries.pop(name) for name in list(entries) if _is_of_loader(name)}
            entries |= copy.deepcopy(self._at_epoch_start)
            # A stream that can seek answers for its own state, but not for its `collate_fn`'s.
            can_seek = not isinstance(feed, IndexedFeed) and feed.state_dict()
            if not (can_seek and all(name.startswith(_DATA_SET) for name in latest)):
                self._after_replay = latest
        elif self._loader is None:
            self._awaiting_loader = {n: entries.pop(n) for n in list(entries) if _is_of_loader(n)}
        missing, walk = self._restore(entries), self.look()
        for name, digest in state["lost"].items():
            slot = walk.slots.get(name)
            is_unseen = slot and is_iterator(slot.value) and not self._has_state_dict()
            if not slot or slot.summary.digest != digest or is_unseen:
                missing.append(name)
        self._tell(missing, _LOST)

        # Workers start each epoch from the original, unless they persist; and a stream is replayed.
        is_skipping = isinstance(feed, IndexedFeed) and progress.batches_in_epoch
        persists = getattr(self._loader, "persistent_workers", False)
        if getattr(self._loader, "num_workers", 0) and (is_skipping or persists):
            found = (name for name, each in walk.objects.items() if isinstance(each, GENERATORS))
            self._tell([n for n in found if n.startswith(_DATA_SET)], _IN_WORKERS)
        self._length = _length_of(self._loader)
        lengths = state["length"], self._length
        if None not in lengths and lengths[0] != lengths[1]:
            self._run.agreement.tell("length", _LENGTH.format(*lengths))

    def _fetch_large_values(self, entries: Entries) -> None:
        """Those that are restored in place go straight there, but for the data's, which wait."""
        slots, into = self.look().slots, {}
        awaited = {n: e for n, e in entries.items() if isinstance(e.get("value"), Placeholder)}
        for name, entry in awaited.items():
            current = slots[name].value if name in slots and not _is_of_loader(name) else None
            is_in_place = entry["in_place"] or isinstance(current, nn.Parameter)
            if is_in_place and isinstance(current, Tensor) and not nn.parameter.is_lazy(current):
                into[entry["value"]] = partial(overwrite, current.data)
        values = self._fetch([entry["value"] for entry in awaited.values()], into)
        for entry, value in zip(awaited.values(), values, strict=True):
            entry["value"] = value

    def _restore(self, entries: Entries) -> list[str]:
        # A generator that the trial holds may be a global one, which has been seen to.
        with randomness.preserved(self._run.collectives.device):
            return self._baseline.restore(entries, self.look())

    def _look(self, earlier: Walk | None) -> Walk:
        run = self._run
        models = {f"model_{n}": uncompiled(each) for n, each in enumerate(run.engine.models)}
        wrappers = {f"{SCHEDULER}{n}": each for n, each in enumerate(run.schedulers)}
        wrapped = {name: each.scheduler for name, each in wrappers.items()}
        with randomness.preserved(run.collectives.device):
            roots = models | self._loaders | self._users | self._tracked | wrapped
            walk = Walk(roots, self._managed(), earlier)
        inside = {name: each for name, each in walk.objects.items() if name not in walk.roots}
        unwrapped = {
            name.removeprefix("self.").removeprefix(f"{_TRACKED}."): each
            for name, each in inside.items()
            if is_scheduler(each)
        }
        # The walk has the attributes of one with no `state_dict`, and its wrapper an empty state.
        stateless = {n: wrappers[n] for n, each in wrapped.items() if not has_state_dict(each)}
        self._schedulers = wrapped | stateless | unwrapped
        self._modules = list(_untrained_modules(walk))
        return walk

    def _look_at(self, *roots: str) -> Walk:
        with randomness.preserved():
            return self._baseline.walk.again_from(*roots)

    def _managed(self) -> dict[str, Any]:
        """What other parts of the checkpoint hold."""
        engine = self._run.engine
        found: dict[str, Any] = {}
        for number, model in enumerate(engine.models):
            state = uncompiled(model).state_dict(prefix=f"model_{number}.", keep_vars=True)
            found |= {name: value for name, value in state.items() if isinstance(value, Tensor)}
        for each, wrapped in zip(engine.optimizers, engine.wrapped_optimizers, strict=True):
            inner = (family.optimizer for family in families_in(each.family))
            parts = wrapped, each.optimizer, *inner, *each.live_parameters()
            found |= {f"{each.name}[{place}]": part for place, part in enumerate(parts)}
        for number, metric in enumerate(self._run.reducers.torchmetrics):
            found |= {
                f"metric_{number}[{n}]": m for n, m in enumerate([metric.root, *metric.metrics])
            }
        return found

    def _weights(self) -> dict[str, str]:
        parameters = self._run.engine.named_parameters() if self._loaded else {}
        return {name: Summary(parameter).digest for name, parameter in parameters.items()}

    def _has_state_dict(self) -> bool:
        return any(getattr(each, "state_dict", dict)() for each in self._users.values())

    def _tell(self, names: Iterable[str], text: str) -> None:
        outermost: list[str] = []
        for name in dict.fromkeys(names):
            if not name.startswith(tuple(each + mark for each in outermost for mark in ".[")):
                outermost.append(name)
        if outermost:
            others = ", ".join(f"`{_shown(name)}`" for name in outermost[1:4])
            more = f" and {len(outermost) - 4} more" if len(outermost) > 4 else ""
            also = f" The same goes for {others}{more}." if others else ""
            self._run.agreement.tell(
                ("held", outermost[0]), f"`{_shown(outermost[0])}` {text}{also}"
            )


def _untrained_modules(walk: Walk) -> Iterator[tuple[str, nn.Module]]:
    """The outermost held modules, but for those that an unwrapped optimizer trains."""
    optimizers = (each for each in walk.objects.values() if isinstance(each, torch.optim.Optimizer))
    groups = (group for each in optimizers for group in vars(each).get("param_groups", ()))
    trained = {id(parameter) for group in groups for parameter in group["params"]} - walk.managed
    for name, slot in walk.slots.items():
        is_module = slot.home == name and isinstance(slot.value, nn.Module)
        is_outermost = is_module and not isinstance(walk.objects[slot.owner], nn.Module)
        if is_outermost and trained.isdisjoint(map(id, slot.value.parameters())):
            yield _shown(name), slot.value


def _is_of_loader(name: str) -> bool:
    return name.startswith(LOADER)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided


def _digest(tensor: Tensor) -> bytes | str:
    return fingerprint(tensor) if tensor.numel() > 1 else Summary(tensor).digest


def _length_of(loader: Any) -> int | None:
    return length_of(getattr(loader, "dataset", loader))


def _shown(name: str) -> str:
    name = name.removeprefix(f"{_TRACKED}.")
    return name.replace(".original.", ".", 1).replace(".state_dict()", "")
