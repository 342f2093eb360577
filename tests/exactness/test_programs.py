"""Whole training programs, drawn at random, against the serial loop."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from queue import Queue

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.exactness import serial
from tests.exactness.patterns import Branches, sgd
from tests.exactness.under_harness import job
from tests.jobs import Placement, assert_same_weights, launch, run_job

LAYERS = 6


class Program:
    """Interprets one list of instructions per batch. Each layer has one optimizer, or none."""

    def __init__(self, owners, frequencies, script, kit):
        self.script = script
        self.model = kit.model(Branches())
        self.layers = [m for m in self.model.modules() if isinstance(m, nn.Linear)]
        self.optimizers = []
        for number, frequency in enumerate(frequencies):
            own = [
                layer for layer, owner in zip(self.layers, owners, strict=True) if owner == number
            ]
            parameters = nn.ModuleList(own or self.layers[number:]).parameters()
            self.optimizers.append(kit.optimizer(sgd(parameters, 0.02), frequency))

    def train(self, x, y, index):
        stepped = set()
        for name, which, flag in self.script[index % len(self.script)]:
            optimizer = self.optimizers[which % len(self.optimizers)]
            if name == "backward":
                rows = x[:, which % 4] > 0.5 if flag else None
                (self.model(x, rows) - y).pow(2).mean().backward()
            elif name == "step" and id(optimizer) not in stepped:
                stepped.add(id(optimizer))
                self.step(optimizer)
            elif name == "zero_grad":
                self.zero(optimizer if which < 4 else self.model, flag)
            elif name == "freeze" and which:  # the first layer stays, so that backward has work
                self.layers[which].requires_grad_(flag)
            elif name == "edit":
                self.edit(self.layers[which].weight, flag)

    def step(self, optimizer):
        optimizer.step()

    def zero(self, owner, to_none):
        owner.zero_grad(set_to_none=to_none)

    def edit(self, weight, through_data):
        if (grad := weight.grad) is not None:
            (grad.data if through_data else grad).clamp_(-0.05, 0.05)

    def weights(self):
        return [p.detach() for p in self.model.parameters()]


class Observed(Program):
    """Adds to `uses` each batch that reads `.grad`, or steps on a gradient of an earlier batch."""

    def __init__(self, uses, *arguments):
        super().__init__(*arguments)
        self.uses, self.made_in = uses, {}
        for parameter in self.model.parameters():
            parameter.register_post_accumulate_grad_hook(self.note_gradient)

    def note_gradient(self, parameter):
        self.made_in.setdefault(parameter, self.index)

    def train(self, x, y, index):
        self.index = index
        super().train(x, y, index)

    def step(self, optimizer):
        made = [self.made_in.get(p, self.index) for p in serial.parameters_of(optimizer)]
        if min(made) < self.index:
            self.uses.append(self.index)
        super().step(optimizer)

    def zero(self, owner, to_none):
        for parameter in owner.parameters() if owner is self.model else serial.parameters_of(owner):
            self.made_in.pop(parameter, None)
        super().zero(owner, to_none)

    def edit(self, weight, through_data):
        self.uses.append(self.index)
        super().edit(weight, through_data)


def serve(collectives, link):
    results = None
    while arguments := collectives.broadcast_object(collectives.rank or link.ask(results)):
        results = collectives.gather_object(run_job(collectives, *arguments))


@contextmanager
def live_ranks(ranks, backend):
    """Yields a function that runs a job on ranks which outlive it."""
    jobs, answers = Queue(), Queue()

    def exchange(results):
        answers.put(results)
        return jobs.get()

    def run(arguments):
        jobs.put(arguments)
        return answers.get() or launched.result()

    with ThreadPoolExecutor(1) as pool:
        placement = Placement(ranks=ranks, backend=backend, device="cpu", timeout=60)
        launched = pool.submit(launch, serve, placement, on_event=exchange)
        launched.add_done_callback(lambda _: answers.put(None))
        answers.get()
        try:
            yield run
        finally:
            jobs.put(None)


@pytest.fixture(scope="module", params=[(3, "torch"), (2, "horovod")], ids=str)
def run(request):
    with live_ranks(*request.param) as run:
        yield run


def instruction(*names):
    return st.tuples(st.sampled_from(names), st.integers(0, LAYERS - 1), st.booleans())


any_order = st.lists(
    instruction("backward", "backward", "step", "step", "zero_grad", "freeze", "edit"), max_size=7
)
usual_order = st.tuples(
    instruction("freeze", "zero_grad"),
    instruction("backward"),
    st.just(("step", 0, True)),
    st.just(("step", 1, True)),
    st.tuples(st.just("zero_grad"), st.just(5), st.booleans()),
)
frequency = st.integers(1, 4) | st.fixed_dictionaries({0: st.integers(1, 3), 1: st.integers(1, 3)})


@pytest.mark.slow
@settings(max_examples=40)
@given(
    owners=st.lists(st.integers(0, 2), min_size=LAYERS, max_size=LAYERS),
    frequencies=st.lists(st.none() | st.integers(1, 3), min_size=1, max_size=2),
    script=st.lists(any_order | usual_order, min_size=1, max_size=4),
    frequency=frequency,
    average=st.booleans(),
    samples=st.integers(5, 20),
    batch_size=st.integers(1, 8),
    batches=st.integers(4, 12),
    bucket_bytes=st.sampled_from([100, 500, 2**20]),
)
def test_any_program_gives_the_serial_weights(
    run, owners, frequencies, script, frequency, average, bucket_bytes, **sizes
):
    program, uses = partial(Program, owners, frequencies, script), []
    observed = partial(Observed, uses, owners, frequencies, script)
    expected = serial.train(observed, frequency, average=average, **sizes)
    options = {
        "average_aggregated_gradients": average,
        "tensor_fusion_threshold": bucket_bytes / 2**20,
    }
    results = run(job(program, frequency, **sizes, **options))
    assert not isinstance(results[0], str), results[0]
    # A habit that first shows after the first window is announced, with the setting that covers it.
    if any("every_backward" in notice for notice in results[0].notices):
        usual = frequency[0] if isinstance(frequency, dict) else frequency
        first_window = max(own or usual for own in frequencies)
        assert uses and uses[0] >= first_window, "the warning had no cause"
        results = run(job(program, frequency, reduce="every_backward", **sizes, **options))
    assert_same_weights(results, expected)
