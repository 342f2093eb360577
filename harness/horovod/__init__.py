"""Stands in for `horovod.torch`: `import harness.horovod as hvd`.

The optimizer and the broadcast of its state are ours. The collectives are Horovod's own.
"""

from typing import Any

from harness.collectives.horovod_status import horovod_status

if _problem := horovod_status().problem:
    raise ImportError(f"harness.horovod runs over Horovod. {_problem}")

import horovod.torch

from harness.horovod.advice import LACKING, unsupported
from harness.horovod.driver import driver
from harness.horovod.optimizer import DistributedOptimizer, broadcast_optimizer_state
from harness.horovod.run import enclosing_run

__all__ = ["DistributedOptimizer", "broadcast_optimizer_state", "init", "shutdown"]
_HOROVODS = {name for name in vars(horovod.torch) if name[0] != "_"} - {*LACKING, *__all__}
__all__ += sorted(_HOROVODS)

enclosing_run.join()


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Start Horovod, unless `harness run` has done so."""
    if comm is not None or process_sets:
        raise unsupported("ProcessSet")
    enclosing_run.join()
    if not horovod.torch.is_initialized():
        horovod.torch.init()


def shutdown() -> None:
    """Stop Horovod, unless `harness run` still needs it."""
    driver.stop()
    if not enclosing_run.is_managed:
        horovod.torch.shutdown()


def __getattr__(name: str) -> Any:
    if name in LACKING:
        raise unsupported(name)
    if name not in _HOROVODS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(horovod.torch, name)
