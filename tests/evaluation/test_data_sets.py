"""Named validation sets: each has the metrics that it has in a serial loop of its own."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import harness
from harness.collectives import SingleProcess
from harness.runs import open_checkpoint
from harness.runs.summary import read
from harness.training.data.feed import AsGiven
from tests.jobs import run_job
from tests.script.support import launch, run_script
from tests.training.trials import train_here

SETS = {
    "near": torch.linspace(0, 1, 13, dtype=torch.float64)[:, None],
    "far": torch.linspace(-9, -4, 7, dtype=torch.float64)[:, None],
    "one": torch.full((1, 1), 3.0, dtype=torch.float64),
}
BATCH, BATCHES = 6, 4
POINTS = torch.linspace(-1, 2, BATCH, dtype=torch.float64)[:, None]


def make_model():
    model = nn.Linear(1, 1, bias=False, dtype=torch.float64)
    nn.init.zeros_(model.weight)
    return model


def errors(model, x):
    return (model(x) - 2 * x).abs()[:, 0]


def serial():
    optimizer = torch.optim.SGD((model := make_model()).parameters(), lr=0.1)
    for _ in range(BATCHES):
        errors(model, POINTS).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    found = {}
    for name, x in SETS.items():
        each = errors(model, x)
        found |= {f"{name}/loss": each.mean().item(), f"{name}/median": each.median().item()}
    return found | {"far/count": len(SETS["far"])}


def median(parts):
    return torch.cat(parts).median()


class Sets(harness.Trial, harness.Callback):
    def __init__(self, context):
        self.context, self.calls = context, []
        self.model = context.wrap_model(make_model())
        self.optimizer = context.build_optimizer("main", self.model)
        self.median = context.wrap_reducer(median, "median")

    def loader(self, x):
        return harness.DataLoader(x, self.context.get_per_slot_batch_size())

    def build_training_data_loader(self):
        return self.loader(POINTS)

    def build_validation_data_loader(self):
        return {name: self.loader(x) for name, x in SETS.items()}

    def train_batch(self, batch, epoch_idx, batch_idx):
        assert self.context.current_data_set() is None
        self.context.backward(loss := errors(self.model, batch).mean())
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        self.median.update(each := errors(self.model, batch))
        count = {"count": len(batch)} if self.context.current_data_set() == "far" else {}
        return {"loss": each.mean()} | count

    def evaluation_reducer(self):
        return {"count": harness.Reducer.SUM}


class Hooked(Sets):
    def build_callbacks(self):
        return {"self": self}

    def note(self, hook):
        self.calls.append((hook, self.context.current_data_set()))

    def on_validation_start(self):
        self.note("start")

    def on_validation_epoch_start(self):
        self.note("set")

    def on_validation_epoch_end(self, outputs):
        self.note("end of set")

    def on_validation_end(self, metrics):
        self.note(sorted(metrics))

    def found(self):
        return self.calls


class AllAtOnce(Sets):
    evaluate_batch = harness.Trial.evaluate_batch

    def evaluate_full_dataset(self, data_loader):
        self.median.update(each := errors(self.model, torch.cat(list(data_loader))))
        count = {"count": len(each)} if self.context.current_data_set() == "far" else {}
        return {"loss": each.mean()} | count


class WholeDict(AllAtOnce):
    """As a trial had to be written before sets had names."""

    def __init__(self, context):  # without the reducer
        self.context, self.calls = context, []
        self.model = context.wrap_model(make_model())
        self.optimizer = context.build_optimizer("main", self.model)

    def sets_in(self, loaders):
        return loaders.items()

    def evaluate_full_dataset(self, data_loader):
        found = {"far/count": len(SETS["far"])}
        for name, loader in self.sets_in(data_loader):
            each = errors(self.model, torch.cat(list(loader)))
            found |= {f"{name}/loss": each.mean(), f"{name}/median": each.median()}
        return found


class WholeDictByKey(WholeDict):
    def sets_in(self, loaders):
        return [(name, loaders[name]) for name in SETS]


class WholeDictOfLists(WholeDictByKey):
    """Its reducer is updated before the dict is used."""

    def __init__(self, context):
        super().__init__(context)
        self.count = context.wrap_reducer(sum, "far/count", for_training=False)

    def build_validation_data_loader(self):
        return {name: AsGiven(list(x.split(4))) for name, x in SETS.items()}

    def evaluate_full_dataset(self, data_loader):
        self.count.update(len(SETS["far"]))
        found = super().evaluate_full_dataset(data_loader)
        del found["far/count"]
        return found


WHOLE_DICTS = WholeDict, WholeDictByKey, WholeDictOfLists


class SplitAndInAnyOrder(Sets):
    def build_validation_data_loader(self):
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        sets = list((SETS | {"near": SETS["near"][rank::size]}).items())
        return {name: self.loader(x) for name, x in sets[:: -1 if rank else 1]}


class OwnSets(Sets):
    def build_validation_data_loader(self):
        return {f"of rank {self.context.distributed.rank}": self.loader(POINTS)}


class Finished(Sets):
    def build_validation_data_loader(self):
        return super().build_validation_data_loader() | {"finished": [POINTS]}

    def train_batch(self, batch, epoch_idx, batch_idx):
        raise AssertionError("it should have been refused by now")


def script(context, test_too=False):
    model = context.wrap_model(make_model())
    optimizer = context.build_optimizer("main", model)
    medians = context.wrap_reducer(median, "median")

    def evaluate(batch):
        medians.update(each := errors(model, batch))
        count = {"count": len(batch)} if context.current_data_set() == "far" else {}
        return {"loss": each.mean()} | count

    loaders, how = {}, {"count": harness.Reducer.SUM}
    for _ in context.epochs(BATCHES):
        for batch in context.batches(torch.utils.data.DataLoader(POINTS, BATCH)):
            errors(model, batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    for name in "far", "near", "one":  # The same dict, with more in it each time.
        loaders[name] = torch.utils.data.DataLoader(SETS[name], BATCH)
        found = context.validate(loaders, evaluate, how)
    for name in ("near", "one") if test_too else ():
        context.validate({f"test {name}": loaders[name]}, evaluate, on="test")
    return found


def settings(metric="far/loss", schedule=None, **more):
    main = {"recipe": "torch.SGD", "args": {"lr": 0.1}, "schedule": schedule}
    return {
        "hyperparameters": {"global_batch_size": BATCH},
        "optimizers": {"main": main},
        "searcher": {"max_length": {"batches": BATCHES}, "metric": metric},
    } | more


@pytest.fixture(scope="module", params=[(1, "torch"), (2, "torch"), (3, "horovod")], ids=str)
def results(request):
    trials = Sets, Hooked, AllAtOnce, *WHOLE_DICTS, SplitAndInAnyOrder
    jobs = {each: (each, settings()) for each in trials}
    jobs["in pieces"] = Sets, settings(optimizations={"micro_batch_size": 2})
    if request.param[0] > 1:
        jobs |= {each: (each, settings()) for each in (OwnSets, Finished)}
    works = {name: partial(run_job, trial=trial, config=c) for name, (trial, c) in jobs.items()}
    works["script"] = partial(run_script, script=script, config=settings())
    return launch(works, *request.param)


@pytest.mark.parametrize(
    "name", [Sets, AllAtOnce, *WHOLE_DICTS, SplitAndInAnyOrder, "in pieces", "script"]
)
def test_each_set_has_the_metrics_of_a_serial_loop(results, name):
    for result in results[name]:
        assert result.outcome.metrics == pytest.approx(serial(), rel=1e-12)
        assert result.outcome.best_metric == pytest.approx(serial()["far/loss"], rel=1e-12)
        assert result.notices == []


def test_a_validation_has_an_epoch_for_each_set(results):
    epochs = [(hook, name) for name in SETS for hook in ("set", "end of set")]
    for result in results[Hooked]:
        assert result.found == [("start", None), *epochs, (sorted(serial()), None)]


def test_sets_that_ranks_cannot_share_are_refused_before_training(results):
    for text in results.get(OwnSets, ()):
        assert "rank 0 has the data sets ['of rank 0'], but rank 1 has ['of rank 1']" in text
    for text in results.get(Finished, ()):
        assert "yields finished batches" in text
        assert text.endswith("This was in the data set 'finished'.")


def test_a_metric_without_a_set_is_the_mean_over_the_sets_and_says_so():
    result = train_here(Sets, settings("loss", min_validation_period={"batches": 1}))
    mean = sum(serial()[f"{name}/loss"] for name in SETS) / len(SETS)
    assert result.outcome.metrics == pytest.approx(serial() | {"loss": mean})
    assert result.outcome.best_metric == pytest.approx(mean)
    [notice] = result.notices
    assert "`searcher.metric: near/loss`" in notice


def test_a_metric_of_an_unknown_set_is_refused_with_those_that_there_are():
    assert "It gave: near/loss, near/median, far/loss" in train_here(Sets, settings("fra/loss"))


class Diverging(Sets):
    def evaluate_batch(self, batch):
        sign = 1 if self.context.current_data_set() == "far" else -1
        return {"loss": sign * self.model.weight.item(), "count": 0}


@pytest.mark.parametrize(("metric", "best", "lr"), [("far/loss", 1, 0.025), ("near/loss", 4, 0.1)])
def test_one_set_chooses_the_best_checkpoint_and_drives_a_plateau(metric, best, lr, tmp_path):
    plateau = {"name": "plateau", "patience": 0, "factor": 0.5}
    config = settings(metric, plateau, min_validation_period={"batches": 1})
    rows = train_here(Diverging, config, tmp_path).rows
    assert open_checkpoint(tmp_path, best=True).batches == best
    assert rows[-2]["metrics"]["main/lr"] == lr


@pytest.mark.parametrize(
    ("sets", "words"),
    [
        ({}, "the dict of data sets is empty"),
        *(({name: [POINTS]}, f"{name!r} cannot name") for name in (0, None, "", "a/b", "a\nb")),
        ({"a": None}, "the data set 'a' must be a data loader, but is a NoneType"),
        ({"a": {"b": [POINTS]}}, "the data set 'a' must be a data loader, but is a dict"),
        ({"a": torch.utils.data.TensorDataset(POINTS)}, "but is a TensorDataset"),
    ],
)
def test_a_bad_name_or_set_is_refused_before_training(sets, words):
    bad = type("Bad", (Finished,), {"build_validation_data_loader": lambda self: sets})
    assert words in train_here(bad, settings())


def test_a_set_that_gives_nothing_is_told_of():
    class Spent(Sets):
        def build_validation_data_loader(self):
            return {"far": self.loader(SETS["far"]), "once": iter([POINTS])}

    [notice] = train_here(Spent, settings(min_validation_period={"batches": 1})).notices
    assert "'once' gave no metrics" in notice


def test_a_scripts_test_is_recorded_and_judges_nothing(tmp_path):
    ran = run_script(SingleProcess(), partial(script, test_too=True), settings(), tmp_path)
    assert ran.outcome.metrics == pytest.approx(serial())
    assert not any("test" in name for row in ran.rows for name in row)
    [test] = read(tmp_path).tests
    wanted = {f"test {name}": v for name, v in serial().items() if not name.startswith("far")}
    assert (test.metrics, test.batches, test.checkpoint) == (pytest.approx(wanted), BATCHES, None)
