"""What the experiment file can ask of accumulation, precision and recipes, against serial code."""

import copy
import gc
import random
import weakref
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from harness.optim.multitask import combine
from tests.caching import once
from tests.exactness import patterns, serial
from tests.exactness.patterns import Plain, mlp
from tests.exactness.under_harness import job
from tests.jobs import SETUPS, assert_same_weights, run_jobs

SGD = {
    "recipe": "torch.SGD",
    "args": {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.05},
}
ADAM = {"recipe": "torch.Adam", "args": {"lr": 0.01}}
FASTAI_ADAM = {"recipe": "fastai.Adam", "args": {"lr": 0.01}}
LBFGS = {
    "recipe": "torch.LBFGS",
    "args": {"max_iter": 3, "history_size": 3, "line_search_fn": "strong_wolfe"},
}


class FromRecipe(Plain):
    """An ordinary batch, whose optimizer is the experiment file's."""

    def __init__(self, kit):
        self.kit = kit
        self.model = kit.model(self.make_model())
        self.optimizer = kit.context.build_optimizer("main", self.model)


class LbfgsFromRecipe(FromRecipe):
    make_model = patterns.Lbfgs.make_model

    def loss(self, x, y, index):
        return F.mse_loss(self.model(x), y) + 0.1 * self.model[0].weight.pow(2).sum()


class RoutedFromRecipe(FromRecipe, patterns.UsedOnOneRank):
    pass


class CountsState(FromRecipe):
    """Has six layers of one size. Finds how many numbers its rank's optimizer keeps for them."""

    def make_model(self):
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(6))).double()

    def loss(self, x, y, index):
        return F.mse_loss(self.model(x)[:, :2], y)

    def weights(self):
        kept = [value for entry in self.optimizer.state.values() for value in entry.values()]
        return sum(value.numel() for value in kept if torch.is_tensor(value) and value.ndim)


class RoutedFastaiAdam(patterns.UsedOnOneRank):
    def make_optimizer(self):
        from fastai.optimizer import Adam

        return Adam(list(self.model.parameters()), 0.01)


def task_losses(model, x, y):
    output = model(x)
    return [F.mse_loss(output, target) for target in (y, -y, y.flip(1) + 1)]


class Tasks(FromRecipe):
    def train(self, x, y, index):
        self.kit.backward(task_losses(self.model, x, y))
        self.step()


def windows_of(frequency):
    """Each window's last batch index, and its samples as one batch."""
    epoch = list(zip(*(part.split(serial.BATCH_SIZE) for part in serial.make_data()), strict=True))
    batches = [epoch[index % len(epoch)] for index in range(serial.BATCHES)]
    for start in range(0, len(batches), frequency):
        window = batches[start : start + frequency]
        yield start + len(window) - 1, *map(torch.cat, zip(*window, strict=True))


def combined_serially(how, frequency):
    """One large batch per window, and PCGrad as its paper has it."""
    torch.manual_seed(serial.SEED)
    parameters = list((model := mlp()).parameters())
    optimizer = patterns.sgd(parameters)
    for index, x, y in windows_of(frequency):
        tasks = [
            torch.cat(
                [g.flatten() for g in torch.autograd.grad(loss, parameters, retain_graph=True)]
            )
            for loss in task_losses(model, x, y)
        ]
        projected, order = copy.deepcopy(tasks), random.Random(f"{serial.SEED} {index}")
        for number, own in enumerate(projected if how == "pcgrad" else []):
            order.shuffle(others := tasks[:number] + tasks[number + 1 :])
            for other in others:
                own -= own.dot(other).clamp(max=0) * other / other.dot(other)
        total = sum(projected) / (len(tasks) if how == "mean" else 1)
        for p, grad in zip(parameters, total.split([p.numel() for p in parameters]), strict=True):
            p.grad = grad.view_as(p)
        optimizer.step()
    cosines = [F.cosine_similarity(tasks[a], tasks[b], 0) for a, b in [(0, 1), (0, 2), (1, 2)]]
    return [p.detach() for p in parameters], sum(cosines).item() / 3


def on_large_batches(make, frequency, skip=None):
    """Promise B's reference: no accumulation at all."""
    torch.manual_seed(serial.SEED)
    pattern = make(serial.Kit(1))
    for index, x, y in windows_of(frequency):
        if skip is None or not index - frequency < skip <= index:
            pattern.train(x, y, index)
    return pattern.weights()


