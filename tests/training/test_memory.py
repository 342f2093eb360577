"""What checkpoints, resumes and validations take, and where state comes back.

The jobs run on the stand-in device, so that the host holds only what is on its way.
"""

import copy
import weakref
from functools import cache, partial
from itertools import combinations
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import harness
from harness.optim import Engine
from harness.optim.replicas import checksums
from harness.runs.store import store
from harness.torch_internals import TorchDispatchMode, tree_leaves
from harness.training import state
from harness.training.records import Records
from tests.jobs import assert_same_weights, on_ranks, run_job
from tests.training import trials

pytestmark = pytest.mark.long

WIDTH, LAYERS = 96, 12
TENSOR = WIDTH * WIDTH * 8
WEIGHTS = LAYERS * TENSOR
DATA = torch.linspace(-1, 1, 60 * WIDTH, dtype=torch.float64).reshape(60, WIDTH).sin()
ADAM = {"recipe": "torch.Adam", "args": {"lr": 0.01, "eps": 1e-3}}


def make_model():
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))).double()
    for parameter in model.parameters():
        nn.init.orthogonal_(parameter, generator=generator)
    return model


def serial(batches, frequency):
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), **ADAM["args"])
    for window in DATA[: 6 * batches].split(6 * frequency):
        model(window).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.detach() for parameter in model.parameters()]


class HostMemory(TorchDispatchMode):
    """Counts the memory of the tensors that are made on the host, and what leaves the device."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak, self.copied = {}, 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        inputs = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        if isinstance(result, torch.Tensor) and result.is_cpu:
            self.copied += result.nbytes * any(not each.is_cpu for each in inputs)
            storage = result.untyped_storage()
            if all(storage is not each.untyped_storage() for each in inputs):
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage), None)
                self.peak = max(self.peak, sum(self.alive.values()))
        return result


class Wide(harness.Trial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(make_model())
        self.optimizer = self.make_optimizer()

    def make_optimizer(self):
        return self.context.build_optimizer("main", self.model)

    def build_training_data_loader(self):
        return harness.DataLoader(DATA, self.context.get_per_slot_batch_size())

    def build_validation_data_loader(self):
        return harness.DataLoader(DATA[:6], self.context.get_per_slot_batch_size())

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.model(batch).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {}

    def evaluate_batch(self, batch):
        return {"loss": self.model(batch).square().mean()}


class Taught(Wide):
    """Holds an average of its own, a large buffer that ranks share and one that they do not."""

    def __init__(self, context):
        super().__init__(context)
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)
        for name in "alike", "own":
            self.model.register_buffer(name, torch.zeros_like(self.teacher[0].weight))

    def train_batch(self, batch, epoch_idx, batch_idx):
        for average, weight in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.1)
        self.model.alike += 1
        self.model.own += batch[0]
        return super().train_batch(batch, epoch_idx, batch_idx)

    def found(self):
        return dict(self.model.state_dict()), dict(self.teacher.state_dict())


class Offloading(torch.optim.Optimizer):
    """Keeps its momentum on the host, from the start."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        for p in self.param_groups[0]["params"]:
            self.state[p] = {"momentum": torch.zeros(p.shape), "steps": p.new_zeros(2)}

    def step(self):
        for p, own in self.state.items():
            own["steps"] += p.new_ones(2)
            p.data -= 0.01 * own["momentum"].lerp_(p.grad.cpu().float(), 0.5).to(p)


class Offloaded(Wide):
    def make_optimizer(self):
        return self.context.wrap_optimizer(Offloading(self.model.parameters()))


class Keeper(harness.Callback):
    """Has a tensor on the host, one on the rank's device, and one on the next."""

    def __init__(self, device):
        self.devices = "cpu", device, torch.device(device.type, device.index + 1)
        self.tensors = None

    def count(self):
        before = self.tensors or [torch.zeros(2, device=each) for each in self.devices]
        self.tensors = [each + 1 for each in before]

    def state_dict(self):
        return {"tensors": self.tensors}

    def load_state_dict(self, state):
        self.tensors = state["tensors"]


class WithExtraState(nn.Identity):
    """Notes where the tensors that it is given are."""

    def __init__(self, keeper):
        super().__init__()
        self.get_keepers = keeper.state_dict

    def get_extra_state(self):
        return self.get_keepers()

    def set_extra_state(self, state):
        self.given = [each.device for each in state["tensors"]]


