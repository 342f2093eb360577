"""A wrapped Learner ends as the same Learner does alone, from the same seed."""

import random
from functools import cache, partial

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.learner import Learner, load_learner
from fastai.optimizer import OptimWrapper, RAdam
from fastai.tabular.learner import TabularLearner, tabular_learner

from harness.config import load
from harness.job import Job, Started
from harness.runs import RunFolder
from harness.script.host import train
from tests.jobs import ROOT
from tests.learner import data
from tests.learner.programs import PROGRAMS, DoubleSmoothing, Spoiling, classifier
from tests.learner.support import alone, assert_same, wrapped

CASES = [(3, "torch", name) for name in PROGRAMS] + [
    (ranks, backend, name)
    for ranks, backend in [(1, "torch"), (2, "horovod")]
    for name in ("fine_tune", "mixup", "lr_find")
]


@cache
def reference(name):
    return alone(PROGRAMS[name])


@pytest.mark.parametrize(("ranks", "backend", "name"), CASES)
def test_it_ends_as_it_does_alone(groups, ranks, backend, name):
    assert_same(wrapped(groups(ranks, backend), PROGRAMS[name]), reference(name))


# The experiment file


def trained(*callbacks, n_acc=None, **options):
    def program(wrap):
        dls = data.vectors(train={"drop_last": True})
        accumulation = [GradientAccumulation(n_acc)] if n_acc else []
        learn = classifier(dls, cbs=[*accumulation, *(each() for each in callbacks)], **options)
        learn.freeze()  # as `vision_learner` does, which builds an optimizer
        wrap(learn).fit(2)
        learn.unfreeze()
        learn.fit_one_cycle(2, slice(0.01, 0.1), reset_opt=True)
        return (learn,)

    return program


def main(recipe, **keys):
    return {"optimizers": {"main": {"recipe": recipe, "args": {"lr": 0.02}, **keys}}}


CLIP = partial(GradientClip, 0.2)
FROM_THE_FILE = {
    "fastai's": (main("fastai.RAdam"), trained(), trained(opt_func=RAdam, lr=0.02)),
    "torch's, clipped": (
        main("torch.AdamW", clip={"norm": 0.2}),
        trained(),
        trained(CLIP, opt_func=partial(OptimWrapper, opt=torch.optim.AdamW), lr=0.02),
    ),
    "accumulation": (
        {"optimizations": {"aggregation_frequency": 2}},
        trained(CLIP),
        trained(CLIP, n_acc=2 * data.BATCH_SIZE),
    ),
}


@pytest.mark.parametrize("name", FROM_THE_FILE)
def test_the_files_settings_do_what_the_learners_own_would(groups, name):
    config, plain, with_own = FROM_THE_FILE[name]
    assert_same(wrapped(groups(3, "torch"), plain, config), alone(with_own))


def test_the_run_records_the_recorders_metrics(groups):
    first = wrapped(groups(3, "torch"), PROGRAMS["optimizer_with_cbs"])[0]
    recorded = [row["metrics"] for row in first.rows if row["kind"] == "validation"]
    names = "loss", "accuracy", "f1_score"
    assert recorded == [dict(zip(names, row[1:], strict=True)) for row in first.found["values"]]


def test_the_display_is_given_each_fits_end(groups):
    events = wrapped(groups(3, "torch"), PROGRAMS["fine_tune"])[0].progress
    starts = [(each.batches, each.total_batches) for each in events if isinstance(each, Started)]
    assert starts == [(0, 4), (4, 12)] and events[-1].batches == 12


@pytest.mark.slow
def test_the_example_learns(groups, tmp_path):
    def work(collectives):
        project = ROOT / "examples" / "fastai_learner"
        config = load(project / "experiment.yaml", ["hyperparameters.epochs=1"]).config
        if collectives.rank == 0:
            RunFolder(tmp_path).create(config, project, 0)
        return train(Job(config, project, tmp_path, 0), collectives, lambda event: None)

    assert groups(2, "horovod").run(work)[0].best_metric > 0.8


# Output and files


def test_one_rank_prints_and_writes(groups, tmp_path):
    first, *others = wrapped(groups(3, "torch"), PROGRAMS["trackers"], folder=tmp_path)
    assert "Better model found" in first.printed and "early stopping" in first.printed
    assert [each.printed for each in others] == ["", ""]
    assert len((tmp_path / "history.csv").read_text().splitlines()) == 1 + len(
        first.found["values"]
    )


