"""torch's optimizers, fused wherever that gives the same result."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from optimizer_registry.recipes import Args, Recipe
from optimizer_registry.torch_internals import leave_unscaling_to_the_scaler

_EXECUTION_ARGS = ("fused", "foreach", "differentiable", "capturable")
_GPU_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_FUSED_DTYPES = {
    # On CPUs, the fused 16-bit kernels round differently from the plain ones.
    "cpu": (torch.float32, torch.float64),
    "cuda": _GPU_DTYPES,
    "privateuseone": _GPU_DTYPES,  # an accelerator that has no name of its own
}


def can_fuse(tensor: Tensor) -> bool:
    """Whether fused kernels, which walk memory from end to end, can update this parameter."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and not is_lazy(tensor)
        and tensor.layout is torch.strided
        and tensor.dtype in _FUSED_DTYPES.get(tensor.device.type, ())
        and (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last))
    )


class TorchRecipe(Recipe):
    """An optimizer from `torch.optim`."""

    built_in = True

    def hypers(self, args: Args) -> Collection[str]:
        return self.signature.named.keys()

    def create(self, first: tuple[Any, ...], args: Args, tensors: Sequence[Tensor]) -> Any:
        chosen = any(args.get(name) is not None for name in _EXECUTION_ARGS)
        if chosen or "fused" not in self.signature.named or not all(map(can_fuse, tensors)):
            return self.factory(*first, **args)
        optimizer = self.factory(*first, **{**args, "fused": True})
        optimizer.register_step_pre_hook(_before_fused_step)
        leave_unscaling_to_the_scaler(optimizer)  # The user did not ask for fusing.
        return optimizer


def _before_fused_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        _keep_fusing_valid(optimizer)
        return None

    def checked_closure() -> Any:
        loss = closure()
        _keep_fusing_valid(optimizer)
        return loss

    return (optimizer, checked_closure), {}


def _keep_fusing_valid(optimizer: torch.optim.Optimizer) -> None:
    """Stop fusing, or repair the layout, where this step's gradients do not suit the kernels."""
    for group in optimizer.param_groups:
        if not group["fused"]:
            continue
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is None:
                continue
            if gradient.is_sparse:
                group["fused"] = False
            elif not (gradient.is_contiguous() and parameter.is_contiguous()):
                _match_layout(parameter, gradient)
        if group["fused"] and group.get("momentum"):
            _start_momentum(optimizer, group)


def _match_layout(parameter: Tensor, gradient: Tensor) -> None:
    # The CPU kernels would pair the wrong elements, with no error.
    if gradient.stride() != parameter.stride():
        parameter.grad = torch.empty_like(parameter).copy_(gradient.detach())


def _start_momentum(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> None:
    """Fused SGD fails unless all of a group's parameters take their first step together."""
    if group["dampening"]:  # A first step is not dampened, so zeros cannot stand in for it.
        group["fused"] = False
        return
    state = optimizer.state
    for parameter in group["params"]:
        if parameter.grad is not None and state[parameter].get("momentum_buffer") is None:
            state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
