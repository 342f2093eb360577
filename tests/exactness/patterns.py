"""Training code as researchers write it. Nothing here imports the harness.

Each pattern gets a kit, which wraps its models and optimizers, or for the reference does not.
"""

import copy
import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

PATTERNS = {}


def mlp(inputs=4, outputs=2):
    layers = nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, outputs)
    return nn.Sequential(*layers).double()


def sgd(parameters, lr=0.1):
    """Momentum and decay both tell a gradient of zeros from none."""
    return torch.optim.SGD(parameters, lr, momentum=0.9, nesterov=True, weight_decay=0.05)


class Plain:
    tolerance = 1e-9
    settings = ()
    refusal = None
    """Words of the error that accumulation must give instead."""
    notice = None
    """Words of the notice that accumulation must give, since promise B cannot hold."""
    defers = True
    """Whether one reduction per window is enough."""

    def __init_subclass__(cls):
        if cls.__module__ == __name__:
            PATTERNS[cls.__name__] = cls

    def __init__(self, kit):
        self.kit = kit
        self.model = kit.model(self.make_model())
        self.optimizer = kit.optimizer(self.make_optimizer())

    def make_model(self):
        return mlp()

    def make_optimizer(self):
        return sgd(self.model.parameters())

    def loss(self, x, y, index):
        return F.mse_loss(self.model(x), y)

    def train(self, x, y, index):
        self.loss(x, y, index).backward()
        self.step()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self):
        return [p.detach().cpu().clone() for p in self.model.parameters()]


PATTERNS["Plain"] = Plain

# Parameters


class Frozen(Plain):
    def make_model(self):
        model = mlp()
        model[0].requires_grad_(False)
        return model


class UnfrozenMidway(Frozen):
    def loss(self, x, y, index):
        if index == 7:
            self.model.requires_grad_(True)
        return super().loss(x, y, index)


class FrozenMidway(Plain):
    def loss(self, x, y, index):
        if index == 7:
            self.model[2].requires_grad_(False)
        return super().loss(x, y, index)


class GroupAddedMidway(Frozen):
    def make_optimizer(self):
        return sgd(self.model[2:].parameters())

    def loss(self, x, y, index):
        if index == 7:
            self.model[0].requires_grad_(True)
            self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 0.03})
        return super().loss(x, y, index)


class AppendedMidway(Plain):
    gain = 1

    def loss(self, x, y, index):
        if index == 7:
            self.gain = nn.Parameter(x.new_ones(()))
            self.optimizer.param_groups[0]["params"].append(self.gain)
        return F.mse_loss(self.model(x) * self.gain, y)


class Replaced(Plain):
    """As in pruning, or in growing a cloud of points."""

    def train(self, x, y, index):
        super().train(x, y, index)
        if index % 6 == 5:
            old, group = self.model[0].weight, self.optimizer.param_groups[0]
            new = self.model[0].weight = group["params"][0] = nn.Parameter(old.detach() * 0.9)
            self.optimizer.state[new] = self.optimizer.state.pop(old)


class IntegerParameter(Plain):
    def make_model(self):
        model = mlp()
        model.order = nn.Parameter(torch.arange(4), requires_grad=False)
        return model


class InitialisedInFirstBatch(Plain):
    def train(self, x, y, index):
        if index:
            super().train(x, y, index)
        else:
            self.model[0].weight.data.mul_(0.5)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.side = mlp(), mlp()

    def forward(self, x, rows=None):
        output = self.trunk(x)
        if rows is not None and rows.any():
            output = output.index_add(0, rows.nonzero()[:, 0], self.side(x[rows]))
        return output


class NeverUsed(Plain):
    def make_model(self):
        return Branches()


class UsedOnOneRank(NeverUsed):
    def loss(self, x, y, index):
        return F.mse_loss(self.model(x, x[:, 0] > 1), y)


class UsedEarlyInWindow(NeverUsed):
    def loss(self, x, y, index):
        return F.mse_loss(self.model(x, x[:, 0].isfinite() if index % 6 == 3 else None), y)


