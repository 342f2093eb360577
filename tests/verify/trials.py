"""Trials with one habit each, harmless or not."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import harness
from tests.exactness.patterns import SamOptimizer


class Sound(harness.Trial):
    def __init__(self, context):
        self.context = context
        generator = torch.Generator().manual_seed(1)
        x = torch.randn(44, 6, generator=generator, dtype=torch.float32)
        self.data = TensorDataset(x, torch.sin(2 * x[:, :4]))
        self.net = context.wrap_model(
            nn.Sequential(nn.Linear(6, 8), *self.middle(), nn.Linear(8, 4))
        )
        self.optimizer = self.make_optimizer()

    def middle(self):
        return [nn.Tanh()]

    def make_optimizer(self):
        return self.context.build_optimizer("main", self.net)

    def build_training_data_loader(self):
        return harness.DataLoader(self.data, self.context.get_per_slot_batch_size(), shuffle=True)

    def build_validation_data_loader(self):
        return harness.DataLoader(self.data, 4)

    def loss(self, x, y):
        return F.mse_loss(self.net(x).float(), y)

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.loss(*batch).backward()
        self.step()
        return {}

    def step(self):
        self.context.step_optimizer(self.optimizer)

    def evaluate_batch(self, batch, batch_idx):
        return {"loss": F.mse_loss(self.net(batch[0]).float(), batch[1])}


class SignOfRounding(Sound):
    """The shift's gradient is as small as rounding, and Adam makes a whole step of its sign.

    Real rounding may fall alike on one rank and on two, so here the ranks' number decides the sign.
    """

    def make_optimizer(self):
        self.shift = nn.Parameter(torch.zeros(8))
        parameters = [*self.net.parameters(), self.shift]
        return self.context.wrap_optimizer(torch.optim.Adam(parameters, 0.01, eps=1e-30))

    def loss(self, x, y):
        rounding = 1e-18 * (-1) ** self.context.distributed.size
        return super().loss(x, y) + rounding * self.shift.sum()


class AssignsAMeanOverLabels(Sound):
    def train_batch(self, batch, epoch_idx, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self.net(x), y.argmax(1), torch.arange(1, 5).to(x))
        parameters = list(self.net.parameters())
        for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = grad
        self.step()
        return {}


class NeedsFloat32(Sound):
    def loss(self, x, y):
        if x.dtype != torch.float32:
            raise TypeError("this kernel takes float32")
        return super().loss(x, y)


class Summed(Sound):
    def loss(self, x, y):
        return F.mse_loss(self.net(x).float(), y, reduction="sum")


class SummedUnderTwoCallSam(Summed):
    def make_optimizer(self):
        return self.context.wrap_optimizer(SamOptimizer(self.net.parameters(), torch.optim.Adam))

    def train_batch(self, batch, epoch_idx, batch_idx):
        for step in (self.optimizer.first_step, self.optimizer.second_step):
            self.loss(*batch).backward()
            step()
        self.optimizer.zero_grad()
        return {}


class Normalised(Sound):
    def middle(self):
        return [nn.BatchNorm1d(8), nn.Tanh()]


class NoisyAndSummed(Summed):
    def middle(self):
        return [nn.Tanh(), nn.Dropout(0.3)]

    def loss(self, x, y):
        return super().loss(x + 0.1 * torch.randn_like(x), y)


class Tokens(Sound):
    def train_batch(self, batch, epoch_idx, batch_idx):
        x, y = batch
        errors = ((self.net(x) - y) ** 2)[x[:, :4] > 0.1]
        weight = len(errors) if self.context.get_hparams().get("weighs") else None
        self.context.backward(errors.mean(), weight=weight)
        self.step()
        return {}


class Contrastive(Sound):
    def loss(self, x, y):
        return F.cross_entropy(self.net(x) @ y.T, torch.arange(len(x)))


class RateScaledByRanks(Sound):
    def make_optimizer(self):
        rate = 1e-4 * self.context.distributed.size
        return self.context.wrap_optimizer(torch.optim.Adam(self.net.parameters(), rate))


class FixedBatchPerRank(Sound):
    def build_training_data_loader(self):
        return harness.DataLoader(self.data, 8)


class ClippedByHand(Sound):
    def step(self):
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.01)
        super().step()


class NeverSteps(Sound):
    def step(self):
        pass


class Centred(Sound):
    def loss(self, x, y):
        output = self.net(x)
        return F.mse_loss(output - output.mean(0), y)


class RootOfTheMean(Sound):
    def loss(self, x, y):
        return super().loss(x, y).sqrt()


class MixedUp(Sound):
    def loss(self, x, y):
        return super().loss(0.7 * x + 0.3 * x.flip(0), 0.7 * y + 0.3 * y.flip(0))


class DependsOnTheRank(ClippedByHand):
    def loss(self, x, y):
        return super().loss(x + self.context.distributed.rank, y)


class RateSetBeforeTheStep(Sound):
    def make_optimizer(self):
        return self.context.wrap_optimizer(torch.optim.SGD(self.net.parameters(), 0.1))

    def step(self):
        self.optimizer.param_groups[0]["lr"] = 0.1 * self.context.distributed.size
        super().step()
        self.optimizer.param_groups[0]["lr"] = 0.1


class RootAsAMetric(Sound):
    def build_validation_data_loader(self):
        return harness.DataLoader(self.data, self.context.get_per_slot_batch_size())

    def evaluate_batch(self, batch, batch_idx):
        loss = self.loss(*batch)
        return {"loss": loss, "rmse": loss.sqrt()}


calls = 0


class CountsInAGlobal(Sound):
    def loss(self, x, y):
        global calls
        calls += 1
        return super().loss(x, y * calls)
