"""`harness export --trainable` writes what a run has trained, and that loads over its start."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import harness as package
from harness.runs.checkpoints import export_weights, load_weights, open_checkpoint
from tests.jobs import run_jobs
from tests.runs.test_export import READERS, same
from tests.training.trials import Simple, settings, train_here

ALWAYS_TRAINED = {"head.weight", "head.bias"}
STATISTICS = {"norm.running_mean", "norm.running_var", "norm.num_batches_tracked"}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.middle, self.twin = (nn.Linear(4, 4, bias=False) for _ in range(3))
        self.twin.weight = self.middle.weight
        self.norm, self.head = nn.BatchNorm1d(4, affine=False), nn.Linear(4, 2)
        self.register_buffer("scale", torch.rand(4))
        self.double().requires_grad_(False).head.requires_grad_()

    def forward(self, x):
        return self.head(self.twin(self.middle(self.norm(self.base(x * self.scale)))))


class Head(Simple):
    def make_model(self):
        return Network()

    def loss(self, batch):
        return (self.model(batch[0]) - batch[1]).square().mean()

    def found(self):
        return {name: each.clone() for name, each in self.model.state_dict().items()}


class Midway(Head):
    """Trains the tied layers in batches 2 and 3 only."""

    def __init__(self, context):
        self.context, self.data = context, Simple.build_validation_data_loader(self).dataset
        self.model = context.wrap_model(Network())
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.05))

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.model.middle.requires_grad_(batch_idx in (2, 3))
        return super().train_batch(batch, epoch_idx, batch_idx)


class InNoOptimizer(Midway):
    def __init__(self, context):
        self.context, self.data = context, Simple.build_validation_data_loader(self).dataset
        self.model = context.wrap_model(Network().requires_grad_())
        self.model.unused = nn.Parameter(torch.rand(1))
        trained = [*self.model.head.parameters(), self.model.unused]
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(trained, 0.05))

    train_batch = Head.train_batch


class WithTeacher(Head):
    def __init__(self, context):
        super().__init__(context)
        self.teacher = context.wrap_model(nn.Linear(2, 2).requires_grad_(False))


class WithTemperature(Head):
    def __init__(self, context):
        super().__init__(context)
        self.temperature = nn.Parameter(torch.ones((), dtype=torch.float64))
        self.optimizer.add_param_group({"params": [self.temperature]})

    def loss(self, batch):
        return super().loss(batch) * self.temperature


class Compiled(Head):
    def make_model(self):
        return torch.compile(Network(), backend="eager", disable=False)

    def loss(self, batch):
        return (self.model._orig_mod(batch[0]) - batch[1]).square().mean()


def as_built(seed=0):
    torch.manual_seed(seed)
    return Network()


def exported(harness, run, name="out.pt", *options):
    harness("export", run, name, "--trainable", "--force", *options)
    return READERS[name](name)


class Starting(Head):
    """Finds the weights that it starts training with."""

    def train_batch(self, batch, epoch_idx, batch_idx):
        if not batch_idx:
            self.start = super().found()
        return super().train_batch(batch, epoch_idx, batch_idx)

    def state_dict(self):
        return {"start": getattr(self, "start", None)}

    def found(self):
        return self.start


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize(
    ("trial", "more"),
    [(Head, set()), (Midway, {"middle.weight", "twin.weight"}), (InNoOptimizer, {"unused"})],
)
def test_what_was_trained_is_written_and_completes_the_model(harness, tmp_path, name, trial, more):
    trained = train_here(trial, settings(6), tmp_path / "run").found
    state = exported(harness, "run", name)
    assert state.keys() == ALWAYS_TRAINED | STATISTICS | more
    (model := as_built()).load_state_dict(state, strict=False)
    trained.pop("unused", None)
    same(model.state_dict(), trained)


def test_a_layer_that_was_frozen_before_a_resume_is_remembered(harness, tmp_path):
    for batches in 5, 7:
        train_here(Midway, settings(batches), tmp_path / "run")
    assert {"middle.weight", "base.weight"} & exported(harness, "run").keys() == {"middle.weight"}


def test_an_average_leaves_the_frozen_weights_out_too(harness, tmp_path):
    train_here(Head, settings(4, {"wrappers": [{"ema": {"decay": 0.7}}]}), tmp_path / "run")
    averaged, raw = exported(harness, "run"), exported(harness, "run", "out.pt", "--raw")
    assert averaged.keys() == raw.keys() == ALWAYS_TRAINED | STATISTICS
    same(averaged["head.bias"], load_weights("run")[0]["head.bias"])
    assert not torch.equal(averaged["head.bias"], raw["head.bias"])


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("trial", [Midway, Compiled])
def test_initial_weights_takes_the_file_and_tells_of_another_base(harness, tmp_path, name, trial):
    trained = train_here(trial, settings(6), tmp_path / "run").found
    exported(harness, "run", name)
    again = partial(settings, 1, initial_weights=str(tmp_path / name))
    result = train_here(Starting, again(), tmp_path / "again")
    same(result.found, {key.removeprefix("_orig_mod."): each for key, each in trained.items()})
    assert not result.notices
    # What the first run trained is not in the model as it is built, so it stays in the export.
    assert ("middle.weight" in exported(harness, "again")) == (trial is Midway)

    [notice] = train_here(Starting, again(reproducibility={"experiment_seed": 1})).notices
    assert "other values in" in notice and "such as scale" in notice


def test_a_run_from_whole_initial_weights_counts_from_those(harness, tmp_path):
    torch.save(as_built(seed=5).state_dict(), "base.pt")
    train_here(Head, settings(2, initial_weights=str(tmp_path / "base.pt")), tmp_path / "run")
    assert exported(harness, "run").keys() == ALWAYS_TRAINED | STATISTICS


def test_a_file_that_lacks_weights_by_accident_is_still_refused(tmp_path):
    torch.save({"head.bias": torch.zeros(2)}, file := tmp_path / "part.pt")
    assert "Missing key" in train_here(Head, settings(1, initial_weights=str(file)))


@pytest.mark.parametrize("name", READERS)
def test_a_model_that_was_not_trained_has_nothing_in_the_file(harness, tmp_path, name):
    train_here(WithTeacher, settings(2), tmp_path / "run")
    harness("export", "run", name, "--trainable")
    assert [set(each) for each in load_weights(name)] == [ALWAYS_TRAINED | STATISTICS, set()]
    assert not train_here(WithTeacher, settings(1, initial_weights=str(tmp_path / name))).notices
    assert "was trained" in harness("export", "run", "no.pt", "--trainable", "--model", 1, code=2)


def test_a_trained_parameter_outside_the_models_is_not_left_out_in_silence(tmp_path):
    train_here(WithTemperature, settings(2), run := tmp_path / "run")
    with pytest.warns(UserWarning, match="leaves out 1 parameter that"):
        export_weights(open_checkpoint(run), tmp_path / "out.pt", trainable=True)
    assert package.load_trial(run, trial=WithTemperature).temperature < 1


@pytest.mark.slow
def test_ranks_export_and_start_from_the_trained_weights(harness, tmp_path):
    config = settings(6, optimizations={"shard_optimizer": True})
    [trained, _] = run_jobs({"": (Head, config, tmp_path / "run")}, 2, "torch")[""]
    assert exported(harness, "run").keys() == ALWAYS_TRAINED | STATISTICS
    config = settings(1, initial_weights=str(tmp_path / "out.pt"))
    for result in run_jobs({"": (Starting, config)}, 2, "torch")[""]:
        same(result.found, trained.found)


def test_a_script_exports_what_it_has_trained(harness):
    with package.init(output="run") as context:
        model = context.wrap_model(as_built())
        optimizer = context.wrap_optimizer(torch.optim.SGD(model.parameters(), 0.1))
        for x in context.batches(torch.utils.data.DataLoader(torch.rand(8, 4).double(), 4)):
            model(x).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert exported(harness, "run").keys() == ALWAYS_TRAINED | STATISTICS


def test_a_checkpoint_of_the_first_release_says_what_it_cannot_know(harness):
    checkpoint, notices = open_checkpoint(Path(__file__).parents[1] / "stored/format-1"), []
    [state] = export_weights(checkpoint, Path("out.pt"), trainable=True, notify=notices.append)
    same(dict(state), dict(checkpoint.load("models")[0]))
    assert "trained and then frozen" in notices[0]


@pytest.mark.parametrize(
    ("output", "message"),
    [("run/run.json/out.pt", "Not a directory"), ("s3://b/out.pt", "URL"), ("run", "a folder")],
)
def test_an_output_that_cannot_be_a_file_is_refused_even_by_force(harness, output, message):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1", "run")
    assert message in harness("export", "run", output, "--force", code=2)
