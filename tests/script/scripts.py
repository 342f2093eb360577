"""Scripts as people write them. Each also runs on `Serial`, which is nothing but PyTorch."""

import copy

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from tests.exactness import serial
from tests.exactness.patterns import mlp, sgd

DATA = TensorDataset(*serial.make_data(15))


class Serial:
    """What a script's calls stood for before it was converted."""

    epochs = range

    def wrap_model(self, anything):
        return anything

    wrap_optimizer = batches = wrap_model

    def track(self, **ignored):
        pass

    log = track

    @torch.no_grad()
    def validate(self, loader, evaluate_batch):
        return {k: float(v) for k, v in evaluate_batch(loader.dataset[:]).items()}


def run_serially(script):
    torch.manual_seed(0)
    return script(Serial())


class Parts:
    def __init__(self, context, model=None):
        self.context, self.loader = context, DataLoader(DATA, 4)
        self.model = context.wrap_model(model or mlp())
        self.optimizer = context.wrap_optimizer(sgd(self.model.parameters()))

    def train(self, batch):
        loss = mse_loss(self.model(batch[0]), batch[1])
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.context.log(loss=loss)
        return loss

    def train_epoch(self, loader=None):
        for batch in self.context.batches(self.loader if loader is None else loader):
            self.train(batch)

    def validate(self):
        def evaluate(batch):
            return {"loss": mse_loss(self.model(batch[0]), batch[1])}

        return self.context.validate(self.loader, evaluate)["loss"]

    def weights(self):
        return [p.detach().clone() for p in self.model.parameters()]


def code_around_each_epoch(context):
    parts = Parts(context)
    before, after = (
        ExponentialLR(parts.optimizer, 0.9),
        ReduceLROnPlateau(parts.optimizer, "max", patience=0),
    )
    state = {"epochs": 0, "losses": []}
    context.track(before=before, after=after, state=state)
    first = parts.validate()
    for epoch in context.epochs(3):
        state["epochs"] += 1
        if epoch:
            before.step()
        if epoch == 1:
            parts.model[0].requires_grad_(False)
        parts.train_epoch()
        state["losses"].append(parts.validate())
        after.step(state["losses"][-1])
    return parts.weights(), state, first


def two_loops(context):
    parts = Parts(context)
    for _ in context.epochs(1):
        parts.train_epoch()
    between = parts.validate()
    parts.optimizer = context.wrap_optimizer(
        torch.optim.Adam(parts.model.parameters(), between / 50)
    )
    scheduler, average = ExponentialLR(parts.optimizer, 0.5), copy.deepcopy(parts.model)
    context.track(scheduler=scheduler, average=average)
    for _ in context.epochs(2):
        parts.train_epoch(DataLoader(DATA, 5))
        scheduler.step()
        for mean, p in zip(average.parameters(), parts.model.parameters(), strict=True):
            mean.data.lerp_(p.data, 0.5)
    return parts.weights(), [p.detach() for p in average.parameters()]


def a_second_model(context):
    first = Parts(context)
    first.train_epoch()
    second = Parts(context, copy.deepcopy(first.model))
    for _ in context.epochs(2):
        second.train_epoch()
    return first.weights(), second.weights()


def breaks(context):
    parts = Parts(context)
    for epoch in context.epochs(9):
        for batch in context.batches(parts.loader):
            if epoch == 0 and torch.isin(batch[0], DATA.tensors[0][8:]).all():
                break
            parts.train(batch)
            if epoch == 1 and torch.isin(batch[0], DATA.tensors[0][4:]).all():
                break
        if epoch == 2:
            break
    for _ in context.epochs(1):
        parts.train_epoch()
    return parts.weights()


def two_passes_in_an_epoch(context):
    parts, other = Parts(context), DataLoader(Subset(DATA, range(6)), 3)
    for _ in context.epochs(2):
        parts.train_epoch()
        parts.train_epoch(other)
    return parts.weights()


def without_epochs(context):
    parts = Parts(context)
    scheduler = ExponentialLR(parts.optimizer, 0.5)
    context.track(scheduler=scheduler)
    losses = []
    for _ in range(3):
        parts.train_epoch()
        losses.append(parts.validate())
        scheduler.step()
    return parts.weights(), losses


def validates_among_the_batches(context):
    parts, state = Parts(context), {"step": 0, "losses": []}
    context.track(state=state)
    for _ in context.epochs(3):
        for batch in context.batches(parts.loader):
            parts.train(batch)
            state["step"] += 1
            if state["step"] % 3 == 0:
                state["losses"].append(parts.validate())
    return parts.weights(), state


def goes_on_after_an_exception(context):
    parts = Parts(context)
    for _ in context.epochs(3):
        try:
            for batch in context.batches(parts.loader):
                parts.train(batch)
                if torch.isin(batch[0], DATA.tensors[0][8:]).all():
                    raise TimeoutError
        except TimeoutError:
            pass
    return parts.weights()


class Drifting(IterableDataset):
    """Has no length, and a state that runs on from epoch to epoch."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter((x * self.passes, y) for x, y in DATA)


def reads_a_stream(context):
    parts, loader = Parts(context), DataLoader(Drifting(), 4)
    for _ in context.epochs(2):
        parts.train_epoch(loader)
    parts.train_epoch(loader)
    return parts.weights()


def draws_at_random(context):
    """It has no serial twin: the order and the dropout are the harness's."""
    parts = Parts(context, nn.Sequential(nn.Dropout(0.2), mlp()))
    for _ in context.epochs(3):
        chosen = context.distributed.broadcast(torch.randperm(15)[:14].tolist())
        generator = torch.Generator().manual_seed(1)
        parts.train_epoch(DataLoader(Subset(DATA, chosen), 4, shuffle=True, generator=generator))
        parts.validate()
    return parts.weights()


WITH_SERIAL_TWIN = [
    code_around_each_epoch,
    two_loops,
    reads_a_stream,
    a_second_model,
    breaks,
    two_passes_in_an_epoch,
    without_epochs,
    validates_among_the_batches,
    goes_on_after_an_exception,
]
