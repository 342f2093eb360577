"""Which trials a search chooses and stops, with no training."""

import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.errors import UsageError
from harness.experiment.result import TrialResult
from harness.search import asha
from harness.search.planner import MOST_REJECTIONS_IN_A_ROW, Planner
from harness.search.slots import SlotGroup, divide
from tests.search.experiments import RATES, loaded

EVERY_KIND = {
    "lr": RATES,
    "model": {
        "depth": {"type": "int", "minval": 1, "maxval": 3},
        "dropout": {"type": "double", "minval": 0.1, "maxval": 0.5},
    },
    "shape": {"type": "categorical", "vals": [[1, 2], {"a": None}]},
}


def drain(planner, score=lambda hyperparameters: 0.0, most=None):
    """Play out a search in which a trial's score is a function of its hyperparameters."""
    seen = []
    while len(seen) != most and (trial := planner.next_trial()):
        seen.append(planner.config(trial).hyperparameters)
        planner.finish(TrialResult(trial.number, "completed", {}, best_metric=score(seen[-1])))
    return seen


def draws(journal, seed=0, trials=40, most=None):
    searcher = {"name": "random", "max_trials": trials}
    experiment = loaded(searcher, EVERY_KIND, reproducibility={"experiment_seed": seed})
    return drain(Planner(experiment, journal), most=most)


def test_random_draws_cover_their_ranges(tmp_path):
    drawn = draws(tmp_path / "journal")
    rates = [each["lr"] for each in drawn]
    assert len(set(rates)) == 40
    assert 1e-3 <= min(rates) <= max(rates) <= 10**-0.5
    assert statistics.median(rates) < 0.06  # Uniform in the exponent; in the value it is 0.16.
    assert {each["model"]["depth"] for each in drawn} == {1, 2, 3}
    assert all(0.1 <= each["model"]["dropout"] <= 0.5 for each in drawn)
    assert {str(each["shape"]) for each in drawn} == {"[1, 2]", "{'a': None}"}


def test_the_seed_alone_decides_the_draws_even_across_a_resume(tmp_path):
    whole = draws(tmp_path / "a", trials=6)
    assert draws(tmp_path / "b", trials=6, most=2) + draws(tmp_path / "b", trials=6) == whole
    assert draws(tmp_path / "c", trials=6, seed=1) != whole


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        ({"type": "int", "minval": 0, "maxval": 5, "count": 3}, [0, 3, 5]),
        ({"type": "int", "minval": -5, "maxval": 0, "count": 3}, [-5, -3, 0]),
        ({"type": "int", "minval": 1, "maxval": 3, "count": 100}, [1, 2, 3]),
        ({"type": "double", "minval": 0.1, "maxval": 0.5, "count": 5}, [0.1, 0.2, 0.3, 0.4, 0.5]),
        ({"type": "double", "minval": 1, "maxval": 2, "count": 1}, [1.5]),
        ({"type": "log", "base": 10, "minval": -3, "maxval": -1, "count": 3}, [1e-3, 1e-2, 0.1]),
    ],
)
def test_a_grid_is_the_product_of_even_steps(tmp_path, axis, expected):
    space = {"x": axis, "y": {"type": "categorical", "vals": ["a", "b"]}}
    points = drain(Planner(loaded({"name": "grid"}, space), tmp_path / "journal"))
    assert [(each["x"], each["y"]) for each in points] == [(x, y) for x in expected for y in "ab"]


def test_tpe_closes_in_on_the_best_value_and_remembers_across_a_resume(tmp_path):
    space = {"x": {"type": "double", "minval": 0, "maxval": 100}}
    experiment = loaded({"name": "tpe", "max_trials": 40}, space)

    def distance(hyperparameters):
        return abs(hyperparameters["x"] - 80)

    whole = drain(Planner(experiment, tmp_path / "a"), distance)
    assert statistics.median(map(distance, whole[20:])) < 15  # Uniform draws give 30.

    before = drain(Planner(experiment, tmp_path / "b"), distance, most=20)
    resumed = Planner(experiment, tmp_path / "b")
    for number, each in enumerate(before, 1):
        resumed.finish(TrialResult(number, "completed", {}, best_metric=distance(each)))
    assert before + drain(resumed, distance) == whole


def asha_searcher(length=64, trials=64, **more):
    return {
        "name": "adaptive_asha",
        "max_trials": trials,
        "max_length": {"batches": length},
        **more,
    }


