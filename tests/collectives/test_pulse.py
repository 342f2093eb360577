from hypothesis import given
from hypothesis import strategies as st

from harness.collectives.pulse import Operation, Pulse
from harness.collectives.seat import Seat


def test_a_short_activity_replaces_a_long_one():
    pulse = Pulse()
    pulse.mark(1, "é" * 200)
    pulse.mark(2, "step")
    reading = pulse.read()
    assert (reading.marks, reading.batch, reading.activity) == (2, 2, "step")


@given(count=st.integers(1, 400))
def test_the_latest_operations_are_remembered_by_number(count):
    pulse = Pulse()
    for index in range(count):
        pulse.record("allreduce", "torch.float32", index)
    reading = pulse.read()
    assert reading.operation(count) is None
    for index in range(max(0, count - 100), count):
        assert reading.operation(index) == Operation("allreduce", "float32", index)


def test_seats_are_counted_per_machine():
    middle, last = (Seat.among(["a", "b", "a", "b", "b"], rank) for rank in (3, 4))
    assert (middle.rank, middle.size, middle.local_rank, middle.local_size) == (3, 5, 1, 3)
    assert [(seat.cross_rank, seat.cross_size) for seat in (middle, last)] == [(1, 2), (1, 2)]
    assert [(seat.column_rank, seat.column_size) for seat in (middle, last)] == [(1, 2), (0, 1)]
