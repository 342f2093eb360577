"""Closures, for optimizers that evaluate the loss themselves, such as LBFGS and SAM.

Each evaluation must cover what the step covers: every batch of the window, on every rank.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness import randomness
from harness.errors import HarnessError
from harness.optim.gradients import add, clone, get_grads, set_grads
from harness.optim.interface import BatchInfo, Phase
from harness.optim.phases import Phases
from harness.optim.precision import Precision
from harness.optim.sync import GradientSync
from harness.optim.window import GradSum

Closure = Callable[[], Any]


class ReachedStep(BaseException):
    """Ends a replay of `train_batch`. Not an `Exception`, which the trial might catch."""


@dataclass
class HeldClosure:
    """One batch's closure."""

    closure: Closure
    batch: BatchInfo
    first_loss: float | None = None
    """What it gave in its own batch, with that batch's index for a seed."""


class HeldClosures:
    """The closures of one optimizer's open window."""

    def __init__(self, name: str, sync: GradientSync, precision: Precision, phases: Phases) -> None:
        self._name, self._sync, self._precision, self._phases = name, sync, precision, phases
        self._held: list[HeldClosure] = []
        self._are_trusted = False
        self._replayed_loss: Tensor | None = None

    def __bool__(self) -> bool:
        return bool(self._held)

    def clear(self) -> None:
        self._held = []

    def hold(self, closure: Closure | None, parameters: Sequence[Tensor]) -> None:
        """Keep this batch's closure. With none, `train_batch` up to its step serves as one."""
        self._held.append(
            HeldClosure(closure or self._replay_of_batch(parameters), self._sync.batch)
        )

    def note_replayed(self, losses: Sequence[Tensor]) -> None:
        """A replay's loss is the sum of those that it sends backward."""
        for loss in losses:
            self._replayed_loss = add(self._replayed_loss, loss.detach())

    def preview(self) -> Any:
        """The latest closure's loss, for a step that cannot happen yet."""
        held = self._held[-1]
        if self._are_trusted:
            return self._call(held)
        loss = self._call_seeded(held)
        held.first_loss = None if loss is None else as_number(loss)
        return loss

    def check_replayable(self, parameters: Sequence[Tensor]) -> None:
        """In the first window, make sure that each closure still gives its own batch's loss."""
        known = [(held, held.first_loss) for held in self._held if held.first_loss is not None]
        grads = clone(get_grads(parameters)) if known else []
        for held, before in known:
            now = as_number(self._call_seeded(held))
            if held.batch.samples and not math.isclose(now, before, rel_tol=1e-3, abs_tol=1e-9):
                raise HarnessError(
                    f"optimizer {self._name!r}: the closure of batch {held.batch.index} gave the "
                    f"loss {before:.6g} then and {now:.6g} at the window's end, so the window "
                    "cannot be replayed. A closure must hold its own batch (not read it from "
                    "`self`), and nothing else may change the weights in between. Otherwise set "
                    "`aggregation_frequency: 1`."
                )
            self._are_trusted = True
        set_grads(parameters, grads)

    def evaluate(self, indices: Sequence[int], parameters: Sequence[Tensor]) -> Any:
        """Leave the window's mean gradient in `.grad`, and return its mean loss."""
        sync = self._sync
        if len(self._held) == 1 and not sync.deferring:
            return self._mean_loss([(self._call(self._held[0]), sync.weight)])
        sums, losses, before = GradSum(), [], get_grads(parameters)
        for held in self._held:
            set_grads(parameters, clone(before))
            losses.append((self._call(held), sync.weight))
            sync.contribute(sums, indices)
        set_grads(parameters, sync.mean(sums, f"closure {self._name}", indices) or before)
        return self._mean_loss(losses)

    def state_dict(self) -> dict[str, bool]:
        return {"closures_trusted": self._are_trusted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._are_trusted = state["closures_trusted"]

    def _call(self, held: HeldClosure) -> Any:
        self._sync.weigh_as(held.batch)
        with self._phases.enter(Phase.CLOSURE), torch.enable_grad(), self._precision.autocast():
            loss = held.closure()
        self._sync.before_step()
        return loss

    def _call_seeded(self, held: HeldClosure) -> Any:
        """Call it with the same dropout every time, leaving the generators as they were."""
        with randomness.preserved(self._sync.collectives.device):
            randomness.seed_all(held.batch.index)
            return self._call(held)

    def _mean_loss(self, losses: list[tuple[Any, float]]) -> Any:
        """A line search branches on this, so all ranks must get the same bits."""
        collectives, last = self._sync.collectives, losses[-1][0]
        if last is None or (collectives.size == 1 and len(losses) == 1):
            return last
        weighted = sum(as_number(loss) * weight for loss, weight in losses if weight)
        totals = torch.tensor([weighted, sum(w for _, w in losses)], dtype=torch.float64)
        collectives.allreduce(totals)
        mean = totals[0] / totals[1]
        return mean.to(last) if isinstance(last, Tensor) else mean.item()

    def _replay_of_batch(self, parameters: Sequence[Tensor]) -> Closure:
        if (run_batch := self._sync.batch.replay) is None:
            raise HarnessError(
                f"optimizer {self._name!r} needs a closure. `train_batch` can be replayed in its "
                "place only in a `Trial` with one optimizer, so pass one: "
                "`context.step_optimizer(optimizer, closure=...)`."
            )

        def replay() -> Tensor | None:
            set_grads(parameters, [None] * len(parameters))
            self._replayed_loss = None
            with suppress(ReachedStep), self._phases.enter(Phase.REPLAY):
                run_batch()
            return self._replayed_loss

        return replay


def as_number(loss: Any) -> float:
    return loss.item() if isinstance(loss, Tensor) else float(loss)
