"""Code that asks torch.distributed gives what it gives on one rank, on either back end."""

import tempfile
from functools import partial
from itertools import islice

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed import destroy_process_group, init_process_group
from torch.distributed.nn.functional import all_gather
from torch.nn import functional as F
from torch.utils import data

import harness
from tests.jobs import assert_same_weights, run_jobs

BATCH, BATCHES = 6, 8
X, Y = torch.randn(2, 24, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
NUMBERS = torch.arange(24.0)


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def network(norm=nn.Identity):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 4), norm(4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)]
    return nn.Sequential(*layers).double()


def squares(model, x, y, index):
    return F.mse_loss(model(x), y)


def contrast(model, x, y, index):
    z = model(x)
    if dist.is_initialized():
        z, y = (torch.cat(all_gather(each, dist.group.WORLD)) for each in (z, y))
    return F.cross_entropy(z @ y.T, torch.arange(len(z)))


def contrast_functionally(model, x, y, index):
    z = model(x)
    if dist.is_initialized():
        # Older torch has it by another name.
        gather = getattr(functional, "all_gather_single", functional.all_gather_tensor_autograd)
        z, y = (gather(each, 0, dist.group.WORLD) for each in (z, y))
    return F.cross_entropy(z @ y.T, torch.arange(len(z)))


def sum_in_backward(model, x, y, index):
    """From a late batch on, when buckets leave early, and at another depth on each rank."""
    depth = 1 + 3 * (place()[0] % 2)
    hidden = model[:depth](x)

    def count(_):
        dist.all_reduce(ones := torch.ones(3))
        assert ones.tolist() == [dist.get_world_size()] * 3

    if index >= 5 and dist.is_initialized():
        hidden.register_hook(count)
    return F.mse_loss(model[depth:](hidden), y)


def with_ignored_labels(model, x, y, index):
    return F.cross_entropy(model(x), y.argmax(1), ignore_index=0)


def rescaled_for_ddp(model, x, y, index):
    labels, weights = y.argmax(1), torch.arange(1.0, 5).double()
    dist.all_reduce(total := weights[labels].sum())
    share = weights[labels].sum() / total * dist.get_world_size()
    return F.cross_entropy(model(x), labels, weights) * share


def serial(loss=squares, norm=nn.Identity, frequency=1):
    model = network(norm)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = [*zip(X.split(BATCH * frequency), Y.split(BATCH * frequency), strict=True)] * 2
    for index, (x, y) in enumerate(batches):
        optimizer.zero_grad()
        loss(model, x, y, index).backward()
        optimizer.step()
    return model


class Base(harness.Trial, harness.Callback):
    samples = 24

    def __init__(self, context, loss=squares, norm=nn.Identity):
        self.context, self.rank, self.loss = context, context.distributed.rank, loss
        self.model = context.wrap_model(network(norm))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))
        self.total = torchmetrics.SumMetric()
        self.seen = []

    def build_callbacks(self):
        return {"self": self}

    def build_training_data_loader(self):
        rows = data.TensorDataset(X[: self.samples], Y[: self.samples])
        return harness.DataLoader(rows, self.context.get_per_slot_batch_size())

    def build_validation_data_loader(self):
        return harness.DataLoader(NUMBERS[:13], self.context.get_per_slot_batch_size())

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = self.loss(self.model, *batch, batch_idx)
        loss.backward()
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        self.total.update(batch)
        return {"loss": 0}

    def found(self):
        return self.seen or self.model.state_dict()


class Everywhere(Base):
    def on_validation_end(self, metrics):
        self.seen.append(self.total.compute().item())


class InTraining(Base):
    """The epoch's last batch has one sample, so the other ranks run on a stand-in."""

    samples = 19

    def __init__(self, context):
        super().__init__(context)
        metrics = {"sum": torchmetrics.SumMetric(), "all": torchmetrics.CatMetric()}
        self.metrics = [torchmetrics.MetricCollection(metrics)]

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.metrics[0](torch.ones(len(batch[0])))
        return super().train_batch(batch, epoch_idx, batch_idx)

    def on_training_epoch_end(self, epoch_idx):
        found = self.metrics[0].compute()
        self.seen += [found["sum"].item(), len(found["all"])]
        self.metrics[0].reset()


class OnOneRank(Base):
    def __init__(self, context, rank=0):
        super().__init__(context)
        self.is_chosen = self.rank == rank

    def compute(self):
        own = torchmetrics.MetricCollection([torchmetrics.SumMetric(), torchmetrics.CatMetric()])
        own.update(NUMBERS)
        found = own.compute()
        self.seen += [found["SumMetric"].item(), len(found["CatMetric"])]

    def on_validation_end(self, metrics):
        if self.is_chosen:
            self.compute()


