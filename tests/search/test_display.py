"""What is shown in a terminal, and in a pipe."""

import itertools
import re

from harness.experiment import display as module
from harness.experiment.display import Display
from harness.experiment.result import TrialResult
from harness.formatting import count
from harness.job import Notice, Progress, Started, Validated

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


def test_users_text_stays_text_and_a_search_repeats_nothing(capsys):
    display = Display("[red]loss")
    display.count_trials(0, 2)
    for number in 1, 2:
        display.observe(number, STARTED)
        display.observe(number, Notice("mind [/this] \x1b[2J"))
        failed = TrialResult(number, "failed", {}, error="Traceback\nValueError: :smile:")
        display.trial_ended(failed, {"[b]": "[/b]"})
    assert capsys.readouterr().out.splitlines() == [
        "Each trial trains in 2 ranks over Horovod, on the CPU",
        r"mind [/this] \x1b[2J",
        "trial 1   failed       [b] [/b]",
        "  Traceback",
        "  ValueError: :smile:",
        "trial 2   failed       [b] [/b]",
        "  ValueError: :smile:",
    ]


def test_nouns_are_counted_in_english():
    counted = [count(1, "batch"), count(1000, "batch"), count(2, "epoch")]
    assert counted == ["1 batch", "1,000 batches", "2 epochs"]
