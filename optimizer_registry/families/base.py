"""The one interface through which the registry and the harness use any optimizer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from optimizer_registry.errors import RecipeError, suggestion
from optimizer_registry.families import hypers
from optimizer_registry.families.state import State, copied, device_of, plain

ParamGroup = MutableMapping[str, Any]
Entries = list[list[Any]]
"""Something for each parameter of each group."""


class Family:
    """A view of one optimizer.

    A subclass defines `parameter_lists`, `read_hypers` and `write_hyper`, and also `state_dict`
    and `load_state_dict` unless the optimizer's own hold its whole state.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._notes: defaultdict[int, dict[str, Any]] = defaultdict(dict)

    def parameter_lists(self) -> Sequence[Iterable[Tensor]]:
        """Each group's parameters, frozen ones included."""
        raise self._undefined("parameter_lists()")

    def read_hypers(self, group: int) -> Mapping[str, Any]:
        """One group's hyperparameters."""
        raise self._undefined("read_hypers(group)")

    def write_hyper(self, group: int, name: str, value: Any) -> None:
        """Set one of the hyperparameters that `read_hypers` lists."""
        raise self._undefined("write_hyper(group, name, value)")

    def state_dict(self) -> State:
        """The whole state as plain data. Its tensors are the optimizer's own, not copies."""
        if not callable(getattr(self.optimizer, "state_dict", None)):
            raise self._undefined("state_dict() and load_state_dict(state)")
        return plain(self.optimizer.state_dict(), self.parameters())

    def load_state_dict(self, state: State) -> None:
        """Continue exactly from `state`, which is left as it is."""
        parameters = self.parameters()
        self.optimizer.load_state_dict(copied(state, parameters, like=device_of(parameters)))

    def release_state(self) -> None:
        """Free what `load_state_dict` will replace. That must be called before the next step."""

    @property
    def needs_closure(self) -> bool:
        """Whether step() has to evaluate the loss again."""
        return False

    @property
    def has_evaluation_weights(self) -> bool:
        """Whether `eval` may change the parameters."""
        return type(self).eval is not Family.eval

    @property
    def switches_exactly(self) -> bool:
        """Whether `train` gives the parameters the very bits that they had before `eval`."""
        return not self.has_evaluation_weights

    def train(self) -> None:
        """Put the weights that training continues from into the parameters."""

    def eval(self) -> None:
        """Put the weights to evaluate into the parameters."""

    def split_state(self, state: State, sizes: Sequence[int]) -> tuple[Any, Entries]:
        """Divide `state`, whose groups have these sizes, into what is shared and what is not."""
        raise RecipeError(
            f"the state of a {type(self.optimizer).__name__} cannot be divided among ranks; "
            "turn off optimizations.shard_optimizer"
        )

    def join_state(self, shared: Any, entries: Entries) -> State:
        """The inverse of `split_state`."""
        raise self._undefined("join_state(shared, entries)")

    def parameters(self) -> list[Tensor]:
        """Every parameter once, in the groups' order."""
        return list({id(p): p for p in chain.from_iterable(self.parameter_lists())}.values())

    @property
    def param_groups(self) -> list[ParamGroup]:
        """The groups in torch's shape. Writing to one changes the optimizer."""
        return self._group_views()

    @property
    def defaults(self) -> dict[str, Any]:
        defaults = dict(self.read_hypers(0))
        if "mom" in defaults:  # OneCycleLR and CyclicLR look for torch's name here.
            defaults.setdefault("momentum", defaults["mom"])
        return defaults

    def get_hyper(self, name: str) -> list[Any]:
        """Each group's value, or None for a group without one. fastai's and torch's names work."""
        return [hypers.read(group, name) for group in self._groups_for(name)]

    def set_hyper(self, name: str, value: Any) -> None:
        """Set one value for all groups, a list with one for each, or a slice spread over them."""
        groups = self._groups_for(name)
        if isinstance(value, slice):
            value = hypers.spread(value, len(groups))
        values = value if isinstance(value, list) else [value] * len(groups)
        if len(values) != len(groups):
            raise RecipeError(f"got {len(values)} values of {name!r} for {len(groups)} groups")
        for group, own in zip(groups, values, strict=True):
            hypers.write(group, name, own)

    def notes(self, group: int) -> ParamGroup:
        """Where keys go that others, such as torch's schedulers, add to a group."""
        return self._notes[group]

    def _group_views(self) -> list[ParamGroup]:
        return [_GroupView(self, group) for group in range(len(self.parameter_lists()))]

    def _groups_for(self, name: str) -> list[ParamGroup]:
        groups = self.param_groups
        if not any(hypers.locate(group, name) for group in groups):
            known = (key for group in groups for key in group if key != "params")
            raise RecipeError(f"the optimizer has no {name!r}{suggestion(name, known)}")
        return groups

    def _undefined(self, method: str) -> RecipeError:
        return RecipeError(f"the family of {type(self.optimizer).__name__} must define {method}")


class _GroupView(MutableMapping[str, Any]):
    """One group as the dictionary that torch's schedulers and GradScaler expect."""

    def __init__(self, family: Family, index: int) -> None:
        self._family = family
        self._index = index

    def _settings(self) -> dict[str, Any]:
        return {**self._family.notes(self._index), **self._family.read_hypers(self._index)}

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            return list(self._family.parameter_lists()[self._index])
        settings = self._settings()
        return settings[self._spelling(key, settings)]

    def __setitem__(self, key: str, value: Any) -> None:
        known = self._family.read_hypers(self._index)
        if (key := self._spelling(key, known)) in known:
            self._family.write_hyper(self._index, key, value)
        elif key == "params":
            raise TypeError("this optimizer's parameters cannot be replaced through param_groups")
        else:
            self._family.notes(self._index)[key] = value

    def __delitem__(self, key: str) -> None:
        del self._family.notes(self._index)[key]

    def __iter__(self) -> Iterator[str]:
        return iter({"params": None, **self._settings()})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(self._settings())

    @staticmethod
    def _spelling(key: str, known: Mapping[str, Any]) -> str:
        return key if key in known else next((s for s in hypers.spellings(key) if s in known), key)


class Delegating(Family):
    """An optimizer whose groups are those of the optimizers inside it."""

    def __init__(self, optimizer: Any, inner: Iterable[Family]) -> None:
        super().__init__(optimizer)
        self.inner = list(inner)

    def parameter_lists(self) -> Sequence[Iterable[Tensor]]:
        return [tensors for family in self.inner for tensors in family.parameter_lists()]

    @property
    def param_groups(self) -> list[ParamGroup]:
        return [group for family in self.inner for group in family.param_groups]

    @property
    def defaults(self) -> dict[str, Any]:
        return self.inner[0].defaults

    @property
    def needs_closure(self) -> bool:
        return any(family.needs_closure for family in self.inner)

    @property
    def has_evaluation_weights(self) -> bool:
        return any(family.has_evaluation_weights for family in self.inner)

    @property
    def switches_exactly(self) -> bool:
        return all(family.switches_exactly for family in self.inner)

    def release_state(self) -> None:
        for family in self.inner:
            family.release_state()

    def train(self) -> None:
        for family in self.inner:
            family.train()

    def eval(self) -> None:
        for family in self.inner:
            family.eval()


def zip_entries(*parts: Entries) -> Entries:
    """Each parameter's entries from all `parts`, as one tuple."""
    return [list(zip(*groups, strict=True)) for groups in zip(*parts, strict=True)]


def pick_entries(entries: Entries, part: int) -> Entries:
    """One of the parts that `zip_entries` put together."""
    return [[entry[part] for entry in group] for group in entries]
