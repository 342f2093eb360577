"""Hands out the parts of a checkpoint that each rank stored for itself."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from harness.collectives import Collectives
from harness.runs.store.encoding import Placeholder
from harness.runs.store.transfer import Delivery, Sinks, placeholders_in

State = dict[str, Any]
_INHERITED = "engine", "reducers"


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
        inherited, totals = [], dict[tuple[Any, ...], Tensor]()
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
                totals = dict(_dense_sums(state)) | totals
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


def _receive_sums(part: Delivery, totals: dict[tuple[Any, ...], Tensor]) -> State:
    """Those that an earlier rank has too are added to its own as they arrive, and left out."""
    pairs = _dense_sums(part.outline)
    added = {key: each for key, each in pairs if key in totals}
    into = {each: partial(_add_to, totals[key]) for key, each in added.items()}
    state: State = part.receive(_needless(part.outline, *_INHERITED), into)
    for place, sums in _all_sums(state):
        for index in [index for index in sums if (place, index) in added]:
            del sums[index]
    return state


def _add_to(total: Tensor, term: Tensor) -> Tensor:
    return total.add_(term.to(total.device))


def _dense_sums(state: State) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for place, sums in _all_sums(state):
        for index, each in sums.items():
            is_dense = each.is_dense if isinstance(each, Placeholder) else not each.is_sparse
            if is_dense:
                yield (place, index), each


def _all_sums(state: State) -> Iterator[tuple[tuple[Any, ...], dict[int, Any]]]:
    """Each window's and each task's sums by parameter, under a key that all ranks share."""
    engine = state["engine"]
    stored = {(name, None): each for name, each in engine["windows"].items()}
    for name, tasks in engine["tasks"].items():
        stored |= {(name, number): each for number, each in enumerate(tasks)}
    for key, first in stored.items():
        for call, each in {1: first, **first.get("later", {})}.items():
            yield (*key, call), each["sums"]
