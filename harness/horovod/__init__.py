"""Stands in for `horovod.torch`: `import harness.horovod as hvd`.

The optimizer and the broadcast of its state are ours. The collectives are Horovod's own, and
those that block first let the engine finish what other ranks have begun.

Ranks tell each other where they are in small messages, two for each step and one before each
blocking collective, so without shared memory a tiny model is slower than under Horovod's own. A
rank that skips a reducing pass adds its share in its next `step()`, `synchronize()` or blocking
collective, and must not wait for an `_async` one before that. A reduction covers all optimizers,
and `Compression.fp16` applies only if all of them ask for it.
"""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from harness.collectives.horovod_status import horovod_status

if _problem := horovod_status().problem:
    raise ImportError(f"harness.horovod runs over Horovod. {_problem}")

import horovod.torch

from harness.collectives.horovod_backend import wake_on_request
from harness.horovod.advice import LACKING, refusal, unsupported
from harness.horovod.driver import driver
from harness.horovod.optimizer import DistributedOptimizer, broadcast_optimizer_state
from harness.horovod.ranks import ranks
from harness.horovod.run import enclosing_run

__all__ = ["DistributedOptimizer", "broadcast_optimizer_state", "init", "join", "shutdown"]
_FORWARDED = {name for name in vars(horovod.torch) if name[0] != "_"} - {*LACKING, *__all__}
__all__ += sorted(_FORWARDED)
_BLOCKING = (
    *("allreduce", "allreduce_", "grouped_allreduce", "grouped_allreduce_"),
    *("allgather", "allgather_object", "grouped_allgather"),
    *("broadcast", "broadcast_", "broadcast_object", "broadcast_parameters"),
    *("reducescatter", "grouped_reducescatter", "alltoall", "barrier"),
)

enclosing_run.join()


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Start Horovod, unless `harness run` has done so."""
    if process_sets:
        raise unsupported("ProcessSet")
    enclosing_run.join()
    if not horovod.torch.is_initialized():
        # horovodrun's `--cycle-time-ms` and `--autotune` ask for a cycle.
        if "HOROVOD_CYCLE_TIME" not in os.environ and os.getenv("HOROVOD_AUTOTUNE", "0") == "0":
            wake_on_request()
        horovod.torch.init(comm)
    elif comm is not None:
        raise refusal("`comm` once Horovod is running", "Leave it out")


def join(device: int = -1) -> int:
    """Horovod's, for ranks that have all stopped training."""
    driver.make_way(joins=True)
    last = horovod.torch.join(device)
    ranks.some_have_joined = False
    return last


def shutdown() -> None:
    """Stop Horovod, unless `harness run` still needs it."""
    driver.stop()
    if not enclosing_run.is_managed:
        horovod.torch.shutdown()


def _making_way(collective: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(collective)
    def call(*args: Any, **options: Any) -> Any:
        driver.make_way()
        return collective(*args, **options)

    call.__module__ = __name__  # where pickle looks for it
    return call


globals().update({name: _making_way(getattr(horovod.torch, name)) for name in _BLOCKING})


def __getattr__(name: str) -> Any:
    if name in LACKING:
        raise unsupported(name)
    if name not in _FORWARDED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(horovod.torch, name)
