"""The GPU tests share ranks, and must outlive each other's failures."""

import os
from contextlib import closing

import pytest

from harness.launch.ranks import Placement, RankFailure
from tests.group import Group


def test_ranks_stay_until_a_case_fails_and_the_next_case_gets_new_ones():
    with closing(Group(Placement(2, "torch", "cpu"))) as group:
        first = group.run(lambda c: os.getpid())
        assert group.run(lambda c: os.getpid()) == first
        with pytest.raises(RankFailure, match="ZeroDivisionError"):
            group.run(lambda c: 1 / c.rank)
        assert set(group.run(lambda c: os.getpid())).isdisjoint(first)


def test_ranks_that_cannot_start_are_tried_once():
    group = Group(Placement(2, "torch", "cuda", gpus=(99,)))
    with pytest.raises(RankFailure):
        group.run(lambda c: None)
    with pytest.raises(pytest.fail.Exception, match="did not start: The trial asks for a GPU"):
        group.run(lambda c: None)