class Keeping(Wide):
    """Has such tensors in its `state_dict`, a callback's, a module's, an attribute, a reducer."""

    def __init__(self, context):
        super().__init__(context)
        self.own, self.callback = Keeper(context.device), Keeper(context.device)
        self.state_dict, self.load_state_dict = self.own.state_dict, self.own.load_state_dict
        self.reducer = context.wrap_reducer(len, "count", for_validation=False)
        self.held = None
        self.model.append(WithExtraState(self.own))

    def build_callbacks(self):
        return {"keeper": self.callback}

    def train_batch(self, batch, epoch_idx, batch_idx):
        if batch_idx:
            kept = self.own.tensors, self.callback.tensors, self.held
            self.places = [
                [each.device for each in tensors]
                for tensors in (*kept, self.reducer.per_slot_reduce()[-1])
            ]
        self.own.count()
        self.callback.count()
        self.held = [each + 1 for each in self.held or self.own.tensors]
        self.reducer.update(copy.deepcopy(self.held))
        return super().train_batch(batch, epoch_idx, batch_idx)

    def found(self):
        assert self.places == [list(map(torch.device, self.own.devices))] * 4
        assert not self.context.get_initial_batch() or self.model[-1].given == self.places[0]
        return self.own.tensors, self.callback.tensors, self.held


def case(trial=Wide, optimizer=(), frequency=1, **optimizations):
    options = {"frequency": frequency, "optimizations": optimizations}
    return trial, trials.settings(6, ADAM | dict(optimizer), **options)


EMA = {"wrappers": [{"ema": {"decay": 0.5}}]}
CASES = {
    "plain": case(),
    "ema": case(optimizer=EMA),
    "window": case(frequency=3),
    "sharded": case(shard_optimizer=True),
    "sharded ema": case(optimizer=EMA, shard_optimizer=True),
    "sharded window": case(frequency=3, shard_optimizer=True),
    "taught": case(Taught),
    "offloaded": case(Offloaded),
    "keeping": case(Keeping),
}
STOP, SLACK = 5, TENSOR // 2
IN_TRANSIT = 3 * TENSOR + SLACK  # Each of Gloo's two threads may still hold an earlier one.
MEASURED = {"restore": state, "save": Records, "check": Engine}


