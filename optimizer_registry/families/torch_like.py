"""Optimizers with torch's `param_groups` and `state`."""

import inspect
from collections.abc import Iterable, Sequence
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor

from optimizer_registry.families.base import Entries, Family, ParamGroup
from optimizer_registry.families.state import (
    State,
    copied,
    counters,
    is_data,
    require_same,
    restore_counters,
)
from optimizer_registry.torch_internals import loads_as_torch_does

# How a step is executed belongs to this process, not to the run that saved the state.
_EXECUTION_KEYS = ("fused", "foreach", "capturable")
_HOST_COUNTERS = ("step", "mu_product")


def defines(optimizer: Any, *names: str) -> bool:
    """Whether the class itself has these methods; some wrappers answer for any attribute."""
    return all(callable(getattr(type(optimizer), name, None)) for name in names)


def _has_torch_layout(state: State) -> bool:
    return isinstance(state.get("state"), dict) and isinstance(state.get("param_groups"), list)


def _copied_setting(saved: Any, current: Any) -> Any:
    """A setting that is a tensor, such as a capturable optimizer's rate, keeps its device."""
    if isinstance(saved, Tensor) and isinstance(current, Tensor):
        saved = saved.to(current.device)
    return copied(saved, like=current if isinstance(current, Tensor) else None)


def _without_casts(entry: Any, parameter: Tensor | None) -> Any:
    """With views of one number in place of the tensors that torch would copy, to cast or move."""
    if parameter is None or not isinstance(entry, dict):
        return entry
    return entry | {
        key: parameter.detach().new_zeros(()).expand(value.shape)
        for key, value in entry.items()
        if isinstance(value, Tensor)
        and key not in _HOST_COUNTERS
        and (value.dtype, value.device) != (parameter.dtype, parameter.device)
    }


class TorchFamily(Family):
    """torch's optimizers and their imitations, schedule-free ones included."""

    def parameter_lists(self) -> Sequence[Iterable[Tensor]]:
        return [group["params"] for group in self.optimizer.param_groups]

    @property
    def param_groups(self) -> list[ParamGroup]:
        return self.optimizer.param_groups  # Never kept: loading replaces the list.

    @property
    def defaults(self) -> dict[str, Any]:
        return getattr(self.optimizer, "defaults", None) or {}

    @property
    def needs_closure(self) -> bool:
        if defines(self.optimizer, "first_step", "second_step"):  # SAM and its variants
            return True
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        return closure is not None and closure.default is closure.empty

    @property
    def has_modes(self) -> bool:
        is_module = isinstance(self.optimizer, torch.nn.Module)
        return defines(self.optimizer, "train", "eval") and not is_module

    @property
    def has_evaluation_weights(self) -> bool:
        return self.has_modes

    def train(self) -> None:
        if self.has_modes:
            self.optimizer.train()

    def eval(self) -> None:
        if self.has_modes:
            self.optimizer.eval()

    def state_dict(self) -> State:
        state = super().state_dict()
        if _has_torch_layout(state):
            # Functions and dtypes among the settings come from the constructor again.
            state["param_groups"] = [
                {key: value for key, value in group.items() if is_data(value)}
                for group in state["param_groups"]
            ]
        if attributes := counters(self.optimizer):
            state["attributes"] = attributes
        return state

    def load_state_dict(self, state: State) -> None:
        own = {key: value for key, value in state.items() if key != "attributes"}
        if _has_torch_layout(own):
            self._load_torch_layout(own)
        else:
            if _has_torch_layout(current := self.optimizer.state_dict()):
                require_same("its layout", sorted(own), sorted(current))
            super().load_state_dict(own)
        restore_counters(self.optimizer, state.get("attributes", {}), self.parameters())

    def release_state(self) -> None:
        if loads_as_torch_does(self.optimizer):
            self.optimizer.state.clear()

    def _load_torch_layout(self, state: State) -> None:
        saved_groups, groups = state["param_groups"], self.param_groups
        sizes = [[len(group["params"]) for group in side] for side in (saved_groups, groups)]
        require_same("the number of parameters in each group", *sizes)
        indices = chain.from_iterable(group["params"] for group in saved_groups)
        owners = dict(zip(indices, chain.from_iterable(self.parameter_lists()), strict=True))
        entries = {
            key: copied(entry, like=owners.get(key)) for key, entry in state["state"].items()
        }
        settings = [
            {
                **group,
                **{key: _copied_setting(value, group.get(key)) for key, value in saved.items()},
                **{key: group[key] for key in _EXECUTION_KEYS if key in group},
            }
            for group, saved in zip(groups, saved_groups, strict=True)
        ]
        rest = {key: copied(state[key]) for key in state.keys() - {"state", "param_groups"}}
        shown = entries
        if loads_as_torch_does(self.optimizer):
            shown = {key: _without_casts(entry, owners.get(key)) for key, entry in entries.items()}
        self.optimizer.load_state_dict({**rest, "state": shown, "param_groups": settings})
        for key in entries.keys() & owners.keys():
            self._undo_casts(owners[key], entries[key])

    def _undo_casts(self, parameter: Tensor, saved: Any) -> None:
        """torch casts all state to the parameter's dtype, which changes how a run continues."""
        loaded = getattr(self.optimizer, "state", {}).get(parameter)
        if not isinstance(loaded, dict):
            return
        for key, value in saved.items():
            is_counter = key in _HOST_COUNTERS and isinstance(value, Tensor) and value.ndim == 0
            if is_counter and not self._counts_on_device():
                loaded[key] = value.cpu()  # Reading it from a GPU would stall every step.
            elif key != "step" and is_data(loaded.get(key)):  # not an object that it has made again
                loaded[key] = value.to(parameter.device) if is_counter else value

    def _counts_on_device(self) -> bool:
        return any(group.get("fused") or group.get("capturable") for group in self.param_groups)

    def split_state(self, state: State, sizes: Sequence[int]) -> tuple[Any, Entries]:
        if not _has_torch_layout(state):
            return super().split_state(state, sizes)
        groups = state["param_groups"]
        require_same("each group's size", [len(group["params"]) for group in groups], list(sizes))
        entries = [[state["state"].get(index) for index in group["params"]] for group in groups]
        settings = [{**group, "params": []} for group in groups]
        # Some optimizers keep a step count in `state`, under a name.
        named = {key: value for key, value in state["state"].items() if not isinstance(key, int)}
        return {**state, "state": named, "param_groups": settings}, entries

    def join_state(self, shared: Any, entries: Entries) -> State:
        indices = count()
        groups = [
            {**settings, "params": [next(indices) for _ in group]}
            for settings, group in zip(shared["param_groups"], entries, strict=True)
        ]
        flat = enumerate(chain.from_iterable(entries))
        state = {index: entry for index, entry in flat if entry is not None}
        return {**shared, "state": shared["state"] | state, "param_groups": groups}