class OnRankZeroAndThenEverywhere(OnOneRank):
    def on_validation_end(self, metrics):
        super().on_validation_end(metrics)
        self.seen.append(self.total.compute().item())


class InChiefHook(OnOneRank):
    on_validation_end = harness.Callback.on_validation_end

    def on_checkpoint_save_start(self, checkpoint):
        self.compute()


class AtShutdown(OnOneRank):
    on_validation_end = harness.Callback.on_validation_end

    def on_trial_shutdown(self):
        OnOneRank.on_validation_end(self, {})


class FullDataset(Base):
    evaluate_batch = harness.Trial.evaluate_batch

    def evaluate_full_dataset(self, data_loader):
        for batch in data_loader:
            self.total.update(batch)
        dist.all_reduce(one := torch.ones(1))
        return {"loss": self.total.compute(), "one": one / dist.get_world_size()}


class LoneScatter(Base):
    def on_validation_end(self, metrics):
        if self.rank == 0:
            with pytest.raises(harness.HarnessError, match="needs all ranks") as caught:
                dist.scatter(torch.ones(1), [torch.ones(1)] * dist.get_world_size())
            self.seen.append(str(caught.value))


class SumsInEvaluation(Base):
    def evaluate_batch(self, batch):
        dist.all_reduce(batch.sum())
        return {"loss": 0}


class StartsItsOwn(Base):
    def __init__(self, context, size=None):
        ranks = context.distributed
        rank, size = (0, size) if size else (ranks.rank, ranks.size)
        init_process_group("gloo", f"file://{tempfile.mktemp()}", rank=rank, world_size=size)
        super().__init__(context)

    def on_training_epoch_end(self, epoch_idx):
        if epoch_idx == 0:
            dist.all_reduce(count := torch.ones(1))
            assert count == dist.get_world_size()
            destroy_process_group()


class OwnDataParallel(Base):
    def __init__(self, context):
        super().__init__(context)
        self.loss = partial(with_ignored_labels, nn.parallel.DistributedDataParallel(self.model))

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.loss(*batch, batch_idx).backward()
        self.context.step_optimizer(self.optimizer)
        return {}


class CompilesForEvaluation(Base):
    def evaluate_batch(self, batch):
        norm = torch.compile(nn.SyncBatchNorm(1).eval(), fullgraph=True, backend="eager")
        return {"loss": norm(torch.zeros(2, 1)).sum()}


class RankZeroFirst(Base):
    def __init__(self, context):
        if dist.get_rank() > 0:
            dist.barrier()
        super().__init__(context)
        if dist.get_rank() == 0:
            dist.barrier()


class SamplesOnRankZero(Base):
    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = super().train_batch(batch, epoch_idx, batch_idx)
        if self.rank == 0 and batch_idx == 2:
            with torch.no_grad():
                self.model(X)
        return loss

    def found(self):
        return [*self.model.parameters()]


class Stream(data.IterableDataset):
    def __init__(self, splits_when_built):
        self.place = place() if splits_when_built else None

    def __iter__(self):
        rank, size = self.place or place()
        return islice(zip(X, Y, strict=True), rank, None, size)


def sampled(size):
    rows = data.TensorDataset(X, Y)
    sampler = data.DistributedSampler(rows) if dist.is_initialized() else None
    return data.DataLoader(rows, size, sampler=sampler)


def sliced(size):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    return harness.DataLoader(data.TensorDataset(X.chunk(ranks)[rank], Y.chunk(ranks)[rank]), size)


LOADERS = {
    "stream": lambda size: harness.DataLoader(Stream(False), size),
    "stream in a worker": lambda size: harness.DataLoader(Stream(False), size, num_workers=1),
    "stream that splits when built": lambda size: harness.DataLoader(Stream(True), size),
    "sharded stream": lambda size: harness.DataLoader(Stream(False), size, sharded=True),
    "guarded sampler": sampled,
    "sliced data set": sliced,
}


class Loading(Base):
    def __init__(self, name, context):
        super().__init__(context)
        self.make = LOADERS[name]

    def build_training_data_loader(self):
        return self.make(self.context.get_per_slot_batch_size())


class SplitsInConstructor(Base):
    def __init__(self, context):
        super().__init__(context)
        stream = Stream(True)
        self.build_training_data_loader = lambda: harness.DataLoader(
            stream, context.get_per_slot_batch_size()
        )


def job(trial, batch=BATCH, **optimizations):
    return trial, {
        "hyperparameters": {"global_batch_size": batch},
        "searcher": {"max_length": {"batches": BATCHES}},
        "optimizations": {"tensor_fusion_threshold": 160 / 2**20, **optimizations},
    }


