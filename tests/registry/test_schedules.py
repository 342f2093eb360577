import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

import registry
from tests.registry.problem import make_model, started


def scheduled(schedule, total=10, recipe="torch.SGD", **spec):
    spec = {"recipe": recipe, "args": {"lr": 1.0}, "schedule": schedule, **spec}
    return started(spec, make_model(), total)


def trace(setup, steps=10, name="lr"):
    values = []
    for _ in range(steps):
        values.append(setup.family.get_hyper(name)[0])
        setup.after_step()
    return values


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"name": "constant", "warmup": 4}, [0.25, 0.5, 0.75] + [1] * 7),
        ({"name": "constant", "warmup": 2, "warmup_from": 0.5}, [0.5, 0.75] + [1] * 8),
        ("linear", [1 - step / 10 for step in range(10)]),
        ({"name": "linear", "length": 4, "end": 0.2}, [1, 0.8, 0.6, 0.4] + [0.2] * 6),
        (
            {"name": "linear", "warmup": {"epochs": 1}, "end_factor": 0.5},
            [0.2, 0.4, 0.6, 0.8, 1, 1, 0.9, 0.8, 0.7, 0.6],
        ),
        (
            {"name": "cosine", "warmup": {"fraction": 0.2}},
            [0.5, 1] + [(1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)],
        ),
        ({"name": "step", "every": 4, "factor": 0.5}, [1] * 4 + [0.5] * 4 + [0.25] * 2),
        ({"name": "step", "at": [2, {"epochs": 1}]}, [1] * 2 + [0.1] * 3 + [0.01] * 5),
        (
            {"name": "torch.ExponentialLR", "args": {"gamma": 0.5}, "every": {"epochs": 1}},
            [1] * 5 + [0.5] * 5,
        ),
        (
            {"name": "torch.StepLR", "args": {"step_size": 4}, "warmup": 2},
            [0.5, 1, 1, 1, 1, 1, 0.1, 0.1, 0.1, 0.1],
        ),
        (
            {
                "name": "torch.LambdaLR",
                "args": {"lr_lambda": {"factory": "tests.registry.shapes:halving"}},
            },
            [0.5**step for step in range(10)],
        ),
    ],
)
def test_a_schedule_has_the_values_worked_out_by_hand(schedule, expected):
    assert trace(scheduled(schedule)) == pytest.approx(expected)


def sequential(optimizer):
    first = lr_scheduler.LinearLR(optimizer, total_iters=3)
    second = lr_scheduler.ExponentialLR(optimizer, gamma=0.5)
    return lr_scheduler.SequentialLR(optimizer, [first, second], milestones=[3])


PARTS = [
    {"name": "torch.LinearLR", "args": {"total_iters": 3}},
    {"name": "torch.ExponentialLR", "args": {"gamma": 0.5}},
]


@pytest.mark.parametrize("recipe", ["torch.Adam", "fastai.Adam"])
@pytest.mark.parametrize(
    ("schedule", "make"),
    [
        ("torch.OneCycleLR", lambda o: lr_scheduler.OneCycleLR(o, max_lr=1.0, total_steps=10)),
        ("torch.CosineAnnealingLR", lambda o: lr_scheduler.CosineAnnealingLR(o, T_max=10)),
        (
            {"name": "torch.SequentialLR", "args": {"schedulers": PARTS, "milestones": [3]}},
            sequential,
        ),
    ],
)
def test_torchs_schedulers_drive_any_family_for_the_runs_length(recipe, schedule, make):
    setup = scheduled(schedule, recipe=recipe)
    reference = torch.optim.Adam(make_model().parameters(), lr=1.0)
    scheduler = make(reference)
    for _ in range(10):
        assert setup.family.get_hyper("lr") == [reference.param_groups[0]["lr"]]
        assert setup.family.get_hyper("mom") == [reference.param_groups[0]["betas"][0]]
        reference.step()
        scheduler.step()
        setup.after_step()


def test_any_hyperparameter_can_move_and_is_logged():
    schedule = {
        "lr": "one_cycle",
        "mom": {"name": "linear", "end": 0.4},
        "betas[1]": {"name": "linear", "end": 0.499},
        "weight_decay": {"name": "linear", "end": 0.21},
    }
    setup = scheduled(schedule, recipe="torch.AdamW", no_decay=["biases"])
    trace(setup, 5)
    decayed, exempt = setup.optimizer.param_groups
    assert decayed["betas"] == pytest.approx((0.65, 0.749))
    assert (decayed["weight_decay"], exempt["weight_decay"]) == pytest.approx((0.11, 0))
    assert setup.current_values().keys() == schedule.keys()


def test_epochs_count_real_steps_when_accumulation_changes():
    spec = {"recipe": "torch.SGD", "args": {"lr": 1.0}}
    schedule = {"name": "step", "every": {"epochs": 1}, "factor": 0.5}
    setup = registry.assemble({**spec, "schedule": schedule}, make_model())
    setup.start(7, lambda unit, epochs: min(7, [0, 4, 6][epochs] if epochs < 3 else epochs + 4))
    assert trace(setup, 7) == [1, 1, 1, 1, 0.5, 0.5, 0.25]


@settings(max_examples=20)
@given(st.lists(st.sampled_from([0.5, 1.0, 1.00001, 2.0, math.nan]), max_size=12), st.booleans())
def test_plateau_is_torchs_rule_and_survives_a_restore(metrics, smaller):
    schedule = {"name": "plateau", "patience": 1, "factor": 0.5, "end": 0.2}
    setup = scheduled(schedule)
    reference = torch.optim.SGD(make_model().parameters(), lr=1.0)
    mode = "min" if smaller else "max"
    scheduler = lr_scheduler.ReduceLROnPlateau(reference, mode, 0.5, patience=1, min_lr=0.2)
    for metric in metrics:
        setup.on_validation({"score": metric}, "score", smaller)
        scheduler.step(metric)
        state, setup = setup.state_dict(), scheduled(schedule)
        setup.load_state_dict(state)
        assert setup.current_values() == {"lr": reference.param_groups[0]["lr"]}


def test_a_run_that_is_resumed_for_longer_follows_the_longer_curve():
    short, longer = scheduled("torch.OneCycleLR", 10), scheduled("torch.OneCycleLR", 20)
    trace(short)
    longer.family.load_state_dict(short.family.state_dict())
    longer.load_state_dict(short.state_dict())
    assert trace(longer) == trace(scheduled("torch.OneCycleLR", 20), 20)[10:]


def test_a_curve_needs_a_length():
    with pytest.raises(registry.RecipeError, match=r"schedule\.lr: the run's length is unknown"):
        scheduled("cosine", total=None)
    assert trace(scheduled({"name": "linear", "length": 2}, total=None), 3) == [1, 0.5, 0]


def test_stepping_a_schedule_that_never_started_is_an_error():
    setup = registry.assemble({"recipe": "torch.SGD", "schedule": "cosine"}, make_model())
    with pytest.raises(registry.RecipeError, match=r"call start\(total_steps\) first"):
        setup.after_step()
