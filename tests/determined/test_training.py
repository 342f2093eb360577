"""Projects on real ranks, against what Determined 0.38.1 made of the same files."""

import pytest

from harness.runs import RunFolder
from tests.determined.cases import CASES, CHECKPOINT, largest_gap, overrides
from tests.determined.support import DETERMINED, run_all

CLIPPED, OWN_SHARDING = overrides(CASES["clipped"]), overrides(CASES["own sharding"])
HOOKED = ["entrypoint=surface:Hooked", "searcher.metric=error"]
AMP = ["entrypoint=surface:Amp", "optimizations.aggregation_frequency=2"]
VALIDATING_FIRST = ["perform_initial_validation=true", "searcher.max_length.batches=3"]

RUNS = {name: overrides(case) for name, case in CASES.items()} | {
    "script": ["script.yaml"],
    "short script": ["script.yaml", "searcher.max_length.batches=6"],
    "short script'": ["script.yaml"],
    "resumed": [*CLIPPED, f"latest_checkpoint={CHECKPOINT}"],
    "warm": [*CLIPPED, *VALIDATING_FIRST, f"searcher.source_checkpoint_uuid={CHECKPOINT}"],
    "weights": [*CLIPPED, *VALIDATING_FIRST, f"initial_weights={CHECKPOINT}"],
    "partway": [*CLIPPED, "searcher.max_length.batches=9"],
    "from ours": [*CLIPPED, "latest_checkpoint={scratch}/partway"],
    "warm from ours": [
        *CLIPPED,
        *VALIDATING_FIRST,
        "searcher.source_checkpoint_uuid={scratch}/partway",
    ],
    "skipping": [*OWN_SHARDING, "searcher.max_length.batches=7"],
    "skipping'": OWN_SHARDING,
    "hooked": [*HOOKED, "searcher.max_length.batches=7"],
    "hooked'": HOOKED,
    "asks": [
        *("entrypoint=surface:Asks", "searcher.max_length.batches=1"),
        "environment.environment_variables={cpu: [FIRST=a, SECOND=$FIRST/b], cuda: [SECOND=c]}",
        "resources.device=cpu",
    ],
    "amp": [*AMP, "hyperparameters.amp=true"],
    "no amp": [*AMP, "hyperparameters.amp=false"],
}
ON_ONE_RANK = {
    "native": ["entrypoint=moved_over:MovedOver", f"initial_weights={CHECKPOINT}"],
    "script, unread keys": ["script.yaml", "optimizations.aggregation_frequency=4"],
    "idle script": ["script.yaml", "entrypoint=python3 -u -m model_def"],
    "misfit": [f"latest_checkpoint={CHECKPOINT}"],
    "apex": ["entrypoint=surface:Apex"],
    "master": ["entrypoint=surface:NeedsMaster"],
    "two evaluations": ["entrypoint=surface:TwoEvaluations"],
}


@pytest.fixture(scope="module", params=[(1, "torch"), (2, "horovod")], ids=["1 rank", "2 ranks"])
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def runs(setup, tmp_path_factory):
    return run_all(RUNS, tmp_path_factory.mktemp("runs"), *setup)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run_all(ON_ONE_RANK, tmp_path_factory.mktemp("alone"))


def assert_same(ours, theirs):
    assert largest_gap(ours, theirs) < 1e-9, (ours, theirs)


@pytest.mark.parametrize("name", CASES)
def test_weights_metrics_and_hooks_are_determineds(runs, name):
    assert runs[name].error is None
    assert runs[name].record["events"] == DETERMINED[name]["events"]
    assert_same(runs[name].record, DETERMINED[name])


def test_the_comparison_tells_cases_apart():
    assert largest_gap(DETERMINED["gan"], DETERMINED["gan, accumulated"]) > 1e-3
    assert largest_gap({"loss": float("nan")}, {"loss": 1.0}) > 1


def test_a_script_trains_as_the_class_does(runs):
    assert_same(runs["script"].record, DETERMINED["classifier"])
    assert RunFolder(runs["script"].folder).config().searcher.max_length.batches == 12


