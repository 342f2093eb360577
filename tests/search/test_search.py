"""Whole searches, over real trials."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

import harness
from harness.errors import HarnessError, UsageError
from harness.runs import RunFolder, summary
from harness.search.search import _new_record
from tests.search.experiments import RATES, cue, line, loaded, run, run_with, weights

IN_TURN = {"max_concurrent_trials": 1}


def choices(*values):
    return {"type": "categorical", "vals": list(values)}


def outcomes(result):
    return [(t.state, t.hyperparameters, t.batches, t.metrics) for t in result.trials]


def test_a_search_outlasts_bad_trials_and_its_best_can_be_repeated(tmp_path, capsys):
    fates = {"fate": choices("raise", "diverge", "invalid", "fine", "[bold]also fine")}
    experiment = line({"name": "grid"}, fates, resources={"max_slots": 2, "device": "cpu"})
    result = harness.run(experiment, output=tmp_path / "search")
    states = ["failed", "failed", "invalid", "completed", "completed"]
    assert [trial.state for trial in result.trials] == states
    assert [trial.state for trial in summary.read(result.folder).trials] == states
    assert summary.read(result.folder).state == result.state == "completed"
    assert result.best.best_metric == min(trial.metrics["loss"] for trial in result.trials[3:])
    output = capsys.readouterr().out
    assert "5 trials, 2 at a time" in output
    assert "5 trials (2 completed, 2 failed, 1 invalid)" in output
    assert "[bold]also fine" in output
    assert result.best_checkpoint in output

    repeated = run(result.folder / "best.yaml", tmp_path / "again")
    assert weights(repeated.checkpoint) == weights(result.checkpoint)


def test_trials_really_run_side_by_side(tmp_path):
    def meet(job, collectives, observer):
        from harness.job import Outcome

        (tmp_path / f"arrived-{job.trial_id}").touch()
        while len(list(tmp_path.glob("arrived-*"))) < 2:
            time.sleep(0.01)
        return Outcome("completed", 1, best_metric=0.0)

    experiment = loaded(
        {"name": "random", "max_trials": 2},
        resources={"max_slots": 2, "device": "cpu"},
        distributed={"timeout": 60},
    )
    result = run_with(meet, experiment, tmp_path / "search")
    assert [trial.state for trial in result.trials] == ["completed", "completed"]


@pytest.mark.parametrize(
    ("gpus", "words"), [(0, "a GPU that is not there"), (1, "2 ranks on a machine with 1 GPU.")]
)
def test_a_search_that_lacks_gpus_is_refused_before_it_starts(tmp_path, monkeypatch, gpus, words):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    resources = {"slots_per_trial": 2, "device": "cuda"}
    with pytest.raises(UsageError, match=words):
        run(line({"name": "random", "max_trials": 3}, resources=resources), tmp_path / "search")
    assert not (tmp_path / "search").exists()


def test_a_rejected_draw_is_replaced(tmp_path):
    searcher = {"name": "tpe", "max_trials": 2}
    result = run(line(searcher, {"fate": choices("invalid", "fine")}), tmp_path / "search")
    states = [trial.state for trial in result.trials]
    assert states.count("completed") == 2
    assert "invalid" in states


def test_a_search_in_which_nothing_worked_fails_and_can_be_retried(tmp_path):
    searcher = {"name": "random", "max_trials": 2}
    with pytest.raises(HarnessError, match="No trial ended with a finite 'loss'"):
        run(line(searcher, {"fate": "raise"}), tmp_path / "search")
    assert summary.read(tmp_path / "search").state == "failed"
    mended = run(line(searcher), tmp_path / "search", resume=True)
    assert [trial.state for trial in mended.trials] == ["completed", "completed"]


@pytest.mark.parametrize("length", [{"batches": 16}, {"epochs": 4}, {"records": 132}])
def test_asha_stops_trials_at_their_rung_with_a_checkpoint(tmp_path, length):
    searcher = {"name": "adaptive_asha", "max_trials": 3, "bracket_rungs": [2], **IN_TURN}
    result = run(line(searcher | {"max_length": length}, {"lr": RATES}), tmp_path / "search")
    assert {(t.state, t.batches) for t in result.trials} == {("completed", 16), ("stopped", 4)}
    assert all(trial.checkpoint.endswith(f"{trial.batches:09}") for trial in result.trials)


def test_a_search_records_what_is_fixed_under_the_keys_of_format_1():
    searcher = {"name": "adaptive_asha", "max_trials": 4, "mode": "aggressive"}
    fixed = _new_record(loaded(searcher, {"lr": RATES}))["fixed"]
    optimizer = fixed.pop("optimizers")["main"]
    assert " ".join(optimizer) == "recipe takes args groups no_decay layer_decay.layers wrappers"
    assert fixed == {
        "entrypoint": "tests.search.trials:Line",
        "hyperparameters.global_batch_size": 8,
        "reproducibility.experiment_seed": 0,
        "searcher.metric": "loss",
        "searcher.smaller_is_better": True,
        "hyperparameters": {"lr": RATES | {"count": None}},
        "order of the ranges": ["lr"],
        "searcher.name": "adaptive_asha",
        "searcher.max_length": {"batches": 16},
        "searcher.divisor": 4,
        "the searcher's rungs": [[4]],
    }


def test_a_killed_search_resumes_with_no_trial_lost_or_repeated(tmp_path, project):
    searcher = {"name": "adaptive_asha", "max_trials": 4, "bracket_rungs": [2], **IN_TURN}
    whole = run(line(searcher, {"lr": RATES}), tmp_path / "whole")

    file, folder = project / "search.yaml", tmp_path / "killed"
    waiting = cue(tmp_path, "wait", batch=2, trial=3)
    file.write_text(yaml.safe_dump(line(searcher, {"lr": RATES}, data=waiting)))
    command = [Path(sys.executable).with_name("harness"), "run", file, "--output", folder]
    with subprocess.Popen(command) as process:
        try:
            while not (tmp_path / "cued").exists():
                assert process.poll() is None
                time.sleep(0.05)
            with pytest.raises(UsageError, match=f"in use by process {process.pid}"):
                run(file, folder, resume=True)
        finally:
            process.kill()
    finished = [RunFolder(folder / "trials" / name) for name in ("0001", "0002")]
    records = [each.record() for each in finished]

    assert outcomes(run(file, folder, resume=True)) == outcomes(whole)
    assert [each.record() for each in finished] == records


def test_an_interrupted_search_resumes_and_can_be_extended(tmp_path):
    def experiment(trials=2, batches=16, rates=RATES):
        searcher = {"name": "random", "max_trials": trials, "max_length": {"batches": batches}}
        return line(searcher | IN_TURN, {"lr": rates}, data=cue(tmp_path, "preempt", batch=5))

    folder = tmp_path / "search"
    interrupted = run(experiment(), folder)
    assert [trial.state for trial in interrupted.trials] == ["interrupted"]
    assert json.loads((folder / "search.json").read_text())["state"] == "interrupted"

    resumed = run(experiment(), folder, resume=True)
    assert [(t.state, t.batches) for t in resumed.trials] == [("completed", 16)] * 2
    assert run(experiment(), folder, resume=True) == resumed

    with pytest.raises(UsageError, match=r"hyperparameters\.lr\.minval: -3\.0 -> -4\.0"):
        run(experiment(rates=RATES | {"minval": -4}), folder, resume=True)
    extended = run(experiment(trials=3, batches=20), folder, resume=True)
    assert [(t.state, t.batches) for t in extended.trials] == [("completed", 20)] * 3
