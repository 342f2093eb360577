"""What a trial holds beside its wrapped models is resumed to the bit, or named."""

import collections
import copy
import enum
import itertools
import random
from functools import partial

import numpy as np
import pytest
import pytorch_optimizer
import torch
import torchmetrics
from pytorch_optimizer.optimizer.utils.galore import GaLoreProjector
from torch import nn
from torch.optim import lr_scheduler

import harness
from harness.runs.checkpoints import open_checkpoint
from tests.jobs import run_jobs
from tests.training.trials import Augmented, Simple, in_stages, settings, train_here, until


class Holding(Simple):
    """`factor` changes what the trial holds, and scales the loss by it."""

    def __init__(self, context):
        super().__init__(context)
        self.build()

    def build(self):
        pass

    def factor(self, x, index):
        return 1.0

    def train_batch(self, batch, epoch_idx, batch_idx):
        factor = self.context.distributed.mean(float(self.factor(batch[0], batch_idx)))
        loss = self.loss(batch) * (1 + factor % 1)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}


class UnsavedBuffer(Holding):
    def build(self):
        self.model.register_buffer("queue", torch.zeros(3), persistent=False)

    def factor(self, x, index):
        return self.model.queue.add_(self.context.distributed.all_gather(x).mean()).sum()


class Averages(Holding):
    def build(self):
        self.averages = {"all": [torch.optim.swa_utils.AveragedModel(self.model)]}
        self.shadow = {p: p.detach().clone() for p in self.model.parameters()}

    def factor(self, x, index):
        self.averages["all"][0].update_parameters(self.model)
        for parameter, shadow in self.shadow.items():
            shadow.data.lerp_(parameter.data, 0.3)
        return self.averages["all"][0](x).sum().detach() + sum(
            s.sum() for s in self.shadow.values()
        )


class Metrics(Holding):
    def build(self):
        alone = {"sync_on_compute": False}
        errors = {
            "mse": torchmetrics.MeanSquaredError(**alone),
            "rmse": torchmetrics.MeanSquaredError(squared=False, **alone),
        }
        self.metrics = [torchmetrics.MetricCollection(errors), torchmetrics.CatMetric(**alone)]

    def factor(self, x, index):
        self.metrics[0].update(x[:, 0], x[:, 1])
        self.metrics[1].update(x[:, 0])
        return sum(self.metrics[0].compute().values()) + self.metrics[1].compute().sum()


class Stage(enum.Enum):
    EARLY, LATE = 0.1, 0.2


class Meter:
    __slots__ = ("total",)


class PlainValues(Holding):
    seen = 0

    def build(self):
        self.recent, self.stage = collections.deque(maxlen=3), Stage.EARLY
        self.counts, self.previous = collections.defaultdict(lambda: 0.1), None
        self.meter, self.bank = Meter(), torch.zeros(5000, 20)
        self.meter.total, self.view = 0.0, self.bank[7]
        self.generators = [random.Random(1), np.random.default_rng(2), np.random.RandomState(3)]
        self.noise = torch.Generator().manual_seed(self.context.distributed.rank)

    def factor(self, x, index):
        self.seen += 1
        self.recent.append(x.sum())
        self.counts[index % 2] += 0.3
        self.meter.total += 0.7 if self.previous is None else self.previous.sum().item()
        self.previous, self.stage = x, Stage.LATE if index == 2 else self.stage
        self.bank[7, 1] += 0.1
        self.model[1].slope = getattr(self.model[1], "slope", 0) + 0.11
        drawn = sum(g.random() for g in self.generators) + torch.rand((), generator=self.noise)
        held = sum(self.recent) + sum(self.counts.values()) + self.meter.total + self.view[1]
        return self.seen / 7 + self.stage.value + self.model[1].slope + drawn + held


class Pointers(Holding):
    def build(self):
        self.heads = [nn.Linear(4, 1).double() for _ in range(2)]
        self.head, self.teacher = self.heads[0], copy.deepcopy(self.model)
        self.older = copy.deepcopy(self.model)

    def factor(self, x, index):
        if index in (2, 9):
            self.head = self.heads[index == 2]
            self.older, self.teacher = self.teacher, copy.deepcopy(self.model)
        self.head.bias.data += 0.1
        return sum(each(x).sum().detach() for each in (self.head, self.teacher, self.older))