class Tied(Plain):
    def make_model(self):
        model = mlp()
        twin = nn.Linear(6, 6).double()
        twin.weight = model[2].weight
        return nn.Sequential(*model[:4], twin, nn.Tanh(), model[4])


class SharedByTwoOptimizers(Plain):
    def __init__(self, kit):
        super().__init__(kit)
        self.second = kit.optimizer(torch.optim.Adam(self.model[2:].parameters(), 0.01))

    def step(self):
        self.second.step()
        super().step()


class TwoOptimizers(Plain):
    def __init__(self, kit, frequency=None):
        super().__init__(kit)
        self.head = kit.optimizer(torch.optim.Adam(self.model[4].parameters(), 0.01), frequency)

    def make_optimizer(self):
        return sgd(self.model[:4].parameters())

    def train(self, x, y, index):
        for optimizer in (self.optimizer, self.head):
            optimizer.zero_grad()
            self.loss(x, y, index).backward()
            optimizer.step()


class FrequencyPerOptimizer(TwoOptimizers):
    def __init__(self, kit):
        super().__init__(kit, frequency=2)


class OneOptimizerNeverAccumulates(TwoOptimizers):
    def __init__(self, kit):
        super().__init__(kit, frequency=1)


class OutsideAnyModel(Plain):
    def make_optimizer(self):
        device = next(self.model.parameters()).device
        self.temperature = torch.ones((), dtype=torch.float64, device=device, requires_grad=True)
        return sgd([*self.model.parameters(), self.temperature])

    def loss(self, x, y, index):
        return F.mse_loss(self.model(x) / self.temperature, y)

    def weights(self):
        return [*super().weights(), self.temperature.detach().cpu()]


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(40, 4, sparse=True).double(), mlp()

    def forward(self, x):
        rows = x[:, 1] > 0  # so that some ranks have no sparse gradient at all
        if rows.any():
            keys = (x[rows, :2].abs() * 9).long()
            x = x.index_add(0, rows.nonzero()[:, 0], self.table(keys).sum(1))
        return self.head(x)


class Sparse(Plain):
    def __init__(self, kit):
        self.model = kit.model(Lookup())
        self.table = kit.optimizer(torch.optim.SparseAdam(list(self.model.table.parameters()), 0.1))
        self.optimizer = kit.optimizer(sgd(self.model.head.parameters()))

    def step(self):
        self.table.step()
        self.table.zero_grad()
        super().step()


class Cast(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def forward(self, x):
        return x.to(self.dtype)


class MixedDtypes(Plain):
    tolerance = 1e-5

    def make_model(self):
        model = mlp()
        middle = Cast(torch.float32), model[2].float(), Cast(torch.float64)
        return nn.Sequential(*model[:2], *middle, *model[3:])


class Bfloat16(Plain):
    tolerance = 0.05

    def make_model(self):
        return nn.Sequential(Cast(torch.bfloat16), mlp().bfloat16(), Cast(torch.float64))


class ChannelsLast(Plain):
    def make_model(self):
        layers = nn.Conv2d(1, 3, 2, padding=1), nn.Tanh(), nn.Conv2d(3, 2, 3), nn.Flatten()
        model = nn.Sequential(nn.Unflatten(1, (1, 2, 2)), *layers).double()
        return model.to(memory_format=torch.channels_last)

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), 0.01, fused=True)  # relies on the layout


class Lazy(Plain):
    def make_model(self):
        return nn.Sequential(nn.LazyLinear(4, dtype=torch.float64), mlp())


class Buffers(Plain):
    notice = "inside an accumulation window"

    def make_model(self):
        model = mlp()
        model[2] = nn.utils.parametrizations.spectral_norm(model[2])
        return model


class SyncBatchNorm(Plain):
    settings = (("sync_batch_norm", True),)

    def make_model(self):
        norm = nn.Unflatten(1, (2, 3)), nn.BatchNorm1d(2).double(), nn.Flatten()
        model = mlp()
        return nn.Sequential(*model[:2], *norm, *model[2:])

    def weights(self):
        return [*super().weights(), *(buffer.cpu() for buffer in self.model.buffers())]


# Backward


