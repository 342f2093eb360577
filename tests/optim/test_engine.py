"""The engine by itself, in a loop that has no trial, against the serial one."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch.nn import functional as F

from harness.config.models import Optimizations
from harness.launch.ranks import Placement, launch
from harness.optim import BatchInfo, Engine, EngineObserver
from tests.exactness import serial
from tests.exactness.patterns import Plain, mlp, sgd

EPOCH = list(zip(*(part.split(serial.BATCH_SIZE) for part in serial.make_data()), strict=True))


class OwnLoop:
    def __init__(self, collectives, frequency):
        torch.manual_seed(serial.SEED + collectives.rank)  # `prepare` must make them equal.
        self.collectives = collectives
        settings = {"aggregation_frequency": frequency, "tensor_fusion_threshold": 200 / 2**20}
        self.engine = Engine(collectives, Optimizations(**settings))
        self.engine.add_model(model := mlp())
        self.model, self.optimizer = model, self.engine.add_optimizer("", sgd(model.parameters()))
        self.engine.prepare()

    def train(self, index):
        x, y = EPOCH[index % len(EPOCH)]
        own = slice(self.collectives.rank, None, self.collectives.size)
        batch = BatchInfo(index, len(x[own]), len(x))
        x, y = (x[own], y[own]) if batch.samples else (x, y)
        with self.engine.batch(batch):
            F.mse_loss(self.model(x), y).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return batch

    def finish(self, start=0):
        with self.engine.installed():
            for index in range(start, serial.BATCHES):
                last = self.train(index)
            self.engine.flush(last)
            self.engine.flush(last)
        return [parameter.detach() for parameter in self.model.parameters()]


def flushed(collectives, frequency):
    return OwnLoop(collectives, frequency).finish()


def resumed(collectives, frequency):
    first, second = OwnLoop(collectives, frequency), OwnLoop(collectives, frequency)
    with first.engine.installed():
        for index in range(7):
            first.train(index)
    shared, own = copy.deepcopy(first.engine.state_dict())
    second.model.load_state_dict(first.model.state_dict())
    second.engine.load_state_dict(shared, [own], same_ranks=True)
    return second.finish(start=7)


SCENARIOS = {"flushed": flushed, "resumed": resumed}


def observed(collectives):
    events = []

    class Observer(EngineObserver):
        @contextmanager
        def around(self, phase):
            events.append(phase.name)
            yield

        def on_gradient(self, optimizer):
            events.append("gradient")

    loop = OwnLoop(collectives, 3)
    with loop.engine.installed():
        for index in range(7):
            loop.train(index)
        loop.engine.add_observer(Observer())
        loop.train(7)
        loop.train(8)
    return " ".join(events)


def run_all(collectives, link):
    results = {(name, k): run(collectives, k) for name, run in SCENARIOS.items() for k in (1, 3)}
    return results | {"events": observed(collectives)}


@pytest.fixture(scope="module", params=[(1, "torch"), (3, "torch"), (2, "horovod")], ids=str)
def by_rank(request):
    ranks, backend = request.param
    return launch(run_all, Placement(ranks=ranks, backend=backend, device="cpu", timeout=60))


@pytest.mark.parametrize("frequency", [1, 3])
@pytest.mark.parametrize("name", SCENARIOS)
def test_it_gives_the_serial_weights(by_rank, name, frequency):
    for results in by_rank:
        weights = results[name, frequency]
        torch.testing.assert_close(weights, serial.train(Plain, frequency), rtol=0, atol=1e-9)


def test_an_observer_sees_a_window_wait_and_update_once(by_rank):
    wait = " WAITING" * (len(by_rank) > 1)
    contributes = "BATCH BACKWARD STEP STEP"
    assert by_rank[0]["events"] == f"{contributes} BATCH BACKWARD STEP{wait} gradient STEP"