class Settings(dict):
    pass


class Decay(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.settings = Settings(by=0.9, calls=0)
        super().__init__(optimizer)

    def get_lr(self):
        self.settings["calls"] += 1
        return [rate * self.settings["by"] ** self.settings["calls"] for rate in self.base_lrs]


class Schedulers(Holding):
    def build(self):
        self.schedulers = {"main": [Decay(self.optimizer)]}

    def factor(self, x, index):
        if index:
            self.schedulers["main"][0].step()
        return 0


class MadeAtTheStart(Holding):
    def build_callbacks(self):
        hook = harness.Callback()
        hook.on_training_start = self.start
        return {"start": hook}

    def start(self):
        self.count, self.average = 0, torch.optim.swa_utils.AveragedModel(self.model)
        self.scheduler = lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.9**step)

    def factor(self, x, index):
        if index:
            self.scheduler.step()
        self.count += 1
        self.average.update_parameters(self.model)
        return self.count / 7 + self.average(x).sum().detach()


class Scaled(Augmented):
    scale = 1

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * self.scale, y


class Curriculum(harness.Callback):
    def __init__(self, data):
        self.data, self.epochs = data, 0

    def on_training_epoch_start(self, epoch_idx):
        self.epochs += 1
        self.data.scale = self.epochs


class SetByHook(Holding):
    def build(self):
        self.data = Scaled()

    def build_callbacks(self):
        return {"curriculum": Curriculum(self.data)}


