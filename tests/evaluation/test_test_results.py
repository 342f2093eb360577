"""`harness evaluate --on test`, and its result in `show`, `compare` and the report."""

import csv
import json
import shutil

import pytest
import torch

import harness
from harness.runs.summary import read
from tests.runs.in_process import BEST, Slope, command, one_rank_here, serial, write_project

HELD_OUT = torch.linspace(3, 7, 7, dtype=torch.float64)[:, None]


class WithTestData(Slope):
    def build_test_data_loader(self):
        assert not self.context.get_data_config().get("training"), "built without a request"
        scale = self.context.get_data_config().get("scale", 1)
        return {"=held out": harness.DataLoader(HELD_OUT * scale, 2)}

    def evaluate_batch(self, batch):
        if self.context.current_data_set():
            return {"output": self.model(batch).mean()}
        return super().evaluate_batch(batch)


def wanted(batches, slope=1):
    return {"=held out/output": pytest.approx(serial([slope] * batches) * 5, rel=1e-12)}


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def train(name, *overrides, **settings):
        file = write_project(tmp_path, **{"entrypoint": f"{__name__}:WithTestData"} | settings)
        flags = (f"--set={each}" for each in overrides)
        assert (ran := command("run", file, "-o", name, "--resume", *flags)).code == 0, ran.text
        return tmp_path / name

    with one_rank_here() as patch:
        patch.setattr("harness.api.trained.warm_up", lambda config: None)
        yield train


def run_test(run, *flags):
    result = command("evaluate", run, "--on", "test", *flags)
    assert result.code == 0, result.text
    return result.text


def test_training_never_builds_the_test_data(train):
    assert read(train("run", "data.training=true")).tests == []


def test_a_result_is_recorded_with_its_checkpoint_and_leaves_the_run_alone(train):
    run = train("run")
    before = [(run / name).read_bytes() for name in ("run.json", "metrics.jsonl")]
    assert json.loads(run_test(run, "--json")) == wanted(6)
    assert harness.evaluate(run, on="test", best=True) == wanted(BEST)
    harness.evaluate(run)
    latest, best = read(run).tests
    assert (latest.metrics, latest.batches) == (wanted(6), 6)
    assert (best.metrics, best.checkpoint) == (wanted(BEST), read(run).record["best_checkpoint"])
    assert [(run / name).read_bytes() for name in ("run.json", "metrics.jsonl")] == before


def test_only_a_result_of_the_same_checkpoint_and_settings_is_replaced(train):
    run = train("run")
    run_test(run)
    run_test(run, "--set", "data.scale=2")
    run_test(run / "checkpoints/batch-000000006", "--set", "resources.device=cpu")
    run_test(train("run", "searcher.max_length.batches=8"))
    assert [each.subject for each in read(run).tests] == [
        "checkpoint at batch 6, with data.scale=2",
        "checkpoint at batch 6",
        "checkpoint at batch 8",
    ]


def test_show_compare_and_the_report_have_it(train):
    first, second = train("first"), train("second", "hyperparameters.slope=-1")
    run_test(second)
    value = serial([-1] * 6) * 5
    text = command("show", second).text
    assert f"Test of the checkpoint at batch 6\n  =held out/output  {value:.6g}" in text
    assert json.loads(command("show", second, "--json").text)["tests"][0]["batches"] == 6

    lines = [" ".join(line.split()) for line in command("compare", first, second).text.split("\n")]
    assert f"test =held out/output - {value:.4g}" in lines
    assert "tested - checkpoint at batch 6" in lines
    runs = json.loads(command("compare", first, second, "--json").text)["runs"]
    assert [[test["metrics"] for test in run["tests"]] for run in runs] == [[], [wanted(6, -1)]]
    rows = list(csv.DictReader(command("compare", first, second, "--csv").text.splitlines()))
    assert rows[0]["test =held out/output"] == ""
    assert float(rows[1]["test =held out/output"]) == pytest.approx(value, rel=1e-12)
    assert [row["hyperparameters.slope"] for row in rows] == ["1", "-1"]


def test_text_in_csv_is_no_formula(train):
    runs = train("a", 'name="=1+1"'), train("@b", 'name="x,\\ny"')
    rows = list(csv.DictReader(command("compare", *runs, "--csv").text.splitlines()))
    assert [(row["run"], row["name"]) for row in rows] == [("a", "'=1+1"), ("'@b", "x,\\ny")]


def test_a_search_records_it_in_its_best_trial(train):
    slope = {"type": "categorical", "vals": [3, 1]}
    search = train(
        "search",
        hyperparameters={"global_batch_size": 4, "slope": slope},
        searcher={"name": "grid", "max_length": {"batches": 6}, "max_concurrent_trials": 1},
    )
    run_test(search)
    assert [[each.metrics for each in t.tests] for t in read(search).trials] == [
        [wanted(BEST, 3)],
        [],
    ]
    assert "checkpoint at batch 2\n  =held out/output" in command("show", search).text


def test_checkpoints_stored_elsewhere_are_recorded_if_the_run_is_named(train, tmp_path):
    run = train("run", storage=str(tmp_path / "store"))
    with pytest.warns(UserWarning, match="not recorded. To record it, name the run"):
        assert harness.evaluate(read(run).record["checkpoint"], on="test") == wanted(6)
    assert read(run).tests == []
    run_test(run)
    assert read(run).test.metrics == wanted(6)


def test_a_copy_of_a_run_gets_its_own_result(train, tmp_path):
    run = train("run")
    run_test(copy := shutil.copytree(run, tmp_path / "copy"))
    assert (read(run).tests, read(copy).test.metrics) == ([], wanted(6))


@pytest.mark.parametrize("content", ["{", '{"format": 1, "results": [{"metrics": 3}]}'])
def test_damaged_results_hide_nothing_else_and_are_not_overwritten(train, content):
    (file := (run := train("run")) / "test_results.json").write_text(content)
    with pytest.warns(UserWarning, match="test_results.json is damaged"):
        assert "Last validation" in command("show", run).text
    refused = command("evaluate", run, "--on", "test")
    assert (refused.code, file.read_text()) == (2, content)
    assert "move that file away" in refused.text


def test_what_cannot_be_tested_is_refused(train):
    run = train("run", entrypoint="tests.runs.in_process:Slope")
    refused = command("evaluate", run, "--on", "test")
    assert refused.code == 2
    assert "Define `build_test_data_loader`" in refused.text
    assert command("evaluate", run, "--on", "train").code == 2
    with pytest.raises(harness.UsageError, match="'validation' or on 'test', not on 'train'"):
        harness.evaluate(run, on="train")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the training loader's global batch")  # which is fixed here
def test_three_ranks_count_each_sample_once(tmp_path):
    with one_rank_here():
        file = write_project(tmp_path, entrypoint=f"{__name__}:WithTestData")
        assert command("run", file, "-o", tmp_path / "run").code == 0
    ranks = ["resources.slots_per_trial=3", "distributed.backend=horovod"]
    assert harness.evaluate(tmp_path / "run", on="test", overrides=ranks) == wanted(6)
    assert read(tmp_path / "run").test.subject == "checkpoint at batch 6"
