"""Whatever goes wrong, all ranks end, and the error gives the first cause and where it was."""

import ctypes
import os
import signal
import sys
import time

import pytest
import torch

from harness.errors import InvalidHP, UsageError
from harness.launch.failure import Disagreement, Hang, RankDied
from harness.launch.ranks import Placement, RankFailure, launch
from tests.launch.support import both_backends, survivors


def fail(fault, backend="torch", ranks=2, **options):
    """Trains until rank 1 (or a lone rank) meets `fault` at batch 3. Returns the error."""
    pids = []

    def work(c, link):
        link.ask(os.getpid())
        for batch in range(5):
            c.heartbeat.mark(batch, "backward")
            if batch == 3 and c.rank == min(1, c.size - 1) and fault(c) == "return":
                return
            c.allreduce(torch.ones(64))

    with pytest.raises(RankFailure) as caught:
        launch(work, Placement(ranks, backend, "cpu", **options), on_event=pids.append)
    assert not survivors(pids, patience=0)
    return caught.value


def raising(error):
    def users_code(c):
        raise error

    return users_code


@both_backends
def test_an_exception_is_shown_once_with_the_users_frames_alone(backend):
    error = fail(raising(ValueError("bad label")), backend)
    assert (error.rank, error.cause_type, error.exit_code) == (1, "builtins.ValueError", 1)
    assert str(error).startswith("Rank 1 failed at batch 3 (backward):\nTraceback")
    assert str(error).endswith("in users_code\n    raise error\nValueError: bad label")
    assert "/harness/" not in str(error).replace(__file__, "")


def test_an_exception_on_every_rank_is_shown_once():
    with pytest.raises(RankFailure) as caught:
        launch(lambda c, _: 1 / 0, Placement(3, "torch", "cpu"))
    assert str(caught.value).count("ZeroDivisionError") == 1


def test_our_own_errors_keep_their_message_and_exit_code():
    error = fail(raising(UsageError("Set a to b.")), ranks=1)
    assert (str(error), error.exit_code) == ("Set a to b.", 2)


def test_the_cause_is_named_for_a_search_to_recognise():
    assert fail(raising(InvalidHP()), ranks=1).cause_type == "harness.errors.InvalidHP"


@both_backends
def test_a_killed_rank_is_named_rather_than_the_connections_that_it_broke(backend, capsys):
    error = fail(lambda c: os.kill(os.getpid(), signal.SIGKILL), backend, ranks=3)
    assert isinstance(error, RankDied)
    assert str(error) == "Rank 1 was killed by SIGKILL at batch 3 (backward)."
    assert capsys.readouterr().out == ""


def test_a_crash_comes_with_its_stack():
    error = fail(lambda c: ctypes.string_at(0))
    assert "Rank 1 was killed by SIGSEGV at batch 3" in str(error)
    assert "ctypes.string_at(0)" in str(error)


@pytest.mark.parametrize("leave", [sys.exit, os._exit])
def test_leaving_early_is_a_failure_even_with_code_zero(leave):
    error = fail(lambda c: leave(0))
    assert error.rank == 1
    assert "at batch 3" in str(error)


@both_backends
@pytest.mark.parametrize(
    ("fault", "deed"),
    [
        (lambda c: c.allreduce(torch.ones(4096)), "called allreduce of 4,096 float32 values"),
        (lambda c: c.broadcast(torch.ones(1)), "called broadcast of 4 bytes"),
        (lambda c: "return", "has finished"),
    ],
    ids=["size", "kind", "finished"],
)
def test_ranks_that_disagree_are_told_apart_long_before_the_timeout(backend, fault, deed):
    error = fail(fault, backend)
    assert isinstance(error, Disagreement)
    assert error.rank == 1
    assert "Rank 0, at batch 3 (backward): called allreduce of 64 float32 values" in str(error)
    assert f"Rank 1, at batch 3 (backward): {deed}" in str(error)


@both_backends
def test_a_hang_ends_with_each_ranks_stack(backend):
    def hold_the_gil(c):
        while True:
            ctypes.PyDLL(None).sleep(600)

    error = fail(hold_the_gil, backend, timeout=2)
    assert isinstance(error, Hang)
    assert error.rank == 1
    waiting, stuck = str(error).split("Rank 1, at batch 3 (backward): is stuck")
    assert "Rank 0, at batch 3 (backward): waits for rank 1 in allreduce of 64" in waiting
    assert "c.allreduce(torch.ones(64))" in waiting
    assert "in hold_the_gil" in stuck


def test_one_ranks_long_validation_is_not_a_hang():
    def work(c, _):
        for batch in range(35 if c.rank == 0 else 0):
            c.heartbeat.mark(batch, "validation")
            time.sleep(0.1)
        return c.allgather_object(c.rank)

    # Horovod would give up after this many seconds, as it does after 30 by default.
    impatient = {"HOROVOD_GLOO_TIMEOUT_SECONDS": "1", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "1"}
    assert launch(work, Placement(2, "horovod", "cpu", timeout=2), env=impatient) == [[0, 1]] * 2


def test_an_error_in_the_observer_ends_the_ranks():
    pids = []

    def on_event(pid):
        pids.append(pid)
        raise KeyError("observer")

    with pytest.raises(KeyError, match="observer"):
        launch(lambda c, link: link.ask(os.getpid()), Placement(), on_event=on_event)
    assert not survivors(pids, patience=0)
