"""Optimizers that the engine does not step, or that need more than the `.grad` that it averages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from harness.callers import user_line
from harness.collectives.agreement import Claim
from harness.errors import HarnessError
from harness.optim.checks.audit import MOVING_WEIGHTS
from harness.optim.interface import ManagedOptimizer, Phase
from harness.optim.phases import Phases
from harness.optim.sync import GradientSync
from harness.torch_internals import module_hooks

_SETTINGS, _ARGUMENTS = "hyperparameters", "step arguments"
_WRAP_IT = "Step what `context.wrap_optimizer(optimizer)` returns, which may be called at any time."
_PASS_A_CLOSURE = (
    "If the optimizer takes a closure, pass `step(lambda: loss)`, which gets the mean over the "
    "whole step. Otherwise pass `context.distributed.mean(loss)`, and give that optimizer "
    "`aggregation_frequency: 1`."
)


class OptimizerCheck:
    """Is told of each wrapped optimizer's steps, and learns of the others' from torch."""

    def __init__(
        self, optimizers: Sequence[ManagedOptimizer], sync: GradientSync, phases: Phases
    ) -> None:
        self._optimizers, self._sync, self._phases = optimizers, sync, phases
        self._agreement, self._alone = sync.agreement, sync.alone
        self._agreement.on_mismatch(_SETTINGS, _refuse_settings)
        self._agreement.on_mismatch(_ARGUMENTS, _refuse_arguments)
        self._left_as = WeakIdKeyDictionary()
        """By an unwrapped optimizer's first parameter: its last step's batch and result."""
        self._arguments: dict[str, tuple[int, str]] = {}
        self._inspected: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = register_optimizer_step_pre_hook(self._before_any_step)
        with before, register_optimizer_step_post_hook(self._after_any_step):
            yield

    def forget_settings(self) -> None:
        self._agreement.withdraw_claims(_SETTINGS)

    def on_step_call(self, optimizer: ManagedOptimizer, arguments: Sequence[Any]) -> None:
        """`arguments` are what `step()` was given besides a closure."""
        name, batch, window = optimizer.name, self._sync.batch.index, optimizer.position
        if self._alone and window.length == 1:
            return
        if name not in self._inspected:
            self._inspected.add(name)
            if (source := next(self._other_inputs(optimizer), None)) is not None:
                self._tell_of_input(optimizer, source)
        if numbers := numbers_among(arguments):
            self._agreement.claim(Claim(_ARGUMENTS, batch, name, numbers, user_line()))
            start, earlier = self._arguments.get(name, (-1, ""))
            self._arguments[name] = window.start, repr(numbers)
            if window.length > 1 and start == window.start and earlier != repr(numbers):
                self._agreement.tell(
                    (_ARGUMENTS, name),
                    f"{user_line()}: `step` is given a number that differs from batch to batch, "
                    "such as the loss. Under accumulation the optimizer gets the last batch's "
                    f"alone, so the result is not that of one large batch. {_PASS_A_CLOSURE}",
                )

    def before_update(self, optimizer: ManagedOptimizer) -> None:
        if not self._alone:
            batch = self._sync.batch.index
            self._agreement.claim(Claim(_SETTINGS, batch, optimizer.name, settings_of(optimizer)))

    def on_grad_in_step(self, optimizer: ManagedOptimizer) -> None:
        if not self._alone or optimizer.position.length > 1:
            self._tell_of_input(optimizer, "second derivatives from `autograd.grad`")

    def _other_inputs(self, optimizer: ManagedOptimizer) -> Iterator[str]:
        for parameter in optimizer.live_parameters():
            for name, value in vars(parameter).items():
                if isinstance(value, Tensor) and value.shape[1:] == parameter.shape:
                    yield f"per-sample gradients, from each parameter's `{name}`"
        for model in self._sync.index.models:
            for hook in module_hooks(model):
                if getattr(hook, "__self__", None) is optimizer.optimizer:
                    yield f"activations and their gradients, through its hook `{hook.__name__}`"

    def _tell_of_input(self, optimizer: ManagedOptimizer, source: str) -> None:
        kind = type(optimizer.optimizer).__name__
        cause = f"optimizer {optimizer.name!r} ({kind}) uses more than `.grad`: {source}."
        self._sync.index.suspect(f"{cause[0].upper()}{cause[1:]} Train it on one rank.")
        self._agreement.tell(
            ("input", optimizer.name),
            f"{cause} It sees one rank's samples of one batch, so the result is not the serial "
            "loop's. Set `resources.slots_per_trial: 1` and `aggregation_frequency: 1`.",
        )

    @torch.compiler.disable
    def _after_any_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not self._concerns_us():
            return
        parameters, phase = _parameters(optimizer), self._phases.current
        if self._sync.index.has_any(parameters):
            self._check_bypass(_who(optimizer), parameters, phase)
        elif phase is not Phase.IDLE and self._left_as.get(parameters[0], True):
            self._left_as[parameters[0]] = self._sync.batch.index, parameters[0].detach().clone()

    def _check_bypass(self, who: str, parameters: list[Tensor], phase: Phase) -> None:
        """Without accumulation `.grad` is global after backward, so any step on it is exact."""
        if phase is Phase.BACKWARD and not self._alone:
            raise HarnessError(f"{who}, during backward, on this rank's own gradient. {_WRAP_IT}")
        if phase is Phase.IDLE:
            self._sync.index.suspect(f"{who}, outside `train_batch`. {_WRAP_IT}")
            return
        own = set(map(id, parameters))
        holders = [o for o in self._optimizers if own.intersection(map(id, o.live_parameters()))]
        if any(holder.position.length > 1 for holder in holders):
            raise HarnessError(
                f"{who}, and so moves the weights inside an accumulation window. {_WRAP_IT} For "
                "SAM, use `wrappers: [sam]` or `step(closure)` in place of its two calls."
            )
        if self._sync.accumulating and not holders:
            self._agreement.tell(MOVING_WEIGHTS, f"{who}, so it does not accumulate. {_WRAP_IT}")

    @torch.compiler.disable
    def _before_any_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """A private copy is made anew or reset for each batch. Anything else is being trained."""
        if not self._concerns_us() or (first := _parameters(optimizer)[0]) not in self._left_as:
            return
        if (left := self._left_as[first]) and left[0] != self._sync.batch.index:
            self._left_as[first] = None
            if torch.equal(left[1], first.detach()):
                self._agreement.tell(
                    "unwrapped",
                    f"{_who(optimizer)}, so each rank trains its parameters on its own samples, a "
                    f"batch at a time. Give their module to `context.wrap_model`. {_WRAP_IT}",
                )

    def _concerns_us(self) -> bool:
        return self._phases.current is not Phase.STEP and self._sync.is_averaging


def settings_of(optimizer: ManagedOptimizer) -> list[tuple[int, str, Any]]:
    """The group, key and value of each hyperparameter that a schedule might change."""
    return [
        (number, key, value)
        for number, group in enumerate(optimizer.family.param_groups)
        for key, value in group.items()
        if type(value) in (float, tuple) and key != "params"
    ]


def numbers_among(arguments: Sequence[Any]) -> list[float]:
    return [torch.as_tensor(each).item() for each in arguments if _is_real(each)]


def _who(optimizer: Any) -> str:
    return f"{user_line()} steps an optimizer ({type(optimizer).__name__}) that was never wrapped"


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_real(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and value.is_floating_point()
    return isinstance(value, float)


def _refuse_settings(claims: dict[int, Claim]) -> None:
    (first_rank, first), *others = claims.items()
    for rank, other in others:
        for (group, key, ours), (*_, theirs) in zip(first.value, other.value, strict=False):
            if repr(ours) != repr(theirs):
                raise HarnessError(
                    f"in batch {first.batch} the ranks stepped optimizer {first.subject!r} at "
                    f"different {'learning rates' if key == 'lr' else 'settings'}: `{key}` of "
                    f"group {group} was {ours} on rank {first_rank} and {theirs} on rank {rank}. "
                    "Step a scheduler on every rank, and on a value that they share: a metric in "
                    "`on_validation_end`, or `context.distributed.mean(loss)`."
                )


def _refuse_arguments(claims: dict[int, Claim]) -> None:
    first = next(iter(claims.values()))
    raise HarnessError(
        f"{first.detail}: in batch {first.batch}, `step` was given a number that differs between "
        f"the ranks, such as each one's own loss, so their weights would part. {_PASS_A_CLOSURE}"
    )