class Spoiled(Plain):
    """The last sample of batch 7, which one rank has, makes its loss infinite."""

    def loss(self, x, y, index):
        is_bad = (x[:, 0] == serial.make_data()[0][20, 0]) & (index == 7)
        return F.mse_loss(self.model(x), y.masked_fill(is_bad[:, None], torch.inf))


class Scaled(Spoiled):
    def __init__(self, kit):
        super().__init__(kit)
        self.scaler = self.wrap(torch.amp.GradScaler("cpu", growth_interval=2))

    def wrap(self, scaler):
        return self.kit.context.wrap_scaler(scaler)

    def train(self, x, y, index):
        self.scaler.scale(self.loss(x, y, index)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


class ScaledFastai(Scaled):
    make_optimizer = RoutedFastaiAdam.make_optimizer


class PlainFastai(Plain):
    make_optimizer = RoutedFastaiAdam.make_optimizer


class ScaledByHand(Scaled):
    def wrap(self, scaler):
        return scaler


class Float32(Plain):
    def make_model(self):
        return mlp().float()

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 6.4)

    def loss(self, x, y, index):
        output = self.model(x.float())
        self.dtype = output.dtype
        return F.mse_loss(output.float(), y.float()) / 64  # or the first scale overflows

    def weights(self):
        return [*super().weights(), torch.tensor(torch.finfo(self.dtype).eps)]


class ClipsLate(Plain):
    def train(self, x, y, index):
        self.loss(x, y, index).backward()
        if index >= 7:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.step()


class LogsOnOneRank(Plain):
    def step(self):
        if self.kit.context.distributed.get_rank() == 0:
            self.norm = self.model[0].weight.grad.norm()
        super().step()


class ZeroedOnOneRank(patterns.ZeroGradToZero):
    """The side branch is first used in a deferred window, by one rank, and then never again."""

    def loss(self, x, y, index):
        rows = (x[:, 0] == serial.make_data()[0][21, 0]) & (index == 3)
        return F.mse_loss(self.model(x, rows), y)


class InnerLoop(Plain):
    """Steps a copy of the model, whose parameters the harness has never seen."""

    def train(self, x, y, index):
        fast = copy.deepcopy(self.model)
        F.mse_loss(fast(x), y).backward()
        for p, q in zip(self.model.parameters(), fast.parameters(), strict=True):
            p.grad = q.grad
        self.step()


class TasksZeroedByHand(Tasks):
    def step(self):
        self.optimizer.step()
        for p in self.model.parameters():
            if p.grad is not None:
                p.grad.zero_()


class Compiled(Plain):
    def __init__(self, kit):
        super().__init__(kit)
        self.whole_batch = torch.compile(partial(Plain.train, self), backend="eager")

    def train(self, x, y, index):
        self.whole_batch(x, y, 0)


class SwallowsErrors(Plain):
    def train(self, x, y, index):
        with suppress(Exception):
            for _ in range(2):
                super().train(x, y, index)


def recipe(spec, **more):
    return {"config": {"optimizers": {"main": spec | more}}}


