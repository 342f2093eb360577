"""What is shown in a terminal, and in a pipe."""

import itertools
import re

import numpy as np
import pytest

from harness.experiment import display as module
from harness.experiment import recap
from harness.experiment.display import Display
from harness.experiment.result import TrialResult
from harness.experiment.trial_table import TrialTable
from harness.formatting import count
from harness.job import Notice, Progress, Started, Validated
from tests.runs.in_process import Slope, command, one_rank_here, write_project
from tests.search.experiments import RATES, loaded

STARTED = Started("horovod", 2, "cpu", batches=0, total_batches=3600, batches_per_epoch=100)


def progress(batches):
    return Progress(batches, batches // 100, 1234.5, {"loss": 0.25, "lr": 0.003})


def test_a_pipe_gets_plain_and_infrequent_lines(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(module, "monotonic", lambda: now)
    display = Display("accuracy")
    with display.live():
        display.observe(1, STARTED)
        display.observe(1, Validated(0, 0, {"accuracy": 0.5}))
        for now in range(1, 3601):  # An hour, at a batch a second.
            display.observe(1, progress(now))
    first, second, *rest = capsys.readouterr().out.splitlines()
    assert first == "Training 3,600 batches in 2 ranks over Horovod, on the CPU"
    assert second == (
        "batch 10/3,600  epoch 0  1,234 samples/s  loss 0.25  lr 0.003  "
        "val accuracy 0.5  59 min 50 s left"
    )
    batches = [int(line.split()[1].split("/")[0].replace(",", "")) for line in rest]
    assert len(batches) < 50
    assert all(10 <= later - earlier <= 300 for earlier, later in itertools.pairwise(batches))


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    display = Display("accuracy")
    with display.live():
        display.observe(1, STARTED)
        display.observe(1, progress(1800))
    shown = re.sub(r"\x1b\[[?\d;]*\w", "", capsys.readouterr().out)
    assert re.search(r"━+.*batch 1,800/3,600  [\d mins]+ left", shown)
    assert "epoch 18  1,234 samples/s  loss 0.25  lr 0.003" in shown


def trial_table(display, **ranges):
    experiment = loaded({"name": "random", "max_trials": 9, "metric": "[red]loss"}, ranges)
    return TrialTable(display, experiment.config.searcher, experiment.space)


def test_users_text_stays_text_and_a_search_repeats_nothing(capsys):
    display = Display("[red]loss")
    table = trial_table(display, **{"[b]": {"type": "categorical", "vals": ["[/b]"]}})
    display.count_trials(0, 2)
    error = 'The trial failed in batch 0:\n  File "a.py"\n    f()\nValueError: :smile:\x1b\nA note'
    for number in 1, 2:
        display.observe(number, STARTED)
        display.observe(number, Notice("mind [/this] \x1b[2J"))
        table.add(TrialResult(number, "failed", {}, error=error), {"[b]": "[/b]"})
    assert capsys.readouterr().out.splitlines() == [
        "Each trial trains in 2 ranks over Horovod, on the CPU",
        r"mind [/this] \x1b[2J",
        "",
        "TRIAL  STATE      BATCHES  [red]loss  [b]",
        "0001   failed     -        -          [/b]",
        "       The trial failed in batch 0:",
        '         File "a.py"',
        "           f()",
        r"       ValueError: :smile:\x1b",
        "       A note",
        r"0002   failed     -        -          [/b]  ValueError: :smile:\x1b",
    ]


def test_rows_line_up_and_mark_each_new_best(capsys):
    table = trial_table(Display("loss"), lr=RATES)
    for number, (score, lr) in enumerate([(0.5, 0.1), (0.7, 1.234e-5), (0.25, 0.03)], start=9):
        table.add(TrialResult(number, "completed", {}, batches=1200, best_metric=score), {"lr": lr})
    assert capsys.readouterr().out.splitlines()[1:] == [
        "TRIAL  STATE      BATCHES  [red]loss  lr",
        "0009   completed  1,200    0.5        0.1        best so far",
        "0010   completed  1,200    0.7        1.234e-05",
        "0011   completed  1,200    0.25       0.03       best so far",
    ]


def test_a_diverged_score_keeps_its_column(capsys):
    experiment = loaded({"name": "random", "max_trials": 9}, {"lr": RATES})
    table = TrialTable(Display("loss"), experiment.config.searcher, experiment.space)
    table.add(TrialResult(1, "completed", {}, batches=8, best_metric=1.829e6), {"lr": 0.9})
    heading, row = capsys.readouterr().out.splitlines()[1:]
    assert heading.index("lr") == row.index("0.9")


def test_the_summary_gives_the_size_of_a_matrix_that_is_too_long_for_it(capsys):
    metrics = {"clean/loss": 0.25, "small": np.eye(2), "clean": {"confusion": np.eye(10)}}
    recap.show_trial(
        Display("loss"), TrialResult(1, "completed", {}, metrics=metrics), "loss", None
    )
    assert capsys.readouterr().out.splitlines()[-1] == (
        "  validation  clean/loss 0.25  small [[1, 0], [0, 1]]  clean/confusion a matrix, 10 by 10"
    )


class AsksToStop(Slope):
    before_batch = staticmethod(lambda context, index: context.set_stop_requested(index == 2))


@pytest.mark.parametrize(
    ("searcher", "trial", "why"),
    [
        (
            {"name": "adaptive_asha", "bracket_rungs": [2], "divisor": 3},
            "Slope",
            "not in the best 1/3 after 2 batches",
        ),
        ({"early_stopping": {"patience": 1}}, "Slope", "loss had not improved for 1 validation"),
        ({}, "AsksToStop", "the trial asked to stop"),
    ],
)
def test_a_search_lists_each_trial_once_and_says_why_it_stopped(project, searcher, trial, why):
    common = {"name": "random", "max_trials": 2, "max_concurrent_trials": 1}
    searcher = common | {"max_length": {"batches": 6}} | searcher
    file = write_project(project, searcher=searcher, entrypoint=f"{__name__}:{trial}")
    with one_rank_here():
        outputs = [command("run", file, "-o", "search", "--resume").text for _ in range(2)]
    for text in *outputs, command("ls", "search").text, command("show", "search").text:
        assert re.findall(r"^\d+(?=  )", text, re.MULTILINE) == ["0001", "0002"]
        assert re.search(rf"^0002 +stopped .* {why}$", text, re.MULTILINE)
        assert not re.search(r"trial \d\b", text)
    assert "trial 0001, loss 0.1" in outputs[0]
    assert f"stopped ({why})" in command("show", "search/trials/0002").text


def test_nouns_are_counted_in_english():
    counted = [count(1, "batch"), count(1000, "batch"), count(2, "epoch")]
    assert counted == ["1 batch", "1,000 batches", "2 epochs"]
