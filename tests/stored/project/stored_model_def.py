"""The stored run of a Determined project."""

import torch
from determined import pytorch
from stored_parts import must_break_off, network, points
from torch.nn import functional as F

from harness import HarnessError


class Epochs(pytorch.PyTorchCallback):
    count = 0

    def on_training_epoch_end(self, epoch_idx):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state_dict):
        self.count = state_dict["count"]


class Regression(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(network())
        self.optimizer = context.wrap_optimizer(torch.optim.Adam(self.model.parameters(), 0.01))
        decay = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, gamma=0.9)
        context.wrap_lr_scheduler(decay, pytorch.LRScheduler.StepMode.STEP_EVERY_BATCH)

    def build_callbacks(self):
        return {"epochs": Epochs()}

    def build_training_data_loader(self):
        return pytorch.DataLoader(points(24), self.context.get_per_slot_batch_size(), shuffle=True)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(points(8), 4)

    def train_batch(self, batch, epoch_idx, batch_idx):
        if must_break_off(self.context, batch_idx):
            raise HarnessError("broken off")
        metrics = self.evaluate_batch(batch)
        self.context.backward(metrics["loss"])
        self.context.step_optimizer(self.optimizer)
        return metrics

    def evaluate_batch(self, batch):
        return {"loss": F.mse_loss(self.model(batch[0]), batch[1])}
