"""Whatever a script does around its batches: the serial result, and the same bits on resuming."""

import itertools
from functools import partial

import pytest
import torch

from tests.caching import once
from tests.script import scripts
from tests.script.support import Killed, launch, run_in_turn, run_script

RANKS = 2, "torch"
ALL = [*scripts.WITH_SERIAL_TWIN, scripts.draws_at_random]
# Each start trains two batches more, so checkpoints fall inside windows and epochs, and between.
OFTEN = {"optimizations": {"aggregation_frequency": 3}, "min_checkpoint_period": {"batches": 2}}


def killed_after(batches, script, context):
    log, count = context.log, itertools.count()

    def log_or_die(**metrics):
        if next(count) == batches:
            raise Killed
        log(**metrics)

    context.log = log_or_die
    return script(context)


def in_many_starts(script, collectives):
    """The last two starts find a run that has finished."""
    return run_in_turn(collectives, *[(partial(killed_after, 2, script), OFTEN)] * 7)


@once
def results():
    works = {(each, "plain"): partial(run_script, script=each) for each in scripts.WITH_SERIAL_TWIN}
    works |= {(each, "unbroken"): partial(run_script, script=each, config=OFTEN) for each in ALL}
    works |= {(each, "killed"): partial(in_many_starts, each) for each in ALL}
    return launch(works, *RANKS)


@pytest.mark.parametrize("script", scripts.WITH_SERIAL_TWIN)
def test_gives_what_the_plain_script_gives(script):
    for ran in results()[script, "plain"]:
        assert not isinstance(ran, str), ran
        torch.testing.assert_close(ran.found, scripts.run_serially(script), rtol=0, atol=1e-9)
        assert ran.notices == []


@pytest.mark.parametrize("script", ALL)
def test_resumes_to_the_same_bits(script):
    unbroken, starts = results()[script, "unbroken"][0], results()[script, "killed"][0]
    assert not any(isinstance(each, str) for each in starts), starts
    assert len({each.initial_batch for each in starts}) >= 5
    assert starts[-1].initial_batch == unbroken.outcome.batches
    for ran in [each for each in starts if each.outcome]:
        torch.testing.assert_close(ran.found, unbroken.found, rtol=0, atol=0)
    assert next(each for each in starts if each.outcome).rows == unbroken.rows
    assert [text for each in starts for text in each.notices] == []
