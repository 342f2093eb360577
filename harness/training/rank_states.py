"""Hands out the parts of a checkpoint that each rank stored for itself."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from harness.collectives import Collectives
from harness.runs.store.encoding import Placeholder
from harness.runs.store.transfer import Delivery, Sinks, placeholders_in

State = dict[str, Any]
_INHERITED = "engine", "reducers", "torchmetrics"


class _WindowSum(NamedTuple):
    """One parameter's dense sum of gradients, in multiples of `unit`."""

    values: Any
    unit: float


_Sums = dict[tuple[Any, ...], _WindowSum]


class RankStates:
    """On another number of ranks all go on from rank 0's state, and rank 0 takes all the sums."""

    def __init__(self, collectives: Collectives, parts: Sequence[Delivery]) -> None:
        self._rank, self._parts = collectives.rank, parts
        self.are_same = len(parts) == collectives.size
        self._own = self._rank if self.are_same else 0

    def receive(self) -> tuple[State, list[State]]:
        """The state that this rank goes on from, and those whose sums and reducers it takes.

        Large held tensors stay placeholders, to be fetched once they have a place to go to.
        """
        own: State = {}
        inherited, totals = [], _Sums()
        for rank, part in enumerate(self._parts):
            inherits = self._rank == (rank if self.are_same else 0)
            if rank == self._own:
                own = self._receive_own(part, inherits)
                inherited += [own] if inherits else []
            elif inherits:
                inherited.append(_receive_sums(part, totals))
            else:
                part.receive_tensors(())
            for state in inherited[-1:]:
                totals = _dense_sums(state) | totals
        return own, inherited

    def receive_for_evaluation(self) -> State:
        """Of a single part, on a single rank."""
        return self._receive_own(self._parts[0], inherits=False)

    def fetch(self, wanted: list[Placeholder], into: Sinks) -> list[Tensor]:
        names, tensors = [each.names[0] for each in wanted], dict[str, Tensor]()
        for part in self._parts:
            tensors |= part.receive_tensors(names, into)
        return [tensors[name] for name in names]

    def _receive_own(self, part: Delivery, inherits: bool) -> State:
        keys = [key for key in part.outline if inherits or key not in _INHERITED]
        large = {
            name: value
            for name, entry in _held(part.outline).items()
            if isinstance(value := entry.get("value"), Placeholder)
            and value.is_dense
            and part.is_large(value)
        }
        # One that is also part of something else must arrive with that.
        rest = [entry for name, entry in _held(part.outline).items() if name not in large]
        rest += [part.outline[key] for key in keys if key != "held"]
        later = set(large.values()) - placeholders_in(rest)
        own: State = part.receive(without=_needless(part.outline, *keys) | later)
        for name, entry in _held(own).items():
            if entry.pop("as_rank_0", False):
                entry["value"] = _held(self._parts[0].outline)[name]["value"]
        return own


def _needless(outline: State, *keys: str) -> set[Placeholder]:
    """The tensors that are under none of these keys."""
    return placeholders_in(outline) - placeholders_in([outline.get(key) for key in keys])


def _held(state: State) -> dict[str, State]:
    return state["held"]["values"] if "held" in state else {}


def _receive_sums(part: Delivery, totals: _Sums) -> State:
    """Those that an earlier rank has too are added to its own as they arrive, and left out."""
    added = {key: each for key, each in _dense_sums(part.outline).items() if key in totals}
    into = {each.values: partial(_add_to, totals[key], each.unit) for key, each in added.items()}
    state: State = part.receive(_needless(part.outline, *_INHERITED), into)
    for place, window in _windows(state):
        window["sums"] = {i: each for i, each in window["sums"].items() if (place, i) not in added}
    return state


def _add_to(total: _WindowSum, unit: float, term: Tensor) -> Any:
    return total.values.add_(term.to(total.values.device), alpha=unit / total.unit)


def _dense_sums(state: State) -> _Sums:
    return {
        (place, index): _WindowSum(each, window.get("unit", 1.0))
        for place, window in _windows(state)
        for index, each in window["sums"].items()
        if (each.is_dense if isinstance(each, Placeholder) else not each.is_sparse)
    }


def _windows(state: State) -> Iterator[tuple[tuple[Any, ...], State]]:
    """The stored sums of each optimizer, task and backward call, by a key that all ranks share."""
    engine = state["engine"]
    stored = {(name, None): each for name, each in engine["windows"].items()}
    for name, tasks in engine["tasks"].items():
        stored |= {(name, number): each for number, each in enumerate(tasks)}
    for key, first in stored.items():
        for call, each in {1: first, **first.get("later", {})}.items():
            yield (*key, call), each
