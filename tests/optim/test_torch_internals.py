"""A torch that has changed a private part fails at start-up, and by that part's name."""

import pytest
import torch
from torch import Tensor, nn

from harness import torch_internals
from harness.errors import UsageError


def backward_past_the_seam(tensor):
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((tensor,), (torch.ones(()),), False, False, (), True, True)


def zero_grad_elsewhere(module, set_to_none):
    for parameter in module.parameters():
        parameter.grad.zero_()


CHANGES = {
    "_engine_run_backward": (Tensor, "backward", backward_past_the_seam),
    "callers of Tensor.grad": (nn.Module, "zero_grad", zero_grad_elsewhere),
    "Tensor._version": (Tensor, "_version", 0),
    "Tensor._use_count": (Tensor, "_use_count", None),
    "_storage_Use_Count": (torch._C, "_storage_Use_Count", lambda storage: 1),
    "_step_supports_amp_scaling": (torch.amp.GradScaler, "step", lambda *_: None),
}
self_test = torch_internals.self_test.__wrapped__


def test_this_torch_passes_under_any_mode_and_draws_nothing():
    before = torch.get_rng_state()
    with torch.device("meta"), torch.inference_mode():
        self_test()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("part", CHANGES)
def test_a_change_is_named(monkeypatch, part):
    monkeypatch.setattr(*CHANGES[part])
    with pytest.raises(UsageError, match=f"has changed a private part.*{part}"):
        self_test()
