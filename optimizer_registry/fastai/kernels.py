"""fastai's callbacks, each over many tensors at once.

A kernel takes a ParameterBatch and the same hyperparameters as the callback that it stands in for.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from fastai import optimizer as fastai
from torch import Tensor

from optimizer_registry.torch_internals import fused_adamw
from optimizer_registry.torch_recipes import can_fuse

_CPU_PIECE, _GPU_PIECE = 2**18, 2**26  # elements


@dataclass
class ParameterBatch:
    """Parameters with the same device, dtype, hyperparameters, step count and decay flag."""

    parameters: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    states: list[dict[str, Any]] = field(default_factory=list)

    @cached_property
    def weights(self) -> list[Tensor]:
        # Through .data, like fastai, so that a graph built before the step stays usable.
        return [parameter.data for parameter in self.parameters]

    @property
    def step(self) -> int:
        return self.states[0].get("step", 0)

    @property
    def decays(self) -> bool:
        return self.states[0].get("do_wd", True)

    def pieces(self) -> Iterator["ParameterBatch"]:
        """Parts whose temporaries are small enough to reuse memory, and a CPU's cache."""
        limit = _CPU_PIECE if self.parameters[0].is_cpu else _GPU_PIECE
        start = size = 0
        for end, parameter in enumerate(self.parameters, 1):
            size += parameter.numel()
            if size >= limit or end == len(self.parameters):
                part = slice(start, end)
                yield ParameterBatch(self.parameters[part], self.gradients[part], self.states[part])
                start, size = end, 0

    def statistic(self, key: str) -> list[Tensor]:
        """Each parameter's running statistic, which starts at zero."""
        try:
            return [state[key] for state in self.states]
        except KeyError:
            for parameter, state in zip(self.parameters, self.states, strict=True):
                if key not in state:
                    state[key] = torch.zeros_like(parameter)
            return self.statistic(key)

    def directions(self) -> list[Tensor]:
        """The average gradients where a callback keeps them, and otherwise the gradients."""
        pairs = zip(self.states, self.gradients, strict=True)
        return [state.get("grad_avg", gradient) for state, gradient in pairs]


def _scalar(value: float, tensors: Sequence[Tensor]) -> Any:
    """On CPUs, foreach would wrap a Python number in a new tensor for every item."""
    first = tensors[0]
    if first.is_cpu and first.dtype in (torch.float32, torch.float64):
        return torch.tensor(value, dtype=first.dtype, device="cpu")
    return value


def _scale(tensors: Sequence[Tensor], factor: float) -> None:
    torch._foreach_mul_(list(tensors), _scalar(factor, tensors))


def _shift(tensors: Sequence[Tensor], offset: float) -> None:
    scalar = _scalar(offset, tensors)
    torch._foreach_add_(list(tensors), [scalar] * len(tensors) if tensors[0].is_cpu else scalar)


def _norms(tensors: Sequence[Tensor]) -> list[float]:
    return torch.stack(torch._foreach_norm(list(tensors))).tolist()


def _roots(batch: ParameterBatch, eps: float, debias: float = 1) -> list[Tensor]:
    """sqrt(sqr_avg / debias) + eps, times sqrt(debias), which saves a pass."""
    roots = list(torch._foreach_sqrt(batch.statistic("sqr_avg")))
    _shift(roots, eps * math.sqrt(debias))
    return roots


def weight_decay(batch: ParameterBatch, lr: float, wd: float) -> None:
    if batch.decays and wd != 0:
        _scale(batch.weights, 1 - lr * wd)


def l2_reg(batch: ParameterBatch, wd: float) -> None:
    if batch.decays and wd != 0:
        torch._foreach_add_(batch.gradients, batch.weights, alpha=wd)


def average_grad(batch: ParameterBatch, mom: float, dampening: bool = False) -> None:
    averages = batch.statistic("grad_avg")
    if dampening:
        torch._foreach_lerp_(averages, batch.gradients, 1 - mom)
    else:
        _scale(averages, mom)
        torch._foreach_add_(averages, batch.gradients)


def average_sqr_grad(batch: ParameterBatch, sqr_mom: float, dampening: bool = True) -> None:
    averages = batch.statistic("sqr_avg")
    _scale(averages, sqr_mom)
    share = 1 - sqr_mom if dampening else 1
    torch._foreach_addcmul_(averages, batch.gradients, batch.gradients, share)


def step_stat(batch: ParameterBatch) -> None:
    step = batch.step + 1
    for state in batch.states:
        state["step"] = step


def sgd_step(batch: ParameterBatch, lr: float) -> None:
    torch._foreach_add_(batch.weights, batch.gradients, alpha=-lr)


def momentum_step(batch: ParameterBatch, lr: float) -> None:
    torch._foreach_add_(batch.weights, batch.statistic("grad_avg"), alpha=-lr)


def rms_prop_step(batch: ParameterBatch, lr: float, eps: float) -> None:
    torch._foreach_addcdiv_(batch.weights, batch.directions(), _roots(batch, eps), -lr)


def adam_step(batch: ParameterBatch, lr: float, mom: float, sqr_mom: float, eps: float) -> None:
    first, second = 1 - mom**batch.step, 1 - sqr_mom**batch.step
    rate = lr * math.sqrt(second) / first
    roots = _roots(batch, eps, second)
    torch._foreach_addcdiv_(batch.weights, batch.statistic("grad_avg"), roots, -rate)


