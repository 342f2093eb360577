"""What the judge makes of the ranks' statuses, second by second."""

from types import SimpleNamespace

import pytest

from harness.collectives.heartbeat import Heartbeat
from harness.launch import judge as judging
from harness.launch.failure import RankDied, RankFailure
from harness.launch.judge import Judge, RankStatus
from harness.launch.placement import Placement

CAUSE = RankFailure("bad label", 1)
EFFECT = RankFailure("connection closed", 0, secondary=True)
ABORT = RankDied("killed by SIGABRT", 1, secondary=True)


def rank(*sizes, joined=True, **status):
    """One that has started an allreduce of each size."""
    heartbeat = Heartbeat()
    for size in sizes:
        heartbeat.record("allreduce", "torch.float32", size)
    return RankStatus(heartbeat.read(), joined, **status)


@pytest.fixture
def first_verdict(monkeypatch):
    """Shows a judge one list of statuses per tick. Returns when it first gave a verdict, and it."""

    def run(history, timeout=5, tick=1):
        clock = SimpleNamespace(monotonic=lambda: 0)
        monkeypatch.setattr(judging, "time", clock)
        judge = Judge(Placement(2, timeout=timeout))
        for index, ranks in enumerate(history):
            clock.monotonic = lambda now=index * tick: now
            if verdict := judge.verdict(ranks):
                return index * tick, verdict
        return None

    return run


def test_an_effect_waits_for_its_cause(first_verdict):
    effect = [rank(failure=EFFECT), rank()]
    assert first_verdict([effect, effect, [effect[0], rank(failure=CAUSE)]]) == (2, CAUSE)
    assert first_verdict([effect] * 9) == (3, EFFECT)
    assert first_verdict([effect] + [[effect[0], rank(failure=ABORT)]] * 9) == (3, ABORT)


def test_a_disagreement_explains_an_abort_but_not_an_exception(first_verdict):
    when, verdict = first_verdict([[rank(4, 8), rank(4, 9, failure=ABORT)]])
    assert (when, type(verdict).__name__, verdict.rank) == (0, "Disagreement", 1)
    assert first_verdict([[rank(4, 8), rank(4, 9, failure=CAUSE)]]) == (0, CAUSE)


def test_a_rank_whose_news_is_late_is_not_blamed_for_a_disagreement(first_verdict):
    _, verdict = first_verdict([[rank(4, 8), rank(4, 9), rank(4, 8), rank(4)]])
    assert verdict.rank == 1


def test_a_hang_is_a_timeout_without_progress_on_any_rank(first_verdict):
    when, verdict = first_verdict([[rank(4), rank()]] * 9)
    assert (when, type(verdict).__name__, verdict.rank) == (6, "Hang", 1)


@pytest.mark.parametrize(
    ("history", "options"),
    [
        ([[rank(*[4] * count), rank()] for count in range(9)], {}),
        ([[rank(), rank(joined=False)]] * 9, {}),
        ([[rank(4, finished=True)] * 2] * 9, {}),
        ([[rank(4), rank()]] * 2, {"tick": 3600}),
        ([[rank(4), rank()]] * 2000, {"timeout": None}),
    ],
    ids=["one rank works", "still importing", "all finished", "the job was suspended", "no limit"],
)
def test_what_is_not_a_hang(first_verdict, history, options):
    assert first_verdict(history, **options) is None