class SeveralBackwardsPerForward(Plain):
    def train(self, x, y, index):
        errors = (self.model(x) - y) ** 2
        errors[:, 0].mean().backward(retain_graph=True)
        errors[:, 1].mean().backward()
        self.step()


class SeveralForwardsPerBackward(Plain):
    def loss(self, x, y, index):
        return super().loss(x, y, index) + super().loss(-x, -y, index)


class BackwardWithNoStep(Plain):
    defers = False

    def train(self, x, y, index):
        self.loss(x, y, index).backward()
        if index % 2:
            self.step()


class BackwardThrownAway(Plain):
    def train(self, x, y, index):
        self.loss(-x, y, index).backward()
        self.optimizer.zero_grad()
        super().train(x, y, index)


class StepSkippedLate(Plain):
    """For two windows it looks like `Plain`, whose gradients go straight into the sums."""

    def train(self, x, y, index):
        self.loss(x, y, index).backward()
        if index in (7, 11):
            return self.optimizer.zero_grad()
        return self.step()


class GradientDroppedLateByAHelper(Plain):
    def train(self, x, y, index):
        self.loss(x, y, index).backward()
        self.drop_if(index in (7, 11))
        self.step()

    def drop_if(self, is_bad):
        if is_bad:
            self.optimizer.zero_grad()


class SecondBackwardLate(Plain):
    def train(self, x, y, index):
        if index in (7, 11):
            self.model(x).pow(2).mean().backward()
        super().train(x, y, index)


class GradientPenalty(Plain):
    def loss(self, x, y, index):
        x = x.clone().requires_grad_()
        output = self.model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return F.mse_loss(output, y) + ((slope.norm(dim=1) - 1) ** 2).mean()


class PenaltyOnGrad(Plain):
    defers = False

    def train(self, x, y, index):
        self.loss(x, y, index).backward(create_graph=True)
        penalty = sum(p.grad.pow(2).sum() for p in self.model.parameters())
        grads = [p.grad.detach().clone() for p in self.model.parameters()]
        self.optimizer.zero_grad()
        (0.1 * penalty).backward()
        for p, grad in zip(self.model.parameters(), grads, strict=True):
            p.grad += grad
        self.step()


class AutogradGradAssigned(Plain):
    defers = False

    def train(self, x, y, index):
        parameters = list(self.model.parameters())
        grads = torch.autograd.grad(self.loss(x, y, index), parameters)
        for p, grad in zip(parameters, grads, strict=True):
            p.grad = grad
        self.step()

    def step(self):
        self.optimizer.step()


