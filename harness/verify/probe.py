"""Stands between a trial's gradients and its optimizers, to record them or to compare them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from harness.optim import EngineObserver, ManagedOptimizer, Phase
from harness.torch_internals import get_grad
from harness.training.session import Session
from harness.verify.names import Names
from harness.verify.reference import ReferenceStore, dense, gap, overwrite, sample
from harness.verify.trace import Kind, Observation, Part, RunSpec, Trace


class Probe(EngineObserver):
    """Records the reference run's gradients, weights and buffers, or compares another's to them."""

    def __init__(
        self, session: Session, run: RunSpec, store: ReferenceStore, *, is_reference: bool
    ) -> None:
        self._engine, self._progress = session.run.engine, session.run.progress
        self._run, self._store, self._is_reference = run, store, is_reference
        self._skips_non_finite = session.run.config.optimizations.non_finite_loss == "skip"
        self.names, self.trace = Names(session), Trace()
        self._stepping: Any = None
        self._evaluations: Counter[str] = Counter()
        self._stepped_before_backward: list[str] = []
        self._hooked: set[int] = set()
        # By batch: its weight, and a sample of what backward gave each parameter on this rank.
        self._weights: dict[int, float] = {}
        self._produced: dict[int, dict[int, Tensor]] = {}

    def is_in_optimizer(self) -> bool:
        return self._stepping is not None or self._engine.phase is Phase.STEP

    @contextmanager
    def installed(self) -> Iterator[None]:
        self._engine.add_observer(self)
        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(self._before_bare_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_bare_step))
            yield

    def before_batch(self) -> None:
        self._evaluations.clear()
        self._stepped_before_backward = []
        for parameter in self._engine.named_parameters().values():
            is_new = id(parameter) not in self._hooked
            if is_new and parameter.requires_grad and not is_lazy(parameter):
                parameter.register_hook(partial(self._note_produced, parameter))
                self._hooked.add(id(parameter))

    def after_batch(self) -> None:
        windows = [optimizer.position for optimizer in self._engine.optimizers]
        counted = self._engine.loss_weight
        self._weights[self._batch] = self._engine.weight if counted is None else counted
        if any(window.end == self._batch + 1 for window in windows):
            self._observe("weights", self.names.parameters())
            self._observe("buffers", self.names.buffers())
        self.trace.steps = min(window.closed for window in windows)

    def around(self, phase: Phase) -> AbstractContextManager[None]:
        if phase is Phase.BACKWARD:
            self._stepped_before_backward = list(self._evaluations)
        return nullcontext()

    def take_reference_weights(self) -> None:
        self._observe("weights", self.names.parameters() | self.names.buffers(), "-last", pin=True)

    def on_gradient(self, optimizer: ManagedOptimizer) -> None:
        self.trace.settings.setdefault(self._batch, {}).update(_settings(optimizer))
        # Before clipping, which like Adam would hide a factor.
        self._observe_gradient(optimizer, optimizer.live_parameters())

    @property
    def _batch(self) -> int:
        return self._progress.position.batch

    def _before_bare_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """A step that goes round the wrapper, as SAM's `second_step` does."""
        if not self.is_in_optimizer():
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            for managed in self._engine.optimizers:
                if not set(map(id, parameters)).isdisjoint(map(id, managed.live_parameters())):
                    self._stepping = optimizer
                    return self._observe_gradient(managed, parameters)

    def _after_bare_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._stepping is optimizer:
            self._stepping = None

    def _note_produced(self, parameter: Tensor, grad: Tensor | None) -> None:
        is_backward = self._engine.phase is Phase.BACKWARD  # and not `autograd.grad`
        if is_backward and grad is not None and not self._is_reference:
            produced = self._produced.setdefault(self._batch, {})
            earlier = 0 if get_grad(parameter) is None else produced.get(id(parameter), 0)
            produced[id(parameter)] = sample(grad) + earlier

    def _observe_gradient(self, optimizer: ManagedOptimizer, parameters: Iterable[Tensor]) -> None:
        others = [name for name in self._stepped_before_backward if name != optimizer.name]
        self._evaluations[optimizer.name] += 1
        own = set(map(id, parameters))
        named = {name: p for name, p in self.names.parameters().items() if id(p) in own}
        grads = {name: grad for name, p in named.items() if (grad := get_grad(p)) is not None}
        may_overflow = self._engine.scaler or self._skips_non_finite
        if may_overflow and not all(dense(grad).isfinite().all() for grad in grads.values()):
            return
        self.trace.gradients_seen += bool(grads)
        label = f"{self._engine.optimizers.index(optimizer)}-{self._evaluations[optimizer.name]}"
        ours = {name: sample(grad) for name, grad in grads.items()}
        theirs = self._observe("gradient", grads, label)
        if theirs is None:
            return
        observed = self.trace.observations[-1]
        observed.follows = others[0] if others else None
        if both := [n for n in grads if n in theirs and theirs[n].shape == grads[n].shape]:
            observed.ours = torch.cat([ours[name] for name in both]).numpy()
            observed.theirs = torch.cat([sample(theirs[name]) for name in both]).numpy()
            observed.parts = self._parts(optimizer, {id(named[name]): ours[name] for name in both})

    def _parts(self, optimizer: ManagedOptimizer, like: dict[int, Tensor]) -> list[Part]:
        if optimizer.holds_closures and optimizer.position.length > 1:
            return []  # Replays would be taken for the last batch.
        parts = []
        for batch in range(optimizer.position.start, self._batch + 1):
            produced = self._produced.get(batch, {})
            values = [produced.get(key, torch.zeros_like(each)) for key, each in like.items()]
            parts.append(
                Part(self._weights.get(batch, self._engine.weight), torch.cat(values).numpy())
            )
        return parts

    @torch.no_grad()
    def _observe(
        self, kind: Kind, tensors: dict[str, Tensor], label: str = "", pin: bool = False
    ) -> dict[str, Tensor] | None:
        """Record these tensors, or else compare them with the reference's and return those."""
        batch = self._batch
        key = f"{batch}-{kind}{label}"
        ours = {name: tensor for name, tensor in tensors.items() if not is_lazy(tensor)}
        if self._is_reference:
            self._store.write(key, ours)
            return None
        # A step that only one of the runs takes will show in the weights.
        if (theirs := self._store.read(key)) is None:
            return None
        if not pin:
            gaps = [gap(name, ours.get(name), theirs.get(name)) for name in ours | theirs]
            self.trace.observations.append(Observation(kind, self.trace.steps + 1, batch, gaps))
        for name in ours.keys() & theirs.keys() if pin or self._run.pinned else ():
            overwrite(ours[name], theirs[name])
        return theirs


def _settings(optimizer: ManagedOptimizer) -> dict[str, float]:
    return {
        f"{name} of optimizer {optimizer.name!r}" + f", group {number}," * bool(number): value
        for number, group in enumerate(optimizer.family.param_groups)
        for name, value in group.items()
        if isinstance(value, float)
    }
