"""Training code that cannot be exact, what the run must say of it, and the remedy that it names."""

import copy
from typing import NamedTuple

import torch
from torch import distributed, nn
from torch.nn import functional as F

from tests.exactness import large_batches, patterns
from tests.exactness.large_batches import labels_of
from tests.exactness.patterns import Plain, mlp, sgd


class Hazard(NamedTuple):
    pattern: type
    on_ranks: str | None
    """Words of the notice or the error on two ranks. None if it is exact there."""
    accumulating: str | None
    """The same, on one rank with accumulation."""
    remedy: type | None = None
    """Follows the advice. Unless that is in `large_batches`, it is tested on two ranks."""


class MaskedTermOfASum(Plain):
    def loss(self, x, y, index):
        labels = labels_of(x, y)
        labels[0] = y[0].argmax()
        return F.mse_loss(self.model(-x), y) + F.cross_entropy(self.model(x), labels)


class MaskedRootAmongSeveral(Plain):
    def train(self, x, y, index):
        found = self.model(x)
        weighted = F.cross_entropy(found, y.argmax(1), weight=large_batches.CLASS_WEIGHTS)
        torch.autograd.backward([F.mse_loss(found, y), weighted])
        self.step()


class WorstSample(Plain):
    def loss(self, x, y, index):
        return (self.model(x) - y).square().max()


class MeanOverAMask(Plain):
    def loss(self, x, y, index):
        kept = 1 + (x[:, :2] > 0)
        return ((self.model(x) - y).square() * kept).sum() / kept.sum()


class CompiledCrossEntropy(Plain):
    def loss(self, x, y, index):
        options = {"weight": large_batches.CLASS_WEIGHTS}
        compiled = torch.compile(F.cross_entropy, backend="aot_eager", dynamic=True)
        return compiled(self.model(x), y.argmax(1), **options)


class Summed(Plain):
    def loss(self, x, y, index):
        return F.mse_loss(self.model(x), y, reduction="sum")


class ScaledByItsBatchSize(Plain):
    def loss(self, x, y, index):
        return 0.1 * len(x) * super().loss(x, y, index)


class DiceOfTheBatch(Plain):
    def rows(self, tensor):
        return tensor

    def loss(self, x, y, index):
        found, wanted = self.rows(self.model(x).sigmoid()), self.rows(y.sigmoid())
        return 1 - (2 * (found * wanted).sum(0) / (found.sum(0) + wanted.sum(0))).mean()


class DiceOfAllRanks(DiceOfTheBatch):
    def rows(self, tensor):
        return self.kit.all_gather(tensor)


class RootOfAMean(Plain):
    def loss(self, x, y, index):
        return super().loss(x, y, index).sqrt()


class BalancedExperts(Plain):
    def loss(self, x, y, index):
        shares, output = y.softmax(1).mean(0), self.model(x)
        return F.mse_loss(output, y) + 0.1 * (shares * output.softmax(1).mean(0)).sum()


class NegativesFromTheBatch(DiceOfTheBatch):
    def loss(self, x, y, index):
        logits = self.rows(self.model(x)) @ self.rows(y).T
        return F.cross_entropy(logits, torch.arange(len(logits)))


class NegativesFromAllRanks(NegativesFromTheBatch):
    rows = DiceOfAllRanks.rows


class GatheredWithoutGradients(NegativesFromTheBatch):
    def rows(self, tensor):
        if not distributed.is_initialized():
            return tensor
        parts = [None] * distributed.get_world_size()
        distributed.all_gather_object(parts, tensor.detach())
        parts[distributed.get_rank()] = tensor
        return torch.cat(parts)


class GradientsAtUnitLength(Plain):
    def grads(self, errors, parameters):
        found = [torch.autograd.grad(e, parameters, retain_graph=True) for e in errors]
        return [torch.stack(rows) for rows in zip(*found, strict=True)]

    def train(self, x, y, index):
        parameters = list(self.model.parameters())
        rows = self.grads((self.model(x) - y).square().mean(0), parameters)
        norms = torch.cat([each.flatten(1) for each in rows], 1).norm(dim=1)
        for p, each in zip(parameters, rows, strict=True):
            p.grad = torch.tensordot(0.1 / norms, each, 1)
        self.step()


class VmappedJacobian(GradientsAtUnitLength):
    def grads(self, errors, parameters):
        basis = torch.eye(2, dtype=errors.dtype)
        return torch.vmap(lambda row: torch.autograd.grad(errors, parameters, row))(basis)


class ClampedInAHook(Plain):
    def make_model(self):
        model = mlp()
        model[4].weight.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
        return model


class TeacherThatFollowsEachBatch(large_batches.TeacherThatFollowsEachStep):
    def __init__(self, kit):
        Plain.__init__(self, kit)
        self.teacher = kit.model(copy.deepcopy(self.model).requires_grad_(False))

    def step(self):
        super().step()
        self.follow()


