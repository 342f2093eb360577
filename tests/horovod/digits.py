"""A whole script in the usual shape: a sampler, sub-batches, a warm-up, metrics and checkpoints."""

import argparse
import math
from pathlib import Path

import horovod.torch as hvd
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--batches-per-allreduce", type=int, default=3)
args = parser.parse_args()

hvd.init()
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
images = torch.randn(82, 1, 6, 6)
data = TensorDataset(images, images.flatten(1)[:, :3].argmax(1))
sampler = DistributedSampler(data, num_replicas=hvd.size(), rank=hvd.rank())
loader = DataLoader(data, args.batch_size * args.batches_per_allreduce, sampler=sampler)

torch.manual_seed(hvd.rank())
layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1), nn.Flatten()
model = nn.Sequential(*layers, nn.Linear(64, 3))
optimizer = hvd.DistributedOptimizer(
    torch.optim.SGD(model.parameters(), lr=0.02 * hvd.size(), momentum=0.9),
    named_parameters=model.named_parameters(),
    compression=hvd.Compression.none,
    backward_passes_per_step=args.batches_per_allreduce,
    op=hvd.Average,
)

first_epoch, file = 0, args.folder / "checkpoint.pt"
if hvd.rank() == 0 and file.exists():
    checkpoint = torch.load(file)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    first_epoch = checkpoint["epochs"]
first_epoch = hvd.broadcast(torch.tensor(first_epoch), root_rank=0, name="epoch").item()
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)

for epoch in range(first_epoch, args.epochs):
    sampler.set_epoch(epoch)
    losses = []
    for index, (x, y) in enumerate(loader):
        for group in optimizer.param_groups:
            group["lr"] = 0.02 * min(1 + epoch + index / len(loader), hvd.size())
        optimizer.zero_grad()
        for part, labels in zip(x.split(args.batch_size), y.split(args.batch_size), strict=True):
            loss = F.cross_entropy(model(part), labels)
            losses.append(hvd.allreduce(loss.detach(), name="loss").item())
            loss.div_(math.ceil(len(x) / args.batch_size)).backward()
        optimizer.step()
    if hvd.rank() == 0:
        print(f"epoch {epoch} on {hvd.size()} ranks: loss {sum(losses) / len(losses):.6f}")
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        args.folder.mkdir(exist_ok=True)
        torch.save(state | {"epochs": epoch + 1}, file)
hvd.join()
