"""Promise A: any training code gives a plain serial loop's weights, on any number of ranks."""

from functools import cache

import pytest

from tests.caching import once
from tests.exactness import serial
from tests.exactness.patterns import PATTERNS, Closure
from tests.exactness.under_harness import job
from tests.jobs import SETUPS, assert_same_weights, run_jobs

# Buckets of 200 bytes make several per model, which go out while backward still runs.
SMALL_BUCKETS = {"tensor_fusion_threshold": 200 / 2**20}
CASES = [(name, frequency) for name in PATTERNS for frequency in (1, 3)]


@cache
def reference(name, frequency):
    return serial.train(PATTERNS[name], frequency)


@once
def trained(ranks, backend):
    # Each back end meets both sizes of bucket.
    settings = SMALL_BUCKETS if (ranks == 2) == (backend == "horovod") else {}
    jobs = {case: job(PATTERNS[case[0]], case[1], **settings) for case in CASES}
    return run_jobs(jobs, ranks, backend)


def check(results, name, frequency):
    pattern = PATTERNS[name]
    if frequency > 1 and pattern.refusal:
        assert all(pattern.refusal in result for result in results)
    else:
        assert_same_weights(results, reference(name, frequency), pattern.tolerance)
        expected = [pattern.notice] if frequency > 1 and pattern.notice else []
        assert len(results[0].notices) == len(expected), results[0].notices
        assert all(words in results[0].notices[0] for words in expected)


@pytest.mark.parametrize(("name", "frequency"), CASES)
@pytest.mark.parametrize(("ranks", "backend"), SETUPS)
def test_gives_the_serial_weights(ranks, backend, name, frequency):
    check(trained(ranks, backend)[name, frequency], name, frequency)


@pytest.mark.parametrize(
    "name", [n for n, p in PATTERNS.items() if not p.refusal and p is not Closure]
)
def test_accumulation_saves_traffic_unless_the_trial_uses_grad(name):
    results = trained(2, "torch")
    saving = 1 - results[name, 3][0].bytes_reduced / results[name, 1][0].bytes_reduced
    assert (saving > 0.15) == PATTERNS[name].defers
