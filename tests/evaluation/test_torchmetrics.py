"""A metric of torchmetrics in `wrap_reducer` gives what torchmetrics gives in a serial loop."""

import functools
import warnings

import numpy as np
import pytest
import torch
import torchmetrics as tm
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import classification, wrappers

import harness
from tests.jobs import run_jobs
from tests.training.trials import train_here, until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BATCH, BATCHES, UNIT = 6, 10, 5
SIZES = {"train": 19, "many": 13, "one": 1}  # Each ends in a batch of one sample.


def samples(name):
    """Scores of three classes, labels, and two numbers. The first score fools compute groups."""
    generator, size = torch.Generator().manual_seed(SIZES[name]), SIZES[name]
    scores = torch.randn(size, 3, generator=generator).softmax(1)
    x, y = torch.rand(2, size, generator=generator)
    x[:3], x[3:6] = 0.9, 0.6
    return scores, torch.randint(3, (size,), generator=generator), x, y


class Spread(tm.Metric):
    """A user's own: with a sum that starts above zero, and a reduction of their own."""

    def __init__(self):
        super().__init__()
        self.add_state("smoothed_count", torch.tensor(1.0), "sum", persistent=True)
        self.add_state("top", torch.tensor(-1.0), lambda rows: rows.amax(0))
        self.add_state("first_ones", [], None)

    def update(self, x):
        self.smoothed_count += len(x)
        self.top = torch.maximum(self.top, x.max())
        self.first_ones += list(x)

    def compute(self):
        return {"count": self.smoothed_count, "top": self.top, "last": self.first_ones[-1]}


def make_metrics():
    """By name: a metric, and how a batch updates it."""

    def classes(metric, scores, labels, x, y):
        metric.update(scores, labels)

    def forward(metric, scores, labels, x, y):
        metric(scores, labels)

    def numbers(metric, scores, labels, x, y):
        metric.update(x, y)

    def values(metric, scores, labels, x, y):
        metric.update(x)

    def binary(metric, scores, labels, x, y):
        metric.update(x, labels > 0)

    def tasks(metric, scores, labels, x, y):
        metric.update({"kind": scores, "size": x}, {"kind": labels, "size": y})

    accuracy = functools.partial(classification.MulticlassAccuracy, 3)
    same_states = {"recall": tm.Recall("multiclass", num_classes=3, average="macro")}
    same_states |= {"f1": classification.MulticlassF1Score(3)}
    thresholds = {f"{at:.0%}": classification.BinaryAccuracy(at) for at in (0.5, 0.7)}
    return {
        "accuracy": (accuracy(), forward),
        "matrix": (classification.MulticlassConfusionMatrix(3), classes),
        "auroc": (classification.MulticlassAUROC(3), forward),
        "curve": (classification.BinaryROC(), binary),
        "all": (tm.CatMetric(), values),
        "mean": (tm.MeanMetric(), values),
        "least": (tm.MinMetric(), values),
        "pearson": (tm.PearsonCorrCoef(), numbers),
        "spearman": (tm.SpearmanCorrCoef(), numbers),
        "own": (Spread(), values),
        "group": (tm.MetricCollection(same_states, prefix="macro_"), classes),
        "listed": (
            tm.MetricCollection(same_states, compute_groups=[["f1", "recall"]]).clone(),
            classes,
        ),
        "threshold": (tm.MetricCollection(thresholds), binary),
        "by_class": (wrappers.ClasswiseWrapper(accuracy(average=None)), classes),
        "record": (wrappers.MinMaxMetric(accuracy()), classes),
        "error": (1 - accuracy(), classes),
        "tasks": (
            wrappers.MultitaskWrapper({"kind": accuracy(), "size": tm.MeanSquaredError()}),
            tasks,
        ),
    }


def serially(metrics, batches, prefix=""):
    found = {}
    for name, (metric, update) in metrics.items():
        for batch in batches:
            update(metric, *batch)
        result = metric.compute()
        metric.reset()
        named = result if isinstance(result, dict) else {"": result}
        found |= {f"{prefix}{name}/{key}".rstrip("/"): value for key, value in named.items()}
    return found


def batches_of(name):
    return list(zip(*(each.split(BATCH) for each in samples(name)), strict=True))


