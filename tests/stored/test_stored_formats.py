"""What a release stored opens in every later one. Never write these folders again: add new ones."""

import json
import os
import pkgutil
import shutil
import sys
import tarfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from typer.testing import CliRunner

import harness
from harness.cli import app
from harness.runs import read_metrics
from harness.runs.checkpoints import open_checkpoint
from tests.exactness import serial
from tests.exactness.patterns import Lookahead
from tests.exactness.under_harness import job
from tests.jobs import assert_same_weights, run_jobs
from tests.stored.experiments import ARCHIVE, EXPERIMENTS, PROJECT, RUNS

# Keys that the release did not store, so that a run which it began has no history of them.
ADDED_SINCE = {"first_batches", "later", "samples", "splits", "stream", "windows_dropped"}
ADDED_SINCE |= {"built_with", "calls", "held", "initial_digests", "unit", "whole_groups"}
ADDED_SINCE |= {"piece_sizes", "torchmetrics"}


def unpack(folder):
    with tarfile.open(ARCHIVE) as tar:
        tar.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The folders as the release left them. No test changes these."""
    return unpack(tmp_path_factory.mktemp("stored"))


def leaves(tree, path=()):
    """Each value that holds no others, by its path. The place in a list is a range of one."""
    if isinstance(tree, Mapping):
        items = tree.items()
    elif isinstance(tree, list | tuple):
        items = [(range(place, place + 1), item) for place, item in enumerate(tree)]
    else:
        return {path: tree}
    found = {at: leaf for key, item in items for at, leaf in leaves(item, (*path, key)).items()}
    return found or {path: None}


def keys(tree):
    paths = [[str(key) for key in path if not isinstance(key, range)] for path in leaves(tree)]
    return {"/".join(path[: depth + 1]) for path in paths for depth in range(len(path))}


def state_of(run):
    checkpoint = open_checkpoint(run)
    return {part: checkpoint.load(part) for part in checkpoint.parts}


def rows_of(run):
    rows = read_metrics(run / "metrics.jsonl")
    return [
        row | {"time": 0, "metrics": row["metrics"] | {"samples_per_second": 0}} for row in rows
    ]


def documents_of(folder):
    """The records, journals and manifests in a folder and below, by file name."""
    found = {}
    for name in ("run.json", "search.json", "manifest.json", "journal.jsonl", "metrics.jsonl"):
        for file in folder.rglob(name):
            texts = file.read_text().splitlines() if file.suffix == ".jsonl" else [file.read_text()]
            found.setdefault(name, []).extend(map(json.loads, texts))
    return found


def assert_same_to_rounding(found, expected):
    found, expected = (
        {path: leaf for path, leaf in leaves(tree).items() if ADDED_SINCE.isdisjoint(path)}
        for tree in (found, expected)
    )
    assert found.keys() == expected.keys()
    for path, value in expected.items():
        if isinstance(value, float | torch.Tensor | np.ndarray):
            note = partial("{}: {}".format, path)
            torch.testing.assert_close(found[path], value, rtol=1e-9, atol=1e-9, msg=note)
        else:
            assert found[path] == value, path


def assert_same_run(resumed, unbroken):
    assert_same_to_rounding(state_of(resumed), state_of(unbroken))
    assert_same_to_rounding(rows_of(resumed), rows_of(unbroken))


def assert_no_key_is_lost(old, new):
    assert keys(state_of(old)) - keys(state_of(new)) == set()
    manifests = [documents_of(run)["manifest.json"] for run in (old, new)]
    assert keys(manifests[0]) - keys(manifests[1]) == set()


# Native runs, all in one launch of two ranks


def make_trial(entrypoint, context):
    sys.path.append(str(PROJECT))
    trial = pkgutil.resolve_name(entrypoint)(context)
    train_batch = trial.train_batch

    def train_as_released(batch, epoch_idx, batch_idx):
        # In the stored run, each validation left all ranks with rank 0's buffers.
        for buffer in trial.model.buffers() if batch_idx in (3, 6) else ():
            buffer.copy_(context.distributed.broadcast(buffer))
        return train_batch(batch, epoch_idx, batch_idx)

    if entrypoint.endswith("Stateful"):
        trial.train_batch = train_as_released
    return trial


def make_trial_that_stops(entrypoint, batches, context):
    trial = make_trial(entrypoint, context)
    train_batch = trial.train_batch

    def train_and_ask(batch, epoch_idx, batch_idx):
        context.set_stop_requested(batch_idx + 1 == batches)
        return train_batch(batch, epoch_idx, batch_idx)

    trial.train_batch = train_and_ask
    return trial


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    unpack(root / "resumed")
    return root


@pytest.fixture(scope="module")
def results(folders):
    jobs = {}
    for name, config in RUNS.items():
        trial, unbroken = partial(make_trial, config["entrypoint"]), config | {"data": {}}
        stops = partial(make_trial_that_stops, config["entrypoint"], config["data"]["break_off_at"])
        jobs[name, "resumed"] = trial, config, folders / "resumed" / name
        jobs[name, "broken off"] = trial, config, folders / "broken off" / name
        jobs[name, "unbroken"] = trial, unbroken, folders / "unbroken" / name
        jobs[name, "first part"] = stops, unbroken
    return run_jobs(jobs, 2, "torch")


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_the_state_and_metrics_of_an_unbroken_one(results, folders, name):
    assert_same_weights(results[name, "resumed"], results[name, "unbroken"][0].found)
    assert len(results[name, "resumed"][0].notices) == len(results[name, "unbroken"][0].notices)
    assert_same_run(folders / "resumed" / name, folders / "unbroken" / name)


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_sends_what_the_rest_of_an_unbroken_one_does(results, name):
    """Weights cannot show that the buckets, and what was learnt of the trial, were loaded."""
    first, rest, whole = (
        results[name, part][0].bytes_reduced for part in ("first part", "resumed", "unbroken")
    )
    assert first + rest == whole


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_still_has_every_key(results, stored, folders, name):
    assert results[name, "broken off"] == ["broken off"] * 2
    assert_no_key_is_lost(stored / name, folders / "broken off" / name)


class RefusesToStartOver(Lookahead):
    def train(self, x, y, index):
        assert index >= 7
        super().train(x, y, index)


@pytest.mark.slow
def test_one_rank_resumes_what_two_stored_in_the_middle_of_a_window(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "run")
    jobs = {"": (*job(RefusesToStartOver, 3), folder)}
    # Its first weights were drawn in float32, whose last bit differs from processor to processor.
    assert_same_weights(run_jobs(jobs, 1, "torch")[""], serial.train(Lookahead, 3), 1e-6)


# Through the command


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def run(stored, tmp_path, monkeypatch):
    """Runs an experiment in a copy of the project. The folder `resumed` is the stored one."""
    monkeypatch.chdir(shutil.copytree(PROJECT, tmp_path / "project"))

    def run(name, folder, *flags):
        Path(f"{name}.yaml").write_text(yaml.safe_dump(EXPERIMENTS[name], sort_keys=False))
        if folder == "resumed":
            shutil.copytree(stored / name, folder)
        return command("run", f"{name}.yaml", "--output", folder, "--resume", *flags)

    return run


UNBROKEN = "--set", "data.break_off_at=null"


def test_the_command_resumes_a_run_and_finds_its_config_unchanged(run, results, folders):
    assert "Changed" not in run("two-recipes", "resumed")
    assert_same_run(Path("resumed"), folders / "unbroken/two-recipes")


@pytest.mark.slow
def test_a_determined_project_resumes(run, stored):
    assert "Changed" not in run("determined", "resumed")
    run("determined", "unbroken", *UNBROKEN)
    assert_same_run(Path("resumed"), Path("unbroken"))
    with pytest.raises(harness.HarnessError, match="broken off"):
        run("determined", "broken off")
    assert_no_key_is_lost(stored / "determined", Path("broken off"))
    old, new = documents_of(stored / "determined"), documents_of(Path("broken off"))
    assert keys(old) - keys(new) == set()


@pytest.mark.slow
def test_a_search_resumes_with_no_trial_lost_repeated_or_judged_anew(run, stored):
    assert "Changed" not in run("search", "resumed")
    run("search", "unbroken", *UNBROKEN)
    resumed, unbroken = (documents_of(Path(folder)) for folder in ("resumed", "unbroken"))
    assert_same_to_rounding(resumed["journal.jsonl"], unbroken["journal.jsonl"])
    assert keys(documents_of(stored / "search")) - keys(unbroken) == set()

    trials = json.loads(command("ls", "resumed", "--json"))
    # The third was interrupted before its rung, where it loses to values in the stored journal.
    assert [trial["state"] for trial in trials[:3]] == ["completed", "stopped", "stopped"]
    assert len(trials) == 5
    for name in os.listdir("unbroken/trials"):
        assert_same_run(Path("resumed/trials", name), Path("unbroken/trials", name))
    for record in ("trials/0001/run.json", "trials/0002/run.json"):
        assert Path("resumed", record).read_text() == (stored / "search" / record).read_text()


def test_runs_are_listed_and_shown(stored):
    listed = {
        Path(entry["path"]).name: entry for entry in json.loads(command("ls", stored, "--json"))
    }
    states = {name: entry["state"] for name, entry in listed.items()}
    assert states == dict.fromkeys(EXPERIMENTS, "failed") | {"search": "interrupted"}
    assert (listed["search"]["trials"], listed["sharded"]["ranks"]) == (3, 2)
    for name, state in states.items():
        assert name in command("ls", stored)
        assert state in command("show", stored / name)
    assert "optimizations.shard_optimizer" in command("compare", stored / "ema", stored / "sharded")


def test_runs_are_reported(stored, tmp_path):
    command("report", stored, "--output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert [name for name in EXPERIMENTS if name not in page] == []


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_weights_are_exported(stored, tmp_path, name):
    checkpoint = open_checkpoint(stored / name)
    averaged = "evaluation_models" if name in ("ema", "sharded") else "models"
    for part, flags in (("models", ["--raw"]), (averaged, ["--force"])):
        command("export", stored / name, tmp_path / "weights.safetensors", "--model=0", *flags)
        exported = load_file(tmp_path / "weights.safetensors")
        torch.testing.assert_close(exported, dict(checkpoint.load(part)[0]), rtol=0, atol=0)
