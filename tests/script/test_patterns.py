"""All of the exactness patterns, in a loop of one's own."""

from functools import partial

import pytest
from torch.utils.data import DataLoader, TensorDataset

from tests.caching import once
from tests.exactness import serial
from tests.exactness.patterns import PATTERNS
from tests.exactness.test_patterns import check
from tests.script.support import NO_CHECKPOINTS, launch, run_script

# One rank has no sample of an epoch's last batch.
SETUPS = {(2, "horovod"): 3, (2, "torch"): 1}
"""With the aggregation frequency of each."""


class Kit:
    def __init__(self, context):
        self.context, self.model, self.backward = context, context.wrap_model, context.backward
        self.all_gather, self.clip_and_step = context.distributed.all_gather, context.step_optimizer

    def optimizer(self, optimizer, frequency=None):
        return self.context.wrap_optimizer(optimizer, aggregation_frequency=frequency)


def script(make, context):
    pattern = make(Kit(context))
    loader = DataLoader(TensorDataset(*serial.make_data()), serial.BATCH_SIZE)
    for _ in context.epochs():
        for x, y in context.batches(loader):
            pattern.train(x, y, context.current_train_batch())
    return pattern.weights()


def run_pattern(make, frequency, collectives):
    config = NO_CHECKPOINTS | {
        "optimizations": dict(make.settings, aggregation_frequency=frequency),
        "searcher": {"max_length": {"batches": serial.BATCHES}},
    }
    return run_script(collectives, partial(script, make), config)


@once
def trained(setup):
    works = {name: partial(run_pattern, make, SETUPS[setup]) for name, make in PATTERNS.items()}
    return launch(works, *setup)


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("setup", SETUPS)
def test_gives_the_serial_weights(setup, name):
    check(trained(setup)[name], name, SETUPS[setup])