@functools.cache
def expected():
    """The rows of a run: two of training, and a validation."""
    metrics, batches = make_metrics(), (batches_of("train") * 3)[:BATCHES]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rows = [serially(metrics, batches[start : start + UNIT]) for start in (0, UNIT)]
        many, one = (serially(metrics, batches_of(n), f"{n}/") for n in ("many", "one"))
    return [*rows, many | one]


class Base(harness.Trial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(nn.Linear(1, 1))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), lr=0.1))
        self.wrap()

    def loader(self, name):
        size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(TensorDataset(*samples(name)), size)

    def build_training_data_loader(self):
        return self.loader("train")

    def build_validation_data_loader(self):
        return self.loader("many")

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.update(*batch)
        self.context.backward(loss := self.model(batch[2][:, None]).mean())
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        self.update(*batch)
        return {"loss": 0.0}


class Many(Base):
    def wrap(self):
        self.metrics = make_metrics()
        self.model.own = self.metrics["own"][0]  # Its persistent state is in the model's too.
        for name, (metric, _) in self.metrics.items():
            assert self.context.wrap_reducer(metric, name) is metric

    def update(self, *batch):
        for metric, update in self.metrics.values():
            update(metric, *batch)

    def build_validation_data_loader(self):
        return {name: self.loader(name) for name in ("many", "one")}


class Unnamed(Base):
    def wrap(self):
        self.sum = self.context.wrap_reducer(tm.SumMetric(), for_training=False)
        self.both = self.context.wrap_reducer(tm.MetricCollection([tm.MaxMetric(), tm.MinMetric()]))
        self.context.wrap_reducer(tm.MeanMetric(), "never_updated")

    def update(self, scores, labels, x, y):
        self.sum.update(x)
        self.both.update(x)


class AllAtOnce(Unnamed):
    evaluate_batch = harness.Trial.evaluate_batch

    def evaluate_full_dataset(self, data_loader):
        for batch in data_loader:
            self.update(*batch)
        return {"loss": 0.0}


class MeanOfMeans(Base):
    def wrap(self):
        self.mean = self.context.wrap_reducer(tm.MeanMetric(), "mean")

    def update(self, scores, labels, x, y):
        self.mean.update(x.mean())


class WeightedMeans(MeanOfMeans):
    def update(self, scores, labels, x, y):
        self.mean.update(x.mean(), weight=len(x))


class Careless(tm.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0))
        self.count = 0

    def update(self, x):
        self.total += x.sum()
        self.count += len(x)

    def compute(self):
        return self.total / self.count


class Doubtful(Base):
    def wrap(self):
        metrics = tm.MetricCollection([Careless(), wrappers.Running(tm.SumMetric())])
        self.metrics = self.context.wrap_reducer(metrics)

    def update(self, scores, labels, x, y):
        self.metrics.update(x)


def settings(**more):
    return {
        "hyperparameters": {"global_batch_size": BATCH},
        "searcher": {"max_length": {"batches": BATCHES}, "metric": "many/loss"},
        "scheduling_unit": UNIT,
    } | more


SHORT = settings(searcher={"max_length": {"batches": 4}})
PIECES = settings(optimizations={"micro_batch_size": 2})
KILLED_AT = 7  # in the second period, after `record` has a result to remember


@pytest.fixture(scope="module", params=[(2, "torch"), (3, "horovod")], ids=str)
def results(request, tmp_path_factory):
    same, fewer, more = (tmp_path_factory.mktemp(name) for name in ("same", "fewer", "more"))
    train_here(*until(KILLED_AT, Many, settings(), more))
    jobs = {
        "unbroken": (Many, settings()),
        "in pieces": (Many, PIECES),
        "killed": until(KILLED_AT, Many, settings(), same),
        "resumed": (Many, settings(), same),
        "left": until(KILLED_AT, Many, settings(), fewer),
        "on more ranks": (Many, settings(), more),
        **{each: (each, SHORT) for each in (Unnamed, AllAtOnce, Doubtful)},
        **{each: (each, SHORT) for each in (MeanOfMeans, WeightedMeans)},
    }
    found = run_jobs(jobs, *request.param)
    # The second stop stores what the first has inherited.
    assert train_here(*until(8, Many, settings(), fewer)) == f"began at {KILLED_AT}"
    return found | {"on fewer ranks": [train_here(Many, settings(), fewer)]}


