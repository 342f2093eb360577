"""On GPUs too, `harness verify` passes rounding, fails real differences, and names their causes."""

import pytest

from tests.gpu import DEVICE, on_gpu
from tests.verify.test_verify import BF16, command, on_ranks, words  # noqa: F401

pytestmark = on_gpu

ON_DEVICE = f"resources.device={DEVICE}"


@pytest.mark.parametrize("backend", ["horovod", "torch"])
def test_a_sound_trial_keeps_every_promise(command, backend):  # noqa: F811
    changes = [ON_DEVICE, f"distributed.backend={backend}", "optimizations.aggregation_frequency=2"]
    result = command("Sound", *(f"--set={change}" for change in changes))
    assert result.exit_code == 0, result.output
    assert "2 ranks against 1: same weights" in result.output
    assert "2 accumulated batches against 1 batch 2 times as large: same weights" in result.output
    assert "Validation on 2 ranks against 1: same metrics" in result.output
    assert "A resumed run against an unbroken one: same bits" in result.output
    assert result.output.count("over 3 steps in float64") == 2


def test_the_rounding_of_bf16_passes():
    finding = on_ranks("Sound", ON_DEVICE, BF16, float64=False)
    assert finding.comparison.largest.largest > 0
    assert finding.comparison.agrees, words(finding)


def test_batch_norm_is_named_and_its_remedy_tried():
    finding = on_ranks("Normalised", ON_DEVICE, steps=1)
    assert "net.1 (BatchNorm1d) ran in training mode" in words(finding)
    assert "With sync_batch_norm, the runs agree" in words(finding)


def test_dropout_does_not_hide_another_fault():
    finding = on_ranks("NoisyAndSummed", ON_DEVICE, steps=1)
    [noise] = finding.suspects
    assert "net.2 (Dropout)" in noise.evidence
    assert "is a sum" in finding.cause.what