def make_jobs(k):
    return {
        "plain": job(Plain, k),
        "sum of batches": job(Plain, k, average_aggregated_gradients=False),
        "by epoch": job(Plain, {0: 4 - k, 1: k, 2: 2}),
        "one sample a batch": job(Plain, k, batch_size=1),
        "own frequency": job(FromRecipe, 5, **recipe(SGD, aggregation_frequency=k)),
        "clip": job(FromRecipe, k, **recipe(SGD, clip={"norm": 0.1})),
        "sam": job(FromRecipe, k, **recipe(SGD, wrappers=["sam"])),
        "lbfgs": job(LbfgsFromRecipe, k, **recipe(LBFGS)),
        "sharded": job(RoutedFromRecipe, k, shard_optimizer=True, **recipe(SGD)),
        "sharded fastai": job(RoutedFromRecipe, k, shard_optimizer=True, **recipe(FASTAI_ADAM)),
        "shares": job(CountsState, k, batches=k, shard_optimizer=True, **recipe(ADAM)),
        "fastai shares": job(
            CountsState, k, batches=k, shard_optimizer=True, **recipe(FASTAI_ADAM)
        ),
        **{how: job(Tasks, k, **recipe(SGD, combine=how)) for how in ("sum", "mean", "pcgrad")},
        "skip": job(Spoiled, k, non_finite_loss="skip"),
        "scaler": job(Scaled, k),
        "scaler fastai": job(ScaledFastai, k),
        "scaler by hand": job(ScaledByHand, k),
        "fp16 overflow": job(Spoiled, k, precision="fp16"),
        "fp16": job(Float32, k, precision="fp16"),
        "bf16": job(Float32, k, precision="bf16"),
        "compressed": job(Plain, k, gradient_compression=True),
        "once per window": job(Plain, k, reduce="once_per_window", batches=12),
        "clips late": job(ClipsLate, k),
        "clips late, announced": job(ClipsLate, k, reduce="every_backward"),
        "stops accumulating": job(ZeroedOnOneRank, {0: k, 1: 1}),
        "inner loop": job(InnerLoop, k, precision="fp16"),
        "tasks zeroed by hand": job(TasksZeroedByHand, k, **recipe(SGD, combine="sum")),
        "compiled": job(Compiled, k),
        "swallows errors": job(SwallowsErrors, k),
        "logs on one rank": job(LogsOnOneRank, k),
    }


@once
def trained(ranks, backend):
    jobs = {(name, k): each for k in (1, 3) for name, each in make_jobs(k).items()}
    return run_jobs(jobs, ranks, backend)


@pytest.fixture(params=SETUPS, ids=str)
def setup(request):
    return request.param


@pytest.fixture(params=[1, 3])
def k(request):
    return request.param


@pytest.fixture
def results(setup, k):
    return {name: each for (name, frequency), each in trained(*setup).items() if frequency == k}


def last_row(result):
    return [row["metrics"] for row in result.rows if row["kind"] == "training"][-1]


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("plain", Plain),
        ("own frequency", Plain),
        ("logs on one rank", Plain),
        ("inner loop", Plain),
        ("compiled", Plain),
        ("clip", patterns.ClippedByHand),
        ("sam", patterns.SamAsTwoCalls),
        ("lbfgs", patterns.Lbfgs),
        ("sharded", patterns.UsedOnOneRank),
        ("sharded fastai", RoutedFastaiAdam),
    ],
)
def test_a_window_gives_the_weights_of_one_large_batch(results, k, name, pattern):
    assert_same_weights(results[name], on_large_batches(pattern, k))


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("sum of batches", partial(serial.train, Plain, average=False)),
        ("by epoch", lambda k: serial.train(Plain, {0: 4 - k, 1: k, 2: 2})),
        ("stops accumulating", lambda k: serial.train(ZeroedOnOneRank, {0: k, 1: 1})),
        ("tasks zeroed by hand", lambda k: combined_serially("sum", k)[0]),
        ("one sample a batch", partial(serial.train, Plain, batch_size=1)),
        ("once per window", partial(serial.train, Plain, batches=12)),
        ("clips late, announced", partial(serial.train, ClipsLate)),
    ],
)
def test_settings_of_accumulation_give_the_serial_weights(results, k, name, reference):
    assert_same_weights(results[name], reference(k))


@pytest.mark.parametrize("how", ["sum", "mean", "pcgrad"])
def test_tasks_are_combined_over_the_whole_window(results, k, how):
    weights, cosine = combined_serially(how, k)
    assert_same_weights(results[how], weights)
    assert last_row(results[how][0])["main/task_cosine"] == pytest.approx(cosine)


@pytest.mark.parametrize("name", ["shares", "fastai shares"])
def test_each_rank_keeps_its_share_of_a_sharded_optimizers_state(results, setup, name):
    ranks, moments, parameters = setup[0], 2, 6 * (4 * 4 + 4)
    assert [each.found for each in results[name]] == [moments * parameters / ranks] * ranks


def test_the_clipped_norm_is_logged(results):
    assert last_row(results["clip"][0])["main/grad_norm"] > 0.1


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("skip", Plain), ("scaler", Plain), ("scaler fastai", PlainFastai), ("fp16 overflow", Plain)],
)
def test_an_overflow_on_one_rank_drops_the_window_on_all(results, k, name, pattern):
    assert_same_weights(results[name], on_large_batches(pattern, k, skip=7))
    assert last_row(results[name][0])["optimizer_0/skipped_steps"] == 1


