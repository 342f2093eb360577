"""The trials of the stored runs. They use the public surface alone, and must stay as they are."""

import os
import random
import signal

import numpy as np
import torch
from stored_parts import filled, must_break_off, network, points
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import StepLR
from torch.utils.checkpoint import checkpoint

import harness


class Waits(harness.Callback):
    def on_checkpoint_write_end(self, checkpoint_dir):
        """Being defined, it lets no rank break off while the checkpoint is still being written."""


class Plain(harness.Trial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(self.make_model())
        self.optimizer = self.make_optimizer()

    def make_model(self):
        return network()

    def make_optimizer(self):
        return self.context.build_optimizer("main", self.model)

    def build_callbacks(self):
        return {"waits": Waits()}

    def build_training_data_loader(self):
        return harness.DataLoader(points(23), self.context.get_per_slot_batch_size(), shuffle=True)

    def build_validation_data_loader(self):
        return harness.DataLoader(points(8), 4)

    def train_batch(self, batch, epoch_idx, batch_idx):
        if must_break_off(self.context, batch_idx):
            self.break_off()
        loss = self.loss(*batch)
        self.train(loss, batch, batch_idx)
        return {"loss": loss}

    def break_off(self):
        raise harness.HarnessError("broken off")

    def loss(self, x, y):
        return F.mse_loss(self.model(x), y)

    def train(self, loss, batch, index):
        loss.backward()
        self.context.step_optimizer(self.optimizer)

    def evaluate_batch(self, batch):
        return {"loss": self.loss(*batch)}


class EditsGrad(Plain):
    def train(self, loss, batch, index):
        loss.backward()
        for parameter in self.model.parameters():
            parameter.grad.data.clamp_(-0.02, 0.02)
        self.context.step_optimizer(self.optimizer)


class CarriesGrad(Plain):
    def train(self, loss, batch, index):
        loss.backward()
        if index % 2:
            self.context.step_optimizer(self.optimizer)


class NoisySgd(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        self.param_groups[0]["params"][0].add_(1e-3 * torch.rand(()))


class Irregular(Plain):
    """Has sparse, loose, late and shared parameters, zeroed gradients, and a step that draws."""

    def make_optimizer(self):
        self.table = self.context.wrap_model(filled(nn.Embedding(5, 3, sparse=True)))
        of_table = torch.optim.SGD(self.table.parameters(), 0.1)
        self.of_table = self.context.wrap_optimizer(of_table, aggregation_frequency=2)
        self.gain = torch.ones((), dtype=torch.float64, requires_grad=True)
        self.model[0].requires_grad_(False)
        parameters = [self.gain, *self.model[2:].parameters()]
        return self.context.wrap_optimizer(NoisySgd(parameters, 0.05, momentum=0.9))

    def loss(self, x, y):
        hidden = self.model[:2](x + self.table((x[:, 0].abs() * 4).long()))
        for _ in range(2):
            hidden = checkpoint(self.model[2:4], hidden, use_reentrant=hidden.requires_grad)
        return F.mse_loss(self.model[4](hidden) * self.gain, y)

    def train(self, loss, batch, index):
        loss.backward()
        self.context.step_optimizer(self.of_table)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        if index == 2:
            self.model[0].requires_grad_(True)
            self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 0.02})


class Overflows(Plain):
    def train(self, loss, batch, index):
        super().train(loss * (torch.inf if index == 1 else 1), batch, index)


class Scaled(Plain):
    def __init__(self, context):
        super().__init__(context)
        self.scaler = context.wrap_scaler(torch.amp.GradScaler("cpu", growth_interval=2))

    def train(self, loss, batch, index):
        self.scaler.scale(loss * (torch.inf if index == 1 else 1)).backward()
        self.context.step_optimizer(self.optimizer, scaler=self.scaler)
        self.scaler.update()


class TwoTasks(Plain):
    def train(self, loss, batch, index):
        x, y = batch
        self.context.backward([loss, self.loss(x, 0.5 - y)])
        self.context.step_optimizer(self.optimizer)


class Tally(harness.Callback):
    def __init__(self):
        self.epochs, self.note = [], None

    def on_training_epoch_start(self, epoch_idx):
        self.epochs.append(epoch_idx)
        self.note = self.note or f"first met in epoch {epoch_idx}"

    def on_checkpoint_save_start(self, checkpoint):
        checkpoint["note"] = self.note

    def on_checkpoint_load_start(self, checkpoint):
        self.note = checkpoint["note"]

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state_dict):
        self.epochs = state_dict["epochs"]


class Total(harness.MetricReducer):
    def reset(self):
        self.total = torch.zeros((), dtype=torch.float64)

    def per_slot_reduce(self):
        return self.total

    def cross_slot_reduce(self, per_slot_metrics):
        return sum(per_slot_metrics)


class Stateful(Plain):
    """Has schedulers, reducers, a callback, buffers, modes, random draws and state of its own."""

    def __init__(self, context):
        super().__init__(context)
        for mode in harness.LRScheduler.StepMode:
            context.wrap_lr_scheduler(StepLR(self.optimizer, 2, gamma=0.9), mode)
        self.by_hand = StepLR(self.optimizer, 3, gamma=0.9)
        self.total = context.wrap_reducer(Total(), "total", for_validation=False)
        self.median = context.wrap_reducer(lambda rows: torch.cat(rows).median(), "median")
        self.level = 1.0

    def make_model(self):
        return network(nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten())

    def build_callbacks(self):
        return super().build_callbacks() | {"tally": Tally()}

    def train(self, loss, batch, index):
        x, y = batch
        self.total.total += y.sum()
        self.median.update(x[:, 0])
        self.level = (self.level + random.random() + np.random.rand() + torch.rand(()).item()) / 3
        super().train(loss * self.level, batch, index)
        self.by_hand.step()
        if index == 5:
            self.model[2].eval()

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class Preempted(Plain):
    def break_off(self):
        """As a scheduler does, signal both the command and its rank."""
        if self.context.get_trial_id() == self.context.get_data_config()["trial"]:
            os.kill(int(os.environ["COMMAND_PID"]), signal.SIGUSR1)
            os.kill(os.getpid(), signal.SIGUSR1)
