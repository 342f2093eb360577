"""`shard_optimizer` keeps the serial weights, and divides the optimizer's state among the GPUs."""

import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.exactness import patterns
from tests.exactness.test_settings import (  # noqa: F401
    ADAM,
    FromRecipe,
    RoutedFastaiAdam,
    on_large_batches,
    recipe,
    test_each_rank_keeps_its_share_of_a_sharded_optimizers_state,
)
from tests.exactness.under_harness import job
from tests.gpu import DEVICE, not_rehearsed, on_gpu
from tests.jobs import assert_same_weights

pytestmark = on_gpu

WIDTH, LAYERS = 1024, 8


@pytest.mark.parametrize(
    ("name", "pattern"), [("sharded", patterns.UsedOnOneRank), ("sharded fastai", RoutedFastaiAdam)]
)
def test_a_sharded_optimizer_gives_the_serial_weights(results, k, name, pattern):
    assert_same_weights(results[name], on_large_batches(pattern, k))


class Weighed(FromRecipe):
    """Finds the bytes that its rank held on the device after its last step."""

    def make_model(self):
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))

    def loss(self, x, y, index):
        return F.mse_loss(self.model(x.float().repeat(1, WIDTH // 4))[:, :2], y.float())

    def step(self):
        super().step()
        self.held = torch.get_device_module(DEVICE).memory_allocated()

    def weights(self):
        return self.held


@not_rehearsed
def test_sharding_frees_the_other_ranks_share_of_the_devices_memory(group):
    def held(sharded):
        group.run(lambda c: gc.collect())
        results = group.train(*job(Weighed, 1, batches=3, shard_optimizer=sharded, **recipe(ADAM)))
        return max(result.found for result in results)

    held(False)  # cuBLAS keeps the workspaces that the first run makes.
    state = 2 * LAYERS * WIDTH * WIDTH * 4
    saved = (held(False) - held(True)) / state
    assert saved == pytest.approx(1 - 1 / group.size, abs=0.1)
