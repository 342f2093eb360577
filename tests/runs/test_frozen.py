"""Frozen weights are written once, and yet each checkpoint is whole by itself."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from harness.runs.checkpoints import CheckpointStore, DamagedCheckpoint, open_checkpoint
from tests.jobs import assert_same_weights
from tests.runs.test_store import flip_a_bit, save, value_of
from tests.training.trials import Simple, settings, train_here, until

FROZEN = [torch.arange(100.0)]
MEGABYTE = 1 << 20


def frozen_file(location):
    [file] = Path(location).glob("frozen-*")
    return file


def bytes_on_disk(folder):
    files = map(Path.stat, folder.glob("checkpoints/*/*"))
    return sum({each.st_ino: each.st_size for each in files}.values())


class Adapted(Simple):
    """A megabyte of frozen weights and one of buffers, on which its loss depends."""

    def make_model(self):
        model = super().make_model()
        model.base = nn.Parameter(torch.rand(MEGABYTE // 4), requires_grad=False)
        model.register_buffer("table", torch.rand(MEGABYTE // 4))
        return model

    def loss(self, batch):
        return super().loss(batch) * (self.model.base[-1] + self.model.table[-1])


class Nudged(Adapted):
    """Changes one bit of its frozen weights, in a way that torch does not count."""

    def train_batch(self, batch, epoch_idx, batch_idx):
        if batch_idx == 2:
            self.model.base.data.numpy().view("int32")[-1] ^= 1
        return super().train_batch(batch, epoch_idx, batch_idx)


@pytest.mark.parametrize("wrappers", [[], ["ema"]])
@pytest.mark.parametrize(("trial", "megabytes"), [(Adapted, 2), (Nudged, 3)])
def test_a_run_writes_each_version_once(tmp_path, trial, megabytes, wrappers):
    config = settings(6, {"wrappers": wrappers}, checkpoint_storage={"save_trial_latest": 9})
    train_here(*until(1, trial, config, tmp_path, overshoot=3))
    resumed, whole = train_here(trial, config, tmp_path), train_here(trial, config)
    assert_same_weights([resumed], whole.found, 0)
    assert len(list(tmp_path.glob("checkpoints/*"))) == 5
    assert bytes_on_disk(tmp_path) // MEGABYTE == megabytes


def test_a_checkpoint_is_whole_without_the_one_that_wrote_its_file(tmp_path):
    store = CheckpointStore(tmp_path / "store", keep_latest=1)
    inodes = {frozen_file(save(store, n, frozen=FROZEN)).stat().st_ino for n in (1, 2, 3)}
    assert (len(inodes), store.committed()) == (1, [3])
    moved = shutil.copytree(store.latest(pytest.fail).location, tmp_path / "elsewhere")
    shutil.rmtree(store.location)
    assert open_checkpoint(moved).load("models")[0][0].equal(FROZEN[0])


@pytest.mark.parametrize("batches", [2, 1], ids=["new", "replacing"])
@pytest.mark.parametrize("harm", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, 9)])
def test_damage_is_not_inherited(tmp_path, harm, batches):
    store = CheckpointStore(tmp_path)
    harm(frozen_file(save(store, 1, frozen=FROZEN)))
    save(store, batches, frozen=FROZEN)
    assert store.latest(pytest.fail).load("models")[0][0].equal(FROZEN[0])


def test_a_missing_file_costs_one_checkpoint_and_a_changed_one_all_that_share_it(tmp_path):
    store, messages = CheckpointStore(tmp_path, keep_latest=3), []
    first, second, third = (frozen_file(save(store, n, frozen=FROZEN)) for n in (1, 2, 3))
    third.unlink()
    assert value_of(store.latest(messages.append)) == 2
    assert f"{third.name} is missing" in messages[0]
    whole = first.read_bytes()
    flip_a_bit(second)
    with pytest.raises(DamagedCheckpoint, match=f"(?s)(?:{first.name} does not match.*){{2}}"):
        store.latest(pytest.fail)
    third.write_bytes(whole)  # from a backup of any checkpoint
    assert value_of(CheckpointStore(tmp_path).latest(pytest.fail)) == 3


def test_writing_over_a_link_leaves_its_other_names_alone(tmp_path):
    store = CheckpointStore(tmp_path / "store")
    first, second = (save(store, n, frozen=FROZEN) for n in (1, 2))
    checkpoint = open_checkpoint(first)
    checkpoint.copy_to(open_checkpoint(second).storage)
    checkpoint.verify()


def test_without_hard_links_the_file_is_written_again(tmp_path, monkeypatch):
    def refuse(*paths):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    store = CheckpointStore(tmp_path)
    files = [frozen_file(save(store, n, frozen=FROZEN)) for n in (1, 2)]
    assert not files[0].samefile(files[1])
    assert store.latest(pytest.fail).load("models")[0][0].equal(FROZEN[0])


def test_saving_a_batch_again_drops_the_file_that_it_no_longer_has(tmp_path):
    store = CheckpointStore(tmp_path)
    old = frozen_file(save(store, 1, frozen=FROZEN))
    assert frozen_file(save(store, 1, frozen=[-FROZEN[0]])) != old
