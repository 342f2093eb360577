"""`harness verify` passes rounding, fails real differences, and names their causes."""

import tempfile

import pytest
import yaml
from typer.testing import CliRunner

from harness.cli import app
from harness.config import load
from harness.errors import HarnessError
from harness.verify.report import render
from harness.verify.verification import Unchecked, verify
from tests.exactness.hazards import HAZARDS
from tests.exactness.under_harness import job
from tests.jobs import ROOT

BF16 = "optimizations.precision=bf16"


def settings(trial):
    optimizer = {"recipe": "torch.Adam", "args": {"lr": 0.01}, "schedule": "cosine"}
    return {
        "entrypoint": f"tests.verify.trials:{trial}",
        "hyperparameters": {"global_batch_size": 16},  # so an epoch's last batch is short
        "optimizers": {"main": optimizer},
        "resources": {"device": "cpu"},
        "distributed": {"backend": "torch"},
        "searcher": {"max_length": {"epochs": 4}},
    }


def findings(trial, *overrides, **options):
    options = {"weights_only": True} | options
    return verify(load(settings(trial), overrides, project=ROOT), **options)


def on_ranks(trial, *overrides, **options):
    return next(findings(trial, *overrides, **options))


def words(finding):
    return render(finding, width=1000).plain


@pytest.fixture
def command(tmp_path, monkeypatch):
    def invoke(trial, *flags):
        (tmp_path / "experiment.yaml").write_text(yaml.safe_dump(settings(trial)))
        return CliRunner().invoke(app, ["verify", "experiment.yaml", *flags])

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return invoke


def test_a_sound_trial_keeps_every_promise_and_leaves_nothing(command, tmp_path):
    changes = ["optimizations.aggregation_frequency=2", "distributed.backend=horovod", BF16]
    result = command("Sound", "--ranks", "3", *(f"--set={change}" for change in changes))
    assert result.exit_code == 0, result.output
    assert "3 ranks against 1: same weights" in result.output
    assert "2 accumulated batches against 1 batch 2 times as large: same weights" in result.output
    assert "Validation on 3 ranks against 1: same metrics" in result.output
    assert "A resumed run against an unbroken one: same bits" in result.output
    assert result.output.count("over 3 steps in float64") == 2
    assert "rounding" not in result.output  # So even the free runs agreed, under the schedule.
    assert [path.name for path in tmp_path.iterdir()] == ["experiment.yaml"]


def test_micro_batches_are_the_remedy_for_dropout_and_batch_norm(command):
    flags = ["--set=entrypoint=tests.micro_batches.trials:Classifier", "--steps=1"]
    result = command("Sound", *flags, "--set=optimizations.micro_batch_size=3")
    assert result.exit_code == 0, result.output
    assert "2 ranks against 1: same bits" in result.output
    assert "in the trial's own precision, with 1 CPU thread a rank" in result.output
    assert "Validation on 2 ranks against 1: same metrics" in result.output
    assert "A resumed run against an unbroken one: same bits" in result.output
    without = on_ranks("Sound", flags[0].removeprefix("--set="), steps=1)
    assert ["micro_batch_size" in cause.remedy for cause in without.suspects] == [True, True]


def test_a_trial_that_fits_only_in_pieces_is_not_blamed_for_that():
    def found(trial):
        changes = (
            f"entrypoint=tests.micro_batches.trials:{trial}",
            "optimizations.micro_batch_size=auto",
            "hyperparameters.global_batch_size=20",  # so that the ranks cut other pieces than one
        )
        return findings("Sound", *changes, steps=1)

    ranks, accumulation = found("FitsInPieces")
    assert "2 ranks against 1: same weights" in words(ranks)
    assert "A whole batch does not fit into memory." in words(accumulation)
    assert "Dropout or other noise" in words(next(found("FitsInPiecesWithDropout")))


def test_pieces_that_depend_on_the_rank_differ_in_their_bits():
    finding = on_ranks("RateScaledByRanks", "optimizations.micro_batch_size=4", steps=1)
    assert not finding.agrees
    assert "Look for code that depends on the rank" in words(finding)


def test_a_difference_between_ranks_exits_with_1(command):
    result = command("Contrastive", "--steps", "1", "--weights-only")
    assert result.exit_code == 1
    assert result.output.count("pairs each sample with every other") == 2


def test_a_difference_under_accumulation_is_only_reported(command):
    result = command("ClippedByHand", "--steps", "1", "--weights-only")
    assert result.exit_code == 0
    assert "as large: different weights" in result.output
    assert "non-linear work" in result.output


@pytest.mark.parametrize("flags", [("--ranks", "1"), ("--steps", "0")])
def test_a_comparison_of_nothing_is_refused(command, flags):
    assert command("Sound", *flags).exit_code == 2


