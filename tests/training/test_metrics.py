"""Metrics that are means over something other than samples, and validation's buffers."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.utils.data import TensorDataset

import harness
from tests.jobs import assert_same_weights, run_jobs

BATCH = 6
_generator = torch.Generator().manual_seed(0)
X = torch.randn(13, 3, dtype=torch.float64, generator=_generator)
# The first half of the first batch has no label at all.
LABELS = torch.tensor([-100, -100, -100, 0, 1, 2, 2, -100, 1, 0, 0, 0, 1])
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)
BATCHES = [*zip(X.split(BATCH), LABELS.split(BATCH), strict=True)]


def losses(x, labels):
    return {
        "ignored": F.cross_entropy(x, labels),
        "as a number": nn.CrossEntropyLoss(label_smoothing=0.1)(x, labels).item(),
        "by class": F.nll_loss(x.log_softmax(1), labels.clamp(min=0), CLASS_WEIGHTS),
        "by pixel": F.cross_entropy(2 * x.T[None], labels[None], CLASS_WEIGHTS),
        "guarded": F.cross_entropy(3 * x, labels) if (labels >= 0).any() else 0.0,
        "by sample": x.mean(),
    }


def by_samples(name):
    return sum(float(losses(*batch)[name]) * len(batch[0]) for batch in BATCHES) / len(X)


class Measures(harness.Trial, harness.Callback):
    def __init__(self, context):
        self.context = context
        torch.manual_seed(0)
        self.model = context.wrap_model(self.make_model().double())
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))

    def make_model(self):
        return nn.Linear(3, 3)

    def build_callbacks(self):
        return {"self": self}

    def build_training_data_loader(self):
        return harness.DataLoader(TensorDataset(X, LABELS), self.context.get_per_slot_batch_size())

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.model(batch[0]).square().mean().backward()
        self.context.step_optimizer(self.optimizer)
        return self.measure(*batch)

    def measure(self, x, labels):
        chosen = x[labels >= 0]
        return losses(x, labels) | {"weighted": harness.Weighted(chosen.mean(), len(chosen))}

    def evaluate_batch(self, batch):
        x, labels = batch
        more = {"masked": x[labels >= 0], "by column": x.mean(0), "loss": 0}
        return self.measure(x, labels) | more


class Derived(Measures):
    def evaluate_batch(self, batch):
        return {"loss": F.cross_entropy(*batch).nan_to_num() + batch[0].mean()}


class DerivedAndWeighted(Measures):
    def evaluate_batch(self, batch):
        x, labels = batch
        loss = harness.Weighted(2 * F.cross_entropy(x, labels), (labels >= 0).sum())
        return {"loss": loss, "by sample": x.mean()}


class BadWeight(Measures):
    def evaluate_batch(self, batch):
        return {"loss": harness.Weighted(1.0, -1)}


class Recurrent(nn.Linear):
    """Carries a state for each sample, counts its calls in place, and keeps a cache."""

    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("hidden", None)

    def forward(self, x):
        self.calls += 1
        fits = self.hidden is not None and len(self.hidden) == len(x)
        output = super().forward(x + self.hidden if fits else x) / self.calls
        self.hidden = output.detach()
        return output


class Carries(Measures):
    make_model = staticmethod(Recurrent)

    def build_training_data_loader(self):
        count = 2 * self.context.get_global_batch_size()
        data = TensorDataset(X[:count], LABELS[:count])
        return harness.DataLoader(data, self.context.get_per_slot_batch_size())

    def on_validation_start(self):
        self.model.hidden = None
        self.calls_before = self.model.calls.item()

    def evaluate_batch(self, batch):
        return {"loss": self.model(batch[0]).mean()}

    def on_validation_end(self, metrics):
        assert self.model.calls > self.calls_before


def normalised():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))


class Averages(Measures):
    make_model = staticmethod(normalised)
    build_training_data_loader = Carries.build_training_data_loader

    def __init__(self, context):
        super().__init__(context)
        self.average = context.wrap_model(AveragedModel(self.model).requires_grad_(False))

    def on_validation_start(self):
        self.average.update_parameters(self.model)
        update_bn(X[:12].split(BATCH), self.average)

    def evaluate_batch(self, batch):
        self.model.train()(X)
        return {"loss": self.average(batch[0]).mean()}

    def found(self):
        return [self.model.state_dict(), self.average.state_dict()]


class AveragesOnRankZero(Averages):
    evaluate_batch = harness.Trial.evaluate_batch

    def on_validation_start(self):
        self.average.update_parameters(self.model)

    def evaluate_full_dataset(self, data_loader):
        update_bn(X[:12].split(BATCH), self.average)
        return {"loss": 0}


def serial(make_model, after_batch=lambda model: None, size=BATCH):
    torch.manual_seed(0)
    model = make_model().double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in [*X[: 2 * size].split(size)] * 2:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        after_batch(model)
    return model


def job(trial, batches=3, **settings):
    length = {"searcher": {"max_length": {"batches": batches}}}
    return trial, {"hyperparameters": {"global_batch_size": BATCH}, **length, **settings}


OFTEN = {"batches": 4, "min_validation_period": {"batches": 1}}
SYNCED = OFTEN | {"optimizations": {"sync_batch_norm": True}}
JOBS = {
    **{each: job(each) for each in (Measures, Derived, DerivedAndWeighted, BadWeight)},
    Carries: job(Carries, **OFTEN),
    "unequal shares": job(Carries, **OFTEN, hyperparameters={"global_batch_size": 5}),
    **{each: job(each, **SYNCED) for each in (Averages, AveragesOnRankZero)},
}


@pytest.fixture(scope="module", params=[(1, "torch"), (2, "torch")], ids=str)
def results(request):
    return run_jobs(JOBS, *request.param)


def reported(results, kind):
    [row] = [row for row in results[Measures][0].rows if row["kind"] == kind]
    return row["metrics"]


@pytest.mark.parametrize("kind", ["training", "validation"])
def test_a_cross_entropy_is_that_of_the_whole_batch(results, kind):
    expected = {name: by_samples(name) for name in losses(X, LABELS)}
    assert {name: reported(results, kind)[name] for name in expected} == pytest.approx(expected)
    assert results[Measures][0].notices == []


@pytest.mark.parametrize("kind", ["training", "validation"])
def test_a_weighted_metric_is_a_mean_over_its_items(results, kind):
    assert reported(results, kind)["weighted"] == pytest.approx(X[LABELS >= 0].mean().item())


def test_a_tensor_counts_by_its_elements_only_if_its_size_varies(results):
    found = reported(results, "validation")
    assert found["masked"] == pytest.approx(X[LABELS >= 0].mean().item())
    assert found["by column"] == pytest.approx(X.mean().item())


def test_a_metric_that_is_made_from_a_cross_entropy_is_told_of_and_its_remedy_works(results):
    notices = results[Derived][0].notices
    assert ["`harness.Weighted" in text for text in notices] == [True] * (len(results[Derived]) > 1)
    mended = results[DerivedAndWeighted][0]
    assert mended.outcome.metrics["loss"] == pytest.approx(2 * F.cross_entropy(X, LABELS).item())
    assert mended.notices == []


def test_a_weight_that_is_no_count_is_refused(results):
    assert all("'loss' must be a count, not -1" in error for error in results[BadWeight])
    with pytest.raises(ValueError, match=r"mask\.sum\(\).*shape \[13\]"):
        harness.Weighted(X, LABELS >= 0)


def test_validation_leaves_each_ranks_buffers_as_they_were(results):
    assert_same_weights(results[Carries], [*serial(Recurrent).parameters()])
    assert_same_weights(results["unequal shares"], [*serial(Recurrent, size=5).parameters()])


@pytest.mark.parametrize("trial", [Averages, AveragesOnRankZero])
def test_update_bn_gives_the_serial_statistics_and_they_are_kept(results, trial):
    average = AveragedModel(normalised().double())

    def validate(model):
        average.update_parameters(model)
        update_bn(X[:12].split(BATCH), average)

    expected = [serial(normalised, validate).state_dict(), average.state_dict()]
    torch.testing.assert_close(results[trial][0].found, expected)