def assert_as_serial(result):
    assert not isinstance(result, str), result
    assert result.notices == []
    for row, wanted in zip(result.rows, expected(), strict=True):
        for name, value in wanted.items():
            pairs = zip(row["metrics"][name], value, strict=True) if "curve" in name else None
            for ours, theirs in pairs or [(row["metrics"][name], value)]:
                assert np.shape(np.squeeze(ours)) == theirs.squeeze().shape, name
                np.testing.assert_allclose(ours, theirs, atol=1e-6, err_msg=name)


def test_one_rank_gives_the_serial_results():
    assert_as_serial(train_here(Many, settings()))


@pytest.mark.parametrize(
    "name", ["unbroken", "in pieces", "resumed", "on more ranks", "on fewer ranks"]
)
def test_any_number_of_ranks_gives_the_serial_results(results, name):
    assert_as_serial(results[name][0])


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(results):
    assert results["killed"][0] == "began at 0"
    ours, theirs = (results[name][0].rows[1]["metrics"] for name in ("resumed", "unbroken"))
    np.testing.assert_equal(ours | {"samples_per_second": 0}, theirs | {"samples_per_second": 0})


@pytest.mark.parametrize("trial", [Unnamed, AllAtOnce])
def test_without_a_name_a_metric_has_its_own(results, trial):
    x, (first, *_) = samples("many")[2], results[trial]
    wanted = {"loss": 0, "SumMetric": x.sum(), "MaxMetric": x.max(), "MinMetric": x.min()}
    assert first.outcome.metrics == pytest.approx({n: float(v) for n, v in wanted.items()})
    assert "SumMetric" not in first.rows[0]["metrics"]


@pytest.mark.parametrize(
    "optimizations", [{}, {"aggregation_frequency": 2}, PIECES["optimizations"]]
)
def test_an_optimizer_that_repeats_the_batch_counts_it_once(optimizations):
    class Repeats(Base):
        def __init__(self, context):
            self.context, self.model = context, context.wrap_model(nn.Linear(1, 1))
            self.optimizer = context.build_optimizer("main", self.model)
            self.sum = context.wrap_reducer(tm.SumMetric(), "sum")
            self.count = context.wrap_reducer(sum, "count")

        def update(self, scores, labels, x, y):
            self.sum.update(x)
            self.count.update(len(x))

    sam = {"main": {"recipe": "torch.SGD", "args": {"lr": 0.1}, "wrappers": ["sam"]}}
    result = train_here(Repeats, SHORT | {"optimizers": sam, "optimizations": optimizations})
    found, x = result.rows[0]["metrics"], samples("train")[2]
    assert (found["count"], found["sum"]) == (len(x), pytest.approx(x.sum().item()))


def test_a_mean_of_the_shares_means_is_told_of_and_the_remedy_works(results):
    [notice] = results[MeanOfMeans][0].notices
    assert "weight=len(batch)" in notice
    [mended, *_] = results[WeightedMeans]
    assert mended.notices == []
    assert mended.outcome.metrics["mean"] == pytest.approx(samples("many")[2].mean().item())
    assert train_here(MeanOfMeans, SHORT).notices == []


@pytest.mark.parametrize("words", ["`total` has no `dist_reduce_fx`", "`count` changes", "Running"])
def test_what_cannot_be_merged_is_told_of(results, words):
    assert sum(words in text for text in results[Doubtful][0].notices) == 1
    assert train_here(Doubtful, SHORT).notices == []


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (lambda: [tm.SumMetric], "but got the class SumMetric"),
        (lambda: [{"sum": tm.SumMetric()}], "but got a dict"),
        (lambda: [wrappers.MetricTracker(tm.SumMetric(), True)], "but got a MetricTracker"),
        (lambda: [tm.SumMetric()] * 2, "wrapped already"),
        (lambda: [tm.SumMetric(), tm.SumMetric()], "two reducers give the metric 'SumMetric'"),
    ],
)
def test_what_cannot_be_wrapped_is_refused(given, words):
    class Bad(Base):
        def wrap(self):
            self.metrics = [self.context.wrap_reducer(each) for each in given()]

        def update(self, scores, labels, x, y):
            for each in self.metrics:
                each.update(x)

    assert words in train_here(Bad, SHORT)
