"""In pieces, any training code gives the serial loop's weights, is told why not, or is refused."""

import copy

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F

from tests.caching import once
from tests.exactness import serial
from tests.exactness.patterns import PATTERNS, Plain, mlp, sgd
from tests.exactness.under_harness import job
from tests.jobs import assert_same_weights, run_jobs

pytestmark = pytest.mark.long


class SchedulerByHand(Plain):
    def __init__(self, kit):
        super().__init__(kit)  # Its rate stays the same for longer than this run lasts.
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1000)

    def step(self):
        super().step()
        self.scheduler.step()


class RateDecayedByHand(Plain):
    def step(self):
        super().step()
        self.optimizer.param_groups[0]["lr"] *= 0.9


class RateSetForEachBatch(Plain):
    def loss(self, x, y, index):
        self.rate = self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + index)
        return super().loss(x, y, index)


class Teacher(Plain):
    def __init__(self, kit):
        super().__init__(kit)
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)

    def follow(self):
        for ours, theirs in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            ours.data.lerp_(theirs.data, 0.1)

    def loss(self, x, y, index):
        return F.mse_loss(self.model(x), (y + self.teacher(x)) / 2)


class TeacherInTrainBatch(Teacher):
    def step(self):
        super().step()
        self.follow()


class TeacherAfterEachStep(Teacher):
    def __init__(self, kit):
        super().__init__(kit)
        kit.after_each_step(self.follow)


class WarmUpByACounter(Plain):
    calls = 0

    def loss(self, x, y, index):
        self.calls += 1
        return super().loss(x, y, index) * min(self.calls / 10, 1)


class SkipsSomePieces(Plain):
    def train(self, x, y, index):
        if x[0, 0] > 0:
            super().train(x, y, index)


class AsksTheOtherRanks(Plain):
    def loss(self, x, y, index):
        if dist.is_initialized():
            dist.all_reduce(x.sum())
        return super().loss(x, y, index) * (self.kit.mean(1.0) > 0)


class Queue(Plain):
    def make_model(self):
        (model := mlp()).register_buffer("latest", torch.zeros(4).double())
        return model

    def loss(self, x, y, index):
        self.model.latest.data.copy_(x[0])
        return super().loss(x, y, index)


class Perturbed(Plain):
    """As in adversarial training: the weights move, and are put back."""

    def loss(self, x, y, index):
        with torch.no_grad():
            self.model[0].bias.neg_().neg_()
        return super().loss(x, y, index)


class Dice(Plain):
    def loss(self, x, y, index):
        p, t = self.model(x).sigmoid(), y.abs()
        return 1 - 2 * (p * t).sum() / (p.sum() + t.sum())


class SimultaneousGan(Plain):
    def __init__(self, kit):
        super().__init__(kit)
        self.critic = kit.model(nn.Linear(2, 1).double())
        self.critic_optimizer = kit.optimizer(sgd(self.critic.parameters()))

    def train(self, x, y, index):
        self.critic(self.model(x)).square().mean().backward()
        self.critic_optimizer.zero_grad()
        (self.critic(y) - self.critic(self.model(x).detach())).square().mean().backward()
        self.critic_optimizer.step()
        self.step()


OWN = SchedulerByHand, RateDecayedByHand, RateSetForEachBatch, TeacherInTrainBatch, Queue, Dice
OWN += TeacherAfterEachStep, WarmUpByACounter, SkipsSomePieces, AsksTheOtherRanks, Perturbed
ALL = PATTERNS | {each.__name__: each for each in (*OWN, SimultaneousGan)}
del ALL["SyncBatchNorm"]  # The file is refused.

REFUSED = {
    "has changed the parameters of optimizer": "GroupAddedMidway AppendedMidway Replaced",
    "changes the parameter model_0.0.weight": "InitialisedInFirstBatch SamAsTwoCalls",
    "changes the parameter self.pattern.teacher.0.weight": "TeacherInTrainBatch",
    "still holds an earlier call's gradient": "BackwardWithNoStep NeverZeroed",
    "was stepped twice": "GanFiveCriticStepsInABatch",
    "calls on the other ranks": "Contrastive ContrastiveOnOwnRows AsksTheOtherRanks",
    "cannot be replayed": "ClosureThatReadsSelf",
    "steps the scheduler `self.pattern.scheduler`": "SchedulerByHand",
    "changes the settings of optimizer": "RateDecayedByHand",
    "one stepped": "SkipsSomePieces",
}
TOLD = {
    "after its `step()`": "TwoOptimizers FrequencyPerOptimizer OneOptimizerNeverAccumulates Gan",
    "one piece's own": "PenaltyOnGrad AutogradGradAssigned AutogradGradClipped PCGrad DataRebound "
    "LocalGradAddedThroughData ClampedByAMethodCalledZeroGrad ClippedByHand EditedThroughData",
    "in the buffer model_0.latest": "Queue",
    "Each piece sees its own samples": "Dice",
}
TOLD_AND_DEPEND_ON_RANKS = {
    "changes `self.pattern.calls`": "WarmUpByACounter",
    "changes `self.pattern.previous`": "EarlierGradientKept",
}
REFUSED, TOLD, TOLD_AND_DEPEND_ON_RANKS = (
    {name: words for words, names in table.items() for name in names.split()}
    for table in (REFUSED, TOLD, TOLD_AND_DEPEND_ON_RANKS)
)
# A refusal on one rank leaves the others waiting, so it is tried only where all come to it.
ON_ONE_RANK = {"SkipsSomePieces", "ClosureThatReadsSelf", "BackwardWithNoStep", "NeverZeroed"}
BATCHES = 9
ACCUMULATING = "Plain", "UsedEarlyInWindow", "ZeroGradToZero", "Sparse", "WeightedByTokens", "Lbfgs"
CASES = [(name, 1) for name in ALL] + [(name, 3) for name in ACCUMULATING]


@once
def trained(ranks):
    cases = [case for case in CASES if ranks == 1 or case[0] not in ON_ONE_RANK]
    jobs = {case: job(ALL[case[0]], case[1], micro_batch_size=2, batches=BATCHES) for case in cases}
    return run_jobs(jobs, ranks, "torch")


@pytest.mark.parametrize(("name", "frequency"), CASES)
def test_it_is_exact_told_or_refused(name, frequency):
    [one] = trained(1)[name, frequency]
    three = trained(3).get((name, frequency), [])
    if name in REFUSED:
        assert all(REFUSED[name] in result for result in (one, *three))
        return
    if words := (TOLD | TOLD_AND_DEPEND_ON_RANKS).get(name):
        assert all(words in " ".join(result.notices) for result in (one, three[0]))
    else:
        assert one.notices == three[0].notices == []
        if name != "DrawsRandomNumbers":  # whose generator is seeded for each step
            expected = serial.train(ALL[name], frequency, batches=BATCHES)
            assert_same_weights([one], expected, ALL[name].tolerance)
    if name not in TOLD_AND_DEPEND_ON_RANKS:
        assert_same_weights(three, one.found, tolerance=0)