def test_a_flag_overrules_a_scripts_length_and_the_script_resumes(runs):
    assert len(runs["short script"].record["validation"]) == 2
    assert runs["short script'"].record["events"][0] == "startup 6"
    assert_same(runs["short script'"].record["weights"], DETERMINED["classifier"]["weights"])


def test_a_script_says_that_it_does_not_read_the_files_accumulation(alone):
    run = alone["script, unread keys"]
    assert_same(run.record, DETERMINED["classifier"])
    assert any("aggregation_frequency is not read" in notice for notice in run.notices)


@pytest.mark.parametrize("name", ["resumed", "from ours"])
def test_a_checkpoint_resumes_to_determineds_uninterrupted_result(runs, name):
    record = runs[name].record
    assert record["events"][0] == "startup 9"
    assert_same(record["weights"], DETERMINED["clipped"]["weights"])
    assert_same(record["validation"], DETERMINED["clipped"]["validation"][1:])
    assert runs[name].rows[0]["batches"] == 10


def test_a_warm_start_takes_all_state_and_initial_weights_only_the_models(runs):
    warm, weights = runs["warm"].record, runs["weights"].record
    for record in (warm, weights):
        assert record["events"][0] == "startup 0"
        assert_same(record["validation"][0], runs["partway"].record["validation"][-1])
    assert_same(warm, runs["warm from ours"].record)
    assert largest_gap(warm["weights"], weights["weights"]) > 1e-3


def test_a_native_trial_starts_from_determineds_checkpoint(runs, alone):
    expected = runs["partway"].record["validation"][-1]["validation_loss"]
    assert_same(alone["native"].rows[-1]["metrics"]["validation_loss"], expected)


def test_a_trial_that_skips_its_own_data_resumes_where_it_stopped(runs):
    assert_same(runs["skipping'"].record["weights"], DETERMINED["own sharding"]["weights"])


def test_callbacks_add_metrics_files_and_state(runs):
    run = runs["hooked'"]
    last, found = run.rows[-1]["metrics"], run.record["found"]
    assert last["error"] == 1 - last["accuracy"]
    assert len(found["outputs"]) == 2
    assert found["epochs"] == 2
    assert found["norms"][0] == found["norms"][1] > 0
    assert (run.folder / "checkpoints/batch-000000012/note.txt").read_text() == "mine"
    assert run.notices == []


def test_the_context_answers_as_determineds(runs, setup):
    run, ranks = runs["asks"], setup[0]
    hparams = {"global_batch_size": 8, "learning_rate": 0.05}
    assert run.record["found"] == {
        "local": [list(range(ranks)), 5],
        "hvd": [ranks, (ranks - 1) / 2],
        "info": [hparams, list(range(ranks)), None, "TRIAL"],
        "records_per_epoch": 40,
        "variable": "a/b",
        "batch": ["ndarray", 8 // ranks, 5],
        "data": "[(2, 3), True]",
    }
    written = run.folder / "tensorboard/trial"
    assert b"own" in next(written.glob("events.*")).read_bytes()
    assert list(written.glob("*.pt.trace.json"))


def test_use_amp_computes_in_half_precision_and_clips_true_gradients(runs):
    amp, plain = runs["amp"].record, runs["no amp"].record
    assert (amp["found"]["inside"], amp["found"]["outside"]) == ("torch.float16", "torch.float32")
    assert amp["found"]["norms"] == pytest.approx(plain["found"]["norms"], rel=0.02)
    assert 0 < largest_gap(amp["weights"], plain["weights"]) < 0.01
    assert runs["amp"].rows[0]["metrics"]["loss_scale"] > 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("apex", "Apex (`configure_apex_amp`) is not supported"),
        ("master", "determined.experimental.client.get_checkpoint is not supported"),
        ("two evaluations", "TwoEvaluations must define one of"),
        ("idle script", "ended without calling"),
        ("misfit", "does not fit the trial's optimizers: it lacks 'step'"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(alone, name, words):
    assert words in alone[name].error
