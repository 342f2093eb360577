"""Kernels from torch's default compiler give the serial weights."""

import pytest
import torch
from torch._dynamo.utils import counters

from tests.exactness import serial
from tests.exactness.patterns import Plain
from tests.exactness.under_harness import job
from tests.gpu import on_gpu
from tests.gpu.test_precision import EVEN, Wide, distance, plain_loop
from tests.jobs import assert_same_weights

pytestmark = on_gpu

HANG_SECONDS = 240  # The first compilation starts Triton too.


class CompiledByHand(Plain):
    """The loss, backward and the zeroing of `.grad` are all inside the compiled function."""

    def __init__(self, kit):
        super().__init__(kit)
        self.compiled = torch.compile(self.forward_and_backward)

    def forward_and_backward(self, x, y):
        for p in self.model.parameters():
            p.grad = None
        self.loss(x, y, 0).backward()

    def train(self, x, y, index):
        self.compiled(x, y)
        self.optimizer.step()


@pytest.fixture
def compiling(group):
    """Trains, and fails unless every rank gave a graph to Inductor."""

    def forget(collectives):
        torch.compiler.reset()
        counters.clear()

    def train(*arguments):
        group.run(forget)
        results = group.train(*arguments)
        assert not any(isinstance(result, str) for result in results), results
        assert all(group.run(graphs_compiled))
        return results

    return train


def graphs_compiled(collectives):
    return counters["aot_autograd"]["total"]


def test_a_model_compiled_in_pieces_gives_the_serial_weights(compiling, k):
    trial = job(Plain, k, compile=True, tensor_fusion_threshold=400 / 2**20, **EVEN)
    assert_same_weights(compiling(*trial), serial.train(Plain, k, **EVEN))


def test_a_batch_compiled_by_hand_gives_the_serial_weights(compiling):
    assert_same_weights(compiling(*job(CompiledByHand, 3, **EVEN)), serial.train(Plain, 3, **EVEN))


def test_a_model_compiled_under_autocast_stays_within_its_rounding(compiling, group):
    first, *others = compiling(*job(Wide, 3, compile=True, precision="bf16", **EVEN))
    assert all(torch.equal(other.found, first.found) for other in others)
    # Fused kernels round less often than the plain loop does.
    expected = plain_loop(Wide, group.size, 3, torch.bfloat16)
    assert distance(first.found, expected) < 4 * torch.finfo(torch.bfloat16).eps
