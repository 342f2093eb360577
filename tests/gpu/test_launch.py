"""Ranks get their GPUs, and sum there."""

import pytest
import torch

from harness.launch.ranks import Placement, RankFailure, launch
from tests.gpu import DEVICE, not_rehearsed, on_gpu

pytestmark = on_gpu


def test_preloading_fastai_leaves_the_device_usable():
    def work(c, _):
        ones = torch.ones(2, device=c.device)
        return ones.device.type, ones.sum().item()

    assert launch(work, Placement(device=DEVICE), preload=["fastai.optimizer"]) == [(DEVICE, 2)]


@not_rehearsed
@pytest.mark.parametrize("backend", ["horovod", "torch"])
def test_gradients_are_summed_with_no_copy_to_the_host(backend):
    def work(c, _):
        tensor = torch.ones(1 << 20, device=c.device)
        c.allreduce(tensor)  # The first one sets NCCL up.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            c.allreduce(tensor)
            torch.cuda.synchronize()
        return tensor[0].item(), " ".join(event.name for event in profile.events())

    for total, kernels in launch(work, Placement(2, backend, DEVICE, share_gpus=True, timeout=60)):
        assert total == 4
        assert "nccl" in kernels.lower()
        assert "DtoH" not in kernels


@pytest.mark.parametrize("backend", ["horovod", "torch"])
def test_a_rank_that_dies_while_another_sums_is_named(backend):
    def work(c, _):
        import os
        import signal
        import time

        tensor = torch.ones(1 << 20, device=c.device)
        c.allreduce(tensor)
        if c.rank == 1:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        c.allreduce(tensor)
        return tensor[0].item()

    with pytest.raises(RankFailure, match="SIGKILL") as failure:
        launch(work, Placement(2, backend, DEVICE, share_gpus=True, timeout=60))
    assert failure.value.rank == 1
