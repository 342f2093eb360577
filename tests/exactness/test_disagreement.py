"""Ranks that part ways end in an error that says where. They never hang, and never drift."""

from functools import cache, partial

import pytest
import torch

from harness.launch.ranks import RankFailure
from tests.exactness import serial
from tests.exactness.patterns import Frozen, Plain, mlp
from tests.exactness.test_settings import Spoiled
from tests.exactness.under_harness import job
from tests.jobs import assert_same_weights, run_jobs

BACKENDS = ["torch", "horovod"]


class Odd(Plain):
    @property
    def is_odd(self):
        return self.kit.context.distributed.get_rank() == 1


class ReturnsEarly(Odd):
    def __init__(self, batch, kit):
        super().__init__(kit)
        self.batch = batch

    def train(self, x, y, index):
        if not (self.is_odd and index == self.batch):
            super().train(x, y, index)


class OtherModel(Odd):
    def make_model(self):
        return mlp(outputs=3 if self.is_odd else 2)


class OtherStart(Odd):
    def make_model(self):
        model = mlp()
        model[0].requires_grad_(False)
        for p in model.parameters():
            p.data += self.is_odd
        return model

    def make_optimizer(self):
        optimizer = super().make_optimizer()
        for p in self.model[2:].parameters():
            optimizer.state[p]["momentum_buffer"] = torch.full_like(p, self.is_odd)
        return optimizer


class Drifts(Odd):
    def step(self):
        super().step()
        self.model[2].bias.data += 1e-12 * self.is_odd


class EditsLate(Odd):
    def train(self, x, y, index):
        self.loss(x, y, index).backward()
        if index >= 5:
            self.model[0].weight.grad.data += self.is_odd
        self.step()


@cache
def ended(backend):
    jobs = {
        "early": job(partial(ReturnsEarly, 7), 1),
        "early in a window": job(partial(ReturnsEarly, 7), 3),
        "other model": job(OtherModel, 1),
        "other start": job(OtherStart, 1),
        "edits late": job(EditsLate, 1),
        "edits late, announced": job(EditsLate, 1, reduce="every_backward"),
        "drifts": job(Drifts, 1),
    }
    return run_jobs(jobs, 2, backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("early", "batch 7: rank 0 called backward, but rank 1 called neither"),
        ("early in a window", "batch 7: rank 0 called backward, step of 'optimizer_0', but rank 1"),
        ("other model", "rank 1 has model_0.4.weight ([3, 6], torch.float64)"),
        ("edits late", "Set `optimizations.reduce: every_backward`"),
        ("drifts", "model_0.2.bias differs between rank 0 and rank 1"),
    ],
)
def test_the_error_names_the_rank_and_the_place(backend, name, words):
    assert all(words in error for error in ended(backend)[name]), ended(backend)[name]


@pytest.mark.parametrize("backend", BACKENDS)
def test_all_ranks_start_from_the_weights_and_state_of_the_first(backend):
    assert_same_weights(ended(backend)["other start"], serial.train(Frozen, 1))


@pytest.mark.parametrize("backend", BACKENDS)
def test_skipping_the_last_batch_is_an_error_too(backend):
    with pytest.raises(RankFailure, match=r"(?is)rank 0.*batch 13.*rank 1"):
        run_jobs({"": job(partial(ReturnsEarly, 13), 1)}, 2, backend, timeout=20)


def test_a_non_finite_loss_stops_the_run():
    (error,) = run_jobs({"": job(Spoiled, 1)}, 1, "torch")[""]
    assert "the loss is inf in batch 7 on rank 0" in error
    assert "non_finite_loss: skip" in error


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backward_keeps_the_ranks_equal_under_any_edit(backend):
    first, second = ended(backend)["edits late, announced"]
    torch.testing.assert_close(first.found, second.found, rtol=0, atol=0)
