"""Core API scripts and Hugging Face's Trainer on real ranks, beside Determined's own results."""

import json
import shutil

import pytest
import torch

import harness
from harness.runs import RunFolder, read_metrics
from tests.determined.cases import (
    CORE_PROJECT,
    CORE_RESULTS,
    SCRIPTS,
    largest_gap,
    record_of_script,
    script_overrides,
)
from tests.determined.support import run_all

DETERMINED = json.loads(CORE_RESULTS.read_text())
CONST, TRAINER = str(CORE_PROJECT / "const.yaml"), str(CORE_PROJECT / "hugging_face.yaml")
TWO = "resources.slots_per_trial=2"
CONSTANT = "data.arguments.lr_scheduler_type=constant"
RUNS = {
    **{
        name: [str(CORE_PROJECT / file), *script_overrides(script, data)]
        for name, (file, script, data) in SCRIPTS.items()
    },
    "signalled": [CONST, "data.signal_at=5"],
    "signalled'": [CONST],
    "remote": [CONST, "checkpoint_storage.url=memory://store", "data.signal_at=5"],
    "remote'": [CONST, "checkpoint_storage.url=memory://store"],
    "failed": [CONST, "data.fail_at=9"],
    "failed'": [CONST],
    "baseline": [CONST, "data.baseline=true", "data.fail_at=9"],
    "baseline'": [CONST, "data.baseline=true"],
    "warm": [CONST, "searcher.source_checkpoint_uuid={scratch}/own loop", "data.signal_at=2"],
    "warm'": [CONST, "searcher.source_checkpoint_uuid={scratch}/own loop"],
    "moved": [CONST, "latest_checkpoint={scratch}/own loop, signalled"],
    "pruned": [CONST, "checkpoint_storage.save_trial_latest=1"],
    "paused": [TRAINER, "data.signal_at=5"],
    "paused'": [TRAINER],
    "stale": [TRAINER, "data.record={scratch}/paused.json", "data.resume=true"],
    "removed": [TRAINER, "data.remove=true", "data.arguments.save_steps=1"],
    "late signal": [TRAINER, CONSTANT, "data.signal_at=11"],
    "late signal'": [TRAINER, CONSTANT, "searcher.max_length={batches: 11}"],
    "wrong metric": [TRAINER, "searcher.metric=accuracy"],
    "wrong length": [TRAINER, "searcher.max_length={batches: 5}"],
    "plain": [CONST, "entrypoint=python3 plain.py {scratch}/plain.txt", TWO],
    "done": [CONST, "entrypoint=python3 plain.py {scratch}/done.txt", "searcher.max_length=null"],
    "done'": [
        CONST,
        "entrypoint=python3 plain.py {scratch}/done.txt",
        "searcher.max_length=null",
        "data.record={scratch}/done.json",
    ],
    "done''": [
        CONST,
        "entrypoint=python3 plain.py {scratch}/more.txt",
        "searcher.max_length=null",
        "data.record={scratch}/done.json",
    ],
    "waiting": [CONST, "entrypoint=python3 plain.py {scratch}/waiting.txt --wait", TWO],
    "launched": [CONST, *script_overrides("plain.py {scratch}/launched.txt", {}), TWO],
    "own workers": [CONST, "entrypoint=python3 own_workers.py", TWO],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return run_all(RUNS, tmp_path_factory.mktemp("core"), ranks=2)


def serial_weights(passes=1):
    torch.manual_seed(0)
    inputs = torch.randn(12, 6, 3, dtype=torch.float64)
    model = torch.nn.Linear(3, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batch in [*inputs] * passes:
        optimizer.zero_grad()
        (model(batch) - batch.sum(-1, keepdim=True).sin()).square().mean().backward()
        optimizer.step()
    return {"weights": [x for each in model.parameters() for x in each.flatten().tolist()]}


def rows_of(run):
    return [(row["kind"], row["batches"], row["metrics"]) for row in run.rows]


@pytest.mark.parametrize("name", [name for name in SCRIPTS if "Trainer" not in name])
def test_a_script_leaves_what_it_does_under_determined(runs, name):
    assert runs[name].error is None
    ours = record_of_script(runs[name].folder, runs[name].record)
    assert largest_gap(ours, DETERMINED[name]) < 1e-9, ours


@pytest.mark.parametrize("name", [name for name in SCRIPTS if "Trainer" in name])
def test_the_trainer_reports_and_saves_when_it_does_under_determined(runs, name):
    """The numbers depend on the release of transformers, so the benchmark compares those."""

    def moments(record):
        metrics = [(group, step, "eval_loss" in row) for group, step, row in record["metrics"]]
        return metrics, [metadata for metadata, _ in record["checkpoints"]]

    ours = record_of_script(runs[name].folder, None)
    assert moments(ours) == moments(DETERMINED[name])
    metadata, names = ours["checkpoints"][-1]
    files = {f"checkpoint-{metadata['steps_completed']}/{name}" for name in SAVED}
    assert files < set(names)


SAVED = ("model.safetensors", "my_data.json", "rng_state_0.pth", "rng_state_1.pth")


def test_a_script_with_its_own_group_gives_the_serial_weights(runs, tmp_path):
    assert largest_gap(runs["own loop"].record, serial_weights()) < 1e-9
    alone = run_all({"alone": [CONST]}, tmp_path)["alone"]
    assert largest_gap(alone.record, serial_weights()) < 1e-9


@pytest.mark.parametrize(
    ("name", "unbroken"),
    [
        ("signalled", "own loop"),
        ("remote", "own loop"),
        ("failed", "own loop"),
        ("paused", "Trainer"),
    ],
)
def test_a_resumed_script_ends_as_an_unbroken_one(runs, name, unbroken):
    first, resumed = runs[name], runs[f"{name}'"]
    if name == "failed":
        assert "exited with 3" in first.error
    else:
        assert (first.outcome.state, first.outcome.batches) == ("interrupted", 6)
    assert resumed.outcome.state == "completed"
    assert resumed.record == runs[unbroken].record
    assert resumed.outcome.best_metric == runs[unbroken].outcome.best_metric
    if name != "paused":  # The Trainer's closing log is a mean since it last started.
        assert rows_of(resumed) == rows_of(runs[unbroken])
    assert [row[:2] for row in rows_of(resumed)] == [row[:2] for row in rows_of(runs[unbroken])]


def test_reports_that_come_at_every_start_cost_no_earlier_metrics(runs):
    run, unbroken = runs["baseline'"], runs["own loop"]
    assert [row for row in rows_of(run) if row[1] not in (0, 1000)] == rows_of(unbroken)
    assert run.outcome.best_metric == unbroken.outcome.best_metric


def test_the_trainer_does_not_go_on_from_what_another_run_has_left(runs):
    assert "checkpoint-6, which this trial has not stored" in runs["stale"].error


def test_an_empty_checkpoint_is_not_stored_for_one_that_is_gone(runs):
    assert "checkpoint-1/ was removed before it could be stored" in runs["removed"].error


def test_the_trainer_is_complete_at_its_last_step_whatever_comes_then(runs):
    assert runs["late signal"].outcome.state == "completed"
    assert runs["late signal'"].record == runs["late signal"].record
    assert runs["late signal'"].outcome.batches == 11
    assert runs["late signal'"].outcome.metrics == runs["late signal"].outcome.metrics


def test_a_warm_start_is_another_trial_and_a_moved_one_the_same(runs):
    assert largest_gap(runs["warm'"].record, serial_weights(passes=2)) < 1e-9
    assert runs["moved"].record == runs["own loop"].record
    assert runs["moved"].rows[0]["batches"] == 7


def test_the_latest_and_the_best_checkpoints_are_kept(runs):
    run = runs["pruned"]
    errors = {row["batches"]: row["metrics"]["error"] for row in run.rows if row["kind"][0] == "v"}
    best = min(errors, key=errors.get)
    assert RunFolder(run.folder).checkpoints().committed() == [best, 12]
    assert run.outcome.best_checkpoint.endswith(f"batch-{best:09}")
    assert run.outcome.best_metric == errors[best]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("wrong metric", "searcher.metric is 'accuracy', but the Trainer's evaluation gave eval_"),
        ("wrong length", "`max_length: {batches: 11}`"),
    ],
)
def test_a_file_that_does_not_fit_the_trainer_is_refused(runs, name, words):
    assert words in runs[name].error


