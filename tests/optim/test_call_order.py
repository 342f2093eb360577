"""Autograd adds into a window's sums only where the code leaves no way for that to be wrong."""

import sys
from contextlib import nullcontext
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from harness.torch_internals import get_grad
from tests.caching import once
from tests.exactness import serial
from tests.exactness.patterns import Plain, mlp, sgd
from tests.exactness.under_harness import job
from tests.jobs import assert_same_weights, run_jobs
from tests.training.trials import train_here, until

FREQUENCY = 3
SMALL_BUCKETS = {"tensor_fusion_threshold": 200 / 2**20}
CASES = {}


class Probed(Plain):
    """Finds out whether `.grad` already holds something when a batch's gradient arrives."""

    in_place = True

    def __init_subclass__(cls):
        CASES[cls.__name__] = cls

    def __init__(self, kit):
        super().__init__(kit)
        self.found_sums, weight = [], self.model[0].weight
        weight.register_hook(lambda _: self.found_sums.append(get_grad(weight) is not None))

    def weights(self):
        return super().weights(), torch.tensor(self.found_sums[-1])


class InOneFunction(Probed):
    def train(self, x, y, index):
        self.loss(x, y, index).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class ThroughAHelper(Probed):
    pass


class ThroughTheContext(Probed):
    def train(self, x, y, index):
        self.kit.backward(self.loss(x, y, index), weight=(1 + index % 4) * len(x))
        self.kit.clip_and_step(self.optimizer, lambda parameters: None)


class SharedLayerCheckpointed(Probed):
    """The layer's gradient arrives twice, the second time after its bucket has left."""

    def loss(self, x, y, index):
        hidden = self.model[:2](x)
        for _ in range(1 + (index > 5)):
            hidden = checkpoint(self.model[2:4], hidden, use_reentrant=True)
        return F.mse_loss(self.model[4](hidden), y)


class SharedLayerCheckpointedAndZeroedFirst(SharedLayerCheckpointed):
    in_place = False

    def train(self, x, y, index):
        self.optimizer.zero_grad()
        self.loss(x, y, index).backward()
        self.optimizer.step()


class WithABranch(Probed):
    in_place = False

    def train(self, x, y, index):
        self.loss(x, y, index).backward()
        if index >= 0:
            self.step()


class WithACallBetween(Probed):
    in_place = False

    def train(self, x, y, index):
        self.loss(x, y, index).backward()
        len(x)
        self.step()


class InsideWith(WithABranch):
    def train(self, x, y, index):
        with nullcontext():
            self.loss(x, y, index).backward()
        self.step()


class ReadyForAFailure(WithABranch):
    def train(self, x, y, index):
        try:
            Plain.train(self, x, y, index)
        except torch.OutOfMemoryError:
            self.optimizer.zero_grad()


class WithAHookAddedLate(Probed):
    in_place = False

    def loss(self, x, y, index):
        if index == 7:
            self.model[0].bias.register_post_accumulate_grad_hook(self.double)
        return super().loss(x, y, index)

    def double(self, parameter):
        parameter.grad.mul_(2)


class Tripling(torch.autograd.Function):
    @staticmethod
    def forward(context, x, parameter):
        context.parameter = parameter
        return x.clone()

    @staticmethod
    def backward(context, grad):
        context.parameter[0].grad.mul_(3)
        return grad, None


class EditedDuringBackward(Probed):
    in_place = False

    def loss(self, x, y, index):
        hidden = Tripling.apply(self.model[0](x), [self.model[4].bias])
        return F.mse_loss(self.model[1:](hidden), y)


class GradientsThatShareMemory(Probed):
    """Autograd gives `a` and `b` views of one tensor, and `c` one that is lazily conjugated."""

    def make_model(self):
        model = mlp()
        model.a, model.b = (nn.Parameter(torch.randn(4).double()) for _ in "ab")
        model.c = nn.Parameter(torch.randn(4, dtype=torch.cdouble))
        return model

    def loss(self, x, y, index):
        shift = self.model.a.view(1, 4) + self.model.b.view(1, 4)
        return super().loss((x * self.model.c.conj()).abs() + shift, y, index)


class ZerosKeptButSometimesCleared(Probed):
    """Momentum moves the middle layer in the windows that skip it, since its `.grad` is zeros."""

    def loss(self, x, y, index):
        hidden = self.model[: 4 if index % 6 < 3 else 2](x)
        return F.mse_loss(self.model[4](hidden), y)

    def train(self, x, y, index):
        if index % 6 == 2:
            self.model.zero_grad()
        self.loss(x, y, index).backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)


class EditedDuringBackwardLate(Plain):
    def loss(self, x, y, index):
        return (EditedDuringBackward if index > 6 else Plain).loss(self, x, y, index)


class JoinsWithItsGradient(Plain):
    """No `zero_grad()` has reached the first layer since it was thawed."""

    def make_optimizer(self):
        self.model[0].requires_grad_(False)
        return sgd(self.model[2:].parameters())

    def loss(self, x, y, index):
        if index == 5:
            self.model[0].requires_grad_(True)
        if index == 8:
            self.optimizer.add_param_group({"params": self.model[0].parameters()})
        return super().loss(x, y, index)


