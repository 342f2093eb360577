"""When gradients are reduced, as a table."""

import pytest

from harness.optim.policy import GradUsage, ReducePolicy

NONE, READS, EDITS = GradUsage
OBSERVING, OBSERVED = 0, None

TABLE = [
    # setting, usage, observation: defers under accumulation, reduces again at step()
    ("auto", NONE, OBSERVING, False, True),
    ("auto", READS, OBSERVING, False, True),
    ("auto", EDITS, OBSERVING, False, True),
    ("auto", NONE, OBSERVED, True, False),
    ("auto", READS, OBSERVED, False, False),
    ("auto", EDITS, OBSERVED, False, True),
    ("every_backward", NONE, OBSERVING, False, True),
    ("every_backward", NONE, OBSERVED, False, True),
    ("every_backward", EDITS, OBSERVED, False, True),
    ("once_per_window", NONE, OBSERVING, True, True),
    ("once_per_window", NONE, OBSERVED, True, False),
    ("once_per_window", EDITS, OBSERVED, True, True),
]


@pytest.mark.parametrize(("setting", "usage", "observation", "defers", "expects_edits"), TABLE)
def test_the_policy(setting, usage, observation, defers, expects_edits):
    policy = ReducePolicy(setting, usage, observation)
    assert policy.defers(accumulating=True) == defers
    assert not policy.defers(accumulating=False)
    assert policy.expects_edits == expects_edits


@pytest.mark.parametrize("first", GradUsage)
@pytest.mark.parametrize("second", GradUsage)
def test_usage_only_rises_and_votes_add_up_to_the_greater(first, second):
    assert ReducePolicy("auto", first).having_seen(second).usage is max(first, second)
    assert first | second == max(first, second)


@pytest.mark.parametrize(("until", "batch", "may"), [(0, 0, True), (5, 4, False), (None, 9, False)])
def test_observation_ends_once_and_not_before_its_batch(until, batch, may):
    assert ReducePolicy("auto", observes_until=until).may_stop_observing(batch) == may
