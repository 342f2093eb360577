"""`harness ls`, `show` and `compare`."""

import json
import math
import subprocess
import sys

import pytest

from harness.runs import RunFolder
from tests.runs.helpers import make_run, make_search

TRIALS = [
    {"loss": 0.4, "hyperparameters": {"lr": 0.1}},
    {"loss": 0.2, "hyperparameters": {"lr": 0.01}},
    {"loss": math.nan, "hyperparameters": {"lr": 10.0}, "state": "failed"},
]


@pytest.fixture(autouse=True)
def runs(tmp_path):
    make_run(tmp_path / "runs/b", loss=0.5)
    make_run(tmp_path / "runs/a", loss=0.25, state="running", hyperparameters={"lr": 0.100001})
    make_search(tmp_path / "runs/sweep", TRIALS)


def words(text):
    return [line.split() for line in text.splitlines()]


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_ls_lists_runs_and_searches_oldest_first(harness):
    assert [row[:-2] for row in words(harness("ls"))[1:]] == [
        ["runs/b", "digits", "completed", "1,000", "loss", "0.5"],
        ["runs/a", "digits", "died", "1,000", "loss", "0.25"],
        ["runs/sweep", "sweep", "(random,", "3", "trials)", "completed", "3,000", "loss", "0.2"],
    ]
    listed = [(each["kind"], each["best_metric"]) for each in strict(harness("ls", "--json"))]
    assert listed == [("run", 0.5), ("run", 0.25), ("search", 0.2)]


def test_ls_of_a_search_lists_its_trials_with_what_varied(harness):
    assert words(harness("ls", "runs/sweep")) == [
        ["TRIAL", "STATE", "BATCHES", "loss", "lr"],
        ["0001", "completed", "1,000", "0.4", "0.1"],
        ["0002", "completed", "1,000", "0.2", "0.01", "best"],
        ["0003", "failed", "1,000", "-", "10"],
    ]
    assert strict(harness("ls", "runs/sweep", "--json"))[2]["metrics"]["loss"] == "NaN"


def test_one_unreadable_run_does_not_hide_the_others(harness, tmp_path):
    for run in "b", "sweep/trials/0001":
        (tmp_path / "runs" / run / "run.json").write_text("{")
    states = [each["state"] for each in strict(harness("ls", "--json"))]
    assert states == ["unreadable", "died", "completed"]
    assert "unreadable" in harness("show", "runs/sweep")
    assert "run.json is damaged" in harness("show", "runs/b", code=2)
    harness("report", "runs")
    assert "unreadable" in (tmp_path / "runs/report.html").read_text()


def test_show_gives_results_hyperparameters_and_setting(harness):
    RunFolder("runs/b").update(error="Traceback\nValueError: no")
    shown = words(harness("show", "runs/b"))
    for line in "best loss 0.5", "lr 0.1", "back end horovod", "ValueError: no":
        assert line.split() in shown
    found = strict(harness("show", "runs/b", "--json"))
    assert found["config"]["hyperparameters"]["lr"] == 0.1
    assert "torch" in found["provenance"]["packages"]
    assert ["best", "trial", "runs/sweep/trials/0002"] in words(harness("show", "runs/sweep"))
    assert len(strict(harness("show", "runs/sweep", "--json"))["trials"]) == 3


def test_compare_shows_only_what_differed_and_what_came_of_it(harness):
    RunFolder("runs/a").update(ranks=4)
    text = harness("compare", "runs/b", "runs/a")
    assert words(text)[1:4] == [["hyperparameters.lr", "0.1", "0.100001"], ["ranks", "2", "4"], []]
    assert ["best", "loss", "0.5", "0.25"] in words(text)
    assert text.endswith("Best: a\n")
    found = strict(harness("compare", "runs/sweep", "--json"))
    assert found["config"] == {"hyperparameters.lr": [0.1, 0.01, 10.0]}
    assert found["best"].endswith("0002")


def test_many_runs_are_compared_one_to_a_row(harness, tmp_path):
    make_search(tmp_path / "runs/more", TRIALS)
    rows = words(harness("compare", "runs"))
    assert [row[0] for row in rows[:4]] == ["RUN", "a", "b", "more/trials/0001"]


def test_the_best_follows_the_direction_and_needs_one_metric(harness, tmp_path):
    searcher = {"metric": "reward", "smaller_is_better": False, "max_length": {"batches": 1}}
    for name, score in ("low", 1.0), ("high", 2.0):
        make_run(tmp_path / name, loss=score, searcher=searcher)
    assert strict(harness("compare", "low", "high", "--json"))["best"].endswith("high")
    assert strict(harness("compare", "low", "runs/a", "--json"))["best"] is None


def test_a_failed_trial_never_wins_and_of_equals_the_longer_does(harness, tmp_path):
    trials = [{"loss": 0.1, "state": "failed"}, {"loss": 0.2, "batches": 100}, {"loss": 0.2}]
    make_search(tmp_path / "ties", trials)
    assert strict(harness("show", "ties", "--json"))["best_trial"].endswith("0003")


def test_names_are_neither_markup_nor_terminal_commands(harness, tmp_path):
    make_run(tmp_path / "odd", hyperparameters={"note": "[bold]\x1b[2J\nx"})
    assert r"[bold]\x1b[2J\nx" in harness("show", "odd")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ls", "nowhere"], "nowhere is not a folder"),
        (["show", "nowhere"], "does not exist"),
        (["show", "runs"], "has no run.json or search.json"),
        (["compare", "runs/a"], "two or more"),
        (["compare", "runs/a", "nowhere"], "does not exist"),
        (["report", "nowhere"], "does not exist"),
        (["report", "runs/a", "-o", "runs/a/run.json"], "in .html"),
    ],
)
def test_bad_arguments_are_explained(harness, arguments, message):
    assert message in harness(*arguments, code=2)


def test_looking_at_runs_does_not_import_torch(tmp_path):
    script = """
import sys
from harness.cli import app
for command in "ls", "show runs/a", "compare runs", "report runs":
    app(command.split(), standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
