"""fastai 2's optimizers. Nothing here imports fastai, which takes seconds."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from optimizer_registry.families.base import (
    Delegating,
    Entries,
    Family,
    ParamGroup,
    pick_entries,
    zip_entries,
)
from optimizer_registry.families.holders import Holder
from optimizer_registry.families.state import State, chunks, copied, plain, require_same


def recognize(optimizer: Any, held: Mapping[str, Family]) -> Family | None:
    if (fastai := sys.modules.get("fastai.optimizer")) is None:
        return None
    if isinstance(optimizer, fastai.Lookahead):
        return LookaheadFamily(optimizer, held.values())
    if isinstance(optimizer, fastai.OptimWrapper):
        return OptimWrapperFamily(optimizer, held)
    return FastaiFamily(optimizer) if isinstance(optimizer, fastai.Optimizer) else None


def _restore_freezing(optimizer: Any, frozen_idx: int) -> None:
    # Only on a change: freeze_to(0) would also thaw what the model itself froze.
    if frozen_idx != optimizer.frozen_idx:
        optimizer.freeze_to(frozen_idx)


class FastaiFamily(Family):
    """`Optimizer(params, cbs)`, whose own `param_groups` is a copy, so writes to it are lost."""

    def parameter_lists(self) -> Sequence[Iterable[Tensor]]:
        return list(self.optimizer.param_lists)

    def read_hypers(self, group: int) -> Mapping[str, Any]:
        return self.notes(group)

    def write_hyper(self, group: int, name: str, value: Any) -> None:
        self.notes(group)[name] = value

    def notes(self, group: int) -> ParamGroup:
        return self.optimizer.hypers[group]

    def state_dict(self) -> State:
        return {**super().state_dict(), "frozen_idx": self.optimizer.frozen_idx}

    def load_state_dict(self, state: State) -> None:
        parameters = list(chain.from_iterable(self.parameter_lists()))
        require_same("the number of groups", len(state.get("hypers", ())), len(self.param_groups))
        require_same("the number of parameters", len(state["state"]), len(parameters))
        groups = type(self.optimizer.hypers)(copied(state["hypers"]))
        entries = [copied(s, like=p) for p, s in zip(parameters, state["state"], strict=True)]
        self.optimizer.load_state_dict({**state, "state": entries, "hypers": groups})
        _restore_freezing(self.optimizer, state.get("frozen_idx", 0))

    def split_state(self, state: State, sizes: Sequence[int]) -> tuple[Any, Entries]:
        return {**state, "state": []}, chunks(state["state"], sizes)

    def join_state(self, shared: Any, entries: Entries) -> State:
        return {**shared, "state": list(chain.from_iterable(entries))}


class OptimWrapperFamily(Holder):
    """`OptimWrapper`, whose state_dict() is the torch optimizer's and so forgets freezing."""

    def load_state_dict(self, state: State) -> None:
        _restore_freezing(self.optimizer, state.get("attributes", {}).get("frozen_idx", 0))
        super().load_state_dict(state)


class LookaheadFamily(Delegating):
    """`Lookahead(opt)`, which is also what `ranger` returns."""

    def state_dict(self) -> State:
        return {
            "opt": self.inner[0].state_dict(),
            "count": self.optimizer.count,
            "slow_weights": plain(self.optimizer.slow_weights),
            # freeze_to() leaves this on the object that it was called on.
            "frozen_idx": self.optimizer.frozen_idx,
        }

    def load_state_dict(self, state: State) -> None:
        require_same("its layout", sorted(state), sorted(self.state_dict()))
        self.inner[0].load_state_dict(state["opt"])
        self.optimizer.count = state["count"]
        self.optimizer.slow_weights = state["slow_weights"] and [
            [copied(slow, like=fast) for slow, fast in zip(*pair, strict=True)]
            for pair in zip(state["slow_weights"], self.parameter_lists(), strict=True)
        ]
        _restore_freezing(self.optimizer, state["frozen_idx"])

    def split_state(self, state: State, sizes: Sequence[int]) -> tuple[Any, Entries]:
        inner, entries = self.inner[0].split_state(state["opt"], sizes)
        started = state["slow_weights"] is not None
        slow = state["slow_weights"] if started else [[None] * size for size in sizes]
        return {**state, "opt": inner, "slow_weights": started}, zip_entries(entries, slow)

    def join_state(self, shared: Any, entries: Entries) -> State:
        inner = self.inner[0].join_state(shared["opt"], pick_entries(entries, 0))
        slow = pick_entries(entries, 1) if shared["slow_weights"] else None
        return {**shared, "opt": inner, "slow_weights": slow}