class Centred(Plain):
    def make_model(self):
        model = mlp()
        model.register_buffer("centre", torch.zeros(2, dtype=torch.float64))
        return model

    def rows(self, output):
        return output

    def loss(self, x, y, index):
        output = self.model(x)
        self.model.centre.lerp_(self.rows(output.detach()).mean(0), 0.5)
        return F.mse_loss(output - self.model.centre, y)


class CentredOnAllRanks(Centred):
    def rows(self, output):
        return self.kit.all_gather(output)


class MaxNorm(Plain):
    limit = 0.5

    def make_model(self):
        return nn.Embedding(30, 2, max_norm=self.limit).double()

    def loss(self, x, y, index):
        return F.mse_loss(self.model((x[:, 0].abs() * 50).long() % 30), y)


class RenormedAfterEachStep(MaxNorm):
    limit = None

    def __init__(self, kit):
        super().__init__(kit)
        kit.after_each_step(lambda: self.model.weight.data.renorm_(2, 0, 0.5))


class SkipsOnItsOwnLoss(Plain):
    def shared(self, loss):
        return loss

    def train(self, x, y, index):
        if self.shared(loss := self.loss(x, y, index)) < 0.6:
            loss.backward()
            self.step()


class SkipsOnTheMeanLoss(SkipsOnItsOwnLoss):
    def shared(self, loss):
        return self.kit.mean(loss)


class StepsEitherOptimizer(patterns.TwoOptimizers):
    def train(self, x, y, index):
        self.model.zero_grad()
        (loss := self.loss(x, y, index)).backward()
        (self.head if loss < 0.6 else self.optimizer).step()


class RateFromItsOwnLoss(SkipsOnItsOwnLoss):
    def train(self, x, y, index):
        (loss := self.loss(x, y, index)).backward()
        self.step()
        if index >= 5:
            self.optimizer.param_groups[0]["lr"] = 0.1 * self.shared(loss.item())


class RateFromTheMeanLoss(RateFromItsOwnLoss):
    shared = SkipsOnTheMeanLoss.shared


class StepTakesTheLoss(large_batches.LossGivenAsAClosure):
    def train(self, x, y, index):
        (loss := self.loss(x, y, index)).backward()
        self.optimizer.step(loss=self.shared(loss))
        self.optimizer.zero_grad()

    shared = SkipsOnItsOwnLoss.shared


class StepTakesTheMeanLoss(StepTakesTheLoss):
    shared = SkipsOnTheMeanLoss.shared


class ClipsEachSample(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad = p.grad_sample.clamp(-0.1, 0.1).mean(0)
        super().step()


class PerSampleGradients(Plain):
    """As Opacus and BackPACK leave them on each parameter."""

    def make_optimizer(self):
        return ClipsEachSample(self.model.parameters(), 0.1)

    def train(self, x, y, index):
        def loss(weights, a, b):
            return F.mse_loss(torch.func.functional_call(self.model, weights, a), b)

        weights = {name: p.detach() for name, p in self.model.named_parameters()}
        grads = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y)
        for name, p in self.model.named_parameters():
            p.grad_sample = grads[name]
        super().train(x, y, index)


class SecondDerivatives(Plain):
    def make_optimizer(self):
        from pytorch_optimizer import AdaHessian

        return AdaHessian(self.model.parameters(), 0.01)

    def train(self, x, y, index):
        self.loss(x, y, index).backward(create_graph=True)
        self.step()


class NewOptimizerNeverWrapped(Plain):
    def train(self, x, y, index):
        if index == 6:
            self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        super().train(x, y, index)


class SecondModelNeverWrapped(Plain):
    def __init__(self, kit):
        super().__init__(kit)
        self.probe = nn.Linear(4, 2).double()
        self.of_probe = sgd(self.probe.parameters())

    def train(self, x, y, index):
        super().train(x, y, index)
        F.mse_loss(self.probe(x), y).backward()
        self.of_probe.step()
        self.of_probe.zero_grad()

    def weights(self):
        return [*super().weights(), self.probe.weight.detach()]


class SecondModelWrapped(SecondModelNeverWrapped):
    def __init__(self, kit):
        super().__init__(kit)
        self.probe, self.of_probe = kit.model(self.probe), kit.optimizer(self.of_probe)


class BareStepInsideBackward(Plain):
    def make_optimizer(self):
        bare = sgd([p := self.model[0].weight])
        p.register_post_accumulate_grad_hook(lambda _: bare.step() or bare.zero_grad())
        return sgd(list(self.model.parameters())[1:])


class BackwardInChunks(Plain):
    def train(self, x, y, index):
        for a, b in zip(x.split(3), y.split(3), strict=True):
            (F.mse_loss(self.model(a), b) * len(a) / len(x)).backward()
        self.step()


