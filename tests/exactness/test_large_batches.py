"""Promises A and B together: any ranks and any window give the weights of one large batch."""

from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import harness
from tests.caching import once
from tests.exactness import serial
from tests.exactness.large_batches import PATTERNS, ClassWeights, TwoMasks, labels_of
from tests.exactness.patterns import Plain, mlp, sgd
from tests.exactness.test_settings import (
    SGD,
    FromRecipe,
    Spoiled,
    on_large_batches,
    recipe,
    windows_of,
)
from tests.exactness.under_harness import job
from tests.jobs import assert_same_weights, run_jobs

pytestmark = pytest.mark.long

SETUPS = [(1, "torch"), (3, "torch"), (2, "horovod")]
reference = cache(on_large_batches)


def masked_tasks(model, x, y):
    output = model(x)
    return [F.cross_entropy(output, labels_of(x, y)), F.mse_loss(output, -y), output.mean()]


def cagrad(matrix):
    from torchjd.aggregation import CAGrad

    return CAGrad(c=0.5)(matrix)


AGGREGATORS = {"UPGrad": "torchjd.aggregation:UPGrad", "CAGrad": f"{__name__}:cagrad"}


class Tasks(FromRecipe):
    def train(self, x, y, index):
        self.kit.backward(masked_tasks(self.model, x, y))
        self.step()


def by_torchjd(name, frequency):
    from torchjd import aggregation, autojac

    torch.manual_seed(serial.SEED)
    optimizer = sgd(parameters := list((model := mlp()).parameters()))
    aggregator = aggregation.UPGrad() if name == "UPGrad" else aggregation.CAGrad(c=0.5)
    for _, x, y in windows_of(frequency):
        autojac.backward(masked_tasks(model, x, y))
        autojac.jac_to_grad(parameters, aggregator)
        optimizer.step()
        optimizer.zero_grad()
    return [p.detach() for p in parameters]


class ScaledTwoMasks(TwoMasks):
    def __init__(self, kit):
        super().__init__(kit)
        self.scaler, backward = kit.context.wrap_scaler(torch.amp.GradScaler("cpu")), kit.backward
        kit.backward = lambda loss, **options: backward(self.scaler.scale(loss), **options)

    def step(self):
        self.kit.context.step_optimizer(self.optimizer, scaler=self.scaler)
        self.scaler.update()


class ReportsItsLoss(ClassWeights):
    def train(self, x, y, index):
        (loss := self.loss(x, y, index)).backward()
        self.step()
        return {"loss": loss.item(), "first": x[:, 0].mean()}


class BuiltMidway(Plain):
    rates = None

    def train(self, x, y, index):
        if index == 6:
            self.optimizer, self.rates = self.kit.context.build_optimizer("main", self.model), []
        if self.rates is not None:
            self.rates.append(self.optimizer.param_groups[0]["lr"])
        super().train(x, y, index)

    def weights(self):
        return self.rates


class ScheduledByStep(Spoiled):
    def __init__(self, kit):
        super().__init__(kit)
        decay = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        kit.context.wrap_lr_scheduler(decay, harness.LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP)

    def weights(self):
        return self.optimizer.param_groups[0]["lr"]


class Probed(Plain):
    """Fits a probe to its share of the data after batch 7, which is inside a window."""

    def __init__(self, kit):
        super().__init__(kit)
        self.probe = kit.model(nn.Linear(4, 2).double())
        self.of_probe = kit.optimizer(sgd(self.probe.parameters()))

    def fit_probe(self, rank=0, ranks=1):
        x, y = (part[rank::ranks] for part in serial.make_data())
        for _ in range(3):
            with torch.enable_grad():
                self.kit.backward(F.mse_loss(self.probe(x), y), weight=len(x))
            self.kit.clip_and_step(self.of_probe, lambda ps: nn.utils.clip_grad_norm_(ps, 0.1))

    def on_validation_start(self):
        if self.kit.context.current_train_batch() == 7:
            self.fit_probe(self.kit.context.distributed.rank, self.kit.context.distributed.size)

    def weights(self):
        return [*super().weights(), *(p.detach() for p in self.probe.parameters())]


class ChangesItsMind(Plain):
    def train(self, x, y, index):
        context = self.kit.context
        context.set_stop_requested(context.distributed.rank == context.distributed.size - 1)
        super().train(x, y, index)
        context.set_stop_requested(False)


@once
def trained(ranks, backend):
    jobs = {}
    for k in (1, 3):
        small = {"tensor_fusion_threshold": 200 / 2**20}
        jobs |= {(name, k): job(pattern, k, **small) for name, pattern in PATTERNS.items()}
        jobs |= {
            (name, k): job(Tasks, k, **recipe(SGD, combine=how))
            for name, how in AGGREGATORS.items()
        }
        jobs["scaled", k] = job(ScaledTwoMasks, k)
        jobs["reported", k] = job(ReportsItsLoss, k)
        jobs["built midway", k] = job(BuiltMidway, k, **recipe(SGD, schedule="linear"))
        jobs["dropped step", k] = job(ScheduledByStep, k, non_finite_loss="skip")
        jobs["probed", k] = job(Probed, k, config={"min_validation_period": {"batches": 8}})
        jobs["withdrawn", k] = job(ChangesItsMind, k)
    return run_jobs(jobs, ranks, backend)


@pytest.fixture(params=[1, 3])
def k(request):
    return request.param


@pytest.fixture(params=SETUPS, ids=str)
def results(request, k):
    return {name: each for (name, n), each in trained(*request.param).items() if n == k}


@pytest.mark.parametrize("name", PATTERNS)
def test_it_gives_the_weights_of_one_large_batch_and_hears_nothing(results, k, name):
    assert_same_weights(results[name], reference(PATTERNS[name], k), PATTERNS[name].tolerance)
    assert results[name][0].notices == []


@pytest.mark.parametrize("name", AGGREGATORS)
def test_an_aggregator_gives_what_torchjd_gives_serially(results, k, name):
    # CAGrad's convex solver stops at a tolerance of its own.
    assert_same_weights(results[name], by_torchjd(name, k), 1e-9 if name == "UPGrad" else 1e-5)


def test_a_scaler_keeps_weighted_calls_apart(results, k):
    assert_same_weights(results["scaled"], reference(TwoMasks, k))


def test_the_reported_loss_is_one_ranks(results, k):
    [ours, theirs] = (
        each[0].rows[0]["metrics"]
        for each in (results["reported"], trained(1, "torch")["reported", k])
    )
    assert [ours["loss"], ours["first"]] == pytest.approx(
        [theirs["loss"], theirs["first"]], abs=1e-9
    )


def test_the_schedule_of_a_late_optimizer_spans_the_rest_of_the_run(results, k):
    rates, steps = results["built midway"][0].found[::k], -(-8 // k)
    assert rates == pytest.approx([0.1 * (1 - step / steps) for step in range(steps)])
    assert results["built midway"][0].notices == []


def test_a_scheduler_by_steps_waits_on_a_dropped_one(results, k):
    assert results["dropped step"][0].found == pytest.approx(0.1 * 0.5 ** (-(-14 // k) - 1))


def test_a_callback_can_step_and_leaves_the_open_window_alone(results, k):
    torch.manual_seed(serial.SEED)
    (probed := Probed(serial.Kit(1))).fit_probe()
    assert_same_weights(results["probed"], [*reference(Plain, k), *probed.weights()[-2:]])


def test_a_request_to_stop_can_be_withdrawn(results):
    assert results["withdrawn"][0].outcome.state == "completed"