def test_a_plain_script_runs_once_unless_a_launcher_starts_it(runs):
    scratch = runs["plain"].folder.parent
    assert (runs["plain"].outcome.state, runs["launched"].outcome.state) == ("completed",) * 2
    assert (scratch / "plain.txt").read_text().split() == ["None"]
    assert sorted((scratch / "launched.txt").read_text().split()) == ["0", "1"]


def test_a_script_may_use_horovod_and_report_from_every_rank(tmp_path):
    words = [CONST, "entrypoint=python3 -m determined.launch.horovod python3 with_horovod.py"]
    run = run_all({"horovod": words}, tmp_path, ranks=2, backend="horovod")["horovod"]
    assert [row["metrics"] for row in run.rows] == [{"error": 3.0}, {"rank-1/error": 3.0}]
    assert run.outcome.best_metric == 3.0


def test_a_finished_script_is_run_again_only_if_its_settings_change(runs):
    assert (runs["done"].folder.parent / "more.txt").exists()
    assert runs["done'"].outcome == runs["done"].outcome
    assert len((runs["done"].folder.parent / "done.txt").read_text().split()) == 2  # one a rank


def test_a_signal_ends_a_script_that_cannot_be_asked_to_stop(runs):
    assert runs["waiting"].outcome.state == "interrupted"


