"""Training code for which a window must give the weights of one large batch: promises A and B.

Nothing here imports the harness. The reference runs each on whole windows, with no accumulation.
"""

import copy
import warnings
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.exactness.patterns import Plain, mlp, sgd
from tests.exactness.serial import make_data

PATTERNS = {}
LAST_SAMPLE = make_data()[0][-1, 0]
CLASS_WEIGHTS = torch.tensor([1.0, 5.0], dtype=torch.float64)


class Case(Plain):
    def __init_subclass__(cls):
        if cls.__module__ == __name__:
            PATTERNS[cls.__name__] = cls


def labels_of(x, y, column=0):
    """Some shares have no label at all, but every global batch has one."""
    return y.argmax(1).masked_fill((x[:, column] < -0.2) & ~is_last_sample(x), -100)


def is_last_sample(x):
    return x[:, 0] == LAST_SAMPLE


# Means over something other than samples


class DiceOfEachSample(Case):
    def loss(self, x, y, index):
        pairs = zip(self.model(x).sigmoid().repeat(1, 42), y.sigmoid().repeat(1, 42), strict=True)
        return sum(1 - 2 * (a * b).sum() / (a.sum() + b.sum()) for a, b in pairs) / len(x)


class LearnedTaskWeights(Case):
    def loss(self, x, y, index):
        errors, spreads = (self.model(x) - y).square().mean(0), self.model[4].bias
        return (errors * (-spreads).exp() + spreads).sum() + 0.01 * self.model[0].weight.T.norm()


class ComplexWeights(Case):
    def make_model(self):
        return nn.Linear(4, 2, dtype=torch.complex128)

    def loss(self, x, y, index):
        return (self.model(x * (1 + 2j)) - y * 1j).abs().square().mean()


class WeightNorm(Case):
    def make_model(self):
        return nn.utils.parametrizations.weight_norm(nn.Linear(4, 2).double())


class PerturbedInputs(Case):
    def train(self, x, y, index):
        shift = torch.zeros_like(x)
        for _ in range(2):
            (self.loss(x + shift.requires_grad_(), y, index) / 2).backward()
            shift = shift.detach() + 0.1 * F.normalize(shift.grad)
        self.step()


class ClassWeights(Case):
    def loss(self, x, y, index):
        return F.cross_entropy(self.model(x), y.argmax(1), weight=CLASS_WEIGHTS)


class IgnoredLabels(Case):
    def loss(self, x, y, index):
        return F.cross_entropy(self.model(x), labels_of(x, y))


class Checkpointed(Case):
    """What a selective checkpoint has saved can be read only once."""

    def loss(self, x, y, index):
        def loss():
            logits = self.model(x) @ (self.model[4].bias.diag() + 1)
            return 0.7 * F.cross_entropy(logits, labels_of(x, y), label_smoothing=0.1)

        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return checkpoint(loss, use_reentrant=False, context_fn=contexts)


class ScriptedInABatch(Case):
    def loss(self, x, y, index):
        criterion = nn.CrossEntropyLoss()
        if index == 0:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                criterion = torch.jit.script(criterion)
        return criterion(self.model(x), labels_of(x, y))


class SumOfAsManyRowsOfWeights(Case):
    def make_model(self):
        return nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 2)).double()

    def loss(self, x, y, index):
        return super().loss(x, y, index) + self.model[0].weight.square().sum()


class SelectedRows(Case):
    def loss(self, x, y, index):
        rows = labels_of(x, y) >= 0
        return F.nll_loss(self.model(x)[rows].log_softmax(1), y.argmax(1)[rows])


class SmoothedAndScaled(Case):
    def loss(self, x, y, index):
        options = {"weight": CLASS_WEIGHTS, "label_smoothing": 0.1}
        return 0.7 * F.cross_entropy(self.model(x), labels_of(x, y), **options).mean()


class PerPixel(Case):
    def make_model(self):
        return mlp(outputs=4)

    def loss(self, x, y, index):
        labels = torch.stack([labels_of(x, y), labels_of(x, -y, 1)], 1)
        return F.cross_entropy(self.model(x).view(-1, 2, 2), labels)


class AuxiliaryHead(Case):
    def loss(self, x, y, index):
        labels = labels_of(x, y)
        auxiliary = F.cross_entropy(self.model[:2](x)[:, :2], labels)
        return F.cross_entropy(self.model(x), labels) + 0.4 * auxiliary


class NormalisedByTheTrial(Case):
    def loss(self, x, y, index):
        labels = labels_of(x, y)
        kept = F.cross_entropy(self.model(x), labels, reduction="none")
        return kept.sum() / len(x) + 0.01 * self.model[0].weight.square().sum()


class CrossEntropyInTwoChunks(Case):
    settings = (("reduce", "at_step"),)

    def train(self, x, y, index):
        for part in torch.arange(len(x)).tensor_split(2):
            if len(part):
                loss = F.cross_entropy(self.model(x[part]), y[part].argmax(1))
                (loss * len(part) / len(x)).backward()
        self.step()


class TwoMasks(Case):
    def train(self, x, y, index):
        errors = (self.model(x) - y).square()
        for column in range(2):
            kept = labels_of(x, y, column) >= 0
            self.kit.backward(
                (errors[:, column] * kept).sum() / kept.sum(), weight=kept.sum(), retain_graph=True
            )
        self.step()


