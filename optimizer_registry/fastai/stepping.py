"""fastai's Optimizer, stepping whole groups at a time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import torch
from fastai import optimizer as fastai
from torch import Tensor

from optimizer_registry.fastai import kernels
from optimizer_registry.fastai.callbacks import Callback, unbind
from optimizer_registry.fastai.kernels import KERNELS, Kernel, ParameterBatch
from optimizer_registry.signatures import Signature

_signature = cache(Signature)
_ADAM = [kernels.average_grad, kernels.average_sqr_grad, kernels.step_stat, kernels.adam_step]


class _Stage(NamedTuple):
    """A kernel with the hyperparameters to call it with."""

    kernel: Kernel
    args: dict[str, Any]


class GroupedOptimizer(fastai.Optimizer):
    """The same state and, to rounding, the same steps, without a Python call for each tensor.

    Callbacks that are not fastai's own, and sparse or complex tensors, still go one by one.
    """

    def step(self, closure: None = None) -> None:
        if closure is not None:
            super().step(closure)  # Raises fastai's own error.
        for parameters, hypers in zip(self.param_lists, self.hypers, strict=True):
            planned = [(callback, _stage(callback, hypers)) for callback in self.cbs]
            for known, run in groupby(planned, key=lambda pair: pair[1] is not None):
                callbacks, stages = zip(*run, strict=True)
                left = self._in_batches(parameters, _fused(stages)) if known else parameters
                self._one_by_one(left, callbacks, hypers)

    def zero_grad(self) -> None:
        gradients = [p.grad for group in self.param_lists for p in group if p.grad is not None]
        for gradient in gradients:
            if gradient.requires_grad:
                gradient.detach_()
        if gradients:
            torch._foreach_zero_(gradients)

    @torch.no_grad()
    def _in_batches(self, parameters: Iterable[Tensor], stages: Sequence[_Stage]) -> list[Tensor]:
        """Run the stages, and return the parameters that they cannot handle."""
        batches: defaultdict[tuple[Any, ...], ParameterBatch] = defaultdict(ParameterBatch)
        left = []
        for parameter in parameters:
            if (gradient := parameter.grad) is None:
                continue
            if gradient.is_sparse or not (dtype := gradient.dtype).is_floating_point:
                left.append(parameter)
                continue
            state = self.state[parameter]
            batch = batches[gradient.device, dtype, state.get("step"), state.get("do_wd", True)]
            batch.parameters.append(parameter)
            batch.gradients.append(gradient)
            batch.states.append(state)
        allocates = any(stage.kernel in kernels.ALLOCATING for stage in stages)
        for batch in batches.values():
            for piece in batch.pieces() if allocates else [batch]:
                for kernel, args in stages:
                    kernel(piece, **args)
        return left

    def _one_by_one(
        self, parameters: Iterable[Tensor], callbacks: Sequence[Callback], hypers: Mapping[str, Any]
    ) -> None:
        for parameter in parameters:
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            for callback in callbacks:
                if isinstance(update := callback(parameter, **{**state, **hypers}), dict):
                    state.update(update)


def _stage(callback: Callback, hypers: Mapping[str, Any]) -> _Stage | None:
    """The kernel for `callback`, if there is one and all that it needs is a plain number."""
    function, bound = unbind(callback)
    if (kernel := next((k for known, k in KERNELS.items() if known is function), None)) is None:
        return None
    signature, given = _signature(kernel), {**bound, **hypers}
    args = {name: given.get(name, each.default) for name, each in signature.named.items()}
    plain = all(isinstance(value, int | float) for value in args.values())
    return _Stage(kernel, args) if plain and "do_wd" not in given else None


def _fused(stages: Sequence[_Stage]) -> Sequence[_Stage]:
    """`stages`, with Adam's at their end replaced by one fused kernel."""
    if [stage.kernel for stage in stages[-4:]] != _ADAM:
        return stages
    *before, average, square, _, adam = stages
    args = adam.args
    if (average.args, square.args) != (
        {"mom": args["mom"], "dampening": True},
        {"sqr_mom": args["sqr_mom"], "dampening": True},
    ):
        return stages
    if before and before[-1].kernel is kernels.weight_decay and before[-1].args["lr"] == args["lr"]:
        args = args | before.pop().args
    return [*before, _Stage(kernels.adam_chain, args)]