def test_workers_that_a_script_starts_share_checkpoints_between_machines(runs):
    run = runs["own workers"]
    assert [seen["place"] for seen in run.record] == [[rank, 3, 2] for rank in range(3)]
    for seen in run.record:
        assert seen["selected"] == {f"shards/{rank}": f"of {rank}" for rank in range(3)}
        assert [seen["again"][f"rank-{rank}"] for rank in range(3)] == ["second"] * 3
        assert seen["files differ"] == "RuntimeError"
    assert run.outcome.metrics == {"error": 0.5, "other": 7}
    assert not (run.folder / ".scratch").exists()


@pytest.mark.parametrize(
    ("length", "data", "batches"),
    [
        ({"max_length": 9}, {"operations": True}, [10, 30, 90]),
        ({"time_metric": "pages", "max_time": 9}, {}, list(range(10, 100, 10))),
    ],
    ids=["operations", "time metric"],
)
def test_asha_stops_all_but_the_best_at_the_first_rung(tmp_path, length, data, batches):
    shutil.copy(CORE_PROJECT / "curve.py", tmp_path)
    searcher = {"name": "async_halving", "metric": "error", "num_rungs": 3, "divisor": 3}
    searcher |= {"max_trials": 2, "max_concurrent_trials": 1, **length}
    experiment = {"entrypoint": "python3 curve.py", "searcher": searcher}
    experiment |= {"data": data | {"invalid": 2}, "resources": {"device": "cpu"}}
    result = harness.run(experiment, project=tmp_path, output=tmp_path / "run", quiet=True)
    ends = [(trial.state, trial.batches) for trial in result.trials]
    assert ends == [("completed", 90), ("invalid", 0), ("stopped", 10)]
    rows = read_metrics(result.best.folder / "metrics.jsonl")
    assert [row["batches"] for row in rows if row["kind"] == "validation"] == batches
    assert result.trials[2].metrics.get("best", 1.0) == 1.0
    assert '"name":"error"' in (tmp_path / "run/report.html").read_text()
