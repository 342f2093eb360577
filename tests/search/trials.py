"""A tiny real trial that can be made to fail, or to be interrupted, on cue."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import harness
from harness.errors import InvalidHP


def points(size, seed):
    inputs = torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs @ torch.tensor([[1.0], [-2.0], [0.5]]))


class Line(harness.Trial):
    """Four batches an epoch. `data.cue` names a batch at which to act, once only."""

    def __init__(self, context):
        self.context = context
        self.fate = context.get_hparams().get("fate")
        if self.fate == "invalid":
            raise InvalidHP("this fate is not allowed")
        self.model = context.wrap_model(nn.Linear(3, 1))
        self.optimizer = context.build_optimizer("main", self.model)

    def build_training_data_loader(self):
        size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(points(32, seed=0), batch_size=size, shuffle=True)

    def build_validation_data_loader(self):
        return harness.DataLoader(points(16, seed=1), batch_size=8)

    def train_batch(self, batch, epoch_idx, batch_idx):
        if self.fate == "raise":
            raise ValueError("the trial's own fault")
        self.act_on_cue(batch_idx)
        loss = self.loss(batch) * (float("nan") if self.fate == "diverge" else 1)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch):
        return {"loss": self.loss(batch), "told": float(os.environ.get("TOLD", 0))}

    def loss(self, batch):
        inputs, targets = batch
        return nn.functional.mse_loss(self.model(inputs), targets)

    def act_on_cue(self, batch_idx):
        cue = self.context.get_data_config().get("cue")
        if not cue or (cue["trial"], cue["batch"]) != (self.context.get_trial_id(), batch_idx):
            return
        if Path(cue["marker"]).exists():
            return
        Path(cue["marker"]).touch()
        if cue["act"] == "raise":
            raise RuntimeError("a passing fault")
        if cue["act"] == "wait":
            time.sleep(300)
        if cue["act"] == "preempt":  # As a scheduler does: both the command and its rank.
            os.kill(int(os.environ["TEST_PID"]), signal.SIGUSR1)
            os.kill(os.getpid(), signal.SIGUSR1)


class Illustrated(Line):
    def __init__(self, context):
        super().__init__(context)
        self.matrix = context.wrap_reducer(sum, "matrix")

    def evaluate_batch(self, batch, batch_idx):
        if batch_idx == 0:
            self.context.log_image("../inputs", batch[0])
            self.context.log_text("note", "<b>text</b>")
            if self.context.distributed.rank == 0:
                self.matrix.update(torch.eye(2))
        return super().evaluate_batch(batch)