EXACT = {
    "contrastive loss": ({"loss": contrast}, 1),
    "functional collectives": ({"loss": contrast_functionally}, 1),
    "SyncBatchNorm": ({"norm": nn.SyncBatchNorm}, 1),
    "collective in backward": ({"loss": sum_in_backward}, 1),
    "collective in a window's backward": ({"loss": sum_in_backward}, 2),
}
PLAIN = {
    "own group": StartsItsOwn,
    "own group of one": partial(StartsItsOwn, size=1),
    "whole graph with SyncBatchNorm": CompilesForEvaluation,
    "rank 0 first": RankZeroFirst,
    **{name: partial(Loading, name) for name in LOADERS},
}
ALONE = {
    "if rank == 0": (OnOneRank, 0),
    "if rank == 1": (partial(OnOneRank, rank=1), 1),
    "chief hook": (InChiefHook, 0),
    "shutdown": (AtShutdown, 0),
}
JOBS = {
    **{n: job(partial(Base, **how), aggregation_frequency=k) for n, (how, k) in EXACT.items()},
    **{name: job(trial) for name, trial in PLAIN.items()},
    "rescaled": job(partial(Base, loss=rescaled_for_ddp)),
    "own DDP": job(OwnDataParallel),
    "everywhere": job(Everywhere),
    "in training": job(InTraining),
    "then everywhere": job(OnRankZeroAndThenEverywhere),
    "full data set": job(FullDataset),
    "lone scatter": job(LoneScatter),
    "stand-in": job(SumsInEvaluation),
    "wrong size": job(partial(StartsItsOwn, size=5)),
    "unequal rows": job(partial(Base, loss=contrast), batch=7),
    "unequal shares": job(partial(Base, loss=sum_in_backward), batch=7),
    "samples on rank 0": job(partial(SamplesOnRankZero, norm=nn.SyncBatchNorm)),
    "split in constructor": job(SplitsInConstructor),
    **{name: job(trial) for name, (trial, _) in ALONE.items()},
}


@pytest.fixture(scope="module", params=[(2, "horovod"), (3, "torch")], ids=str)
def results(request):
    return run_jobs(JOBS, *request.param, timeout=60)


def told(results):
    [notice] = results[0].notices
    return notice


@pytest.mark.parametrize("name", [*EXACT, *PLAIN])
def test_it_trains_as_the_serial_loop_does(results, name):
    how, frequency = EXACT.get(name, ({}, 1))
    assert_same_weights(results[name], serial(**how, frequency=frequency).state_dict())
    assert results[name][0].notices == []


def test_a_trials_own_data_parallel_leaves_the_weighting_to_the_harness(results):
    assert_same_weights(results["own DDP"], serial(with_ignored_labels).state_dict())


def test_a_metric_counts_every_ranks_samples(results):
    assert all(result.found == [78] for result in results["everywhere"])
    assert all(result.found == [19] * 4 for result in results["in training"])
    assert results["everywhere"][0].notices == results["in training"][0].notices == []


@pytest.mark.parametrize("name", ALONE)
def test_a_metric_that_one_rank_computes_has_its_values_and_says_so(results, name):
    rank = ALONE[name][1]
    assert results[name][rank].found == [276, 24]
    assert "test_libraries.py" in told(results[name])
    assert f"rank {rank} alone" in told(results[name])


def test_a_lone_metric_is_not_matched_with_the_other_ranks_next_one(results):
    first, *others = results["then everywhere"]
    assert first.found == [276, 24, 78]
    assert all(result.found == [78] for result in others)


def test_evaluate_full_dataset_is_a_group_of_one(results):
    result = results["full data set"][0]
    assert (result.outcome.metrics, result.notices) == ({"loss": 78, "one": 1}, [])


def test_sync_batch_norm_lets_one_rank_run_the_model(results):
    expected = [*serial(norm=nn.SyncBatchNorm).parameters()]
    assert_same_weights(results["samples on rank 0"], expected)


def test_data_that_is_split_for_good_is_not_cut_again(results):
    assert_same_weights(results["split in constructor"], serial().state_dict())
    assert "sharded=True" in told(results["split in constructor"])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("stand-in", "stand-in"),
        ("rescaled", "is scaled by"),
        ("unequal shares", "their shares differ"),
    ],
)
def test_what_is_not_exact_is_told(results, name, words):
    assert words in told(results[name])
    assert told(results[name]).startswith("test_libraries.py:")


def test_what_cannot_work_is_refused(results):
    assert all("asks for 5 ranks" in error for error in results["wrong size"])
    assert all("needs tensors of one size" in error for error in results["unequal rows"])
    assert results["lone scatter"][0].found[0].startswith("test_libraries.py:")
