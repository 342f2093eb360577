"""A checkpoint is whole or absent, and the right ones are kept."""

import errno
import itertools
import json
import math
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch

import harness.runs
from harness.errors import HarnessError, UsageError
from harness.runs.checkpoints import CheckpointStore, DamagedCheckpoint, open_checkpoint
from harness.runs.storage import Storage
from harness.runs.store.encoding import encode
from tests.runs.helpers import exit_code, fork


def save(store, batches, metric=None, value=None, frozen=()):
    value = batches if value is None else value
    state = {"weight": torch.full((4,), value), **dict(enumerate(frozen))}
    parts = {"models": encode([state], "models", [frozen]), "loop": {"value": value}}
    location = store.save(batches, parts, metric=metric, info={"value": value})
    store.wait()
    return location


def value_of(checkpoint):
    """What `save` was given, which every piece must agree on."""
    weights = checkpoint.load("models")[0]["weight"].tolist()
    (value,) = {*weights, checkpoint.load("loop")["value"], checkpoint.info["value"]}
    return value


def kept(store):
    return [int(name.removeprefix("batch-")) for name in Storage(store.location).names()]


def test_an_empty_store_has_no_checkpoint(tmp_path):
    store = CheckpointStore(tmp_path / "none")
    assert (store.latest(pytest.fail), store.best()) == (None, None)


def test_save_returns_before_writing_and_later_changes_do_not_leak_in(tmp_path, monkeypatch):
    may_write, create = threading.Event(), Storage.create
    monkeypatch.setattr(Storage, "create", lambda *args: may_write.wait(60) and create(*args))
    store, stored = CheckpointStore(tmp_path), []
    state = {"weight": torch.zeros(3), "history": [1]}
    location = store.save(5, {"trial": state}, metric=None, info=state, on_stored=stored.append)
    state["weight"] += 1
    state["history"].append(2)
    assert not stored
    may_write.set()
    checkpoint = store.latest(pytest.fail)
    assert stored == [location] == [checkpoint.location]
    assert checkpoint.load("trial")["weight"].tolist() == [0, 0, 0]
    assert checkpoint.load("trial")["history"] == checkpoint.info["history"] == [1]


@pytest.mark.parametrize(
    ("smaller_is_better", "expected", "best"),
    [(True, [2, 4, 6, 7], 0.1), (False, [1, 5, 6, 7], 0.9)],
)
def test_the_latest_and_the_best_are_kept_across_restarts(
    tmp_path, smaller_is_better, expected, best
):
    for batches, metric in enumerate([0.9, 0.1, math.nan, 0.2, 0.8, None, 0.5], 1):
        store = CheckpointStore(tmp_path, keep_best=2, smaller_is_better=smaller_is_better)
        save(store, batches, metric)
    assert kept(store) == expected
    assert store.best() == (str(tmp_path / f"batch-00000000{expected[0]}"), best)


def test_the_newest_is_kept_whatever_the_settings(tmp_path):
    store = CheckpointStore(tmp_path, keep_latest=0, keep_best=0)
    save(store, 1, 0.1)
    save(store, 2, 0.2)
    assert kept(store) == [2]


def test_saving_a_batch_again_replaces_it_and_keeps_its_metric_and_the_users_files(tmp_path):
    store = CheckpointStore(tmp_path)
    location = Path(save(store, 1, metric=0.5, value=10))
    (location / "exported.safetensors").touch()
    save(store, 1, value=11)
    assert value_of(store.latest(pytest.fail)) == 11
    assert store.best() == (str(location), 0.5)
    assert len(list(location.iterdir())) == 6
    assert (location / "exported.safetensors").exists()


