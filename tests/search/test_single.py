"""One trial, from `harness.run`: its folder, its failures and its resumption."""

import pytest

import harness
from harness.errors import HarnessError, UsageError
from harness.experiment.resume import changes, fixed_settings, new_folder
from harness.job import Outcome
from harness.runs import RunFolder, read_metrics
from tests.search.experiments import RATES, cue, line, loaded, run, run_with, weights
from tests.search.trials import Line

EVERY_4 = {"min_checkpoint_period": {"batches": 4}}


def test_a_trial_from_python_returns_its_metrics_and_checkpoint(project):
    experiment = line(entrypoint=None, environment={"environment_variables": ["TOLD=7"]})
    result = harness.run(experiment, trial=lambda context: Line(context), quiet=True)
    assert result.state == "completed"
    assert result.metrics["loss"] < 1
    assert result.metrics["told"] == 7
    assert result.folder.parent == project / "runs"
    assert (result.folder / "report.html").is_file()
    record = RunFolder(result.folder).record()
    assert (record["state"], record["batches"], record["backend"]) == ("completed", 16, "single")
    assert record["checkpoint"] == result.checkpoint
    again = harness.evaluate(result.folder, trial=Line)
    assert again == result.metrics


def test_another_layer_can_replace_the_ranks_work(tmp_path):
    def work(job, collectives, observer):
        return Outcome("completed", 3, {"ranks": collectives.allgather_object(collectives.rank)})

    resources = {"slots_per_trial": 2, "device": "cpu"}
    experiment = loaded(entrypoint="python3 train.py", resources=resources)
    result = run_with(work, experiment, tmp_path / "run")
    assert result.metrics == {"ranks": [0, 1]}


def test_a_single_trial_draws_its_ranges_once(tmp_path):
    rate = run(line({}, {"lr": RATES}), tmp_path / "run").best.hyperparameters["lr"]
    assert 1e-3 < rate < 10**-0.5
    resumed = run(line({}, {"lr": RATES}), tmp_path / "run", resume=True)
    assert resumed.best.hyperparameters["lr"] == rate


def test_a_failure_restarts_from_the_last_checkpoint_and_changes_no_bit(tmp_path, capsys):
    undisturbed = run(line(**EVERY_4), tmp_path / "a")
    faulty = line(**EVERY_4, data=cue(tmp_path, "raise", batch=10), max_restarts=1)
    restarted = harness.run(faulty, output=tmp_path / "b")
    assert weights(restarted.checkpoint) == weights(undisturbed.checkpoint)
    output = capsys.readouterr().out
    assert "RuntimeError: a passing fault\nRestarting (1 of 1)" in output
    assert "from the checkpoint at batch" in output


def test_restarts_run_out(tmp_path):
    with pytest.raises(HarnessError, match="ValueError: the trial's own fault"):
        run(line({}, {"fate": "raise"}, max_restarts=2), tmp_path / "run")
    record = RunFolder(tmp_path / "run").record()
    assert (record["state"], record["restarts"]) == ("failed", 2)
    assert "the trial's own fault" in record["error"]


def test_rejected_hyperparameters_are_not_retried_and_may_be_mended(tmp_path):
    with pytest.raises(HarnessError, match="rejected its hyperparameters: this fate is not"):
        run(line({}, {"fate": "invalid"}, max_restarts=2), tmp_path / "run")
    record = RunFolder(tmp_path / "run").record()
    assert (record["state"], record.get("restarts")) == ("invalid", None)
    # With no checkpoint yet, nothing depends on the batch size.
    mended = run(line({}, {"global_batch_size": 4}), tmp_path / "run", resume=True)
    assert mended.state == "completed"
    assert RunFolder(tmp_path / "run").record()["error"] is None


def test_a_larger_length_continues_on_other_ranks(tmp_path, capsys):
    whole = run(line(), tmp_path / "a")
    run(line({"max_length": {"batches": 6}}), tmp_path / "b", resume=True)
    two_ranks = line(resources={"slots_per_trial": 2, "device": "cpu"})
    continued = harness.run(two_ranks, output=tmp_path / "b", resume=True)
    assert continued.metrics["loss"] == pytest.approx(whole.metrics["loss"], rel=1e-4)
    output = capsys.readouterr().out
    assert "searcher.max_length.batches: 6 -> 16" in output
    assert "resources.slots_per_trial: 1 -> 2" in output
    assert "in 2 ranks over" in output


