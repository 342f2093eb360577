"""Other people's objects that hold an optimizer: PCGrad, SAM, fastai 1's OptimWrapper."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from optimizer_registry.families import hypers
from optimizer_registry.families.base import (
    Delegating,
    Entries,
    Family,
    ParamGroup,
    pick_entries,
    zip_entries,
)
from optimizer_registry.families.state import State, counters, require_same, restore_counters
from optimizer_registry.families.torch_like import TorchFamily, defines


class Holder(Delegating):
    """Saves the held optimizers' state too, which a holder's own state_dict() often omits."""

    def __init__(self, optimizer: Any, held: Mapping[str, Family]) -> None:
        super().__init__(optimizer, held.values())
        self._own = TorchFamily(optimizer)
        self._has_groups = "param_groups" in vars(optimizer)
        self._has_state = defines(optimizer, "state_dict", "load_state_dict")

    def parameter_lists(self) -> Sequence[Iterable[Tensor]]:
        return self._own.parameter_lists() if self._has_groups else super().parameter_lists()

    @property
    def param_groups(self) -> list[ParamGroup]:
        return self._own.param_groups if self._has_groups else super().param_groups

    @property
    def needs_closure(self) -> bool:
        return self._own.needs_closure or super().needs_closure

    @property
    def has_evaluation_weights(self) -> bool:
        return self._own.has_modes or super().has_evaluation_weights

    @property
    def switches_exactly(self) -> bool:
        return not self._own.has_modes and super().switches_exactly

    def release_state(self) -> None:
        if not self._has_state:  # Its own loading might look at what the held optimizers have.
            super().release_state()

    def train(self) -> None:
        self._own.train() if self._own.has_modes else super().train()

    def eval(self) -> None:
        self._own.eval() if self._own.has_modes else super().eval()

    def _own_family(self) -> Family | None:
        if not self._has_state:
            return None
        if getattr(self.optimizer, "param_groups", None):
            return self._own
        return Delegating(self.optimizer, self.inner)  # Nothing is known of its state's layout.

    def state_dict(self) -> State:
        own = self._own_family()
        return {
            "held": [family.state_dict() for family in self.inner],
            "own": own.state_dict() if own else None,
            "attributes": counters(self.optimizer),
        }

    def load_state_dict(self, state: State) -> None:
        require_same("the number of optimizers inside", len(state.get("held", ())), len(self.inner))
        shared = self._shared_attributes()
        if own := self._own_family():
            own.load_state_dict(state["own"])
        for family, saved in zip(self.inner, state["held"], strict=True):
            family.load_state_dict(saved)
        # Loading replaced the objects that holder and held shared. A scheduler needs them shared.
        for name, held in shared:
            vars(self.optimizer)[name] = getattr(held, name)
        restore_counters(self.optimizer, state["attributes"], self.parameters())

    def _shared_attributes(self) -> list[tuple[str, Any]]:
        own = vars(self.optimizer)
        return [
            (name, family.optimizer)
            for family in self.inner
            for name in ("param_groups", "state")
            if name in own and own[name] is getattr(family.optimizer, name, None)
        ]

    def split_state(self, state: State, sizes: Sequence[int]) -> tuple[Any, Entries]:
        if len(self.inner) > 1:
            return super().split_state(state, sizes)
        held, entries = self.inner[0].split_state(state["held"][0], sizes)
        if own := self._own_family():
            shared, own_entries = own.split_state(state["own"], sizes)
            return {**state, "held": held, "own": shared}, zip_entries(entries, own_entries)
        return {**state, "held": held}, zip_entries(entries)

    def join_state(self, shared: Any, entries: Entries) -> State:
        held = self.inner[0].join_state(shared["held"], pick_entries(entries, 0))
        own = self._own_family()
        joined = own.join_state(shared["own"], pick_entries(entries, 1)) if own else None
        return {**shared, "held": [held], "own": joined}


class PropertyHolder(Holder):
    """fastai 1's shape: `lr`, `mom`, `beta` and `wd` are properties that cache what they set.

    Its decoupled weight decay uses the cached values, so writes must go through the properties.
    """

    _PROPERTIES = (("lr", "lr"), ("mom", "mom"), ("beta", "sqr_mom"), ("wd", "wd"))

    @staticmethod
    def fits(optimizer: Any) -> bool:
        rate = getattr(type(optimizer), "lr", None)
        return isinstance(rate, property) and rate.fset is not None

    @property
    def param_groups(self) -> list[ParamGroup]:
        return self._group_views()

    def notes(self, group: int) -> ParamGroup:
        return self._held_groups()[group]

    def read_hypers(self, group: int) -> Mapping[str, Any]:
        settings = {k: v for k, v in self._held_groups()[group].items() if k != "params"}
        if self._has_decay():
            settings.pop("weight_decay", None)
            settings["wd"] = self._decays()[group]
        return settings

    def write_hyper(self, group: int, name: str, value: Any) -> None:
        if name in ("wd", "weight_decay") and self._has_decay():
            decays = self._decays()
            pair = self._groups_per_value("wd")
            first = group - group % pair
            decays[first : first + pair] = [value] * pair
            self._assign("wd", decays, value)
            return
        groups = self._held_groups()
        groups[group][name] = value
        wanted = [own.get(name) for own in groups]
        for attribute, hyper in self._PROPERTIES:
            place = hypers.locate(groups[group], hyper)
            if place and place[0] == name and self._is_property(attribute):
                values = [hypers.read(own, hyper) for own in groups]
                self._assign(attribute, values, values[group])
        for own, kept in zip(groups, wanted, strict=True):  # A setter may write to all groups.
            own[name] = kept

    def _held_groups(self) -> list[ParamGroup]:
        return super().param_groups

    def _is_property(self, name: str) -> bool:
        return getattr(getattr(type(self.optimizer), name, None), "fset", None) is not None

    def _has_decay(self) -> bool:
        return self._is_property("wd") or "wd" in vars(self.optimizer)

    def _cache(self, attribute: str) -> list[Any] | None:
        cache = vars(self.optimizer).get(f"_{attribute}")
        return cache if isinstance(cache, list) and cache else None

    def _groups_per_value(self, attribute: str) -> int:
        """fastai 1 keeps one value for each pair of groups: a layer group and its BatchNorms."""
        return max(1, len(self._held_groups()) // len(self._cache(attribute) or [None]))

    def _decays(self) -> list[Any]:
        values = self._cache("wd") or [self.optimizer.wd]
        return [value for value in values for _ in range(self._groups_per_value("wd"))]

    def _assign(self, attribute: str, by_group: list[Any], scalar: Any) -> None:
        several = len(self._cache(attribute) or ()) > 1
        value = by_group[:: self._groups_per_value(attribute)] if several else scalar
        setattr(self.optimizer, attribute, value)
