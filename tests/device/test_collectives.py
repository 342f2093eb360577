"""The back ends' contract holds for tensors on a device."""

from contextlib import closing
from unittest.mock import patch

import pytest
import torch

from harness.launch.ranks import Placement
from tests import stand_in
from tests.collectives import test_contract
from tests.group import Group

globals().update({name: test for name, test in vars(test_contract).items() if name[:5] == "test_"})


@pytest.fixture(scope="module", params=["torch", "horovod"])
def group(request):
    with stand_in.plugged_in(), closing(Group(Placement(2, request.param, "cuda"))) as group:
        group.device = stand_in.DEVICE_TYPE
        yield group


@pytest.mark.parametrize("group", ["horovod"], indirect=True)
def test_horovod_carries_bfloat16_in_two_bytes_and_little_memory(group):
    tensors, length = 8, 2**20

    def reduce(c):
        import horovod.torch as hvd

        sent = []

        def counted(function):
            def call(tensor, *args, **options):
                sent.append(tensor.nbytes)
                return function(tensor, *args, **options)

            return call

        names = "allreduce_async_", "alltoall_async", "allgather_async"
        device = torch.get_device_module(c.device)
        grads = torch.ones(tensors, length, dtype=torch.bfloat16, device=c.device)
        before = device.memory_allocated()
        device.reset_peak_memory_stats()
        with patch.multiple(hvd, **{name: counted(getattr(hvd, name)) for name in names}):
            for pending in [c.allreduce_async(grad) for grad in grads]:
                pending.wait()
        extra = device.max_memory_allocated() - before
        return bool((grads == 2).all()), sum(sent) / grads.nbytes, extra / grads[0].nbytes

    for is_right, handed_over, tensors_of_memory in group.run(reduce):
        assert is_right
        assert handed_over == 1.5  # Half of it stays, and then half comes back: a ring's traffic.
        assert tensors_of_memory <= 2.5