def exporting(wrap):
    learn = tabular_learner(data.table(), layers=[8])
    wrap(learn).fit(1)
    if torch.distributed.get_rank() == 0:
        learn.export()
        learn.get_preds()
    learn.fit(1)
    return (learn,)


def test_one_rank_may_export_a_learner_which_loads_without_the_harness(groups, tmp_path):
    results = wrapped(groups(3, "torch"), exporting, main("torch.AdamW"), tmp_path)
    assert_same(results, results[0].found)
    assert b"harness" not in (tmp_path / "export.pkl").read_bytes()
    with pytest.warns(UserWarning, match="pickle"):
        loaded = load_learner(tmp_path / "export.pkl")
    assert type(loaded) is TabularLearner
    assert loaded.predict(data.table().items.iloc[0])[2].sum().item() == pytest.approx(1)


# What is refused or told


class Returning(torch.nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.layer, self.scale = torch.nn.Linear(4, 3), torch.nn.Parameter(torch.ones(6))
        self.finish = finish

    def forward(self, x):
        return self.finish(self, self.layer(x))


def returning(finish, loss):
    def program(wrap):
        learn = Learner(data.vectors(), Returning(finish).double(), loss, cbs=DoubleSmoothing())
        wrap(learn).fit(1)
        return (learn,)

    return program


def test_outputs_may_be_nested_flattened_or_independent_of_the_samples(groups):
    program = returning(
        lambda model, y: {"flat": y.flatten(), "others": [model.scale, None, y.square().mean()]},
        lambda pred, y: pred["flat"].cumsum(0).mean() * pred["others"][0].sum() * pred["others"][2],
    )
    results = wrapped(groups(3, "torch"), program)
    assert "averaged over the ranks by their samples" in results[0].notices.pop()
    assert_same(results, alone(program))


def test_a_term_that_the_model_keeps_is_averaged_so_that_all_ranks_decide_alike(groups):
    def keep(model, y):
        model.penalty = y.square().mean()  # as an autoencoder keeps its divergence
        return y

    def program(wrap):
        def loss(pred, y):
            return torch.nn.functional.cross_entropy(pred, y) + model.penalty

        model = Returning(keep).double()
        learn = wrap(Learner(data.vectors(), model, loss, cbs=DoubleSmoothing()))
        learn.fit(2, learn.lr_find(1e-3, 10, num_it=12, show_plot=False).valley)
        return (learn,)

    results = wrapped(groups(3, "torch"), program)
    assert "the ranks' losses differ" in results[0].notices.pop()
    assert_same(results, alone(program))


def test_a_model_may_draw_from_the_generators_of_python_and_numpy(groups):
    def mean(pred, y):
        return pred.mean()

    for_the_batch = returning(lambda _, y: y * random.random(), mean)
    assert_same(wrapped(groups(3, "torch"), for_the_batch), alone(for_the_batch))
    by_sample = returning(lambda _, y: y * torch.from_numpy(np.random.rand(len(y), 1)), mean)
    results = wrapped(groups(3, "torch"), by_sample)
    assert_same(results, results[0].found)


def drawing(draw):
    return partial(Callback, after_batch=lambda _: torch.distributed.get_rank() and draw())


def test_the_run_tells_when_pythons_generator_has_parted(groups):
    results = wrapped(groups(3, "torch"), trained(drawing(lambda: random.random())))
    assert "from Python's or numpy's generator and others not" in results[0].notices.pop()
    assert_same(results, results[0].found)


def other_split(wrap):
    dls = data.vectors()
    dls.valid = dls.valid.new(dls.train_ds[torch.distributed.get_rank() :][:5])
    wrap(classifier(dls)).fit(1)


REFUSED = {
    "cannot be put together": (returning(lambda _, y: y.t(), lambda pred, y: pred.mean()), {}),
    "generators have parted": (trained(drawing(partial(torch.rand, 1))), {}),
    "each rank other batches": (other_split, {}),
    "the loss is nan": (trained(Spoiling), {}),
    "sets its optimizer's rates": (trained(), main("torch.SGD", schedule={"lr": "cosine"})),
    "`splitter` forms the groups": (trained(), main("torch.SGD", no_decay=["biases"])),
    "a Learner never passes": (trained(), main("torch.SGD", wrappers=["sam"])),
    "holds them all": (trained(), main("torch.SGD") | {"optimizations": {"shard_optimizer": True}}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_wrong_is_refused(groups, message):
    assert message in wrapped(groups(3, "torch"), *REFUSED[message])[0]
