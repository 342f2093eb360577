"""A script that fails among its fits, and is run again, ends with the bits of an unbroken one."""

import copy
from functools import partial

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.tabular.learner import tabular_learner

import harness
from tests.learner import data
from tests.learner.programs import PROGRAMS, DoubleCrossEntropy, classifier, mixing
from tests.learner.support import assert_same, wrapped

pytestmark = pytest.mark.long


class Failing(Callback):
    """Before one of the batches that this process trains on."""

    order = -20

    def __init__(self, countdown):
        self.countdown = countdown

    def before_batch(self):
        if self.training and not self.countdown():
            raise harness.HarnessError("failed on purpose")


def failing(program, batches):
    def run(wrap):
        countdown = iter(range(batches, -1, -1)).__next__
        return program(lambda learn: wrap(learn.add_cb(Failing(countdown))))

    return run


class Averaging(Callback):
    """A user's own, with state of several kinds. It changes the rate at each epoch's start."""

    def __init__(self):
        self.steps = 0

    def before_fit(self):
        self.average = copy.deepcopy(self.model)

    def before_epoch(self):
        self.opt.set_hyper("eps", self.opt.hypers[-1]["eps"] * 2)

    def after_step(self):
        self.steps += 1
        for mean, now in zip(self.average.parameters(), self.model.parameters(), strict=True):
            mean.data.lerp_(now.data, 1 / self.steps)

    def after_fit(self):
        self.model.load_state_dict(self.average.state_dict())


class Warming(DoubleCrossEntropy):
    """A loss with state."""

    calls = 0

    def forward(self, pred, y):
        self.calls += 1
        return super().forward(pred * min(self.calls / 100, 1), y)


def everything(wrap, dropout=0.2, accumulation=16):
    callbacks = [mixing(MixUp), GradientClip(0.5), CSVLogger()]
    callbacks += [GradientAccumulation(accumulation)] if accumulation else []
    learn = wrap(classifier(data.weighted(), dropout, cbs=callbacks, loss_func=Warming()))
    learn.recorder.train_metrics = True
    rate = learn.lr_find(1e-3, 10, num_it=10, show_plot=False).valley
    learn.fine_tune(3, rate, cbs=[SaveModelCallback(), EarlyStoppingCallback(patience=3)])
    learn.save("tuned")
    tuned = [list(row) for row in learn.recorder.values]
    learn.fit(2, cbs=Averaging())
    return learn, rate, tuned


def assert_resumes(group, program, config, stops, folder):
    config = {"min_checkpoint_period": {"batches": 3}, **config}
    unbroken = wrapped(group, program, config, folder / "unbroken")
    for batches in stops:
        assert "on purpose" in wrapped(group, failing(program, batches), config, folder / "run")[0]
    resumed = wrapped(group, failing(program, 99), config, folder / "run")
    assert_same(resumed, unbroken[0].found, tolerance=0)
    assert timeless(resumed[0].rows) == timeless(unbroken[0].rows)
    return unbroken[0].found


def timeless(rows):
    return [(row["batches"], row["metrics"] | {"samples_per_second": 0}) for row in rows]


def test_several_fits_with_callbacks(groups, tmp_path):
    """It fails in `lr_find`, then in each fit, both within epochs and at their start."""
    group = groups(3, "torch")
    found = assert_resumes(group, everything, {}, [4, 13, 5, 6, 5, 5], tmp_path)
    runs = tmp_path / "unbroken", tmp_path / "run"
    saved = (torch.load(run / "models/tuned.pth", weights_only=False)["model"] for run in runs)
    torch.testing.assert_close(*saved, rtol=0, atol=0)
    assert without_times(runs[0] / "history.csv") == without_times(runs[1] / "history.csv")
    again = wrapped(group, failing(everything, 0), {}, tmp_path / "run")  # It trains no more.
    assert "has not brought back `Averaging.average`" in again[0].notices.pop()
    assert_same(again, found, tolerance=0)


def without_times(file):
    return [line.rpartition(",")[0] for line in file.read_text().splitlines()]


def test_the_files_optimizer_within_a_window(groups, tmp_path):
    config = {
        "optimizers": {"main": {"recipe": "torch.AdamW"}},
        "optimizations": {"aggregation_frequency": 5},
    }
    program = partial(everything, accumulation=None)
    assert_resumes(groups(3, "torch"), program, config, [19, 6], tmp_path)


@pytest.mark.parametrize(
    "name", ["augmented_images", "language_model", "loss_scaling_with_overflows", "two_learners"]
)
def test_state_beside_the_callbacks(groups, name, tmp_path):
    assert_resumes(groups(3, "torch"), PROGRAMS[name], {}, [7], tmp_path)


def test_on_another_number_of_ranks(groups, tmp_path):
    program, config = partial(everything, dropout=0), {"min_checkpoint_period": {"batches": 3}}
    wrapped(groups(3, "torch"), failing(program, 22), config, tmp_path)
    resumed = wrapped(groups(2, "horovod"), failing(program, 99), config, tmp_path)
    assert_same(resumed, wrapped(groups(2, "horovod"), program)[0].found)


def test_a_fit_that_the_files_length_has_ended_goes_on_under_a_longer_one(groups, tmp_path):
    group, program = groups(3, "torch"), PROGRAMS["trackers"]
    short = wrapped(group, program, {"searcher": {"max_length": {"epochs": 2}}}, tmp_path)
    assert len(short[0].found["values"]) == 2
    longer = wrapped(group, program, {"searcher": {"max_length": {"epochs": 20}}}, tmp_path)
    assert_same(longer, wrapped(group, program)[0].found, tolerance=0)


def test_a_table_whose_columns_have_changed_places_is_not_resumed(groups, tmp_path):
    def program(columns, wrap):
        learn = wrap(tabular_learner(data.table(columns=columns), layers=[2]))
        learn.fit(1)
        return (learn,)

    wrapped(groups(3, "torch"), partial(program, "abd"), folder=tmp_path)
    refusal = wrapped(groups(3, "torch"), partial(program, "bad"), folder=tmp_path)[0]
    assert "Pass `cont_names=['a', 'b', 'd']`" in refusal


def test_the_run_tells_of_an_evaluation_before_its_checkpoint(groups, tmp_path):
    def program(wrap):
        learn = wrap(classifier())
        learn.fit(1)
        learn.validate()
        learn.fit(1)
        return (learn,)

    assert wrapped(groups(3, "torch"), program, folder=tmp_path)[0].notices == []
    [notice] = wrapped(groups(3, "torch"), program, folder=tmp_path)[0].notices
    assert "is evaluated before the fit" in notice
