"""Stands between a trial's gradients and its optimizers, to record them or to compare them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from harness.optim.gradients import get_grad
from harness.optim.stepper import Stepper
from harness.training.session import Session
from harness.verify.names import Names
from harness.verify.tape import Tape, dense, gap, overwrite, sample
from harness.verify.trace import Kind, Moment, Part, Run, Trace


class Probe:
    def __init__(self, session: Session, run: Run, tape: Tape, *, is_reference: bool) -> None:
        self._engine, self._run, self._tape = session.engine, run, tape
        self._is_reference = is_reference
        self.names, self.trace = Names(session), Trace()
        self._stepping: Any = None
        self._evaluations: Counter[str] = Counter()
        self._hooked: set[int] = set()
        # By batch: its weight, and a sample of what backward gave each parameter on this rank.
        self._weights: dict[int, float] = {}
        self._produced: dict[int, dict[int, Tensor]] = {}

    def is_in_optimizer(self) -> bool:
        return self._stepping is not None and not self._engine.runtime.in_closure

    @contextmanager
    def installed(self) -> Iterator[None]:
        for stepper in self._engine.steppers:
            update: Any = stepper.update
            update.run = partial(self._update, stepper, update.run)
            update.prepare = partial(self._prepare, stepper, update.prepare)
        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(self._before_bare_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_bare_step))
            yield

    def before_batch(self) -> None:
        self._evaluations.clear()
        for parameter in self._engine.sync.roster.parameters:
            is_new = id(parameter) not in self._hooked
            if is_new and parameter.requires_grad and not is_lazy(parameter):
                parameter.register_hook(partial(self._note_produced, parameter))
                self._hooked.add(id(parameter))

    def after_batch(self) -> None:
        sync, steppers = self._engine.sync, self._engine.steppers
        self._weights[sync.batch] = sync.weight
        if any(stepper.closes_now for stepper in steppers):
            self._meet("weights", self.names.parameters())
            self._meet("buffers", self.names.buffers())
        self.trace.steps = min(stepper.windows_closed for stepper in steppers)

    def _update(self, stepper: Stepper, run: Callable[..., Any], *args: Any) -> Any:
        self._stepping = stepper
        try:
            return run(*args)
        finally:
            self._stepping = None

    def _prepare(self, stepper: Stepper, prepare: Callable[..., None], *args: Any) -> None:
        # Before clipping, which like Adam would hide a factor.
        self._meet_gradient(stepper, stepper.parameters)
        prepare(*args)

    def _before_bare_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """A step that goes round the wrapper, as SAM's `second_step` does."""
        if self._stepping is None:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            for stepper in self._engine.steppers:
                if not set(map(id, parameters)).isdisjoint(map(id, stepper.parameters)):
                    self._stepping = optimizer
                    return self._meet_gradient(stepper, parameters)

    def _after_bare_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._stepping is optimizer:
            self._stepping = None

    def _note_produced(self, parameter: Tensor, grad: Tensor | None) -> None:
        if grad is not None and not self._is_reference:
            produced = self._produced.setdefault(self._engine.sync.batch, {})
            earlier = 0 if get_grad(parameter) is None else produced.get(id(parameter), 0)
            produced[id(parameter)] = sample(grad) + earlier

    def _meet_gradient(self, stepper: Stepper, parameters: Iterable[Tensor]) -> None:
        others = [name for name in self._evaluations if name != stepper.name]
        self._evaluations[stepper.name] += 1
        own = set(map(id, parameters))
        named = {name: p for name, p in self.names.parameters().items() if id(p) in own}
        grads = {name: grad for name, p in named.items() if (grad := get_grad(p)) is not None}
        may_overflow = self._engine.runtime.drops_non_finite
        if may_overflow and not all(dense(grad).isfinite().all() for grad in grads.values()):
            return
        self.trace.gradients_seen += bool(grads)
        label = f"{self._engine.steppers.index(stepper)}-{self._evaluations[stepper.name]}"
        ours = {name: sample(grad) for name, grad in grads.items()}
        theirs = self._meet("gradient", grads, label)
        if theirs is None:
            return
        moment = self.trace.moments[-1]
        moment.follows = others[0] if others else None
        if both := [n for n in grads if n in theirs and theirs[n].shape == grads[n].shape]:
            moment.ours = torch.cat([ours[name] for name in both]).numpy()
            moment.theirs = torch.cat([sample(theirs[name]) for name in both]).numpy()
            moment.parts = self._parts(stepper, {id(named[name]): ours[name] for name in both})

    def _parts(self, stepper: Stepper, like: dict[int, Tensor]) -> list[Part]:
        if stepper.closures and stepper.length > 1:  # Replays would be taken for the last batch.
            return []
        sync = self._engine.sync
        parts = []
        for batch in range(stepper.window_start, sync.batch + 1):
            produced = self._produced.get(batch, {})
            values = [produced.get(key, torch.zeros_like(each)) for key, each in like.items()]
            parts.append(Part(self._weights.get(batch, sync.weight), torch.cat(values).numpy()))
        return parts

    @torch.no_grad()
    def _meet(
        self, kind: Kind, tensors: dict[str, Tensor], label: str = ""
    ) -> dict[str, Tensor] | None:
        """Record these tensors, or else compare them with the reference's and return those."""
        batch = self._engine.sync.batch
        key = f"{batch}-{kind}{label}"
        ours = {name: tensor for name, tensor in tensors.items() if not is_lazy(tensor)}
        if self._is_reference:
            self._tape.write(key, ours)
            return None
        # A step that only one of the runs takes will show in the weights.
        if (theirs := self._tape.read(key)) is None:
            return None
        gaps = [gap(name, ours.get(name), theirs.get(name)) for name in ours | theirs]
        self.trace.moments.append(Moment(kind, self.trace.steps + 1, batch, gaps))
        for name in ours.keys() & theirs.keys() if self._run.pinned else ():
            overwrite(ours[name], theirs[name])
        return theirs
