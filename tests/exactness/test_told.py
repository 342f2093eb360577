"""Promise D: a trial that cannot be exact is told so once, with its line or object and a remedy."""

import re

import pytest
import torch
from torch import nn

from tests.caching import once
from tests.exactness import large_batches, serial
from tests.exactness.hazards import HAZARDS, RateFromALateGradient
from tests.exactness.patterns import Plain
from tests.exactness.under_harness import job
from tests.jobs import assert_same_weights, run_jobs

REMEDIES = [
    name
    for name, hazard in HAZARDS.items()
    if hazard.remedy and hazard.remedy not in large_batches.PATTERNS.values()
]


class NeedsAnEvenBatch(Plain):
    def loss(self, x, y, index):
        assert len(x) % 2 == 0
        return super().loss(x, y, index)


class FullySharded(Plain):
    def make_model(self):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        return fully_shard(nn.Linear(4, 2), mesh=init_device_mesh("cpu", (2,)))


@once
def trained(ranks):
    frequency = 1 if ranks > 1 else 3
    jobs = {name: job(hazard.pattern, frequency) for name, hazard in HAZARDS.items()}
    if ranks > 1:
        jobs |= {(name, "remedy"): job(HAZARDS[name].remedy, 1) for name in REMEDIES}
        jobs["late use"] = job(RateFromALateGradient, 3, batches=9)
        jobs["late use, announced"] = job(RateFromALateGradient, 3, reduce="every_backward")
        jobs["sharded"] = job(FullySharded, 1)
    return run_jobs(jobs, ranks, "torch")


@pytest.mark.parametrize("name", HAZARDS)
@pytest.mark.parametrize("ranks", [2, 1])
def test_it_is_told_once_and_only_where_it_is_not_exact(name, ranks):
    result, hazard = trained(ranks)[name][0], HAZARDS[name]
    said = [result] if isinstance(result, str) else result.notices
    if name == "NewOptimizerNeverWrapped" and ranks > 1:  # It is exact, but could not be resumed.
        (unstored,), said = said, []
        assert "`self.pattern.optimizer` changes during training" in unstored
    if name == "GatheredWithoutGradients":  # In a short batch it gathers a stand-in's rows too.
        said = [text for text in said if "stand-in" not in text]
    if words := hazard.on_ranks if ranks > 1 else hazard.accumulating:
        assert len(said) == 1 and words in said[0], said
        assert re.search(r"\w+\.py:\d+|model_\d|optimizer_\d|in batch \d|shape \[", said[0])
    else:
        assert said == []
        reference = serial.train(hazard.pattern, 1 if ranks > 1 else 3)
        assert_same_weights(trained(ranks)[name], reference)


@pytest.mark.parametrize("name", REMEDIES)
def test_the_remedy_is_exact_and_silent(name):
    results = trained(2)[name, "remedy"]
    assert_same_weights(results, serial.train(HAZARDS[name].remedy, 1))
    assert results[0].notices == []


def test_replicas_that_part_are_caught_within_a_few_steps_and_no_cause_is_invented():
    error = trained(2)["NoiseFromItsOwnSamples"][0]
    assert int(re.match(r"after batch (\d+)", error)[1]) <= 7
    assert "is not known" in error


def test_the_ranks_go_on_as_one_after_a_window_that_was_not_exact():
    first, second = trained(2)["late use"]
    torch.testing.assert_close(first.found, second.found, rtol=0, atol=0)
    [notice] = first.notices
    assert re.search(r"hazards.py:\d+ began to use `.grad`.*every_backward", notice)
    assert_same_weights(trained(2)["late use, announced"], serial.train(RateFromALateGradient, 3))


def test_fully_shard_is_refused_by_name():
    assert "`fully_shard`" in trained(2)["sharded"][0]


def test_an_error_on_a_share_says_so():
    with pytest.raises(Exception, match="share was 3 of the batch's 6 samples"):
        run_jobs({"": job(NeedsAnEvenBatch, 1, batch_size=6)}, 2, "torch")
