"""Tests at start-up that the private parts still work as the harness assumes."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from harness.torch_internals.cross_entropy import watch_cross_entropy
from harness.torch_internals.diversion import is_in_backward
from harness.torch_internals.interception import (
    BackwardCall,
    GradAccess,
    intercept_backward,
    watch_grad,
)
from harness.torch_internals.loss_graph import loss_terms
from harness.torch_internals.members import (
    SCALER_QUERY,
    count_accumulation_hooks,
    get_grad,
    references,
    set_grad,
    storage_references,
    unsupported,
    version,
)
from harness.torch_internals.mixing import batch_statistics


@cache
def self_test() -> None:
    """Fail, naming the part, if this torch would let a trial mistrain."""
    checks: dict[str, Callable[[Tensor], bool]] = {
        "torch.autograd._engine_run_backward": _backward_is_intercepted,
        "the callers of Tensor.grad": _accesses_are_recognised,
        "Tensor._version": _changes_are_counted,
        "how autograd accumulates into Tensor.grad": _autograd_adds_in_place,
        "Tensor._use_count and torch._C._storage_Use_Count": _holders_are_counted,
        "what a cross entropy's graph saves": _denominators_are_found,
        "the kernels that a cross entropy calls": _cross_entropies_are_seen,
        "torch._C._current_graph_task_id": _backward_is_known,
        "calling the nodes of a graph": _derivatives_are_found,
        f"GradScaler's use of {SCALER_QUERY}": _scaler_asks,
    }
    for part, check in checks.items():
        try:
            # Without the trial's modes, among which is a default device.
            with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.enable_grad():
                parameter = nn.Parameter(torch.ones(2, dtype=torch.float32))
                parameter.grad = torch.ones_like(parameter)
                holds = check(parameter)
        except Exception as error:
            raise unsupported(f"{part} ({error})") from error
        if not holds:
            raise unsupported(part)


def _backward_is_intercepted(parameter: Tensor) -> bool:
    calls: list[BackwardCall] = []
    with intercept_backward(calls.append):
        torch.autograd.grad(parameter.sum(), parameter)
        parameter.sum().backward()
    for call in calls:
        call.run()
    return len(calls) == 1 and torch.equal(get_grad(parameter), 2 * parameter)  # type: ignore[arg-type]


def _autograd_adds_in_place(parameter: Tensor) -> bool:
    grad, writes = get_grad(parameter), version(get_grad(parameter))
    with parameter.register_post_accumulate_grad_hook(lambda _: None):
        parameter.sum().backward()
        has_hook = count_accumulation_hooks([parameter]) == 1
    return has_hook and get_grad(parameter) is grad and version(grad) != writes


def _accesses_are_recognised(parameter: Tensor) -> bool:
    module = nn.ParameterList([parameter])
    uses: dict[GradAccess, Callable[[], object]] = {
        GradAccess.ZEROES: lambda: module.zero_grad(set_to_none=False),
        GradAccess.CARRIES: lambda: copy.deepcopy(module.float()),
        GradAccess.RESCALES: lambda: nn.utils.clip_grad_norm_(parameter, 1.0),
        GradAccess.UNKNOWN: lambda: parameter.grad,
    }
    seen: set[GradAccess] = set()
    with watch_grad(lambda _: True, lambda _, access: seen.add(access)):
        for expected, use in uses.items():
            seen.clear()
            use()
            if seen != {expected}:
                return False
    return True


def _changes_are_counted(parameter: Tensor) -> bool:
    before = version(get_grad(parameter))
    parameter.sum().backward()
    return version(get_grad(parameter)) > before


def _holders_are_counted(parameter: Tensor) -> bool:
    tensors = [torch.zeros_like(parameter)]
    storage = tensors[0].untyped_storage()
    alone, unshared = references(tensors), storage_references(storage)
    set_grad(parameter, tensors[0])
    as_grad = references(tensors)
    set_grad(parameter, None)
    _holders = tensors[0], tensors[0].data
    return as_grad > alone < references(tensors) and storage_references(storage) > unshared


def _denominators_are_found(parameter: Tensor) -> bool:
    logits, labels = parameter.expand(3, 2), torch.tensor([0, -100, 1])
    loss = nn.functional.cross_entropy(logits, labels, label_smoothing=0.1) / 4
    [term] = loss_terms(loss, reads_device=True)
    return (term.elements, term.divisor, term.total_weight) == (3, 4, 2)


def _cross_entropies_are_seen(parameter: Tensor) -> bool:
    logits, labels = parameter.expand(3, 2), torch.tensor([0, -100, 1])
    seen: list[Tensor] = []
    with watch_cross_entropy(lambda _, denominator: seen.append(denominator)):
        nn.functional.cross_entropy(logits, labels)
        nn.functional.nll_loss(logits.detach(), labels)
    return seen == [2, 2]


def _backward_is_known(parameter: Tensor) -> bool:
    answers = [is_in_backward()]
    parameter.register_hook(lambda _: answers.append(is_in_backward()))
    parameter.sum().backward()
    return answers == [False, True]


def _derivatives_are_found(parameter: Tensor) -> bool:
    [mean] = batch_statistics(3 * parameter.mean().sqrt(), samples=2)
    return mean.checksums == (0.5,)


def _scaler_asks(parameter: Tensor) -> bool:
    asked = []

    class Optimizer:
        """Notes which attributes it is asked for."""

        param_groups: ClassVar = [{"params": [parameter]}]

        def __getattr__(self, name: str) -> Any:
            asked.append(name)
            return False if name == SCALER_QUERY else lambda: None

    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(parameter)
    scaler.step(Optimizer())  # type: ignore[arg-type]
    return SCALER_QUERY in asked
