"""The tree's order, the dealing of pieces, threads, memory, and what the file may say."""

import json
import math
import pickle
from functools import partial
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torchmetrics import SumMetric

import harness
from harness.collectives import SingleProcess
from harness.collectives.agreement import Agreement
from harness.config import ConfigError, load
from harness.errors import UsageError
from harness.experiment.resume import refuse_changes
from harness.optim.pieces.tree import PieceTree
from harness.training.data.base import FeedContext
from harness.training.data.cutting import Cutting, deal
from harness.training.data.feed import make_feed
from harness.training.data.streamed import _with_seed
from harness.training.libraries import _metrics_of
from tests.jobs import ROOT, run_jobs
from tests.micro_batches import trials
from tests.micro_batches.trials import Classifier, settings
from tests.training.trials import train_here, until


def pairwise_sum(terms):
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    return pairwise_sum(terms[:half]) + pairwise_sum(terms[half:])


@given(st.integers(1, 20).flatmap(lambda count: st.permutations(range(count))))
def test_the_sum_is_the_pairwise_one_in_whatever_order_the_pieces_come(order):
    terms = torch.randn(len(order), 64, generator=torch.Generator().manual_seed(0))
    tree = PieceTree(alone := SingleProcess(), Agreement(alone), in_order=True)
    for number in order:
        tree.add(number, {"": terms[number].clone()})
    assert torch.equal(tree.total(None)[0][""], pairwise_sum(terms))


@given(st.integers(1, 300), st.integers(1, 40))
def test_pieces_are_dealt_evenly_and_in_few_subtrees(pieces, ranks):
    dealt = deal(pieces, ranks)
    assert sorted(number for own in dealt for number in own) == list(range(pieces))
    assert max(map(len, dealt)) == math.ceil(pieces / ranks)
    for own in filter(None, dealt):
        held = set()
        for number in own:
            level = 0
            while (level, number ^ 1) in held:
                held.remove((level, number ^ 1))
                level, number = level + 1, number >> 1
            held.add((level, number))
            assert len(held) <= math.log2(len(own) + 1)


class InOrder(Classifier):
    def __init__(self, context):
        super().__init__(context)
        self.threads = torch.get_num_threads()

    def make_model(self):
        return trials.make_model(dropout=0).double()

    def build_training_data_loader(self):
        return self.loader(torch.utils.data.TensorDataset(*trials.make_data(torch.float64)))

    build_validation_data_loader = build_training_data_loader

    def found(self):
        return self.model.state_dict(), self.threads


def test_batch_norm_sees_each_piece_and_its_statistics_are_their_mean():
    torch.manual_seed(0)
    model, (x, y) = trials.make_model(dropout=0).double(), trials.make_data(torch.float64)
    optimizer, weights = torch.optim.SGD(model.parameters(), 0.1), trials.CLASS_WEIGHTS.double()
    for batch in torch.arange(len(x)).split(trials.BATCH_SIZE):
        before = {name: each.clone() for name, each in model.named_buffers()}
        after, logits = dict.fromkeys(before, 0), []
        for piece in batch.split(trials.PIECE):
            buffers = {name: each.clone() for name, each in before.items()}
            logits.append(torch.func.functional_call(model, buffers, x[piece]))
            after = {name: after[name] + buffers[name] * len(piece) for name in after}
        F.cross_entropy(torch.cat(logits), y[batch], weights).backward()
        optimizer.step()
        optimizer.zero_grad()
        for name, each in model.named_buffers():
            each.copy_(after[name] / len(batch))
    recipe = {"recipe": "torch.SGD", "args": {"lr": 0.1}, "schedule": None}
    found, _ = train_here(InOrder, settings(recipe, 3, aggregation_frequency=1)).found
    torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("size", [trials.PIECE, None])
def test_a_resume_keeps_the_threads_unless_the_file_sets_them(size, tmp_path):
    config, before = settings(micro_batch_size=size), torch.get_num_threads()
    assert "began" in train_here(
        *until(2, InOrder, config | {"resources": {"cpu_threads": 3}}, tmp_path)
    )
    assert json.loads((tmp_path / "run.json").read_text())["cpu_threads"] == (3 if size else [3])
    resumed = train_here(InOrder, config, tmp_path)
    assert resumed.found[1] == 3
    assert "goes on with 3 CPU threads a rank" in resumed.notices[0]
    longer = settings(batches=9, micro_batch_size=size) | {"resources": {"cpu_threads": 2}}
    assert train_here(InOrder, longer, tmp_path).found[1] == 2
    assert torch.get_num_threads() == before