def test_a_trial_that_never_steps_does_not_pass():
    with pytest.raises(HarnessError, match="nothing to compare"):
        on_ranks("NeverSteps")


def test_rounding_passes_even_where_adam_makes_it_a_whole_step():
    finding = on_ranks("SignOfRounding")
    assert finding.comparison.largest.largest == pytest.approx(0.06)  # three steps each way
    assert finding.comparison.agrees
    assert "That is rounding" in words(finding)


def test_bf16_rounding_passes_in_a_trial_that_cannot_run_in_float64():
    finding = on_ranks("NeedsFloat32", BF16)
    assert finding.comparison.largest.largest > 0
    assert finding.comparison.agrees
    assert "does not run in float64: TypeError: this kernel takes float32" in words(finding)


def test_a_sum_is_caught_through_adam_and_bf16():
    finding = on_ranks("Summed", BF16, float64=False, steps=1)
    assert finding.comparison.largest.largest < 1e-6  # The weights alone would have passed.
    assert "is a sum" in finding.cause.what


def test_a_step_that_goes_round_the_wrapper_is_seen_and_a_refusal_is_passed_on():
    ranks, accumulation = findings("SummedUnderTwoCallSam", steps=1)
    assert "is a sum" in ranks.cause.what
    assert isinstance(accumulation, Unchecked)
    assert "wrappers: [sam]" in accumulation.reason


def test_batch_norm_is_named_and_its_remedy_tried():
    finding = on_ranks("Normalised", steps=1)
    assert not finding.comparison.agrees
    assert "net.1 (BatchNorm1d) ran in training mode" in words(finding)
    assert "With sync_batch_norm, the runs agree" in words(finding)


def test_dropout_does_not_hide_another_fault():
    finding = on_ranks("NoisyAndSummed", steps=1)
    [noise] = finding.suspects
    assert "trials.py:" in noise.evidence
    assert "net.2 (Dropout)" in noise.evidence
    assert "is a sum" in finding.cause.what


def test_a_mean_over_tokens_needs_its_weight():
    assert "weight=count" in on_ranks("Tokens", steps=1).cause.remedy
    assert on_ranks("Tokens", "hyperparameters.weighs=true").comparison.agrees


def test_a_difference_in_the_update_alone_is_caught():
    finding = on_ranks("RateScaledByRanks", steps=1)
    assert finding.comparison.divergence.kind == "weights"
    assert "is 0.0002, and 0.0001 in the reference" in finding.cause.evidence


def test_a_batch_that_grows_with_the_ranks_is_named():
    finding = on_ranks("FixedBatchPerRank", steps=1)
    assert "get_per_slot_batch_size" in finding.cause.remedy


@pytest.mark.parametrize(
    ("trial", "evidence"),
    [
        ("Centred", "applies a statistic of the batch to each sample (`sub`)"),
        ("RootOfTheMean", "is not linear in a statistic of the batch (`sqrt`)"),
        ("MixedUp", "pairs each sample with another (`flip`)"),
        ("RateSetBeforeTheStep", "is 0.2, and 0.1 in the reference"),
        ("DependsOnTheRank", "none of the known causes was seen"),
    ],
)
def test_a_cause_is_named_on_evidence_or_not_at_all(trial, evidence):
    assert evidence in on_ranks(trial, steps=1).cause.evidence


def test_an_assigned_gradient_is_not_taken_for_an_edited_one():
    _, accumulation = findings("AssignsAMeanOverLabels", steps=1)
    assert accumulation.cause.what == "The cause is not known."


def test_a_metric_that_depends_on_the_ranks_exits_with_1(command):
    result = command("RootAsAMetric", "--steps", "1")
    assert result.exit_code == 1
    assert "2 ranks against 1: same weights" in result.output
    assert "At equal weights, rmse differs" in result.output


def test_state_that_a_checkpoint_lacks_exits_with_1(command):
    result = command("CountsInAGlobal", "--steps", "1")
    assert result.exit_code == 1
    assert "A resumed run against an unbroken one: different bits" in result.output


# Verifying runs eagerly, where that loss is exact.
ELSEWHERE = {"CompiledCrossEntropy"}


@pytest.mark.parametrize("name", [n for n, each in HAZARDS.items() if each.on_ranks])
def test_every_hazard_gets_its_true_cause(name):
    trial, config = job(HAZARDS[name].pattern, 1, config={"distributed": {"backend": "torch"}})
    experiment = load(config | {"resources": {"device": "cpu"}}, project=ROOT)
    try:
        finding = next(verify(experiment, trial=trial, steps=8, weights_only=True))
    except HarnessError as error:
        assert HAZARDS[name].on_ranks in str(error)
    else:
        assert finding.agrees == (name in ELSEWHERE)
        assert name in ELSEWHERE or HAZARDS[name].on_ranks in words(finding)
