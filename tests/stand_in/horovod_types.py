"""Gives Horovod functions for the stand-in's tensors, which pass copies to those for the CPU's.

Horovod itself does the work. As on a GPU, the host waits for the device to get each result.
"""

import re
from functools import cache, partial

import torch

from tests.stand_in import DEVICE_TYPE

_in_flight = {}


@cache
def add_to_horovod():
    from horovod.torch.mpi_ops import mpi_lib

    for name, function in list(vars(mpi_lib).items()):
        if found := re.fullmatch(r"(horovod_torch_\w+_async_torch)_([A-Za-z]+Tensor)", name):
            start = partial(_start, function)
            setattr(mpi_lib, f"{found[1]}_{DEVICE_TYPE}_{found[2]}", start)
    mpi_lib.horovod_torch_wait_and_clear = partial(_finish, mpi_lib.horovod_torch_wait_and_clear)


def _start(function, *arguments):
    tensors = {id(t): t for t in arguments if isinstance(t, torch.Tensor) and not t.is_cpu}
    copies = {key: torch.ops.stand_in.depart(tensor) for key, tensor in tensors.items()}
    handle = function(*(copies.get(id(each), each) for each in arguments))
    _in_flight[handle] = [(tensors[key], copies[key]) for key in tensors]
    return handle


def _finish(wait_and_clear, handle):
    pairs = _in_flight.pop(handle, [])
    wait_and_clear(handle)
    if pairs:
        torch.get_device_module(DEVICE_TYPE).synchronize()
    for tensor, copy in pairs:
        if tensor.shape != copy.shape:  # Horovod gives an output its size.
            tensor.resize_(copy.shape)
        torch.ops.stand_in.arrive(tensor, copy)
