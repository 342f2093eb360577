"""A script for launchers to start. `FAULT=kind:batch` strikes the last rank once."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import harness
from tests.exactness import serial
from tests.exactness.patterns import mlp, sgd

SETTINGS = {"optimizations": {"aggregation_frequency": 3}, "min_checkpoint_period": {"batches": 1}}


class AwaitsCheckpoints(harness.Callback):
    def on_checkpoint_write_end(self, checkpoint_dir):
        pass


def strike(context):
    kind, _, batch = os.environ.get("FAULT", "").partition(":")
    is_last_rank = context.distributed.rank == context.distributed.size - 1
    if is_last_rank and str(context.current_train_batch()) == batch != str(first_batch):
        if kind == "raise":
            raise ValueError("bad label")
        signal.raise_signal(getattr(signal, kind))


def loss_of(batch):
    return {"loss": torch.nn.functional.mse_loss(model(batch[0]), batch[1])}


with harness.init(SETTINGS, output="run", resume=True) as context:
    model = context.wrap_model(mlp())
    optimizer = context.wrap_optimizer(
        sgd(model.parameters(), context.get_hparams().get("lr", 0.1))
    )
    loader = DataLoader(TensorDataset(*serial.make_data()), serial.BATCH_SIZE)
    context.track(waiting=AwaitsCheckpoints())
    decay = {"factor": 1.0}
    for _ in context.epochs(4):
        for batch in context.batches(loader):
            first_batch = context.get_initial_batch()
            strike(context)
            (loss_of(batch)["loss"] * decay["factor"]).backward()
            optimizer.step()
            optimizer.zero_grad()
            if "--forgetful" in sys.argv and context.current_train_batch() % 3 == 2:
                decay["factor"] *= 0.9
        context.validate(loader, loss_of)
    if context.distributed.rank == 0:
        torch.save([p.detach() for p in model.parameters()], Path("final.pt"))
