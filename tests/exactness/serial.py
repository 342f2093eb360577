"""The reference: a plain serial PyTorch loop. Nothing here imports the harness.

Without accumulation a pattern runs on its bare optimizers. With it, `.grad` is recorded at each
`step()`, and the optimizer steps once on the window's weighted mean.
"""

import random

import torch

SAMPLES, BATCH_SIZE, BATCHES, SEED = 29, 7, 14, 0  # so an epoch's last batch has one sample


def make_data(samples=SAMPLES):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(samples, 4, generator=generator, dtype=torch.float64)
    return x, torch.sin(x[:, :2] * 2 + x[:, 2:])


class Kit:
    """What a pattern is given: here, nothing but PyTorch."""

    def __init__(self, frequency, average=True):
        self.frequency, self.average = frequency, average
        self.windows = []
        self.samples = self.weight = 0

    def model(self, model):
        return model

    def optimizer(self, optimizer, frequency=None):
        frequency = frequency or self.frequency
        self.latest = optimizer
        if frequency == 1:
            return optimizer
        self.windows.append(Accumulating(optimizer, frequency, self))
        return self.windows[-1]

    def backward(self, loss, weight=None, retain_graph=False):
        self.weight = self.samples if weight is None else float(weight)
        loss.backward(retain_graph=retain_graph)

    def clip_and_step(self, optimizer, clip):
        if isinstance(optimizer, Accumulating):
            optimizer.__dict__["clip"] = clip
        else:
            clip(parameters_of(optimizer))
        optimizer.step()
        optimizer.zero_grad()

    def all_gather(self, tensor):
        return tensor

    def mean(self, value):
        return value

    def after_each_step(self, action):
        self.latest.register_step_post_hook(lambda *_: action())


def parameters_of(optimizer):
    groups = getattr(optimizer, "param_groups", None) or optimizer.optimizer.param_groups
    return [p for group in groups for p in group["params"]]


class Accumulating:
    def __init__(self, optimizer, frequency, kit):
        by_epoch = frequency if isinstance(frequency, dict) else {0: frequency}
        self.__dict__.update(inner=optimizer, by_epoch=by_epoch, kit=kit, clip=None, left=0)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __setattr__(self, name, value):
        setattr(self.inner, name, value)

    def begin_batch(self, epoch, is_last):
        if not self.left:
            length = self.by_epoch[max(start for start in self.by_epoch if start <= epoch)]
            self.__dict__.update(left=length, batches=0, records=[], closures=[])
        self.__dict__.update(left=0 if is_last else self.left - 1, batches=self.batches + 1)

    def step(self, closure=None):
        self.records.append((self.kit.weight, self.copy_grads()))
        if closure:
            self.closures.append((self.kit.samples, closure))
        if not self.left:
            return self.close()
        return closure() if closure else None

    def close(self):
        if not self.records:
            return None
        own = self.copy_grads()
        self.set_mean(self.records)
        self.records.clear()
        if self.clip:
            self.clip(parameters_of(self.inner))
        result = self.inner.step(self.replay) if self.closures else self.inner.step()
        for p in parameters_of(self.inner):
            p.grad = own.get(p)
        return result

    def replay(self):
        records, loss = [], 0
        for samples, closure in self.closures:
            self.inner.zero_grad()
            with torch.enable_grad():
                loss = loss + samples * closure().detach()
            records.append((samples, self.copy_grads()))
        self.set_mean(records)
        return loss / sum(samples for samples, _ in self.closures)

    def copy_grads(self):
        return {p: p.grad.detach().clone() for p in parameters_of(self.inner) if p.grad is not None}

    def set_mean(self, records):
        total = sum(weight for weight, _ in records) / (1 if self.kit.average else self.batches)
        for p in parameters_of(self.inner):
            terms = [grads[p] * (weight / total) for weight, grads in records if p in grads]
            p.grad = sum(terms[1:], terms[0]) if terms else None


def train(
    make, frequency, *, average=True, samples=SAMPLES, batch_size=BATCH_SIZE, batches=BATCHES
):
    random.seed(SEED)
    torch.manual_seed(SEED)
    kit = Kit(frequency, average)
    pattern = make(kit)
    epoch_batches = list(zip(*(part.split(batch_size) for part in make_data(samples)), strict=True))
    for index in range(batches):
        epoch, place = divmod(index, len(epoch_batches))
        x, y = epoch_batches[place]
        kit.samples = kit.weight = len(x)
        for window in kit.windows:
            window.begin_batch(epoch, is_last=index == batches - 1)
        pattern.train(x, y, index)
        for window in kit.windows:
            if not window.left:
                window.close()
    return pattern.weights()
