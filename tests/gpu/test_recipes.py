"""The experiment file's optimizers and their fused kernels."""

import pytest
import torch

from tests.exactness.test_settings import (  # noqa: F401
    test_a_window_gives_the_weights_of_one_large_batch,
    test_tasks_are_combined_over_the_whole_window,
)
from tests.gpu import DEVICE, on_gpu
from tests.registry import test_families, test_fastai, test_fusing

pytestmark = on_gpu


@pytest.mark.parametrize(("name", "extra"), test_fastai.CHAINS)
def test_grouped_steps_keep_fastais_weights(name, extra):
    args = {"lr": 0.1, "wd": 0.1, **extra}
    test_fastai.check_against_fastai(name, args, [(), (1,), ()] * 3, DEVICE)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad"])
def test_a_recipe_steps_as_torchs_plain_optimizer_does(name):
    pairs = test_fusing.recipe_and_plain(
        name, lambda: torch.nn.Linear(5, 3).to(DEVICE, torch.float64), lr=0.1
    )
    inputs = torch.linspace(-1, 1, 20, dtype=torch.float64).view(4, 5).to(DEVICE)
    for model, optimizer in pairs:
        for _ in range(3):
            optimizer.zero_grad()
            model(inputs).sin().sum().backward()
            optimizer.step()
    test_fusing.assert_same_weights(pairs[0][0], pairs[1][0])


def test_a_gradient_may_be_laid_out_unlike_its_parameter():
    test_fusing.test_a_gradient_may_be_laid_out_unlike_its_parameter(DEVICE)


@pytest.mark.parametrize("kind", [test_families.OwnAdam, torch.optim.NAdam])
def test_loading_leaves_each_tensor_where_the_optimizer_keeps_it(kind):
    test_families.test_loading_leaves_each_tensor_where_the_optimizer_keeps_it(kind, DEVICE)
