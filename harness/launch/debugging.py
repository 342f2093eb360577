"""`--debug`: trains in the calling process, with nothing around it that would disturb a prompt."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

import torch

from harness import randomness
from harness.collectives import Collectives, SingleProcess
from harness.collectives.rank_info import RankInfo
from harness.launch.gpus import take_device
from harness.launch.placement import Placement


@contextmanager
def as_only_rank(placement: Placement) -> Iterator[Collectives]:
    """Afterwards, the generators and torch's settings are as they were before."""
    import_module("torch._dynamo")  # A launched rank has it before it is seeded.
    device = take_device(placement, RankInfo())
    with ExitStack() as stack:
        stack.enter_context(randomness.preserved(device))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        yield SingleProcess(device)
