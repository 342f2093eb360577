"""Batches, the display and a default device, in runs on a device."""

from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch

import harness
from harness.training import reporting
from harness.training.data import batches
from tests.caching import once
from tests.jobs import assert_same_weights, on_ranks, run_job
from tests.training.trials import Simple, TwoTasks, settings


@dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor
    positions: torch.Tensor


class OwnBatch:
    """Pins and moves itself."""

    def __init__(self, parts):
        self.parts, self.was_pinned = parts, False

    def pin_memory(self):
        self.was_pinned = True
        return self

    def to(self, device):
        self.parts = [part.to(device) for part in self.parts]
        return self


class Expanded(Simple):
    """Its workers' batches have a tensor with a stride of 0."""

    workers, pins = 1, False

    def collate(self, samples):
        x, y = torch.utils.data.default_collate(samples)
        return Batch(x, y, torch.arange(4).expand(len(x), -1))

    def build_training_data_loader(self):
        size = self.context.get_per_slot_batch_size()
        options = {"num_workers": self.workers, "pin_memory": self.pins}
        return harness.DataLoader(self.data, size, True, collate_fn=self.collate, **options)

    def train_batch(self, batch, epoch_idx, batch_idx):
        assert batch.positions.tolist() == [[0, 1, 2, 3]] * len(batch.x)
        return super().train_batch((batch.x, batch.y), epoch_idx, batch_idx)


class ExpandedHere(Expanded):
    workers = 0


class PinsItself(Expanded):
    pins = True

    def collate(self, samples):
        return OwnBatch(torch.utils.data.default_collate(samples))

    def train_batch(self, batch, epoch_idx, batch_idx):
        assert batch.was_pinned == self.pins
        return Simple.train_batch(self, batch.parts, epoch_idx, batch_idx)


class NotAskedToPin(PinsItself):
    pins = False


class Tasks(TwoTasks, Simple):
    pass


class OnDefaultDevice(Tasks):
    """The weights and the data are made before it is set, and so are the same."""

    def __init__(self, context):
        super().__init__(context)
        self.data = torch.utils.data.TensorDataset(self.data.x, self.data.y)
        torch.set_default_device(self.default(context))

    def default(self, context):
        return context.device

    def build_validation_data_loader(self):
        return harness.DataLoader(self.data, 8)


class WithoutDefaultDevice(OnDefaultDevice):
    def default(self, context):
        return None


class KeepsLosses(Simple):
    losses = ()

    def train_batch(self, batch, epoch_idx, batch_idx):
        metrics = super().train_batch(batch, epoch_idx, batch_idx)
        self.losses = [*self.losses, metrics["loss"].detach()]
        return metrics

    def found(self):
        return [loss.item() for loss in self.losses]


LOADERS = [Expanded, ExpandedHere, PinsItself, NotAskedToPin]


def train(c, link):
    found = {trial: run_job(c, trial, settings(4)) for trial in [Simple, *LOADERS]}
    for trial in OnDefaultDevice, WithoutDefaultDevice:
        found[trial] = run_job(c, trial, settings(6, {"combine": "pcgrad"}, frequency=2))
        torch.set_default_device(None)

    shown = []
    with (
        patch.object(reporting, "_SECONDS_BETWEEN_UPDATES", 0),
        patch.object(reporting, "Progress", lambda *fields: shown.append(fields[3].get("loss"))),
    ):
        losses = run_job(c, KeepsLosses, settings(12)).found
    return found | {"display": (shown, losses)}


@once
def trained():
    first, second = on_ranks(train, 2, "torch", "stand-in")
    return {name: [first[name], second[name]] for name in first}


@pytest.mark.parametrize("trial", LOADERS)
def test_any_batch_reaches_the_device(trial):
    assert_same_weights(trained()[trial], trained()[Simple][0].found)


def test_a_default_device_changes_nothing():
    assert_same_weights(trained()[OnDefaultDevice], trained()[WithoutDefaultDevice][0].found)


def test_batches_are_pinned_in_whatever_holds_them():
    def pin(c, link):
        expanded = torch.arange(3).expand(2, -1)
        data = batches.pinned({"a": [Batch(expanded, torch.ones(4, 3).t(), None)], "b": "text"})
        [batch] = data["a"]
        return batch.x.is_pinned(), batch.y.is_pinned(), batch.x.equal(expanded), batch.y.stride()

    assert on_ranks(pin, 1, "torch", "stand-in") == [(True, True, True, (1, 3))]


def test_the_display_shows_a_recent_loss():
    shown, losses = trained()["display"][0]
    assert shown[0] is None  # It has not arrived.
    for batch in range(2, len(losses)):
        assert shown[batch] in losses[max(batch - 4, 0) : batch]
