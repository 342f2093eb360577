"""The rows of the table: patterns of the test suite, on batches that two ranks divide."""

from dataclasses import dataclass

from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.exactness import patterns, serial

BATCHES = 12


@dataclass(frozen=True)
class Case:
    pattern: type
    frequencies: tuple = (1, 3)
    """Without accumulation, and with it. None where the row is about the other."""
    samples: int = 32
    batch_size: int = 8

    @property
    def sizes(self) -> dict[str, int]:
        return {"samples": self.samples, "batch_size": self.batch_size, "batches": BATCHES}

    def reference(self, frequency):
        return serial.train(self.pattern, frequency, **self.sizes)


class Recomputed(nn.Sequential):
    def forward(self, x):
        first, middle, last = list(self)[:2], nn.Sequential(*list(self)[2:4]), self[4]
        hidden = first[1](first[0](x))
        for _ in range(2):
            hidden = checkpoint(middle, hidden, use_reentrant=True)
        return last(hidden)


class Checkpointed(patterns.Plain):
    """As the suite's pattern, but inside `forward`, through which DDP must be called."""

    def make_model(self):
        return Recomputed(*patterns.mlp())


class Fastai(patterns.Plain):
    """As the suite's pattern, without its unused parameters, which have rows of their own."""

    make_optimizer = patterns.Fastai.make_optimizer


CASES = {
    "Plain loop": Case(patterns.Plain),
    "Frozen layer": Case(patterns.Frozen),
    "Layer unfrozen midway": Case(patterns.UnfrozenMidway),
    "Layer frozen midway": Case(patterns.FrozenMidway),
    "Parameters never used": Case(patterns.NeverUsed),
    "Parameters used on one rank": Case(patterns.UsedOnOneRank),
    "Tied weights": Case(patterns.Tied),
    "Parameter outside the model": Case(patterns.OutsideAnyModel),
    "Sparse gradients, on some ranks": Case(patterns.Sparse),
    "Two backwards, one forward": Case(patterns.SeveralBackwardsPerForward),
    "Two forwards, one backward": Case(patterns.SeveralForwardsPerBackward),
    "Gradient penalty": Case(patterns.GradientPenalty),
    "`autograd.grad` assigned to `.grad`": Case(patterns.AutogradGradAssigned),
    "Re-entrant checkpointing": Case(Checkpointed),
    "Gradient clipping": Case(patterns.ClippedByTheHarness),
    "Two optimizers": Case(patterns.TwoOptimizers),
    "GAN": Case(patterns.Gan),
    "PCGrad": Case(patterns.PCGrad),
    "fastai optimizer": Case(Fastai),
    "LBFGS with line search": Case(patterns.Lbfgs),
    "SAM as two calls": Case(patterns.SamAsTwoCalls),
    "Accumulation that changes": Case(patterns.Plain, frequencies=(None, {0: 2, 1: 4})),
    "Batch of 7 on 2 ranks": Case(patterns.Plain, samples=28, batch_size=7),
}
