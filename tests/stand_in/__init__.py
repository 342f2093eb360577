"""A stand-in accelerator: host memory under another device type, so that device code runs in CI.

torch loads it as a plug-in in every process that has `environment()`, and the harness then takes
it for the machine's GPU. Like CUDA, it

- refuses operations that mix devices, and any use in a process forked after it has started;
- has several devices (those in `CUDA_VISIBLE_DEVICES`), pinned memory and a generator of its own;
- runs autograd on another thread, and casts under autocast.

It is stricter than CUDA where a mistake would otherwise show by chance. Fresh memory holds NaN. So
does the target of a non-blocking copy until the host has waited, and a tensor that is being summed
until `wait()`, which fails if the tensor was written or freed meanwhile.

It counts memory, and the times that the host waits for it: see `device_module`. It has no NCCL, no
second stream and no compiler, and it does not count the memory that a kernel uses internally.

The harness must therefore ask `tensor.is_cpu` and `torch.get_device_module(device)`, never for CUDA
by name. `run_jobs(..., device="stand-in")` trains on it.
"""

import fcntl
import hashlib
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

DEVICE_TYPE = "privateuseone"
HERE = Path(__file__).parent


def environment(devices=4):
    """The variables that give a new Python process this many devices."""
    path = [build(), HERE.parents[1], os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(str(entry) for entry in path if entry),
        "TORCH_STAND_IN": str(build() / "kernels.so"),  # Such a name gets a fork server of its own.
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(devices))),
    }


@contextmanager
def plugged_in():
    """Ranks that are launched inside the block have the device. This process never has."""
    import torch  # noqa: F401  # or an import inside the block would load the plug-in

    path = [*sys.path, str(build())]  # Ranks get this path, and not PYTHONPATH.
    with patch.dict(os.environ, environment()), patch.object(sys, "path", path):
        yield


@cache
def build():
    """The folder with the library and its entry point. It is kept until the source changes."""
    torch = Path(find_spec("torch").origin).parent
    source = b"".join((HERE / name).read_bytes() for name in ("kernels.cpp", "runtime.h"))
    key = hashlib.sha256(source + f"{torch} {version('torch')}".encode()).hexdigest()[:16]
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = caches / "trial-harness-tests" / f"stand-in-{key}"
    (metadata := folder / "stand_in-0.dist-info").mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "kernels.so").exists():
            (metadata / "METADATA").write_text("Name: stand-in\nVersion: 0\n")
            (metadata / "entry_points.txt").write_text(
                f"[torch.backends]\nstand_in = {__name__}.device_module:register\n"
            )
            _compile(torch, folder / "unfinished.so")
            (folder / "unfinished.so").rename(folder / "kernels.so")
    return folder


def _compile(torch, output):
    compiler = os.environ.get("CXX", "g++")
    command = [compiler, "-std=c++20", "-shared", "-fPIC", "-isystem", torch / "include"]
    command += [HERE / "kernels.cpp", "-L", torch / "lib", "-ltorch_cpu", "-lc10", "-o", output]
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise RuntimeError(
            f"The stand-in device needs {compiler}. Install it, or set CXX."
        ) from None
    if done.returncode:
        raise RuntimeError(f"The stand-in device does not compile:\n{done.stderr[:4000]}")