class Fickle(Plain):
    """Nothing in its code shows that what it calls after backward will change."""

    def train(self, x, y, index):
        finish = self.optimizer.zero_grad if index == 7 else self.optimizer.step
        self.loss(x, y, index).backward()
        finish()
        self.optimizer.zero_grad()


class ClipsLateInAnotherHelper(Plain):
    def train(self, x, y, index):
        finish = self.clip_and_step if index > 6 else self.step
        self.loss(x, y, index).backward()
        finish()

    def clip_and_step(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.01)
        self.step()


class KeepsZerosLate(Plain):
    def train(self, x, y, index):
        to_none = index < 7
        self.loss(x, y, index).backward()
        self.optimizer.step()
        self.optimizer.zero_grad(to_none)


class WiderGradients(Plain):
    tolerance = 0.02

    def make_model(self):
        model = mlp().bfloat16()
        for parameter in model.parameters():
            parameter.grad_dtype = torch.float32
        return model

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 0.05, foreach=False)

    def loss(self, x, y, index):
        return F.mse_loss(self.model(x.bfloat16()).float(), y.float())


class ClearedByCompiledCode(Plain):
    def train(self, x, y, index):
        torch.compile(self.whole_step, backend="eager")(x, y)

    def whole_step(self, x, y):
        F.mse_loss(self.model(x), y).backward()
        self.optimizer.step()
        for parameter in self.model.parameters():
            parameter.grad = None


class CompiledAutograd(Plain):
    def make_model(self):
        return nn.Linear(4, 2).double()

    def train(self, x, y, index):
        loss = self.loss(x, y, index)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        self.step()


REFUSED = [Fickle, ClipsLateInAnotherHelper, KeepsZerosLate]
OTHERS = [ClearedByCompiledCode, CompiledAutograd]
OTHERS += [WiderGradients] if hasattr(torch.Tensor, "grad_dtype") else []


@once
def trained(ranks):
    make = partial(job, frequency=FREQUENCY, **SMALL_BUCKETS)
    kinds = *CASES.values(), *REFUSED, EditedDuringBackwardLate, *OTHERS * (ranks > 1)
    jobs = {kind.__name__: make(kind) for kind in kinds}
    jobs |= {("remedy", kind.__name__): make(kind, reduce="every_backward") for kind in REFUSED}
    jobs["joins"] = make(JoinsWithItsGradient, samples=26)  # Shares differ, but none is empty.
    return run_jobs(jobs, ranks, "torch")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("ranks", [1, 2])
def test_is_exact_and_in_place_only_where_that_is_safe(ranks, name):
    weights, _ = serial.train(CASES[name], FREQUENCY)
    assert_same_weights(trained(ranks)[name], (weights, torch.tensor(CASES[name].in_place)))
    assert trained(ranks)[name][0].notices == []


@pytest.mark.parametrize("kind", REFUSED)
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_change_that_the_code_does_not_show_is_refused_with_a_remedy(ranks, kind):
    for refusal in trained(ranks)[kind.__name__]:
        assert "test_call_order.py" in refusal and "reduce: every_backward" in refusal
    assert_same_weights(trained(ranks)["remedy", kind.__name__], serial.train(kind, FREQUENCY))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_late_use_of_the_sums_during_backward_is_told(ranks):
    (notice,) = trained(ranks)["EditedDuringBackwardLate"][0].notices
    assert notice.startswith("test_call_order.py:") and "during backward in batch 7" in notice


def test_a_gradient_that_was_carried_outside_the_optimizer_is_told():
    (notice,) = trained(2)["joins"][0].notices
    assert "carry it from batch to batch" in notice


def test_a_helper_that_was_edited_before_a_resume_is_read_again(tmp_path, monkeypatch):
    def trial_with(first_line):
        name = f"helper_{len(first_line)}"  # Python would not see an edit within the second.
        (path := tmp_path / f"{name}.py").write_text(
            f"def step(self):\n    {first_line}\n"
            "    self.optimizer.step()\n    self.optimizer.zero_grad()\n"
        )
        module = module_from_spec(spec := spec_from_file_location("helper", path))
        monkeypatch.setitem(sys.modules, "helper", module)
        spec.loader.exec_module(module)
        return job(type("Edited", (Plain,), {"step": module.step}), FREQUENCY)

    train_here(*until(4, *trial_with("pass"), tmp_path / "run", overshoot=0))
    resumed = train_here(*trial_with("assert self.model[0].bias.grad.any()"), tmp_path / "run")
    assert_same_weights([resumed], serial.train(Plain, FREQUENCY))


@pytest.mark.parametrize("kind", OTHERS)
def test_other_uses_of_grad_are_exact_on_two_ranks(kind):
    assert_same_weights(trained(2)[kind.__name__], serial.train(kind, FREQUENCY), kind.tolerance)