class CrossEntropyAfterAMeanOverSamples(Case):
    def train(self, x, y, index):
        F.mse_loss(self.model(-x), y).backward()
        F.cross_entropy(self.model(x), labels_of(x, y)).backward()
        self.step()


class WeightedCallThrownAway(CrossEntropyAfterAMeanOverSamples):
    def train(self, x, y, index):
        for column in (2, 3):
            F.cross_entropy(self.model(x), labels_of(x, -y, column)).backward()
        self.model.zero_grad(set_to_none=False)
        super().train(x, y, index)


class TwoMasksAtEveryBackward(TwoMasks):
    settings = (("reduce", "every_backward"),)


class TwoMasksInAClosure(TwoMasks):
    def step(self):
        pass

    def train(self, x, y, index):
        def closure():
            self.optimizer.zero_grad()
            TwoMasks.train(self, x, y, index)

        self.optimizer.step(closure)


class LanguageModel(Case):
    """Hugging Face's loss, which it computes in float32."""

    tolerance = 1e-6

    def make_model(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        tokens = {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 0}
        return GPT2LMHeadModel(
            GPT2Config(n_embd=4, n_layer=1, n_head=1, **tokens, **drops)
        ).double()

    def loss(self, x, y, index):
        tokens = (x.abs() * 3).long().clamp(max=8)
        labels = tokens.masked_fill((x < -0.2) & ~is_last_sample(x)[:, None], -100)
        return self.model(input_ids=tokens, labels=labels).loss


# Things that change midway. Batch 6 opens a window of either length.


class OptimizerWrappedMidway(Case):
    stage = 1

    def train(self, x, y, index):
        if index >= 6 and self.stage == 1:
            self.stage, adam = 2, torch.optim.Adam(self.model.parameters(), 0.01)
            self.optimizer = self.kit.optimizer(adam)
        super().train(x, y, index)


class ResizedInPlace(Case):
    def make_model(self):
        return nn.Embedding(6, 2).double()

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 0.1)

    def loss(self, x, y, index):
        table = self.model.weight
        if index >= 6 and len(table) == 6:
            table.data = torch.cat([table.data, table.data.mean(0).expand(4, 2)])
        return F.mse_loss(self.model((x[:, 0].abs() * 20).long() % len(table)), y)


class InnerLoopForEachSample(Case):
    """Reptile. Ranks with unequal shares make unequal numbers of backward calls."""

    def train(self, x, y, index):
        for p in self.model.parameters():
            p.grad = torch.zeros_like(p)
        for a, b in zip(x, y, strict=True):
            fast = copy.deepcopy(self.model)
            inner = torch.optim.SGD(fast.parameters(), 0.1)
            inner.zero_grad()
            F.mse_loss(fast(a), b).backward()
            inner.step()
            for p, q in zip(self.model.parameters(), fast.parameters(), strict=True):
                p.grad += (p - q).detach() / len(x)
        self.step()


class SecondOrderForEachSample(Case):
    """MAML."""

    def loss(self, x, y, index):
        named, losses = dict(self.model.named_parameters()), []
        for a, b in zip(x, y, strict=True):
            inner = F.mse_loss(self.model(a), b)
            grads = torch.autograd.grad(inner, list(named.values()), create_graph=True)
            fast = {name: p - 0.1 * g for (name, p), g in zip(named.items(), grads, strict=True)}
            losses.append(F.mse_loss(torch.func.functional_call(self.model, fast, -a), -b))
        return torch.stack(losses).mean()


class SteppedInsideBackward(Case):
    def __init__(self, kit):
        self.model = kit.model(mlp())
        for p in self.model.parameters():
            optimizer = kit.optimizer(sgd([p]))
            p.register_post_accumulate_grad_hook(lambda _, o=optimizer: o.step() or o.zero_grad())

    def step(self):
        pass


class LinearHook(Case):
    def make_model(self):
        model = mlp()
        mask = torch.eye(6, dtype=torch.float64)
        model[2].weight.register_hook(lambda grad: grad * mask)
        model[0].weight.register_hook(lambda grad: setattr(self, "norm", grad.norm()))
        return model


class Polyak(torch.optim.SGD):
    def step(self, closure=None, loss=None):
        group, loss = self.param_groups[0], closure() if closure else loss
        group["lr"] = 0.1 * loss.item() / sum(p.grad.square().sum().item() for p in group["params"])
        super().step()


class LossGivenAsAClosure(Case):
    def make_optimizer(self):
        return Polyak(self.model.parameters())

    def train(self, x, y, index):
        (loss := self.loss(x, y, index)).backward()
        self.optimizer.step(lambda: loss)
        self.optimizer.zero_grad()


class TeacherInEvalMode(Case):
    def __init__(self, kit):
        super().__init__(kit)
        self.teacher = kit.model(nn.Sequential(mlp(), nn.BatchNorm1d(2).double()).eval())

    def loss(self, x, y, index):
        with torch.no_grad():
            target = self.teacher(x)
        return F.mse_loss(self.model(x), target)


class TeacherThatFollowsEachStep(Case):
    def __init__(self, kit):
        super().__init__(kit)
        self.teacher = kit.model(copy.deepcopy(self.model).requires_grad_(False))
        kit.after_each_step(self.follow)

    def loss(self, x, y, index):
        return super().loss(x, y, index) + F.mse_loss(self.model(x), self.teacher(-x))

    def follow(self):
        for slow, fast in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.3)
