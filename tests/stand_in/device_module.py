"""What `torch.cuda` is to CUDA. `torch.get_device_module(context.device)` returns this module.

`host_waits` and `max_memory_allocated` count for the whole process.
"""

import ctypes
import os
import sys
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.stand_in import DEVICE_TYPE

_library = ctypes.PyDLL(os.environ["TORCH_STAND_IN"])


def _function(name, result=None):
    function = getattr(_library, f"stand_in_{name}")
    function.restype = result
    return function


def register():
    torch.utils.rename_privateuse1_backend(DEVICE_TYPE)
    torch._register_device_module(DEVICE_TYPE, sys.modules[__name__])
    dist.Backend.default_device_backend_map[DEVICE_TYPE] = "gloo"


# Devices

is_initialized = _function("is_started", ctypes.c_bool)
_is_in_bad_fork = _function("is_in_bad_fork", ctypes.c_bool)
current_device = _function("current_index", ctypes.c_int)
_set_index = _function("set_index")


def _visible():
    return [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]


def _index(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return current_device() if index is None else index


def device_count():
    return len(_visible())


def is_available():
    return device_count() > 0


def _start():
    if _is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize the stand-in device in a forked process")
    _function("start")()


def set_device(device):
    _start()
    if _index(device) >= device_count():
        raise RuntimeError("invalid device ordinal")
    _set_index(_index(device))
    from tests.stand_in.horovod_types import add_to_horovod  # Horovod needs all of torch.

    add_to_horovod()


@contextmanager
def device(device):
    before = current_device()
    _set_index(_index(device))
    try:
        yield
    finally:
        _set_index(before)


def get_device_properties(device=None):
    _start()
    return SimpleNamespace(name="Stand-in", uuid=f"stand-in-{_visible()[_index(device)]}")


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


# Counts

host_waits = _function("host_waits", ctypes.c_int64)
_synchronize = _function("synchronize")
_allocated = _function("allocated", ctypes.c_int64)
_peak_allocated = _function("peak_allocated", ctypes.c_int64)
_reset_peak = _function("reset_peak")


def synchronize(device=None):
    _synchronize()


def memory_allocated(device=None):
    return _allocated()


def max_memory_allocated(device=None):
    return _peak_allocated()


def reset_peak_memory_stats(device=None):
    _reset_peak()


def limit_memory(size=None):
    """Raise `torch.OutOfMemoryError` beyond this many bytes in all."""
    _function("set_limit")(ctypes.c_int64(2**63 - 1 if size is None else size))


# Random numbers


@cache
def _generator():
    return torch.ops.stand_in.generator()


def manual_seed_all(seed):
    _generator().manual_seed(seed)


def get_rng_state(device=None):
    _start()
    return _generator().get_state()


def set_rng_state(state, device=None):
    _start()
    _generator().set_state(state)
