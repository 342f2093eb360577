"""The five small examples as plain serial loops. Nothing here imports the harness."""

import math
import random
import runpy
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from fastai import optimizer as fastai
from fastai.callback import schedule as _patches_learner  # noqa: F401
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

EXAMPLES = Path(__file__).parents[2] / "examples"
# Neither 2 nor 3 ranks divide a batch, an epoch's last batch has one sample, and windows of
# three batches run on across epochs and end in a short one.
SAMPLES, BATCH_SIZE, EPOCHS = 29, 7, 4
BATCHES = EPOCHS * math.ceil(SAMPLES / BATCH_SIZE)


@contextmanager
def seeded_in_float64():
    torch.set_default_dtype(torch.float64)
    random.seed(0)
    torch.manual_seed(0)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def epoch_of_batches():
    pixels, labels = load_digits(return_X_y=True)
    rows = [row for row in range(len(labels)) if row % 5][:SAMPLES]
    images, labels = torch.tensor(pixels[rows]) / 16, torch.tensor(labels[rows])
    return list(zip(images.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True))


class Loop:
    """Gives the batches, and steps each optimizer once per window, on its weighted mean."""

    def __init__(self, frequency):
        self.frequency = frequency
        self.records = {}

    def __iter__(self):
        batches = epoch_of_batches()
        for self.index in range(BATCHES):
            self.epoch, place = divmod(self.index, len(batches))
            self.samples = len(batches[place][0])
            yield batches[place]

    def cosine(self):
        progress = (self.index // self.frequency) / math.ceil(BATCHES / self.frequency)
        return (1 + math.cos(math.pi * progress)) / 2

    def decay(self):
        return 0.995**self.index

    def step(self, optimizer, module):
        records = self.records.setdefault(module, [])
        grads = {p: p.grad.clone() for p in module.parameters() if p.grad is not None}
        records.append((self.samples, grads))
        if len(records) == self.frequency or self.index == BATCHES - 1:
            total = sum(samples for samples, _ in records)
            for p in module.parameters():
                terms = [grads[p] * (samples / total) for samples, grads in records if p in grads]
                p.grad = sum(terms) if terms else None
            optimizer.step()
            records.clear()


def backward(model, images, labels):
    model.zero_grad()
    F.cross_entropy(model(images), labels).backward()


def plain_class(file, name):
    """One of the classes that stand for other people's code in the examples."""
    return runpy.run_path(str(EXAMPLES / file))[name]


def normed_model():
    return nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 10))


def fastai_optimizer(schedule, loop):
    model = normed_model()
    optimizer = fastai.Adam(model.parameters(), lr=2e-2, wd=0.1)  # the examples' chain of `cbs`
    for images, labels in loop:
        optimizer.set_hyper("lr", 2e-2 * schedule(loop))
        backward(model, images, labels)
        loop.step(optimizer, model)
    return model


def fastai1_wrapper(schedule, loop):
    model = normed_model()
    wrapper = plain_class("fastai1_wrapper/optim_wrapper.py", "OptimWrapper")
    optimizer = wrapper(torch.optim.Adam(model.parameters(), betas=(0.9, 0.99)), wd=0.1)
    for images, labels in loop:
        optimizer.lr = 2e-2 * schedule(loop)
        backward(model, images, labels)
        loop.step(optimizer, model)
    return model


def two_optimizers(loop):
    body, head = nn.Sequential(nn.Linear(64, 64), nn.Tanh()), nn.Linear(64, 10)
    model = nn.Sequential(body, head)
    of_head = torch.optim.SGD(head.parameters(), lr=0.1, momentum=0.9)
    of_body = torch.optim.Adam(body.parameters(), lr=3e-3)
    for images, labels in loop:
        backward(model, images, labels)
        loop.step(of_head, head)
        backward(model, images, labels)
        loop.step(of_body, body)
    return model


def layered_model():
    return nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )


def frozen_layers(loop):
    model = layered_model()
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.2, 0.9, weight_decay=1e-3, nesterov=True)
    for images, labels in loop:
        model[2].requires_grad_(loop.epoch >= 1)
        backward(model, images, labels)
        loop.step(optimizer, model)
    return model


def pcgrad_by_hand(loop):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    pcgrad = plain_class("pcgrad_by_hand/pcgrad.py", "PCGrad")
    optimizer = pcgrad(torch.optim.Adam(model.parameters(), lr=1e-2))
    for images, labels in loop:
        answers = [labels % 2 == 1, labels >= 5, torch.isin(labels, torch.tensor([0, 6, 8, 9]))]
        tasks = zip(model(images).T, answers, strict=True)
        optimizer.pc_backward([F.binary_cross_entropy_with_logits(x, y.double()) for x, y in tasks])
        loop.step(optimizer, model)
    return model


LOOPS = {
    "fastai_optimizer/experiment.yaml": partial(fastai_optimizer, Loop.cosine),
    "fastai_optimizer/by_hand.yaml": partial(fastai_optimizer, Loop.decay),
    "fastai1_wrapper/experiment.yaml": partial(fastai1_wrapper, Loop.cosine),
    "fastai1_wrapper/by_hand.yaml": partial(fastai1_wrapper, Loop.decay),
    "two_optimizers/experiment.yaml": two_optimizers,
    "frozen_layers/experiment.yaml": frozen_layers,
    "pcgrad_by_hand/experiment.yaml": pcgrad_by_hand,
}


def weights_of(model):
    return [parameter.detach() for parameter in model.parameters()]


def train(file, frequency):
    with seeded_in_float64():
        return weights_of(LOOPS[file](Loop(frequency)))


def fit_one_cycle():
    """What one_cycle.yaml describes, done by fastai itself."""
    with seeded_in_float64():
        model = normed_model()
        loader = torch.utils.data.DataLoader(epoch_of_batches(), batch_size=None)
        learner = Learner(
            DataLoaders(loader, [], device="cpu"),
            model,
            loss_func=F.cross_entropy,
            opt_func=fastai.Adam,
            splitter=lambda _: [list(model[index].parameters()) for index in (0, 1, 3)],
        )
        learner.remove_cbs([cb for cb in learner.cbs if cb.name in ("recorder", "progress")])
        learner.fit_one_cycle(EPOCHS, slice(1e-3, 5e-2), wd=0.1)
    return weights_of(model)