class ChunksReducedAtTheStep(BackwardInChunks):
    settings = (("reduce", "at_step"),)


class ClipsItsOwnGradient(patterns.ClippedByHand):
    settings = (("reduce", "at_step"),)


class NoiseFromItsOwnSamples(Plain):
    def train(self, x, y, index):
        super().train(x, y, index)
        if index >= 5:
            self.model[2].bias.data += 1e-3 * x.mean()


class RateFromALateGradient(Plain):
    """As Sophia, which now and then estimates curvature from a further backward call."""

    def train(self, x, y, index):
        super().train(x, y, index)
        if index % 6 == 5:
            self.model(x).square().mean().backward()
            self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + self.model[0].bias.grad.norm().item())
            self.optimizer.zero_grad()


class ResizedInsideAWindow(large_batches.ResizedInPlace):
    def loss(self, x, y, index):
        return super().loss(x, y, index - 1)


UNEVEN, GRAD, NEVER_WRAPPED = "something other than the samples", "`autograd.grad`", "never wrapped"
SUM, STATISTIC, PAIRS = "is a sum over the samples", "not linear in a sum", "pairs each sample"
HAZARDS = {
    hazard.pattern.__name__: hazard
    for hazard in [
        Hazard(MaskedTermOfASum, UNEVEN, UNEVEN, large_batches.CrossEntropyAfterAMeanOverSamples),
        Hazard(MaskedRootAmongSeveral, UNEVEN, UNEVEN),
        Hazard(WorstSample, STATISTIC, STATISTIC),
        Hazard(MeanOverAMask, UNEVEN, UNEVEN, large_batches.TwoMasks),
        Hazard(CompiledCrossEntropy, UNEVEN, UNEVEN),
        Hazard(Summed, SUM, SUM, Plain),
        Hazard(ScaledByItsBatchSize, SUM, SUM, Plain),
        Hazard(DiceOfTheBatch, STATISTIC, STATISTIC, DiceOfAllRanks),
        Hazard(RootOfAMean, STATISTIC, STATISTIC),
        Hazard(BalancedExperts, STATISTIC, STATISTIC),
        Hazard(NegativesFromTheBatch, PAIRS, PAIRS, NegativesFromAllRanks),
        Hazard(GatheredWithoutGradients, "this rank's own only", PAIRS, NegativesFromAllRanks),
        Hazard(GradientsAtUnitLength, GRAD, GRAD),
        Hazard(VmappedJacobian, GRAD, GRAD),
        Hazard(
            ClampedInAHook, "hook on model_0.4.weight", "the hook", patterns.ClippedByTheHarness
        ),
        Hazard(
            TeacherThatFollowsEachBatch,
            None,
            "on_optimizer_step_end",
            large_batches.TeacherThatFollowsEachStep,
        ),
        Hazard(patterns.Buffers, None, "_u (SpectralNorm) changed in batch"),
        Hazard(Centred, "centre (Sequential) differs between", "centre", CentredOnAllRanks),
        Hazard(MaxNorm, "`max_norm`", None, RenormedAfterEachStep),
        Hazard(SkipsOnItsOwnLoss, "context.distributed.mean", None, SkipsOnTheMeanLoss),
        Hazard(StepsEitherOptimizer, "step of 'optimizer_1'", None),
        Hazard(
            RateFromItsOwnLoss,
            "batch 6 the ranks stepped optimizer 'optimizer_0' at different learning rates",
            None,
            RateFromTheMeanLoss,
        ),
        Hazard(StepTakesTheLoss, "step(lambda: loss)", "step(lambda: loss)", StepTakesTheMeanLoss),
        Hazard(PerSampleGradients, "`grad_sample`", "`grad_sample`"),
        Hazard(SecondDerivatives, "second derivatives", "second derivatives"),
        Hazard(NewOptimizerNeverWrapped, None, NEVER_WRAPPED, large_batches.OptimizerWrappedMidway),
        Hazard(SecondModelNeverWrapped, NEVER_WRAPPED, NEVER_WRAPPED, SecondModelWrapped),
        Hazard(
            BareStepInsideBackward,
            "during backward",
            NEVER_WRAPPED,
            large_batches.SteppedInsideBackward,
        ),
        Hazard(BackwardInChunks, "reduce: at_step", None, ChunksReducedAtTheStep),
        Hazard(ClipsItsOwnGradient, "is one rank's own", None, patterns.ClippedByHand),
        Hazard(
            NoiseFromItsOwnSamples,
            "model_0.2.bias differs between rank 0 and rank 1",
            "changed in batch",
        ),
        Hazard(
            ResizedInsideAWindow,
            None,
            "inside an accumulation window",
            large_batches.ResizedInPlace,
        ),
    ]
}