def test_fixed_pieces_take_one_thread_on_any_number_of_ranks():
    assert train_here(InOrder, settings(batches=1)).found[1] == 1


class Wide(InOrder):
    def make_model(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(25, 500), nn.Linear(500, 500)).double()

    def loader(self, data):
        return super().loader(data, drop_last=True)

    def loss(self, batch):
        return self.model(batch[0]).square().mean()


def test_pieces_take_few_further_copies_of_the_gradients():
    def job(global_batch, **optimizations):
        config = settings({"recipe": "torch.SGD"}, 24 // global_batch * 2, **optimizations)
        return Wide, config | {"hyperparameters": {"global_batch_size": global_batch}}

    jobs = {n: job(n, micro_batch_size=1, aggregation_frequency=1) for n in (2, 7, 8)}
    jobs["plain"] = job(1, micro_batch_size=None, aggregation_frequency=8)
    usage = {n: r[0].usage for n, r in run_jobs(jobs, 1, "torch", device="stand-in").items()}
    plain = max(usage.pop("plain").peaks[-8:])
    for pieces, each in usage.items():
        assert (max(each.peaks) - plain) / each.weights <= math.log2(pieces) + 1


@pytest.mark.parametrize(
    ("optimizations", "words"),
    [
        ({"micro_batch_size": 0}, "micro_batch_size"),
        ({"micro_batch_size": "Auto"}, "did you mean 'auto'"),
        ({"sync_batch_norm": True}, "sync_batch_norm: under micro_batch_size"),
        ({"gradient_compression": True}, "gradient_compression: under micro_batch_size"),
    ],
)
def test_the_file_is_checked(optimizations, words):
    with pytest.raises(ConfigError, match=words):
        load(settings(**optimizations), project=ROOT)


def test_a_trial_that_holds_an_optimizer_is_no_scheduler():
    class Logging(Classifier):
        def __init__(self, context):
            super().__init__(context)
            self.losses, self.last_epoch = [], 0

        def train_batch(self, batch, epoch_idx, batch_idx):
            metrics = super().train_batch(batch, epoch_idx, batch_idx)
            self.losses.append(metrics["loss"].item())
            self.last_epoch = epoch_idx
            return metrics

    [notice] = train_here(Logging, settings(batches=4)).notices
    assert notice.startswith("`train_batch` changes `self.losses`")


def test_finished_batches_are_refused():
    class Finished(Classifier):
        loader = partial(harness.DataLoader, batch_size=None, sharded=True)

    assert "yields finished batches, but pieces are cut" in train_here(Finished, settings())


def test_finished_batches_for_validation_are_refused_before_training():
    class Finished(Classifier):
        def build_validation_data_loader(self):
            return [trials.make_data()]

        def loss(self, batch):
            raise AssertionError("It has trained.")

    assert "this list yields finished batches" in train_here(Finished, settings())


def test_a_workers_samples_take_no_open_file_each_and_leave_the_data_set_behind():
    rows = torch.randn(10_000, 100)
    samples = [(row, {"label": row[0].bfloat16()}) for row in rows[:3]]
    sent = ForkingPickler.dumps(_with_seed(samples))
    assert len(sent) < rows.nbytes / 100
    received = pickle.loads(sent).samples
    torch.testing.assert_close(received, samples, rtol=0, atol=0)
    assert not any(row.is_shared() for row, _ in received)


def test_a_ranks_own_data_counts_the_samples_that_collating_leaves():
    def collate(samples):
        return torch.utils.data.default_collate(samples[1:])

    cutting = Cutting(4, is_fixed=True, is_training=True, rank=0, ranks=1)
    loader = harness.DataLoader(torch.randn(8, 9), 8, collate_fn=collate, sharded=True)
    context = FeedContext(SingleProcess(), 0, True, len, print, cutting)
    [share] = make_feed(loader, context).epoch(0)
    assert (share.samples, share.total_samples) == (6, 6)


def test_the_search_for_metrics_passes_over_a_trials_samples():
    metric, among_samples = SumMetric(), SumMetric()
    trial = SimpleNamespace(metrics={"sum": [metric]}, samples=[among_samples] * 5000)
    assert _metrics_of([trial]) == {metric}


def test_a_refused_change_of_the_batch_size_names_the_setting(tmp_path):
    old, new = ({"hyperparameters.global_batch_size": size} for size in (64, 32))
    with pytest.raises(UsageError, match="micro_batch_size: auto"):
        refuse_changes(tmp_path, old, new)