class AutogradGradClipped(AutogradGradAssigned):
    def step(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        super().step()


class LocalGradAddedThroughData(Plain):
    defers = False

    def train(self, x, y, index):
        weight = self.model[0].weight
        (extra,) = torch.autograd.grad(self.loss(-x, y, index), weight)
        self.loss(x, y, index).backward()
        weight.grad.data.add_(extra)
        self.step()


class BackwardWithInputs(Plain):
    def train(self, x, y, index):
        x = x.clone().requires_grad_()
        self.loss(x, y, index).backward(inputs=[x])
        layer = self.model[2 * (index % 3)]
        self.loss(x + 0.1 * x.grad.sign(), y, index).backward(inputs=list(layer.parameters()))
        self.step()


class Checkpointed(Plain):
    reentrant = False

    def loss(self, x, y, index):
        hidden = self.model[:2](x)
        for _ in range(2):
            hidden = checkpoint(self.model[2:4], hidden, use_reentrant=self.reentrant)
        return F.mse_loss(self.model[4](hidden), y)


class CheckpointedReentrant(Checkpointed):
    reentrant = True


class ZeroGradBefore(Plain):
    def zero(self):
        self.optimizer.zero_grad()

    def train(self, x, y, index):
        self.zero()
        self.loss(x, y, index).backward()
        self.optimizer.step()


class ZeroGradOnModel(ZeroGradBefore):
    def zero(self):
        self.model.zero_grad()


class ZeroGradByAssignment(ZeroGradBefore):
    def zero(self):
        for p in self.model.parameters():
            p.grad = None


class ZeroGradToZero(UsedOnOneRank):
    def step(self):
        self.optimizer.step()
        self.model.zero_grad(set_to_none=False)


class ClampedByAMethodCalledZeroGrad(Plain):
    defers = False

    def step(self):
        self.zero_grad()
        super().step()

    def zero_grad(self):
        for p in self.model.parameters():
            p.grad.clamp_(-0.02, 0.02)


class NeverZeroed(ZeroGradBefore):
    defers = False

    def make_optimizer(self):
        return sgd(self.model.parameters(), 0.01)

    def zero(self):
        pass


class ClippedByHand(Plain):
    defers = False

    def step(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        super().step()


class EditedThroughData(Plain):
    defers = False

    def step(self):
        for p in self.model.parameters():
            p.grad.data.clamp_(-0.02, 0.02)
        super().step()


class DataRebound(Plain):
    defers = False

    def step(self):
        for p in self.model.parameters():
            p.grad.data = p.grad.data.clamp(-0.02, 0.02)
        super().step()


class EarlierGradientKept(Plain):
    defers = False
    previous = None

    def step(self):
        grads = [p.grad if p.ndim == 1 else p.grad.view(-1) for p in self.model.parameters()]
        if self.previous:
            for grad, previous in zip(grads, self.previous, strict=True):
                grad.sub_(0.5 * previous)
        self.previous = grads
        super().step()


class ClippedByTheHarness(Plain):
    def step(self):
        self.kit.clip_and_step(self.optimizer, lambda ps: nn.utils.clip_grad_norm_(ps, 0.1))


class Gan(Plain):
    def __init__(self, kit):
        self.generator, self.critic = kit.model(mlp()), kit.model(mlp(2, 1))
        self.model = nn.ModuleList([self.generator, self.critic])
        self.of_generator = kit.optimizer(sgd(self.generator.parameters()))
        self.of_critic = kit.optimizer(sgd(self.critic.parameters(), 0.02))

    def train_critic(self, x, y):
        self.of_critic.zero_grad()
        F.softplus(-self.critic(y)).mean().backward()
        F.softplus(self.critic(self.generator(x))).mean().backward()  # leaks into the generator
        self.of_critic.step()

    def train_generator(self, x):
        self.of_generator.zero_grad()
        F.softplus(-self.critic(self.generator(x))).mean().backward()
        self.of_generator.step()

    def train(self, x, y, index):
        self.train_critic(x, y)
        if index % 5 == 1:
            self.train_generator(x)


class GanFiveCriticStepsInABatch(Gan):
    refusal = "aggregation_frequency: 1"

    def train(self, x, y, index):
        for _ in range(5):
            self.train_critic(x, y)
        self.train_generator(x)


class WeightedByTokens(Plain):
    def train(self, x, y, index):
        is_token = x[:, :2] > -0.3  # none at all on some ranks, whose mean is then NaN
        is_token[:, 0] |= index % 5 == 4
        errors = (self.model(x) - y) ** 2
        self.kit.backward((errors * is_token).sum() / is_token.sum(), weight=is_token.sum())
        self.step()


class Contrastive(Plain):
    notice = "pairs each sample with every other"

    def loss(self, x, y, index):
        logits = self.kit.all_gather(self.model(x)) @ self.kit.all_gather(y).T
        return F.cross_entropy(logits, torch.arange(len(logits), device=x.device))


class ContrastiveOnOwnRows(Contrastive):
    def loss(self, x, y, index):
        own = self.model(x)
        return (own @ self.kit.all_gather(own).T).logsumexp(1).mean() + F.mse_loss(own, y)


# Optimizers


class PCGradOptimizer:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self):
        self.optimizer.step()

    def zero_grad(self):
        self.optimizer.zero_grad()

    def pc_backward(self, losses):
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        tasks = []
        for loss in losses:
            self.zero_grad()
            loss.backward(retain_graph=True)
            grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            tasks.append(torch.cat([grad.flatten() for grad in grads]))
        projected = copy.deepcopy(tasks)
        for own in projected:
            random.shuffle(tasks)
            for other in tasks:
                own -= own.dot(other).clamp(max=0) * other / other.dot(other)
        sizes = [p.numel() for p in parameters]
        for p, grad in zip(parameters, sum(projected).split(sizes), strict=True):
            p.grad = grad.view_as(p)


class PCGrad(Plain):
    defers = False

    def make_optimizer(self):
        return PCGradOptimizer(sgd(self.model.parameters(), 0.03))

    def train(self, x, y, index):
        output = self.model(x)
        targets = y, -y, y.flip(1) + 1
        self.optimizer.pc_backward([F.mse_loss(output, target) for target in targets])
        self.optimizer.step()


class Fastai(UsedOnOneRank):
    def make_optimizer(self):
        from fastai import optimizer as fastai

        steps = [fastai.weight_decay, fastai.average_grad, fastai.momentum_step]
        return fastai.Optimizer(list(self.model.parameters()), steps, lr=0.05, wd=0.1, mom=0.9)


class Lookahead(Plain):
    def make_optimizer(self):
        from fastai import optimizer as fastai

        return fastai.Lookahead(fastai.Adam(list(self.model.parameters()), 0.01), k=2)


class ScheduleFree(Plain):
    def make_optimizer(self):
        import schedulefree

        optimizer = schedulefree.AdamWScheduleFree(self.model.parameters(), lr=0.01)
        optimizer.train()
        return optimizer


class LangevinOptimizer(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for p in self.param_groups[0]["params"]:
            p += 1e-3 * torch.randn(p.shape, dtype=p.dtype).to(p.device)


class DrawsRandomNumbers(Plain):
    def make_optimizer(self):
        return LangevinOptimizer(self.model.parameters(), 0.1)


class Closure(Plain):
    def train(self, x, y, index):
        def closure():
            self.optimizer.zero_grad()
            loss = self.loss(x, y, index)
            loss.backward()
            return loss

        self.optimizer.step(closure)


class Lbfgs(Closure):
    def make_model(self):
        return nn.Sequential(nn.Linear(4, 2), nn.Tanh()).double()

    def make_optimizer(self):
        options = {"max_iter": 3, "history_size": 3, "line_search_fn": "strong_wolfe"}
        return torch.optim.LBFGS(self.model.parameters(), **options)

    def loss(self, x, y, index):
        return super().loss(x, y, index) + 0.1 * self.model[0].weight.pow(2).sum()


class SamOptimizer(torch.optim.Optimizer):
    def __init__(self, parameters, make_base):
        super().__init__(parameters, {})
        self.base_optimizer = make_base(self.param_groups)

    @torch.no_grad()
    def first_step(self):
        parameters = self.param_groups[0]["params"]
        norm = torch.stack([p.grad.norm() for p in parameters]).norm()
        for p in parameters:
            self.state[p]["start"] = p.clone()
            p += 0.05 * p.grad / (norm + 1e-12)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for p in self.param_groups[0]["params"]:
            p.data = self.state[p]["start"]
        self.base_optimizer.step()

    def step(self, closure):
        self.first_step()
        with torch.enable_grad():
            closure()
        self.second_step()


class SamAsClosure(Plain):
    def make_optimizer(self):
        return SamOptimizer(self.model.parameters(), sgd)

    def train(self, x, y, index):
        def closure():
            loss = self.loss(x, y, index)
            loss.backward()
            return loss

        closure()
        self.optimizer.step(closure)
        self.optimizer.zero_grad()


class SamAsTwoCalls(SamAsClosure):
    refusal = "wrappers: [sam]"

    def train(self, x, y, index):
        self.loss(x, y, index).backward()
        self.optimizer.first_step()
        self.loss(x, y, index).backward()
        self.optimizer.second_step()
        self.optimizer.zero_grad()


class ClosureThatReadsSelf(Plain):
    refusal = "cannot be replayed"

    def closure(self):
        self.optimizer.zero_grad()
        loss = self.loss(*self.batch)
        loss.backward()
        return loss

    def train(self, x, y, index):
        self.batch = x, y, index
        self.optimizer.step(self.closure)
