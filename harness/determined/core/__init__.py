"""`determined.core`: the Core API, for a script that has its own loop. It imports no torch."""

from harness.determined.core.checkpoint import CheckpointContext, DownloadMode
from harness.determined.core.context import Context, TensorboardMode, init
from harness.determined.core.distributed import DistributedContext, DummyDistributedContext
from harness.determined.core.preempt import PreemptContext, PreemptMode
from harness.determined.core.searcher import SearcherContext, SearcherMode, SearcherOperation, Unit
from harness.determined.core.train import EarlyExitReason, TrainContext

__all__ = [
    "CheckpointContext",
    "Context",
    "DistributedContext",
    "DownloadMode",
    "DummyDistributedContext",
    "EarlyExitReason",
    "PreemptContext",
    "PreemptMode",
    "SearcherContext",
    "SearcherMode",
    "SearcherOperation",
    "TensorboardMode",
    "TrainContext",
    "Unit",
    "init",
]