def measure_all(jobs, collectives, link):
    """On a rank. Each result has `host`: what the latest call of each of `MEASURED` took."""

    def measured(name, function, *arguments):
        with HostMemory() as memory:
            function(*arguments)
        host[name] = memory.peak, memory.copied

    def replacement(name, function):
        return lambda *arguments: measured(name, function, *arguments)

    store._MOST_COPIED_FROM_OTHER_RANKS = WEIGHTS // 2  # as for a far larger model
    for name, owner in MEASURED.items():
        setattr(owner, name, replacement(name, getattr(owner, name)))
    results = {}
    for name, arguments in jobs.items():
        host = {}
        results[name] = run_job(collectives, *arguments), host
    return results


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Three ranks run each case whole, and broken off; and leave one more for two to finish."""
    root = tmp_path_factory.mktemp("runs")

    @cache
    def results(ranks):
        jobs = {}
        for name, (trial, config) in CASES.items():
            if ranks == 3:
                jobs[name, "whole"] = trial, config
                jobs[name, "begun"] = trials.until(STOP, trial, config, root / name, 0)
                jobs[name, "resumed"] = trial, config, root / name
            if name in ("window", "sharded window"):
                left = trial, config, root / f"{name} left"
                jobs[name, "left"] = trials.until(STOP, *left, 0) if ranks == 3 else left
        if ranks == 2:
            results(3)
        backend = "torch" if ranks == 3 else "horovod"
        by_rank = on_ranks(partial(measure_all, jobs), ranks, backend, device="stand-in")
        return {name: list(zip(*(each[name] for each in by_rank), strict=True)) for name in jobs}

    return results


@pytest.mark.parametrize("name", CASES)
def test_a_resume_is_exact_and_takes_one_tensor_beyond_the_state(trained, name):
    (wholes, _), (resumeds, hosts) = trained(3)[name, "whole"], trained(3)[name, "resumed"]
    assert trained(3)[name, "begun"][0] == ("began at 0",) * 3
    for whole, resumed, host in zip(wholes, resumeds, hosts, strict=True):
        assert not isinstance(resumed, str), resumed
        torch.testing.assert_close(resumed.found, whole.found, rtol=0, atol=0)
        assert resumed.outcome.metrics == whole.outcome.metrics
        assert len(resumed.usage.peaks) == 1
        on_host = WEIGHTS // 2 * (name == "offloaded")
        assert TENSOR <= host["restore"][0] < on_host + IN_TRANSIT
    # In units of the weights: themselves, two moments or a third of those, an average, sums.
    states = {"plain": 3, "ema": 4, "window": 4, "taught": 4 + 3 / LAYERS, "offloaded": 1}
    states |= {"keeping": 3, "sharded": 5 / 3, "sharded ema": 2, "sharded window": 8 / 3}
    building = 2 * WEIGHTS  # Small models travel to the other ranks in one message.
    peak = max(each.usage.peak_before for each in resumeds)
    assert peak < max(states[name] * WEIGHTS, building) + TENSOR + SLACK


@pytest.mark.parametrize("name", ["window", "sharded window"])
def test_fewer_ranks_take_over_a_window_one_tensor_at_a_time(trained, name):
    results, hosts = trained(2)[name, "left"]
    assert_same_weights(results, serial(6, frequency=3))
    assert [len(each.usage.peaks) for each in results] == [1, 1]
    assert max(host["restore"][0] for host in hosts) < IN_TRANSIT
    state = 3 if "sharded" in name else 4
    assert results[0].usage.peak_before < state * WEIGHTS + TENSOR + SLACK


@pytest.mark.parametrize(
    ("name", "run", "copies"),
    [("sharded", "whole", 0), ("window", "begun", 0), ("sharded ema", "whole", 2 / 3)],
)
def test_rank_0_does_not_collect_what_others_hold(trained, name, run, copies):
    peaks = [host["save"][0] for host in trained(3)[name, run][1]]
    assert TENSOR <= min(peaks) <= max(peaks) < copies * WEIGHTS + TENSOR + IN_TRANSIT


@pytest.mark.parametrize(
    ("plain", "name", "average"), [("plain", "ema", 1), ("sharded", "sharded ema", 1 / 3)]
)
def test_an_ema_adds_no_device_memory_to_validation_and_checkpoints(trained, plain, name, average):
    for without, result in zip(
        *(trained(3)[each, "whole"][0] for each in (plain, name)), strict=True
    ):
        assert result.usage.peak_after - without.usage.peak_after == average * WEIGHTS
        assert result.outcome.metrics != without.outcome.metrics


def test_a_sharded_ema_is_the_whole_one(trained):
    sharded, whole = (trained(3)[name, "whole"][0][0] for name in ("sharded ema", "ema"))
    assert sharded.outcome.metrics == whole.outcome.metrics
    assert_same_weights([sharded], serial(6, frequency=1))


def test_replicas_are_compared_on_the_device(trained):
    assert {host["check"][1] for host in trained(3)["plain", "whole"][1]} == {8 * LAYERS}


@patch("harness.optim.replicas._CHECKSUM_WORDS", 64)  # so that a tensor has several pieces
@settings(max_examples=60)
@given(
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.int8]),
    places=st.lists(st.integers(0, 202), min_size=2, max_size=2, unique=True),
    bit=st.integers(0, 7),
)
def test_a_checksum_sees_one_bit_two_signs_and_a_swap(dtype, places, bit):
    original = torch.ones(203, dtype=dtype)
    original[places[0]] = 2
    flipped, negated, swapped = (original.clone() for _ in range(3))
    flipped.view(torch.uint8)[places[1]] ^= 1 << bit
    negated[places] *= -1
    swapped[places] = original[places[::-1]]
    same, *others = checksums([original, flipped, negated, swapped])
    assert all(first != second for first, second in combinations([same, *others], 2))
    strided = torch.stack([original, flipped], 1)[:, 0]
    assert checksums([strided, torch.empty(0)]) == [same, ()]


class Halving(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[f"{prefix}weight"] = (state[f"{prefix}weight"] + self.weight.detach()) / 2
        super()._load_from_state_dict(state, prefix, *rest)


def test_a_module_with_its_own_loading_is_given_the_stored_values(tmp_path):
    class Blending(trials.Simple):
        def make_model(self):
            return nn.Sequential(Halving(4, 2)).double()

    config = partial(trials.settings, 1, {"args": {"lr": 0}})
    built = trials.train_here(Blending, config()).found
    torch.save({"0.weight": built[0] * 0, "0.bias": built[1] * 0}, tmp_path / "zeros.pt")
    loaded = trials.train_here(Blending, config(initial_weights=str(tmp_path / "zeros.pt")))
    assert_same_weights([loaded], [built[0] / 2, built[1] * 0], 0)