def radam_step(
    batch: ParameterBatch, lr: float, mom: float, sqr_mom: float, eps: float, beta: float
) -> None:
    first, second = 1 - mom**batch.step, 1 - sqr_mom**batch.step
    limit = 2 / (1 - sqr_mom) - 1
    length = limit - 2 * batch.step * sqr_mom**batch.step / second
    if length <= 5:  # Too few steps to trust the variance.
        momentum_step(batch, lr / first)
        return
    lr *= math.sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
    if not beta:
        adam_step(batch, lr, mom, sqr_mom, eps)
        return
    roots = _roots(batch, eps, second)
    _scale(roots, 1 / math.sqrt(second))
    roots = [torch.nn.functional.softplus(root, beta) for root in roots]
    torch._foreach_addcdiv_(batch.weights, batch.statistic("grad_avg"), roots, -lr / first)


def qhadam_step(
    batch: ParameterBatch,
    lr: float,
    mom: float,
    sqr_mom: float,
    nu_1: float,
    nu_2: float,
    eps: float,
) -> None:
    first, second = 1 - mom**batch.step, 1 - sqr_mom**batch.step
    averages, squares = batch.statistic("grad_avg"), batch.statistic("sqr_avg")
    directions = list(torch._foreach_mul(averages, _scalar(nu_1 / first, averages)))
    torch._foreach_add_(directions, batch.gradients, alpha=1 - nu_1)
    roots = list(torch._foreach_mul(squares, _scalar(nu_2 / second, squares)))
    if nu_2 != 1:
        torch._foreach_addcmul_(roots, batch.gradients, batch.gradients, 1 - nu_2)
    torch._foreach_sqrt_(roots)
    _shift(roots, eps)
    torch._foreach_addcdiv_(batch.weights, directions, roots, -lr)


def larc_layer_lr(
    batch: ParameterBatch, lr: float, trust_coeff: float, wd: float, eps: float, clip: bool = True
) -> None:
    norms = zip(batch.states, _norms(batch.weights), _norms(batch.gradients), strict=True)
    for state, weight, gradient in norms:
        divisor = gradient + weight * wd + eps
        rate = lr * trust_coeff * weight / divisor if divisor else math.inf
        state["local_lr"] = min(lr, rate) if clip else rate


def _add_each(batch: ParameterBatch, directions: Sequence[Tensor], rates: Sequence[float]) -> None:
    if batch.weights[0].is_cpu:
        for weight, direction, rate in zip(batch.weights, directions, rates, strict=True):
            weight.add_(direction, alpha=-rate)
    else:
        torch._foreach_sub_(batch.weights, torch._foreach_mul(list(directions), list(rates)))


def larc_step(batch: ParameterBatch) -> None:
    _add_each(batch, batch.directions(), [float(state["local_lr"]) for state in batch.states])


def lamb_step(batch: ParameterBatch, lr: float, mom: float, sqr_mom: float, eps: float) -> None:
    first, second = 1 - mom**batch.step, 1 - sqr_mom**batch.step
    updates = torch._foreach_div(batch.statistic("grad_avg"), _roots(batch, eps, second))
    debias = math.sqrt(second) / first
    trusts = (
        min(weight / (update * debias), 10) if weight and update else 1
        for weight, update in zip(_norms(batch.weights), _norms(updates), strict=True)
    )
    _add_each(batch, updates, [lr * debias * trust for trust in trusts])


def adam_chain(
    batch: ParameterBatch, lr: float, mom: float, sqr_mom: float, eps: float, wd: float = 0
) -> None:
    """weight_decay, both dampened averages, step_stat and adam_step, in one pass over memory."""
    averages, squares = batch.statistic("grad_avg"), batch.statistic("sqr_avg")
    if not _laid_out_alike(batch.parameters, batch.gradients, averages, squares):
        weight_decay(batch, lr, wd)
        average_grad(batch, mom, dampening=True)
        average_sqr_grad(batch, sqr_mom)
        step_stat(batch)
        adam_step(batch, lr, mom, sqr_mom, eps)
        return
    step_stat(batch)
    step = torch.full((), batch.step, dtype=torch.float32, device=averages[0].device)
    fused_adamw(
        batch.parameters,
        batch.gradients,
        averages,
        squares,
        [],
        [step] * len(averages),
        lr=lr,
        beta1=mom,
        beta2=sqr_mom,
        weight_decay=wd if batch.decays else 0,
        eps=eps,
        amsgrad=False,
        maximize=False,
    )


def _laid_out_alike(parameters: list[Tensor], *others: list[Tensor]) -> bool:
    """The fused kernel pairs elements by their place in memory, and on CPUs checks nothing."""
    if not can_fuse(parameters[0]):
        return False
    if all(all(map(Tensor.is_contiguous, tensors)) for tensors in (parameters, *others)):
        sizes = list(map(Tensor.numel, parameters))
        return all(list(map(Tensor.numel, tensors)) == sizes for tensors in others[1:])
    layouts = [[(t.shape, t.stride()) for t in tensors] for tensors in (parameters, *others)]
    return all(map(can_fuse, parameters)) and layouts.count(layouts[0]) == len(layouts)


Kernel = Callable[..., None]

ALLOCATING = (rms_prop_step, adam_step, radam_step, qhadam_step, lamb_step)
"""The kernels that need temporaries as large as their batch."""

KERNELS: dict[Callable[..., Any], Kernel] = {
    getattr(fastai, kernel.__name__): kernel
    for kernel in (
        weight_decay, l2_reg, average_grad, average_sqr_grad, step_stat, larc_layer_lr,
        sgd_step, momentum_step, rms_prop_step, adam_step, radam_step, qhadam_step, larc_step,
        lamb_step,
    )
}  # fmt: skip
