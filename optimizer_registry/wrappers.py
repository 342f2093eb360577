"""The registry's own optimizers: several recipes as one, Lookahead, SAM and EMA.

Each works over any family, and is its own Family.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor

from optimizer_registry.errors import RecipeError
from optimizer_registry.families import family_of
from optimizer_registry.families.base import Delegating, Entries, pick_entries, zip_entries
from optimizer_registry.families.state import State, chunks, copied, require_same
from optimizer_registry.spec import Wrapper

Closure = Callable[[], Any]


def _zero_grad(optimizer: Any, set_to_none: bool | None) -> None:
    """Each optimizer's own default, unless told otherwise; fastai's takes no argument."""
    if set_to_none is None:
        optimizer.zero_grad()
        return
    for parameter in family_of(optimizer).parameters():
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            parameter.grad.zero_()


class Combined(Delegating):
    """Optimizers over disjoint parameters that step as one."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        super().__init__(self, map(family_of, optimizers))
        self.optimizers = list(optimizers)

    def step(self, closure: Closure | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for optimizer in self.optimizers:
            optimizer.step()
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        for optimizer in self.optimizers:
            _zero_grad(optimizer, set_to_none)

    def state_dict(self) -> State:
        return {"optimizers": [family.state_dict() for family in self.inner]}

    def load_state_dict(self, state: State) -> None:
        require_same("the number of recipes", len(state.get("optimizers", [0])), len(self.inner))
        for family, saved in zip(self.inner, state["optimizers"], strict=True):
            family.load_state_dict(saved)

    def _by_optimizer(self, by_group: Sequence[Any]) -> list[list[Any]]:
        return chunks(by_group, [len(family.param_groups) for family in self.inner])

    def split_state(self, state: State, sizes: Sequence[int]) -> tuple[Any, Entries]:
        parts = zip(self.inner, state["optimizers"], self._by_optimizer(sizes), strict=True)
        splits = [family.split_state(saved, own) for family, saved, own in parts]
        return [shared for shared, _ in splits], [group for _, own in splits for group in own]

    def join_state(self, shared: Any, entries: Entries) -> State:
        parts = zip(self.inner, shared, self._by_optimizer(entries), strict=True)
        return {"optimizers": [family.join_state(common, own) for family, common, own in parts]}


class _WrapperBase(Delegating):
    """Adds behaviour, and tensors for each parameter, to one optimizer."""

    stored_name: ClassVar[str]
    """What checkpoints call this wrapper. It is part of their format."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer, [family_of(optimizer)])
        self.steps = 0
        self.kept: dict[Tensor, dict[str, Tensor]] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # fastai 1's schedules assign `optimizer.lr`.
        inner = vars(self).get("optimizer")
        if isinstance(getattr(type(inner), name, None), property):
            setattr(inner, name, value)
        else:
            super().__setattr__(name, value)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        _zero_grad(self.optimizer, set_to_none)

    def _step_inner(self, closure: Closure | None) -> Any:
        if self.inner[0].needs_closure:
            loss = self.optimizer.step(closure)
        else:  # fastai's step() refuses a closure.
            with torch.enable_grad():
                loss = closure() if closure else None
            self.optimizer.step()
        self.steps += 1
        return loss

    def _newly_trained(self) -> Iterator[Tensor]:
        """Parameters not yet tracked. Frozen ones cost no memory until they thaw."""
        return (p for p in self.parameters() if p.requires_grad and p not in self.kept)

    def state_dict(self) -> State:
        return {
            "wrapper": self.stored_name,
            "inner": self.inner[0].state_dict(),
            "steps": self.steps,
            "kept": [dict(self.kept.get(parameter, {})) for parameter in self.parameters()],
        }

    def load_state_dict(self, state: State) -> None:
        require_same("the wrapper", state.get("wrapper"), self.stored_name)
        self.inner[0].load_state_dict(state["inner"])
        self.steps = state["steps"]
        pairs = zip(self.parameters(), state["kept"], strict=True)
        self.kept = {p: copied(entry, like=p) for p, entry in pairs if entry}

    def split_state(self, state: State, sizes: Sequence[int]) -> tuple[Any, Entries]:
        require_same("the wrapper", state.get("wrapper"), self.stored_name)
        inner, entries = self.inner[0].split_state(state["inner"], sizes)
        shared = {**state, "inner": inner, "kept": []}
        return shared, zip_entries(entries, chunks(state["kept"], sizes))

    def join_state(self, shared: Any, entries: Entries) -> State:
        inner = self.inner[0].join_state(shared["inner"], pick_entries(entries, 0))
        return {**shared, "inner": inner, "kept": list(chain(*pick_entries(entries, 1)))}


class Lookahead(_WrapperBase):
    """Every k steps, slow weights move towards the fast ones and replace them (Zhang 2019)."""

    stored_name = "Lookahead"

    def __init__(self, optimizer: Any, k: int, alpha: float) -> None:
        super().__init__(optimizer)
        self.k = k
        self.alpha = alpha

    def step(self, closure: Closure | None = None) -> Any:
        self.kept.update({p: {"slow": p.detach().clone()} for p in self._newly_trained()})
        loss = self._step_inner(closure)
        if self.steps % self.k == 0 and self.kept:
            fast = [parameter.data for parameter in self.kept]
            slow = [entry["slow"] for entry in self.kept.values()]
            torch._foreach_lerp_(slow, fast, self.alpha)
            torch._foreach_copy_(fast, slow)
        return loss


class Ema(_WrapperBase):
    """A moving average of the weights, which the parameters hold between eval() and train().

    Meanwhile the weights that are being trained wait on the host.
    """

    stored_name = "Ema"

    def __init__(self, optimizer: Any, decay: float, warmup: bool) -> None:
        super().__init__(optimizer)
        self.decay = decay
        self.warmup = warmup

    def step(self, closure: Closure | None = None) -> Any:
        if "training" in next(iter(self.kept.values()), {}):
            raise RuntimeError("the parameters hold the EMA's weights; call train() before step()")
        for parameter in self._newly_trained():
            # In 16 bits, a thousandth of a difference would round to nothing.
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            self.kept[parameter] = {"average": parameter.detach().to(dtype, copy=True)}
        loss = self._step_inner(closure)
        if self.kept:
            limit = (1 + self.steps) / (10 + self.steps) if self.warmup else 1
            pairs = [(entry["average"], parameter.data) for parameter, entry in self.kept.items()]
            # Weights of another type are converted one at a time, and not all at once.
            alike = [pair for pair in pairs if pair[0].dtype == pair[1].dtype]
            others = [[pair] for pair in pairs if pair[0].dtype != pair[1].dtype]
            for run in filter(None, [alike, *others]):
                weights = [weight.to(average.dtype) for average, weight in run]
                torch._foreach_lerp_([pair[0] for pair in run], weights, 1 - min(self.decay, limit))
        return loss

    @property
    def has_evaluation_weights(self) -> bool:
        return True

    def eval(self) -> None:
        super().eval()
        for parameter, entry in self.kept.items():
            if "training" not in entry:
                entry["training"] = parameter.detach().to("cpu", copy=True)
                parameter.data.copy_(entry["average"])

    def train(self) -> None:
        for parameter, entry in self.kept.items():
            if "training" in entry:
                parameter.data.copy_(entry.pop("training"))
        super().train()


class Sam(_WrapperBase):
    """Steps on the gradient at the worst point nearby (Foret 2020; adaptive: Kwon 2021).

    step(closure) expects the gradient at the current weights in `.grad`, and calls the closure
    once, for the gradient at the moved weights.
    """

    stored_name = "Sam"

    def __init__(self, optimizer: Any, rho: float, adaptive: bool) -> None:
        super().__init__(optimizer)
        if self.inner[0].needs_closure:
            raise RecipeError("sam cannot wrap an optimizer that evaluates the loss itself")
        self.rho = rho
        self.adaptive = adaptive

    @property
    def needs_closure(self) -> bool:
        return True

    def step(self, closure: Closure | None = None) -> Any:
        if closure is None:
            raise TypeError("sam's step() needs a closure that calls backward() on the batch again")
        moved = [(p.data, p.grad) for p in self.parameters() if p.grad is not None]
        originals = [weight.clone() for weight, _ in moved]
        try:
            if moved:
                self._ascend(moved)
            self.zero_grad()
            with torch.enable_grad():
                loss = closure()
        finally:
            for (weight, _), original in zip(moved, originals, strict=True):
                weight.copy_(original)
        self._step_inner(None)
        return loss

    @torch.no_grad()
    def _ascend(self, moved: list[tuple[Tensor, Tensor]]) -> None:
        weights = [weight for weight, _ in moved]
        ascent = [gradient.to_dense() for _, gradient in moved]
        if self.adaptive:
            ascent = list(torch._foreach_mul(ascent, weights))
        norms = [norm.to(weights[0].device) for norm in torch._foreach_norm(ascent)]
        scale = self.rho / (torch.stack(norms).norm() + 1e-12)
        for weight, direction in zip(weights, ascent, strict=True):
            offset = direction * scale.to(weight.device)
            weight.add_(offset.mul_(weight) if self.adaptive else offset)


def wrap(optimizer: Any, wrapper: Wrapper) -> Any:
    kinds: dict[str, Callable[..., Any]] = {"lookahead": Lookahead, "sam": Sam, "ema": Ema}
    [(name, arguments)] = wrapper.model_dump(exclude_none=True).items()
    return kinds[name](optimizer, **arguments)