@pytest.mark.parametrize(
    ("searcher", "expected"),
    [
        (asha_searcher(mode="aggressive"), [([1, 4, 16], 64)]),
        (asha_searcher(), [([1, 4, 16], 45), ([4, 16], 14), ([16], 5)]),
        (asha_searcher(16, 16, mode="conservative"), [([1, 4], 12), ([4], 3), ([], 1)]),
        (asha_searcher(bracket_rungs=[2]), [([16], 64)]),
        (asha_searcher(mode="aggressive", max_rungs=2), [([16], 64)]),
        (asha_searcher(100, 16, mode="aggressive"), [([6, 24], 16)]),
        (
            asha_searcher(243, 243, mode="aggressive", divisor=3, max_rungs=9),
            [([1, 3, 9, 27, 81], 243)],
        ),
    ],
)
def test_brackets_follow_determineds_arithmetic(searcher, expected):
    found = asha.brackets(loaded(searcher).config.searcher)
    assert [(bracket.rungs, bracket.quota) for bracket in found] == expected


@settings(max_examples=30)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=12), st.booleans(), st.integers(0, 12))
def test_a_trial_passes_a_rung_only_among_the_best_quarter_so_far(
    tmp_path_factory, values, smaller_is_better, resumed_at
):
    searcher = asha_searcher(bracket_rungs=[2], smaller_is_better=smaller_is_better)
    experiment, journal = loaded(searcher), tmp_path_factory.mktemp("search") / "journal"
    planner = Planner(experiment, journal)
    for index, value in enumerate(values):
        trial = planner.next_trial()
        assert not planner.should_stop(trial, 15, value)
        so_far = sorted(values[: index + 1], reverse=not smaller_is_better)
        stops = value not in so_far[: max(len(so_far) // 4, 1)]
        assert planner.should_stop(trial, 16, value) == stops
        if index == resumed_at:  # The trial goes back to a checkpoint, and reaches the rung again.
            planner = Planner(experiment, journal)
            assert planner.should_stop(trial, 16, value) == stops


def test_a_diverged_trial_stops_even_with_no_rival(tmp_path):
    planner = Planner(loaded(asha_searcher(bracket_rungs=[2])), tmp_path / "journal")
    assert planner.should_stop(planner.next_trial(), 16, float("inf"))


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        (None, 16),
        ({"batches": 4}, 4),
        ({"batches": 5}, 16),
        ({"batches": 0}, 16),
        ({"epochs": 1}, 16),
    ],
)
def test_a_trial_validates_at_its_rungs(tmp_path, own, expected):
    experiment = loaded(asha_searcher(bracket_rungs=[2]), min_validation_period=own)
    planner = Planner(experiment, tmp_path / "journal")
    assert planner.config(planner.next_trial()).min_validation_period.batches == expected


def test_rejected_draws_are_replaced_but_not_for_ever(tmp_path):
    planner = Planner(loaded({"name": "random", "max_trials": 2}), tmp_path / "journal")
    while trial := planner.next_trial():
        planner.finish(TrialResult(trial.number, "invalid", {}))
    assert planner.gave_up
    assert len(planner.trials) == MOST_REJECTIONS_IN_A_ROW


def test_a_torn_last_line_of_the_journal_is_dropped_and_a_damaged_one_is_named(tmp_path):
    journal, whole = tmp_path / "journal", draws(tmp_path / "whole", trials=3)
    draws(journal, trials=3, most=2)
    journal.write_bytes(journal.read_bytes()[:-5])
    assert draws(journal, trials=3) == whole[1:]
    journal.write_bytes(journal.read_bytes().replace(b'"trial": 2', b"???"))
    with pytest.raises(UsageError, match="journal:2: this line is damaged"):
        draws(journal, trials=3)


@pytest.mark.parametrize(
    ("resources", "at_once", "gpus", "expected"),
    [
        ({}, 16, 0, [SlotGroup(None, 1)] * 8),
        ({}, 2, 0, [SlotGroup(None, 4)] * 2),
        ({"max_slots": 5, "slots_per_trial": 2}, 0, 0, [SlotGroup(None, 2)] * 2),
        ({"slots_per_trial": 2}, 16, 5, [SlotGroup((0, 1), 2), SlotGroup((2, 3), 2)]),
        ({"max_slots": 4}, 16, 2, [SlotGroup((0,), 4), SlotGroup((1,), 4)]),
        ({"max_slots": 3, "share_gpus": True}, 16, 2, [SlotGroup((gpu,), 2) for gpu in (0, 1, 0)]),
        ({"slots_per_trial": 0}, 2, 4, [SlotGroup(None, 4)] * 2),
        ({"slots_per_trial": 16}, 16, 0, [SlotGroup()]),
    ],
)
def test_each_lane_has_its_own_share_of_the_machine(resources, at_once, gpus, expected):
    config = loaded({"max_concurrent_trials": at_once}, resources=resources).config
    assert divide(config, trials=100, cores=8, gpus=gpus) == expected
