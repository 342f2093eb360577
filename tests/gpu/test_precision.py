"""Autocast, loss scaling and narrow weights, with the GPU's own kernels."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.exactness import serial
from tests.exactness.patterns import Plain
from tests.exactness.test_settings import (  # noqa: F401
    Scaled,
    on_large_batches,
    test_an_overflow_on_one_rank_drops_the_window_on_all,
    test_compression_sends_fewer_bytes_and_stays_close,
    test_reduced_precision_is_used_and_stays_close,
    test_the_scale_changes_at_real_steps_only,
)
from tests.exactness.under_harness import job
from tests.gpu import DEVICE, on_gpu
from tests.jobs import assert_same_weights

pytestmark = on_gpu

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
EVEN = {"samples": 32, "batch_size": 8, "batches": 12}


class Wide(Plain):
    """Wide enough for tensor cores. Finds how far each weight has moved."""

    dtype = torch.float32

    def make_model(self):
        layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)
        model = nn.Sequential(*layers).to(self.dtype)
        self.start = [p.detach().cpu().clone() for p in model.parameters()]
        return model

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 1.6)

    def loss(self, x, y, index):
        output = self.model(x.to(self.dtype))
        return F.mse_loss(output.float(), y.float()) / 16  # or the first scale overflows

    def weights(self):
        pairs = zip(super().weights(), self.start, strict=True)
        return torch.cat([(end.double() - start.double()).flatten() for end, start in pairs])


class InBfloat16(Wide):
    dtype = torch.bfloat16


def plain_loop(make, ranks, window, autocast=None):
    """torch's own recipe on the device: each rank's share in turn, summed in float32."""
    torch.manual_seed(serial.SEED)
    pattern = make(serial.Kit(1))
    parameters = list(pattern.model.to(DEVICE).parameters())
    scale = 65536 if autocast is torch.float16 else 1
    size = EVEN["batch_size"] // ranks
    data = [part.to(DEVICE).split(size) for part in serial.make_data(EVEN["samples"])]
    shares = list(zip(*data, strict=True))
    for first in range(0, EVEN["batches"] * ranks, window * ranks):
        sums = [torch.zeros_like(p, dtype=torch.float32) for p in parameters]
        for index in range(first, first + window * ranks):
            with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
                loss = pattern.loss(*shares[index % len(shares)], index)
            for total, grad in zip(
                sums, torch.autograd.grad(loss * scale, parameters), strict=True
            ):
                total += grad
        for p, total in zip(parameters, sums, strict=True):
            p.grad = (total / (scale * window * ranks)).to(p.dtype)
        pattern.step()
    return pattern.weights()


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("precision", HALVES)
def test_autocast_moves_the_weights_as_in_a_plain_loop(group, k, precision):
    first, *others = group.train(*job(Wide, k, precision=precision, **EVEN))
    assert all(torch.equal(other.found, first.found) for other in others)
    reference = partial(plain_loop, Wide, group.size, k)
    half = HALVES[precision]
    assert distance(first.found, reference(half)) < torch.finfo(half).eps
    assert distance(first.found, reference()) > torch.finfo(half).eps / 100  # so it was used


def test_bfloat16_weights_move_as_in_a_plain_loop(group, k):
    first, *others = group.train(*job(InBfloat16, k, **EVEN))
    assert all(torch.equal(other.found, first.found) for other in others)
    # Steps are only a few units in a weight's last place, so one rounding can show.
    assert distance(first.found, plain_loop(InBfloat16, group.size, k)) < 0.1


def test_the_devices_own_scaler_drops_a_window_that_overflows(group, k):
    class ScaledOnDevice(Scaled):
        def wrap(self, scaler):
            return super().wrap(torch.amp.GradScaler(DEVICE, growth_interval=2))

    assert_same_weights(group.train(*job(ScaledOnDevice, k)), on_large_batches(Plain, k, skip=7))
