"""The Weights & Biases callback, against wandb itself, offline."""

import json
import re
import struct
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch

import harness
from harness.collectives import SingleProcess
from harness.errors import HarnessError
from harness.runs import read_metrics
from tests.jobs import run_job
from tests.search.experiments import cue, line, run
from tests.search.trials import Line

TRACKED = {"tracker": {"callback": "wandb", "args": {"mode": "offline", "tags": ["vision"]}}}
_BLOCK, _FILE_HEADER, _PART_HEADER = 32768, 7, struct.Struct("<4xHB")
_WHOLE, _LAST = 1, 4


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / "home"))
    yield
    import wandb

    wandb.teardown()


@dataclass
class Recorded:
    """What one start of a trial has left for `wandb sync`."""

    files: Path
    run: object
    rows: list[dict]
    exit_code: int


def records(path):
    """A `.wandb` file is a LevelDB log, whose records are cut at the ends of its blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = path.read_bytes(), _FILE_HEADER, b""
    while at < len(content):
        if (rest := -at % _BLOCK) < _PART_HEADER.size:
            at += rest
        length, kind = _PART_HEADER.unpack_from(content, at)
        at += _PART_HEADER.size + length
        parts += content[at - length : at]
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(parts)
            parts = b""


def recorded(folder):
    starts = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda p: p.stat().st_mtime):
        found = list(records(path))
        rows = [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
            for record in found
            if (items := record.history.item)
        ]
        opened = next(record.run for record in found if record.HasField("run"))
        ended = next(record.exit for record in found if record.HasField("exit"))
        starts.append(Recorded(path.parent / "files", opened, rows, ended.exit_code))
    return starts


def series(starts, key):
    return [(row["batches"], row[key]) for start in starts for row in start.rows if key in row]


def assert_has_every_loss(starts, folder):
    rows = list(read_metrics(folder / "metrics.jsonl"))
    for kind in "training", "validation":
        expected = [(row["batches"], row["metrics"]["loss"]) for row in rows if row["kind"] == kind]
        assert [batches for batches, _ in expected] == [4, 8, 12, 16]
        assert series(starts, f"{kind}/loss") == expected


def test_a_trial_is_one_wandb_run_across_ranks_and_a_resume(tmp_path, capsys):
    experiment = line(
        entrypoint="tests.search.trials:Illustrated",
        callbacks=TRACKED,
        min_validation_period={"batches": 4},
        checkpoint_policy="all",
        data=cue(tmp_path, "raise", batch=10),
    )
    with pytest.raises(HarnessError, match="a passing fault"):
        run(experiment, folder := tmp_path / "run")
    harness.run(experiment, output=folder, resume=True, overrides=["resources.slots_per_trial=2"])
    assert not re.findall(r".*(?:callbacks\[|Cannot write).*\n?.*", capsys.readouterr().out)

    first, second = starts = recorded(folder)
    assert (first.exit_code, second.exit_code) == (1, 0)
    assert first.run.run_id == second.run.run_id
    assert (first.run.project, list(first.run.tags)) == ("line", ["vision"])
    assert {item.key: item.value_json for item in first.run.config.update}["lr"] == "0.05"
    assert_has_every_loss(starts, folder)
    for key in "_./inputs", "note", "matrix":
        assert [step for step, _ in series(starts, f"validation/{key}.path")] == [4, 8, 12, 16]

    def last_file(key):
        return (second.files / series(starts, f"validation/{key}.path")[-1][1]).read_bytes()

    (image,) = folder.glob("media/00000016-*.png")
    assert last_file("_./inputs") == image.read_bytes()
    assert b"<pre>&lt;b&gt;text&lt;/b&gt;</pre>" in last_file("note")
    assert json.loads(last_file("matrix"))["data"] == torch.eye(2).tolist()


def test_added_at_a_resume_it_gets_the_earlier_rows_and_changes_no_weight(tmp_path):
    train = partial(run_job, SingleProcess(), Line)
    settings = partial(line, min_validation_period={"batches": 4})
    train(settings({"max_length": {"batches": 8}}), tmp_path)
    result = train(settings(callbacks=TRACKED), tmp_path)
    assert result.notices == []
    torch.testing.assert_close(result.found, train(settings()).found, rtol=0, atol=0)
    assert_has_every_loss(recorded(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"projet": "digits"}, "unexpected keyword argument 'projet'"),
        ({"project": "a/b"}, "Invalid project name"),
        ({"id": "mine"}, "Remove `id`"),
    ],
)
def test_bad_arguments_are_refused_before_training(arguments, message, tmp_path):
    callbacks = {"tracker": {"callback": "wandb", "args": arguments}}
    assert message in run_job(SingleProcess(), Line, line(callbacks=callbacks), tmp_path)
    assert not list(read_metrics(tmp_path / "metrics.jsonl"))