class Shuffler(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data, self.rng = data, random.Random(0)

    def __iter__(self):
        return (self.data[self.rng.randrange(23)] for _ in range(23))


class OwnGenerator(Holding):
    def build_training_data_loader(self):
        return harness.DataLoader(Shuffler(self.data), self.context.get_per_slot_batch_size())


class HardExamples(Holding):
    def build(self):
        generator = torch.Generator().manual_seed(0)
        self.sampler = torch.utils.data.WeightedRandomSampler([1.0] * 23, 23, generator=generator)

    def build_training_data_loader(self):
        size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(self.data, size, sampler=self.sampler)

    def factor(self, x, index):
        self.sampler.weights[index] *= 5
        return 0


class HeldGenerator(Holding):
    def build(self):
        self.generator = torch.Generator().manual_seed(0)

    def build_training_data_loader(self):
        size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(self.data, size, shuffle=True, generator=self.generator)


def jittered(generator, rows):
    x, y = torch.utils.data.default_collate(rows)
    return x + generator.random(), y


class CollatingByMethod(Holding):
    def build(self):
        self.rng = random.Random(0)

    def collate(self, rows):
        return jittered(self.rng, rows)

    def build_training_data_loader(self):
        size = self.context.get_per_slot_batch_size()
        return harness.DataLoader(self.data, size, collate_fn=self.collate)


class CollatingByPartial(CollatingByMethod):
    def build(self):
        self.data, self.collate = Shuffler(self.data), partial(jittered, random.Random(0))


class Memoising(Scaled):
    def __init__(self):
        super().__init__(noise=0)
        self.cache, self.filled = torch.zeros_like(self.x), np.zeros(len(self), bool)
        self.images, self.hits = [None] * len(self), 0

    def __getitem__(self, index):
        self.hits += int(self.filled[index])
        if not self.filled[index]:
            self.cache[index], self.images[index], self.filled[index] = self.x[index], Meter(), True
        return self.cache[index] * self.scale, self.y[index]


class CacheWithBookkeeping(SetByHook):
    def build(self):
        self.data = Memoising()

    def build_validation_data_loader(self):
        return harness.DataLoader(Memoising(), 8)


class LargeValueInData(Holding):
    def build(self):
        self.data.labels = None

    def factor(self, x, index):
        if index == 2:
            self.data.labels = [0.3] * 3000
        return self.data.labels[0] if self.data.labels else 0


class Deleting(Holding):
    def build(self):
        self.warm_up, self.frozen = 0.3, {"first": self.model[0], "last": self.model[2]}
        self.lazy = nn.LazyLinear(1, dtype=torch.float64)

    def factor(self, x, index):
        if index == 2:
            del self.warm_up, self.frozen["last"]
        return getattr(self, "warm_up", 0) + len(self.frozen) / 7 + self.lazy(x).sum().detach()


class MadeLate(Holding):
    teacher = None

    def factor(self, x, index):
        if index == 2:
            self.teacher = copy.deepcopy(self.model)
        return self.teacher(x).sum().detach() if self.teacher else 0


class MadeAgain(MadeLate):
    def state_dict(self):
        return {"has_teacher": self.teacher is not None}

    def load_state_dict(self, state):
        self.teacher = copy.deepcopy(self.model) if state["has_teacher"] else None


class Cycling(Holding):
    def build(self):
        self.factors = itertools.cycle([0.1, 0.2, 0.3])

    def factor(self, x, index):
        return next(self.factors)


class Rebinding(Holding):
    def factor(self, x, index):
        self.rule = partial(max, index)
        return 0

    def build(self):
        self.rule = partial(max, -1)


class CyclingAgain(Cycling):
    def state_dict(self):
        return {"drawn": self.context.current_train_batch() + 1}

    def load_state_dict(self, state):
        self.factors = itertools.islice(self.factors, state["drawn"], None)


class LateOptimizer(Holding):
    def factor(self, x, index):
        if index == 2:
            self.switch()
        return 0

    def switch(self):
        self.optimizer = self.context.wrap_optimizer(torch.optim.Adam(self.model.parameters()))

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.factor(None, batch_idx)
        return Simple.train_batch(self, batch, epoch_idx, batch_idx)


class LateOptimizerAgain(LateOptimizer):
    def state_dict(self):
        return {"switched": len(self.context.optimizers) > 1}

    def load_state_dict(self, state):
        if state["switched"]:
            self.switch()


class Unstorable(Holding):
    since = 0

    def state_dict(self):
        is_due = self.context.current_train_batch() >= self.since
        return {"rule": (lambda: 0) if self.context.distributed.rank and is_due else None}

    def factor(self, x, index):
        assert self.since, "training has begun"
        return 0


class UnstorableLater(Unstorable):
    since = 2


class Projecting(Holding):
    def __init__(self, context, kind=pytorch_optimizer.GaLore):
        self.context, self.data = context, Augmented()
        self.model = context.wrap_model(self.make_model())
        group = {"rank": 2, "update_proj_gap": 3, "scale": 1.0, "projection_type": "std"}
        self.optimizer = context.wrap_optimizer(kind([group | {"params": self.model.parameters()}]))


class StorableGaLore(pytorch_optimizer.GaLore):
    def state_dict(self):
        state = copy.deepcopy(super().state_dict())
        for each in state["state"].values():
            if "projector" in each:
                each["projector"] = vars(each["projector"])
        return state

    def load_state_dict(self, state):
        super().load_state_dict(state)
        for each, stored in zip(self.state.values(), state["state"].values(), strict=True):
            if "projector" in each:
                each["projector"] = GaLoreProjector()
                vars(each["projector"]).update(stored["projector"])


EXACT = [
    *(UnsavedBuffer, Averages, Metrics, PlainValues, Pointers, Schedulers, MadeAtTheStart),
    *(SetByHook, OwnGenerator, HardExamples, MadeAgain, CyclingAgain, LateOptimizerAgain),
    *(HeldGenerator, CollatingByMethod, CollatingByPartial, CacheWithBookkeeping, LargeValueInData),
    Deleting,
]
CONFIG = settings(10, checkpoint_policy="none")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("runs"), {}
    for trial in EXACT:
        jobs[trial, "whole"] = trial, CONFIG
        jobs |= in_stages(trial, trial, CONFIG, root / trial.__name__, (4, 6))
    jobs |= {trial: (trial, CONFIG) for trial in (Unstorable, UnstorableLater, Projecting)}
    return run_jobs(jobs, 2, "torch") | {"root": root}


@pytest.mark.parametrize("trial", EXACT)
def test_it_is_resumed_to_the_bit_and_nothing_is_said(results, trial):
    assert results[trial, 6] == ["began at 4"] * 2
    for whole, resumed in zip(results[trial, "whole"], results[trial, "resumed"], strict=True):
        torch.testing.assert_close(resumed.found, whole.found, rtol=0, atol=0)
        assert whole.notices == resumed.notices == []


def test_what_ranks_hold_alike_is_stored_once(results):
    checkpoint = open_checkpoint(results["root"] / "Averages")
    name = "self.averages['all'][0].module.0.weight"
    first, second = (checkpoint.load(f"rank-{n}")["held"]["values"][name] for n in (0, 1))
    assert (first["value"].shape, second["value"]) == ((8, 4), None)


@pytest.mark.parametrize("trial", [Unstorable, UnstorableLater])
def test_state_that_one_rank_cannot_store_is_an_error_on_all(results, trial):
    for message in results[trial]:
        assert message.startswith("On rank 1: Cannot checkpoint trial['rule']")


def test_an_optimizer_whose_first_step_makes_objects_is_refused_then(results, tmp_path):
    for message in results[Projecting]:
        assert message.startswith("Cannot checkpoint optimizer_0['state'][0]['projector']")
    remedied = partial(Projecting, kind=StorableGaLore)
    train_here(remedied, settings(2), tmp_path)
    resumed, whole = train_here(remedied, settings(5), tmp_path), train_here(remedied, settings(5))
    torch.testing.assert_close(resumed.found, whole.found, rtol=0, atol=0)


def test_tensors_that_were_each_ranks_own_are_named_on_other_ranks(results):
    assert train_here(Averages, settings(11), results["root"] / "Averages").notices == []
    (notice,) = train_here(Metrics, settings(11), results["root"] / "Metrics").notices
    assert "differed between the ranks" in notice and "mse.sum_squared_error`" in notice


@pytest.mark.parametrize(
    ("trial", "name"), [(MadeLate, "teacher"), (Cycling, "factors"), (Rebinding, "rule")]
)
def test_what_cannot_be_stored_is_named(tmp_path, trial, name):
    (notice,) = train_here(
        trial, settings(5, min_checkpoint_period={"batches": 1}), tmp_path
    ).notices
    assert notice.startswith(f"`self.{name}` changes during training and is not in the checkpoint")
    (notice,) = train_here(trial, settings(7), tmp_path).notices
    assert notice.startswith(f"`self.{name}` is not as it was at the checkpoint")


def test_a_state_dict_that_covers_something_else_is_found_out_on_resuming(tmp_path):
    trial = type("Partly", (MadeLate,), {"state_dict": lambda self: {"other": 1}})
    train_here(trial, settings(5), tmp_path)
    (notice,) = train_here(trial, settings(7), tmp_path).notices
    assert "`self.teacher` is not as it was" in notice


def test_an_optimizer_that_a_hook_made_points_to_load_state_dict(tmp_path):
    train_here(LateOptimizer, settings(5), tmp_path)
    assert "`load_state_dict`" in train_here(LateOptimizer, settings(7), tmp_path)


def test_data_of_another_length_is_told(tmp_path):
    class Shorter(Simple):
        def build_training_data_loader(self):
            return harness.DataLoader(torch.utils.data.Subset(self.data, range(20)), 6)

    train_here(Simple, settings(5), tmp_path)
    (notice,) = train_here(Shorter, settings(7), tmp_path).notices
    assert "a length of 23 at the checkpoint, and has 20 now" in notice


@pytest.mark.parametrize("is_guarded", [False, True])
def test_weights_that_the_starting_hook_sets_again_are_told(tmp_path, is_guarded):
    class Initialising(MadeAtTheStart):
        def start(self):
            super().start()
            if not is_guarded or self.context.get_initial_batch() == 0:
                self.model[0].bias.data.zero_()

    assert train_here(Initialising, settings(5), tmp_path).notices == []
    notices = train_here(Initialising, settings(7), tmp_path).notices
    assert ["`model_0.0.bias` was changed" in each for each in notices] == [True] * (not is_guarded)


class Annealed(Holding):
    def build(self):
        self.heat, self.steps = self.context.get_hparam("heat"), 0

    def factor(self, x, index):
        self.heat, self.steps = self.heat / 2, self.steps + 1
        return 0

    def found(self):
        return self.heat, self.steps


def test_a_value_that_a_changed_hyperparameter_gives_is_not_overridden(tmp_path):
    def config(batches, heat):
        return settings(batches, hyperparameters={"global_batch_size": 6, "heat": heat})

    train_here(Annealed, config(2, 1.0), tmp_path)
    resumed = train_here(Annealed, config(3, 8.0), tmp_path)
    assert resumed.found == (4.0, 3)
    assert "`self.heat` is built with another value" in resumed.notices[0]
    assert harness.load_trial(tmp_path, trial=Annealed).found() == (4.0, 3)


def test_nor_is_one_in_a_state_dict_in_a_buffer_or_from_the_starting_hook(tmp_path):
    class Average:
        def state_dict(self):
            return vars(self)

        def load_state_dict(self, state):
            vars(self).update(state)

    class Heated(MadeAtTheStart):
        def build(self):
            self.ema, heat = Average(), self.context.get_hparam("heat")
            self.ema.decay, self.ema.updates = heat, 0
            self.model.register_buffer("heat", torch.tensor(heat), persistent=False)

        def start(self):
            self.heats = [self.context.get_hparam("heat")]

        def factor(self, x, index):
            self.ema.updates += 1
            return self.model.heat.div_(2)

        def found(self):
            return vars(self.ema), self.model.heat.item(), self.heats

    for batches, heat in ((2, 1.0), (3, 8.0)):
        config = settings(batches, hyperparameters={"global_batch_size": 6, "heat": heat})
        resumed = train_here(Heated, config, tmp_path)
    assert resumed.found == ({"decay": 8.0, "updates": 3}, 4.0, [8.0])
    assert "The same goes for `self.ema['decay']`" in resumed.notices[0]


def test_data_and_its_cache_are_neither_stored_nor_named(tmp_path):
    class Caching(Augmented):
        def __init__(self):
            super().__init__()
            self.rows, self.kept, self.slots = torch.zeros(1 << 20), {}, [None] * len(self)

        def __getitem__(self, index):
            self.kept[index], self.slots[index] = torch.zeros(2, 1 << 16)
            return super().__getitem__(index)

    trial = type("Cached", (Holding,), {"build": lambda self: setattr(self, "data", Caching())})
    assert train_here(trial, settings(5), tmp_path).notices == []
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 1 << 16


def test_a_generator_that_workers_copy_is_named_on_resuming(tmp_path):
    class InWorkers(Holding):
        workers = 1

        def build(self):
            self.data.rng = np.random.default_rng(0)

    train_here(InWorkers, settings(1), tmp_path)
    (notice,) = train_here(InWorkers, settings(2), tmp_path).notices
    assert notice.startswith("`loader.dataset.rng` is a generator that each loader worker")


def test_a_flag_is_not_restored_without_what_it_guards(tmp_path):
    class Logging(Holding):
        is_open = False

        def factor(self, x, index):
            if not self.is_open:
                self.file, self.is_open = (tmp_path / "log").open("a"), True
            return self.file.write("x")

    train_here(*until(3, Logging, settings(5), tmp_path / "run"))
    assert train_here(Logging, settings(5), tmp_path / "run").outcome.batches == 5


class Compiled(Simple):
    def make_model(self):
        model = super().make_model()
        model[2] = torch.compile(model[2], backend="eager")
        return torch.compile(model, backend="eager")

    def loss(self, batch):
        with torch.compiler.set_stance("force_eager"):
            return nn.functional.mse_loss(self.model(batch[0]), batch[1])


@pytest.mark.parametrize("trials", [(Compiled, Simple), (Simple, Compiled)])
def test_weights_load_whether_or_not_the_model_is_compiled(tmp_path, trials):
    metrics = train_here(trials[0], settings(3), tmp_path).outcome.metrics
    config = partial(settings, initial_weights=str(tmp_path), perform_initial_validation=True)
    assert train_here(trials[1], config(1)).rows[0]["metrics"] == metrics
    resumed, whole = train_here(trials[1], settings(6), tmp_path), train_here(Simple, settings(6))
    torch.testing.assert_close(resumed.found, whole.found, rtol=0, atol=0)