def test_the_scale_changes_at_real_steps_only(results, k):
    # It doubles after every two good steps, and the overflow halves it: 7 + 6 steps, or 2 + 2.
    assert last_row(results["scaler"][0])["loss_scale"] == 65536 * {1: 2**5, 3: 2}[k]


def test_an_unwrapped_scaler_works_but_not_under_accumulation(results, k):
    if k == 1:
        assert_same_weights(results["scaler by hand"], on_large_batches(Plain, 1, skip=7))
    else:
        assert all("wrap_scaler" in error for error in results["scaler by hand"])


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_reduced_precision_is_used_and_stays_close(results, k, name, dtype):
    expected = serial.train(Float32, k)
    assert_same_weights(results[name], [*expected[:-1], torch.tensor(torch.finfo(dtype).eps)], 0.02)
    assert results[name][0].found[-1] == torch.finfo(dtype).eps


def test_compression_sends_fewer_bytes_and_stays_close(results, setup, k):
    assert_same_weights(results["compressed"], serial.train(Plain, k), 2e-3)
    assert results["compressed"][0].bytes_reduced <= results["plain"][0].bytes_reduced / 2


def test_a_late_use_of_grad_is_announced_with_its_setting_and_nothing_else_is(results, setup, k):
    was_deferred = k > 1 and setup[0] > 1
    announced = [
        name
        for name, (first, *_) in results.items()
        if "optimizations.reduce: every_backward" in " ".join(getattr(first, "notices", ()))
    ]
    assert announced == (["clips late"] if was_deferred else [])


@pytest.mark.parametrize("setup", [(2, "torch"), (2, "horovod")], ids=str)
def test_accumulating_k_batches_sends_a_kth_of_the_bytes(setup):
    sent = {k: trained(*setup)["once per window", k][0].bytes_reduced for k in (1, 3)}
    # Without accumulation, the first step also asks whether any `.grad` was assigned.
    assert sent[3] == pytest.approx(sent[1] / 3, rel=0.05)


def test_a_refusal_cannot_be_swallowed(setup):
    assert all("stepped twice" in error for error in trained(*setup)["swallows errors", 3])


def test_pcgrad_keeps_its_precision_under_autocast():
    tasks = [[torch.tensor([1e-4, 0.0])], [torch.tensor([-1e-4, 1e-4])]]
    with torch.autocast("cpu", torch.float16):
        (combined,), cosine = combine(tasks, "pcgrad", random.Random(0))
    assert combined.tolist() == pytest.approx([0.5e-4, 1.5e-4])
    assert cosine == pytest.approx(-(0.5**0.5))


def test_replaced_parameters_are_let_go():
    class Watched(patterns.Replaced):
        def make_model(self):
            model = mlp()
            self.first = weakref.ref(model[0].weight)
            return model

        def weights(self):
            gc.collect()
            return self.first()

    assert [each.found for each in run_jobs({"": job(Watched, 3)}, 2, "torch")[""]] == [None] * 2


@pytest.mark.slow
def test_a_compiled_model_is_exact_and_comes_in_pieces_that_overlap():
    class Counted(Plain):
        graphs = 0

        def backend(self, graph, inputs):
            self.graphs += 1
            return graph.forward

        def train(self, x, y, index):
            # The default compiler would take longer than all of these tests together.
            with torch.compiler.set_stance(force_backend=self.backend):
                super().train(x, y, index)

        def make_model(self):
            return nn.Sequential(patterns.Branches(), nn.Tanh())

        def weights(self):
            pieces = sum(m._compiled_call_impl is not None for m in self.model.modules())
            assert pieces > 1
            assert self.graphs > 0 or torch.__version__ < "2.12"  # which skips its own modules
            return super().weights()

    class Reference(Plain):
        make_model = Counted.make_model

    jobs = {"": job(Counted, 3, compile=True, tensor_fusion_threshold=800 / 2**20)}
    assert_same_weights(run_jobs(jobs, 2, "torch")[""], serial.train(Reference, 3))
