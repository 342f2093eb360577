"""Bad input, and damaged records, get a message and no traceback."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness.cli import main
from harness.runs import RunFolder
from tests.runs.helpers import make_run
from tests.runs.in_process import command, one_rank_here, train, write_project

LONG = "x" * 300


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path)
    with one_rank_here():
        yield


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    make_run(tmp_path / "runs/a", name="试验")
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    monkeypatch.setattr(sys, "argv", ["harness", "ls"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert rb"\u8bd5\u9a8c" in stdout.buffer.getvalue()


def test_a_warning_of_ours_comes_without_its_source_line(tmp_path):
    make_run(tmp_path / "a")
    RunFolder("a").update(project=str(tmp_path / "gone"))
    words = ["check", "a/config.yaml", "--set", "unknown=1"]
    done = subprocess.run([sys.executable, "-m", "harness", *words], capture_output=True, text=True)
    assert done.stderr.startswith(f"The project {tmp_path}/gone is gone")
    assert "warnings.warn" not in done.stderr


@pytest.mark.parametrize(
    "words",
    [
        ["run", "experiment.yaml", "--output", LONG],
        ["run", "experiment.yaml", "--output", LONG, "--resume"],
        ["run", LONG],
        ["show", LONG],
        ["export", str(Path(__file__).parents[1] / "stored/format-1"), f"{LONG}.pt"],
    ],
)
def test_a_name_that_is_too_long(words):
    result = command(*words)
    assert result.code == 2 and ("too long" in result.text or "does not exist" in result.text)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("entrypoint=os:getcwd", "takes no context"),
        ("checkpoint_storage=nope://x", "Cannot open nope://x"),
        ("resources.slots_per_trial=100000", "must be at most 4096"),
    ],
)
@pytest.mark.parametrize("verb", ["check", "run"])
def test_a_setting_that_cannot_work(verb, setting, message):
    result = command(verb, "experiment.yaml", "--set", setting)
    assert result.code == 2 and message in result.text
    assert not Path("runs").exists()


def test_more_ranks_than_a_machine_can_hold():
    result = train("experiment.yaml", "a", 2, "resources.slots_per_trial=4000")
    assert result.code == 2 and "ranks start on one machine" in result.text


@pytest.mark.parametrize("config", [None, {}, {"hyperparameters": {}, "searcher": 3}])
def test_a_record_without_its_config(tmp_path, config):
    record = make_run(tmp_path / "runs/a").record() | {"config": config}
    Path("runs/a/run.json").write_text(json.dumps(record))
    results = [command("show", "runs/a"), command("export", "runs/a", "a.pt")]
    for result in [*results, train("experiment.yaml", "runs/a", 2)]:
        assert result.code == 2 and "run.json is damaged: config" in result.text
    assert "unreadable" in command("ls").text


@pytest.mark.parametrize("content", ["{", '{"format": 1, "git": {"commit": 3}}'])
def test_a_damaged_provenance_blocks_nothing(tmp_path, content):
    make_run(tmp_path / "a"), make_run(tmp_path / "b")
    Path("a/provenance.json").write_text(content)
    result = command("show", "a")
    assert result.code == 0 and "provenance.json is damaged" in result.text
    assert command("compare", "a", "b").code == command("report", "a").code == 0
