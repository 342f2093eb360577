from hypothesis import given
from hypothesis import strategies as st

from harness.collectives.heartbeat import Heartbeat, Operation
from harness.collectives.rank_info import RankInfo


def test_a_short_activity_replaces_a_long_one():
    heartbeat = Heartbeat()
    heartbeat.mark(1, "é" * 200)
    heartbeat.mark(2, "step")
    snapshot = heartbeat.read()
    assert (snapshot.marks, snapshot.batch, snapshot.activity) == (2, 2, "step")


@given(count=st.integers(1, 400))
def test_the_latest_operations_are_remembered_by_number(count):
    heartbeat = Heartbeat()
    for index in range(count):
        heartbeat.record("allreduce", "torch.float32", index)
    snapshot = heartbeat.read()
    assert snapshot.operation(count) is None
    for index in range(max(0, count - 100), count):
        assert snapshot.operation(index) == Operation("allreduce", "float32", index)


def test_ranks_are_counted_per_machine():
    middle, last = (RankInfo.among(["a", "b", "a", "b", "b"], rank) for rank in (3, 4))
    assert (middle.rank, middle.size, middle.local_rank, middle.local_size) == (3, 5, 1, 3)
    assert [(each.cross_rank, each.cross_size) for each in (middle, last)] == [(1, 2), (1, 2)]
    assert [(each.column_rank, each.column_size) for each in (middle, last)] == [(1, 2), (0, 1)]
