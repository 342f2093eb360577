"""A resumed run whose optimizer is built otherwise, against a plain loop that makes that change."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import harness
from tests.exactness.serial import make_data
from tests.jobs import assert_same_weights, run_jobs
from tests.training.trials import settings, train_here

X, Y = make_data(6)
STOP, END = 4, 9


class Layers(nn.Module):
    def __init__(self, order="ab"):
        super().__init__()
        for name in order:
            torch.manual_seed(ord(name))
            self.add_module(name, nn.Linear(4, 4).double())

    def forward(self, x, y):
        return (self.b(self.a(x).tanh())[:, :2] - y).square().mean()


class OneBatch(harness.Trial):
    def __init__(self, context, order="ab", make=None, schedule=None):
        self.context, self.model = context, context.wrap_model(Layers(order))
        if make:
            optimizer = make(self.model.parameters(), context.get_hparam("lr"))
            self.optimizer = context.wrap_optimizer(optimizer)
        else:
            self.optimizer = context.build_optimizer("main", self.model)
        if schedule:
            mode = harness.LRScheduler.StepMode.STEP_EVERY_BATCH
            context.wrap_lr_scheduler(schedule(self.optimizer), mode)

    def build_training_data_loader(self):
        data = torch.utils.data.TensorDataset(X, Y)
        return harness.DataLoader(data, self.context.get_per_slot_batch_size())

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.backward(loss := self.model(*batch))
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        return {"loss": self.model(*batch)}

    def found(self):
        return dict(self.model.state_dict())


def serial(first, second):
    """Adam, with the settings that the first optimizer and then the second has at each step."""
    model, curves = Layers(), []
    for make, lr, schedule in (first, second):
        idle = make([torch.zeros(1)], lr)
        scheduler = schedule and schedule(idle)
        curves.append([])
        for _ in range(END if curves[1:] else STOP):
            curves[-1].append({k: v for k, v in idle.param_groups[0].items() if k != "params"})
            idle.step()
            if scheduler:
                scheduler.step()
    optimizer = torch.optim.Adam(model.parameters())
    for values in curves[0] + curves[1][STOP:]:
        optimizer.param_groups[0].update(values)
        model(X, Y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.state_dict())


def by_hand(batches, make, lr, schedule):
    config = settings(batches, optimizers={}, hyperparameters={"global_batch_size": 6, "lr": lr})
    return partial(OneBatch, make=make, schedule=schedule), config


def one_cycle(steps, optimizer):
    return schedulers.OneCycleLR(optimizer, optimizer.defaults["lr"], total_steps=steps)


def warm_then_cosine(optimizer):
    parts = [schedulers.LinearLR(optimizer), schedulers.CosineAnnealingLR(optimizer, 9, 1e-3)]
    return schedulers.SequentialLR(optimizer, parts, [2])


def linear_decay(steps, optimizer):
    return schedulers.LambdaLR(optimizer, lambda step: 1 - step / steps)


ADAM = torch.optim.Adam
SCHEDULES = {
    "none": None,
    "step": partial(schedulers.StepLR, step_size=3),
    "warm-up from zero": partial(schedulers.LambdaLR, lr_lambda=lambda step: min(step / 6, 1)),
    "one cycle": partial(one_cycle, 10),
    "sequential": warm_then_cosine,
}
CHANGES = {name: ((ADAM, 0.1, each), (ADAM, 0.03, each)) for name, each in SCHEDULES.items()}
CHANGES |= {
    "betas": ((ADAM, 0.1, None), (partial(ADAM, betas=(0.5, 0.9), weight_decay=0.1), 0.1, None)),
    "longer": tuple((ADAM, 0.1, partial(schedulers.CosineAnnealingLR, T_max=n)) for n in (4, 9)),
    "longer lambda": tuple((ADAM, 0.1, partial(linear_decay, n)) for n in (4, 9)),
    "longer cycle": tuple((ADAM, 0.1, partial(one_cycle, n)) for n in (5, 10)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_and_is_told_once(tmp_path, name):
    first, second = CHANGES[name]
    train_here(*by_hand(STOP, *first), tmp_path)
    changed = train_here(*by_hand(STOP + 2, *second), tmp_path)
    assert changed.notices[0].startswith("from step 4 (batch 4), the optimizer optimizer_0 has")
    unchanged = train_here(*by_hand(END, *second), tmp_path)
    assert unchanged.notices == []
    assert_same_weights([unchanged], serial(first, second))


def test_a_plateau_keeps_its_cuts_under_a_new_rate(tmp_path):
    class Cut(OneBatch):
        def __init__(self, context):
            super().__init__(context, make=ADAM)
            self.plateau = schedulers.ReduceLROnPlateau(self.optimizer, factor=0.5, patience=2)

        def train_batch(self, batch, epoch_idx, batch_idx):
            self.plateau.step(1.0)
            return super().train_batch(batch, epoch_idx, batch_idx)

        def found(self):
            return self.optimizer.param_groups[0]["lr"]

    assert train_here(Cut, by_hand(5, ADAM, 0.1, None)[1], tmp_path).found == 0.05
    assert train_here(Cut, by_hand(7, ADAM, 0.4, None)[1], tmp_path).found == pytest.approx(0.1)


@pytest.mark.parametrize(("lr", "other", "expected"), [(0.03, 0.2, 0.03), (0.1, 0.1, 0.1)])
def test_a_change_reaches_an_optimizer_that_was_made_late(tmp_path, lr, other, expected):
    class Late(OneBatch):
        def load_state_dict(self, state=None):
            late = ADAM(self.model.parameters(), self.context.get_hparam("lr"))
            self.optimizer = self.context.wrap_optimizer(late)

        def train_batch(self, batch, epoch_idx, batch_idx):
            if batch_idx == 1:
                self.load_state_dict()
            return super().train_batch(batch, epoch_idx, batch_idx)

        def found(self):
            return self.optimizer.param_groups[0]["lr"]

    for batches, values in ((3, {"lr": 0.1, "other": 0.2}), (4, {"lr": lr, "other": other})):
        config = settings(batches, hyperparameters={"global_batch_size": 6} | values)
        result = train_here(Late, config, tmp_path)
    assert result.found == expected


def test_a_setting_that_is_no_number_takes_effect(tmp_path):
    for batches, first in ((STOP, None), (END, 1e-3)):
        make = partial(torch.optim.Adafactor, eps=(first, 1e-3))
        result = train_here(*by_hand(batches, make, 0.1, None), tmp_path)
    assert result.notices[0].endswith("has eps (0.001, 0.001) in place of (None, 0.001).")


def test_a_setting_that_shapes_the_state_is_refused(tmp_path):
    train_here(*by_hand(STOP, ADAM, 0.1, None), tmp_path)
    refusal = train_here(*by_hand(END, partial(ADAM, amsgrad=True), 0.1, None), tmp_path)
    assert "has amsgrad=True" in refusal


RECIPES = {
    "torch": ({"recipe": "torch.Adam"}, False),
    "wrapped": ({"recipe": "torch.Adam", "wrappers": [{"lookahead": {"k": 100}}]}, False),
    "scheduled": ({"recipe": "torch.Adam", "schedule": {"lr": {"name": "constant"}}}, False),
    "sharded": ({"recipe": "torch.Adam"}, True),
    "fastai": ({"recipe": "fastai.Adam", "args": {"wd": 0, "sqr_mom": 0.999, "eps": 1e-8}}, False),
}


def test_a_recipes_rate_takes_effect_and_state_follows_layers_that_change_places(tmp_path):
    jobs = {}
    for name, (spec, is_sharded) in RECIPES.items():
        for batches, lr, order in ((STOP, 0.1, "ab"), (END, 0.03, "ba")):
            optimizer = spec | {"args": spec.get("args", {}) | {"lr": lr}}
            config = settings(batches, optimizer, optimizations={"shard_optimizer": is_sharded})
            jobs[name, batches] = partial(OneBatch, order=order), config, tmp_path / name
    results, expected = run_jobs(jobs, 2, "torch"), serial(*CHANGES["none"])
    for name in RECIPES:
        assert_same_weights(results[name, END], expected)
        assert results[name, END][0].notices == [
            "from step 4 (batch 4), the optimizer main has lr 0.03 in place of 0.1."
        ]
