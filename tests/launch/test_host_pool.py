"""Which hosts a trial goes on with. `test_elastic.py` loses real ones."""

import time
from contextlib import ExitStack, closing

import pytest

from harness.launch.failure import HostLost, RankDied, RankFailure
from harness.launch.host_pool import HostPool
from harness.launch.placement import Placement

A, B, C, D, HERE = "a", "b", "c", "d", "localhost"


@pytest.fixture
def down():
    """The hosts that do not answer."""
    return set()


@pytest.fixture
def training(down, monkeypatch):
    """Makes a pool whose first launch is training. Each host has two slots."""
    monkeypatch.setattr("harness.launch.host_pool.is_this_machine", HERE.__eq__)
    with ExitStack() as stack:

        def make(*hosts, ranks, least, host_timeout=600):
            entries = tuple(f"{host}:2" for host in hosts)
            placement = Placement(ranks, hosts=entries, min_ranks=least, host_timeout=host_timeout)
            pool = stack.enter_context(closing(HostPool(placement, lambda x: x not in down)))
            launch(pool)
            return pool

        yield make


def launch(pool):
    slots = pool.next_launch().slots_by_host()
    pool.note_training()
    return slots


def test_a_spare_host_takes_a_lost_ones_place(training):
    pool = training(A, B, C, ranks=3, least=2)
    remark = pool.after_failure(HostLost("Lost.", 1), None)
    assert remark == "Lost.\nGoing on without a, on 3 ranks."
    assert launch(pool) == {B: 2, C: 1}


def test_hosts_that_go_down_are_found_whatever_failed_first(training, down):
    pool = training(A, B, C, ranks=6, least=2)
    down |= {B, C}
    assert pool.after_failure(RankDied("Killed.", 0), None).endswith("b, c, on 2 ranks.")
    assert launch(pool) == {A: 2}


@pytest.mark.parametrize(
    ("failure", "least"),
    [(RankDied("killed", 2), 1), (HostLost("no monitor", 0), 1), (HostLost("lost", 2), None)],
    ids=["the host is still there", "it is the command's own", "no min_slots"],
)
def test_other_failures_are_left_to_max_restarts(training, failure, least):
    pool = training(HERE, A, ranks=4, least=least)
    assert pool.after_failure(failure, None) is None
    assert launch(pool) == {HERE: 2, A: 2}


def test_too_few_slots_end_the_trial_and_a_restart_tries_all_hosts(training):
    pool = training(A, B, ranks=4, least=3)
    with pytest.raises(HostLost, match=r"^Lost.\nWithout b .* 2 ranks, .*min_slots is 3"):
        pool.after_failure(HostLost("Lost.", 2), None)
    assert launch(pool) == {A: 2, B: 2}


def test_a_trial_that_brings_down_each_host_in_turn_does_not_go_on_for_ever(training):
    pool = training(A, B, ranks=2, least=1)
    for checkpoint, successor in [(1, B), (1, A), (2, B), (2, A)]:
        assert pool.after_failure(HostLost("Lost.", 0), f"batch-{checkpoint}")
        assert launch(pool) == {successor: 2}
    with pytest.raises(HostLost, match="lost 3 times with no checkpoint between"):
        pool.after_failure(HostLost("Lost.", 0), "batch-2")


@pytest.mark.parametrize(
    ("signalled", "least", "goes_on"),
    [([3], 2, True), ([3], 3, False), ([3], None, False), ([0, 3], 1, False), ([], 1, False)],
)
def test_a_signal_on_another_host_drains_it(training, signalled, least, goes_on):
    pool = training(HERE, A, ranks=4, least=least)
    assert bool(pool.after_interruption(signalled, 7)) == goes_on
    assert not goes_on or launch(pool) == {HERE: 2}


def test_a_host_is_taken_back_unless_the_trial_cannot_start_there(training, down):
    pool = training(A, B, ranks=4, least=1, host_timeout=0.01)
    down.add(B)
    pool.after_failure(HostLost("Lost.", 2), None)
    assert launch(pool) == {A: 2}
    time.sleep(0.1)
    assert not pool.can_grow()

    down.clear()
    deadline = time.monotonic() + 60
    while not pool.can_grow():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert pool.after_interruption(range(2), 7) == "Stopped at batch 7 to take back b."
    assert pool.next_launch().ranks == 4

    no_gpu = RankFailure("No GPU.", 2, exit_code=2)
    assert pool.after_failure(no_gpu, None) == "No GPU.\nGoing on without b, on 2 ranks."
    assert launch(pool) == {A: 2}
    time.sleep(0.1)
    assert not pool.can_grow()


def test_of_two_new_hosts_only_the_one_that_failed_stays_out(training, down):
    pool = training(A, B, C, D, ranks=4, least=2)
    down |= {A, B}
    pool.after_failure(HostLost("Lost.", 0), None)
    assert pool.next_launch().slots_by_host() == {C: 2, D: 2}
    assert pool.after_failure(RankFailure("No GPU.", 2), None).endswith("without d, on 2 ranks.")
    assert launch(pool) == {C: 2}


def test_a_new_host_is_not_kept_out_for_a_fault_that_comes_without_it_too(training):
    pool = training(A, B, C, ranks=4, least=2)
    pool.after_failure(HostLost("Lost.", 0), None)
    no_data = RankFailure("The data's server is down.", 0)
    assert pool.next_launch().slots_by_host() == {B: 2, C: 2}
    assert pool.after_failure(no_data, None)
    assert pool.next_launch().slots_by_host() == {B: 2}
    assert pool.after_failure(no_data, None) is None
    assert launch(pool) == {B: 2, C: 2}