@pytest.mark.parametrize("batches", [2, 1], ids=["new", "replacing"])
def test_kill_9_at_any_step_leaves_the_old_checkpoint_or_the_new(tmp_path, batches):
    save(CheckpointStore(tmp_path / "before"), 1, value=10, frozen=(frozen := [torch.ones(9)]))
    changing = {"adopt", "create", "written", "publish", "remove", "remove_all"}

    def save_until_killed(steps):
        def count(frame, event, argument):
            if frame.f_code.co_name in changing and event == "return" and next(steps) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            if frame.f_code.co_name in ("replace", "rm") and event == "call" and next(steps) == 0:
                os.kill(os.getpid(), signal.SIGKILL)

        threading.setprofile(count)
        save(CheckpointStore(root, keep_latest=1), batches, value=20, frozen=frozen)

    found = []
    for step in itertools.count():
        root = shutil.copytree(tmp_path / "before", tmp_path / str(step))
        code = exit_code(fork(lambda step=step: save_until_killed(itertools.count(-step))))
        store = CheckpointStore(root, keep_latest=2)
        found.append(value_of(store.latest(pytest.fail)))
        save(store, 3, frozen=frozen)
        assert [len(list(folder.iterdir())) for folder in root.iterdir()] == [6, 6]
        if code != -signal.SIGKILL:
            break
    assert code == 0
    assert found == sorted(found)
    assert found.count(10) > 10 and found.count(20) > 2


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage", "problem"),
    [
        ("models.safetensors", flip_a_bit, "does not match its checksum"),
        ("models.safetensors", lambda path: os.truncate(path, 9), "has 9 bytes"),
        ("loop.state.json", Path.unlink, "is missing"),
        ("manifest.json", lambda path: os.truncate(path, 0), "cannot be parsed"),
        (
            "manifest.json",
            lambda path: path.write_text(path.read_text().replace('"value": 9', '"value": 8')),
            "does not match its checksum",
        ),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, name, damage, problem):
    store, messages = CheckpointStore(tmp_path), []
    good, bad = save(store, 1, metric=0.5), save(store, 9, metric=0.1)
    damage(Path(bad, name))
    assert value_of(store.latest(messages.append)) == 1
    assert len(messages) == 1 and f"{bad} is damaged: {name} {problem}" in messages[0]
    assert store.best() == (good, 0.5)
    with pytest.raises(DamagedCheckpoint):
        value_of(open_checkpoint(bad))
    # It takes no whole checkpoint's place, and goes once training has passed it.
    save(store, 2)
    save(store, 3)
    assert kept(store) == [1, 2, 3, 9]
    save(store, 10)
    assert kept(store) == [1, 3, 10]


def test_no_change_to_a_file_of_tensors_gets_through_loading(tmp_path):
    """Its header is read before its checksum is known."""
    location = save(CheckpointStore(tmp_path), 1)
    whole = (file := Path(location, "models.safetensors")).read_bytes()
    changed = [
        whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :]
        for at in range(len(whole))
        for bit in (1, 8, 128)
    ]
    for content in [*changed, *(whole[:at] for at in range(len(whole))), whole + b" "]:
        file.write_bytes(content)
        with pytest.raises(DamagedCheckpoint, match=r"models.safetensors (has \d+|does not match)"):
            open_checkpoint(location).load("models")


def test_all_damaged_is_an_error_and_not_a_fresh_start(tmp_path):
    store = CheckpointStore(tmp_path)
    flip_a_bit(Path(save(store, 1), "models.safetensors"))
    with pytest.raises(DamagedCheckpoint, match=r"(?s)batch-000000001.*None is whole"):
        store.latest(pytest.fail)


def test_storage_that_is_down_is_not_taken_for_damage(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    store = CheckpointStore(tmp_path)
    save(store, 1)
    save(store, 2)
    monkeypatch.setattr(Storage, "open", fail)
    with pytest.raises(HarnessError, match=r"Cannot read .*batch-000000002.*Input/output error"):
        store.latest(pytest.fail)


@pytest.mark.parametrize(
    ("found", "words"),
    [(3, "has format 3.*Upgrade"), (0, "format 0, which is unknown"), ("2b", "'2b', which is unk")],
)
def test_an_unknown_format_is_refused_and_not_passed_over(tmp_path, found, words):
    store = CheckpointStore(tmp_path)
    save(store, 1)
    Path(save(store, 2), "manifest.json").write_text(json.dumps({"format": found}))
    with pytest.raises(UsageError, match=words):
        store.latest(pytest.fail)


@pytest.mark.parametrize("batches", [2, 1], ids=["new", "replacing"])
def test_a_full_disk_is_explained_and_costs_no_checkpoint(tmp_path, monkeypatch, batches):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = CheckpointStore(tmp_path, keep_latest=1)
    save(store, 1, value=10)
    before = sorted(tmp_path.rglob("*"))
    with monkeypatch.context() as patch, pytest.raises(HarnessError, match="the disk is full"):
        patch.setattr(os, "fsync", full)
        save(store, batches, value=20)
    assert sorted(tmp_path.rglob("*")) == before
    assert value_of(store.latest(pytest.fail)) == 10
    save(store, batches, value=20)
    assert value_of(store.latest(pytest.fail)) == 20


def test_open_checkpoint_is_public_in_harness_runs(tmp_path):
    assert "open_checkpoint" in harness.runs.__all__
    assert value_of(harness.runs.open_checkpoint(save(CheckpointStore(tmp_path), 3))) == 3