def test_a_new_rate_takes_effect(tmp_path, capsys):
    run(line({"max_length": {"batches": 6}}), tmp_path / "run")
    harness.run(line({}, {"lr": 0.5}), output=tmp_path / "run", resume=True)
    assert "has lr 0.5 in place of 0.05" in capsys.readouterr().out
    rows = read_metrics(tmp_path / "run" / "metrics.jsonl")
    assert {row["metrics"]["main/lr"] for row in rows if row["kind"] == "training"} == {0.05, 0.5}


def test_a_finished_run_is_left_as_it_is(tmp_path):
    folder = tmp_path / "run"
    first = run(line(), folder)
    record, rows = RunFolder(folder).record(), read_metrics(folder / "metrics.jsonl")
    with pytest.raises(UsageError, match=r"already holds a run\. Continue it with --resume"):
        run(line(), folder)
    with pytest.raises(UsageError, match="global_batch_size: 8 -> 4"):
        run(line({"max_length": {"batches": 99}}, {"global_batch_size": 4}), folder, resume=True)
    with pytest.raises(UsageError, match="holds a run, but this is a search"):
        run(line({"name": "random", "max_trials": 2}), folder, resume=True)
    with RunFolder(folder).lock(), pytest.raises(UsageError, match="is in use"):
        run(line(), folder, resume=True)
    assert run(line({}, {"lr": 0.5}), folder, resume=True) == first
    assert RunFolder(folder).record() == record
    assert list(read_metrics(folder / "metrics.jsonl")) == list(rows)


def test_a_folder_of_other_things_is_not_overwritten(project):
    (project / "config.yaml").write_text("mine")
    with pytest.raises(UsageError, match=r"would overwrite its config\.yaml"):
        run(line(), project, resume=True)
    assert [(path.name, path.read_text()) for path in project.iterdir()] == [
        ("config.yaml", "mine")
    ]


def test_default_folders_are_distinct_and_stay_under_runs(project):
    folders = {new_folder("../up/ and away") for _ in range(3)}
    assert len(folders) == 3
    assert {folder.parent for folder in folders} == {project / "runs"}


def optimizers(**more):
    return {"optimizers": {"main": {"recipe": "torch.SGD", "args": {"lr": 0.1}, **more}}}


@pytest.mark.parametrize(
    ("before", "after", "refused"),
    [
        ({}, {"entrypoint": "other:Trial"}, True),
        ({}, {"reproducibility": {"experiment_seed": 1}}, True),
        ({}, {"searcher": {"smaller_is_better": False}}, True),
        ({}, {"optimizers": {}}, True),
        (optimizers(), optimizers(recipe="torch.Adam"), True),
        (optimizers(), optimizers(wrappers=["ema"]), True),
        (optimizers(), optimizers(no_decay=["biases"]), True),
        (optimizers(), optimizers(groups=[{}]), True),
        (optimizers(groups=[{"match": "a"}]), optimizers(groups=[{"match": "b"}]), True),
        (optimizers(args={"cbs": ["a"]}), optimizers(args={"cbs": ["b"]}), True),
        (optimizers(args={"o": {"recipe": "a"}}), optimizers(args={"o": {"recipe": "b"}}), True),
        (optimizers(groups=[{"ndim": 1}]), optimizers(groups=[{"ndim": 1, "name": "x"}]), False),
        (optimizers(wrappers=["ema"]), optimizers(wrappers=[{"ema": {"decay": 0.5}}]), False),
        (optimizers(), optimizers(args={"lr": 0.2}, clip={"norm": 1}), False),
        ({}, {"resources": {"slots_per_trial": 3}, "distributed": {"backend": "torch"}}, False),
    ],
)
def test_only_changes_that_make_the_state_unusable_are_refused(before, after, refused):
    old, new = (fixed_settings(loaded(**each).config) for each in (before, after))
    assert bool(changes(old, new)) == refused
