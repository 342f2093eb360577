"""Closures, for optimizers that evaluate the loss themselves, such as LBFGS and SAM.

Each evaluation must cover what the step covers: every batch of the window, on every rank.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.errors import HarnessError
from harness.optim.deferred import window_mean
from harness.optim.gradients import clone, get_grads, set_grads
from harness.optim.runtime import Runtime
from harness.optim.window import Window

Closure = Callable[[], Any]


class ReachedStep(BaseException):
    """Ends a replay of `train_batch`. Not an `Exception`, which the trial might catch."""


@dataclass
class _Held:
    closure: Closure
    batch: int
    samples: float
    total_samples: float
    witness: tuple[int, float] | None = None
    """A seed, and the loss that the closure gave under it in its own batch."""


class HeldClosures:
    """The closures of one optimizer's open window."""

    def __init__(self, runtime: Runtime, name: str) -> None:
        self._runtime, self._sync, self._name = runtime, runtime.sync, name
        self._held: list[_Held] = []
        self.are_trusted = False

    def __bool__(self) -> bool:
        return bool(self._held)

    def clear(self) -> None:
        self._held = []

    def hold(self, closure: Closure | None, parameters: Sequence[Tensor]) -> None:
        """Keep this batch's closure. With none, `train_batch` up to its step serves as one."""
        sync = self._sync
        closure = closure or self._replay_of_batch(parameters)
        self._held.append(_Held(closure, sync.batch, sync.samples, sync.total_samples))

    def preview(self) -> Any:
        """The latest closure's loss, for a step that cannot happen yet."""
        held = self._held[-1]
        if self.are_trusted:
            return self._call(held)
        loss = self._call_seeded(held, held.batch)
        held.witness = None if loss is None else (held.batch, _number(loss))
        return loss

    def check_replayable(self, parameters: Sequence[Tensor]) -> None:
        """In the first window, make sure that each closure still gives its own batch's loss."""
        witnessed = [(held, *held.witness) for held in self._held if held.witness]
        grads = clone(get_grads(parameters)) if witnessed else []
        for held, seed, before in witnessed:
            now = _number(self._call_seeded(held, seed))
            if held.samples and not math.isclose(now, before, rel_tol=1e-3, abs_tol=1e-9):
                raise HarnessError(
                    f"optimizer {self._name!r}: the closure of batch {held.batch} gave the loss "
                    f"{before:.6g} then and {now:.6g} at the window's end, so the window cannot "
                    "be replayed. A closure must hold its own batch (not read it from `self`), "
                    "and nothing else may change the weights in between. Otherwise set "
                    "`aggregation_frequency: 1`."
                )
            self.are_trusted = True
        set_grads(parameters, grads)

    def evaluate(self, indices: Sequence[int], parameters: Sequence[Tensor]) -> Any:
        """Leave the window's mean gradient in `.grad`, and return its mean loss."""
        sync = self._sync
        if len(self._held) == 1 and not sync.deferring:
            return self._mean_loss([(self._call(self._held[0]), sync.weight)])
        window, losses, before = Window(), [], get_grads(parameters)
        window.is_local = sync.deferring
        for held in self._held:
            set_grads(parameters, clone(before))
            losses.append((self._call(held), sync.weight))
            window.add(indices, get_grads(parameters), sync.window_weight())
        set_grads(parameters, window_mean(sync, window, f"closure {self._name}", indices) or before)
        return self._mean_loss(losses)

    def _call(self, held: _Held) -> Any:
        self._sync.use_samples(held.samples, held.total_samples)
        with self._runtime.closure_scope():
            loss = held.closure()
        self._sync.before_step()
        return loss

    def _call_seeded(self, held: _Held, seed: int) -> Any:
        """Call it with the same dropout every time, leaving the generators as they were."""
        device = self._sync.collectives.device
        states = random.getstate(), np.random.get_state()
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for reseed in (random.seed, np.random.seed, torch.manual_seed):
                reseed(seed)
            loss = self._call(held)
        random.setstate(states[0])
        np.random.set_state(states[1])
        return loss

    def _mean_loss(self, losses: list[tuple[Any, float]]) -> Any:
        """A line search branches on this, so all ranks must get the same bits."""
        collectives, last = self._sync.collectives, losses[-1][0]
        if last is None or (collectives.size == 1 and len(losses) == 1):
            return last
        weighted = sum(_number(loss) * weight for loss, weight in losses if weight)
        totals = torch.tensor([weighted, sum(w for _, w in losses)], dtype=torch.float64)
        collectives.allreduce(totals)
        mean = totals[0] / totals[1]
        return mean.to(last) if isinstance(last, Tensor) else mean.item()

    def _replay_of_batch(self, parameters: Sequence[Tensor]) -> Closure:
        runtime, train_batch = self._runtime, self._runtime.train_batch
        if runtime.optimizers > 1 or train_batch is None:
            raise HarnessError(
                f"optimizer {self._name!r} needs a closure. `train_batch` can be replayed in its "
                "place only in a trial with one optimizer, so pass one: "
                "`context.step_optimizer(optimizer, closure=...)`."
            )

        def replay() -> Tensor | None:
            set_grads(parameters, [None] * len(parameters))
            runtime.replaying, runtime.loss = True, None
            try:
                train_batch()
            except ReachedStep:
                pass
            finally:
                runtime.replaying = False
            return runtime.loss

        return replay


def _number(loss: Any) -> float:
    return loss.item() if isinstance(loss, Tensor) else float(loss)
