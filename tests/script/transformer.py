"""`transformer.py FOLDER BATCH` is killed in that batch. An epoch has 5, and a window 3."""

import math
import signal
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import harness

SETTINGS = {
    "optimizations": {"aggregation_frequency": 3},
    "min_checkpoint_period": {"batches": 4},
    "resources": {"device": "cpu", "cpu_threads": 1},
}


class AwaitsCheckpoints(harness.Callback):
    def on_checkpoint_write_end(self, checkpoint_dir):
        pass


def loss_of(tokens):
    return {"loss": nn.functional.cross_entropy(model(tokens).transpose(1, 2), tokens)}


with harness.init(SETTINGS, output=sys.argv[1], resume=True) as context:
    torch.manual_seed(1)
    loader = DataLoader(torch.randint(9, (20, 5)), 4, shuffle=True)
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.2, batch_first=True)
    model = context.wrap_model(nn.Sequential(nn.Embedding(9, 8), layer, nn.Linear(8, 9)))
    optimizer = context.wrap_optimizer(torch.optim.AdamW(model.parameters(), 0.01))
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 12))
    scaler = context.wrap_scaler(torch.amp.GradScaler("cpu", growth_interval=2))
    state = {"best": math.inf}
    context.track(warm_up=warm_up, state=state, waiting=AwaitsCheckpoints())
    for _ in context.epochs(3):
        for tokens in tqdm(context.batches(loader)):
            scaler.scale(loss_of(tokens)["loss"]).backward()
            if context.current_train_batch() == int(sys.argv[2]):
                signal.raise_signal(signal.SIGKILL)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            warm_up.step()
        state["best"] = min(state["best"], context.validate(loader, loss_of)["loss"])
