"""On a device too, any training code and any setting give the serial loop's weights."""

from functools import partial

import pytest
import torch

from tests.caching import once
from tests.exactness import serial, test_patterns, test_settings
from tests.exactness.patterns import PATTERNS, Plain
from tests.exactness.test_settings import on_large_batches
from tests.exactness.under_harness import job
from tests.jobs import assert_same_weights, run_jobs

pytestmark = pytest.mark.long

# With accumulation, a run also has batches that are reduced at once: those of its first window.
SOME = ["Plain", "UsedOnOneRank", "Sparse", "Bfloat16", "Contrastive"]
CASES = {
    (2, "torch"): [(name, 3) for name in PATTERNS] + [(name, 1) for name in SOME],
    (1, "torch"): [(name, 3) for name in [*SOME, "PCGrad", "Lazy"]],
    (2, "horovod"): [(name, 3) for name in SOME],
}
SETTINGS = {
    "clip": partial(on_large_batches, PATTERNS["ClippedByHand"]),
    "sam": partial(on_large_batches, PATTERNS["SamAsTwoCalls"]),
    "sharded": partial(on_large_batches, PATTERNS["UsedOnOneRank"]),
    "sharded fastai": partial(on_large_batches, test_settings.RoutedFastaiAdam),
    "pcgrad": lambda k: test_settings.combined_serially("pcgrad", k)[0],
    "skip": partial(on_large_batches, Plain, skip=7),
    "scaler": partial(on_large_batches, Plain, skip=7),
    "fp16 overflow": partial(on_large_batches, Plain, skip=7),
}
HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@once
def trained(ranks, backend):
    jobs = {
        (name, k): job(PATTERNS[name], k, **test_patterns.SMALL_BUCKETS)
        for name, k in CASES[ranks, backend]
    }
    return run_jobs(jobs, ranks, backend, device="stand-in")


@once
def trained_with_settings():
    jobs = {(name, 3): test_settings.make_jobs(3)[name] for name in [*SETTINGS, "compressed"]}
    jobs |= {(name, k): test_settings.make_jobs(k)[name] for name in HALVES for k in (1, 3)}
    return run_jobs(jobs, 2, "torch", device="stand-in")


@pytest.mark.parametrize(
    ("ranks", "backend", "name", "k"),
    [(*setup, name, k) for setup in CASES for name, k in CASES[setup] if name != "Lazy"],
)
def test_a_pattern_gives_the_serial_weights(ranks, backend, name, k):
    test_patterns.check(trained(ranks, backend)[name, k], name, k)


def test_a_lazy_module_draws_the_same_weights_from_the_device_on_any_number_of_ranks():
    [alone] = trained(1, "torch")["Lazy", 3]
    assert_same_weights(trained(2, "torch")["Lazy", 3], alone.found)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_gives_the_weights_of_one_large_batch(name):
    assert_same_weights(trained_with_settings()[name, 3], SETTINGS[name](3))


def test_compression_stays_close():
    assert_same_weights(trained_with_settings()["compressed", 3], serial.train(Plain, 3), 2e-3)


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("name", HALVES)
def test_reduced_precision_is_used_and_stays_close(name, k):
    results = trained_with_settings()[name, k]
    epsilon = torch.tensor(torch.finfo(HALVES[name]).eps)
    *weights, _ = serial.train(test_settings.Float32, k)
    assert_same_weights(results, [*weights, epsilon], 0.02)
    assert results[0].found[-1] == epsilon
