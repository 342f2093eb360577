"""A run on a device resumes with the same bits, and moves between the device and the CPU."""

import pytest

from tests.jobs import assert_same_weights, run_jobs
from tests.training.test_exact_resume import CASES, RELAYED, assert_same_run
from tests.training.trials import in_stages, train_here, until

NAMES = ["anywhere", "no accumulation", "workers", "fastai", "lookahead", "sam", "scaler", "fp16"]
NAMES += ["pcgrad", "sharded optimizer"]
STOP = 5  # inside a window and a report


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("runs"), {}
    for name in NAMES:
        trial, config, _ = CASES[name]
        jobs |= {(name, "whole"): (trial, config)} | in_stages(
            name, trial, config, root / name, [STOP]
        )
    for name, (trial, config, _) in RELAYED.items():
        assert train_here(*until(1, trial, config, root / "relay" / name, 0)) == "began at 0"
        jobs[name, "relay"] = until(STOP, trial, config, root / "relay" / name, 0)
    return run_jobs(jobs, 2, "torch", device="stand-in"), root / "relay"


@pytest.mark.parametrize("name", NAMES)
def test_resuming_is_exact(trained, name):
    results, _ = trained
    assert results[name, STOP] == ["began at 0"] * 2
    assert len(results[name, "resumed"][0].usage.peaks) == 13 - STOP
    assert_same_run(results, name)


@pytest.mark.parametrize("name", RELAYED)
def test_a_run_moves_from_the_cpu_to_the_device_and_back(trained, name):
    results, root = trained
    assert results[name, "relay"] == ["began at 1"] * 2
    trial, config, _ = RELAYED[name]
    assert_same_weights([train_here(trial, config, root / name)], train_here(trial, config).found)
