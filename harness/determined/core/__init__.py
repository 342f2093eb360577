"""`determined.core`: the Core API, for a script that has its own loop. It imports no torch.

Where it differs from a cluster:

- Each rank's generators start from the seed plus its rank.
- A resumed script's reports replace those of the same and later steps. Names from other ranks than
  the chief begin with `rank-N/`.
- `core.init(checkpoint_storage=)` gets a copy of each checkpoint.
- Without operations, ASHA judges each validation by its `time_metric`.
- A warm start has another `trial_id` than its checkpoint.
- Where the file gives no length, `--resume` runs a finished script again only if its command,
  hyperparameters or `data` have changed.
"""

from harness.determined.core.checkpoint import CheckpointContext, DownloadMode
from harness.determined.core.context import Context, ProfilerContext, TensorboardMode, init
from harness.determined.core.distributed import DistributedContext, DummyDistributedContext
from harness.determined.core.preempt import PreemptContext, PreemptMode
from harness.determined.core.searcher import SearcherContext, SearcherMode, SearcherOperation, Unit
from harness.determined.core.train import EarlyExitReason, TrainContext
from harness.determined.errors import Absent

__all__ = [
    "CheckpointContext",
    "Context",
    "DistributedContext",
    "DownloadMode",
    "DummyDistributedContext",
    "EarlyExitReason",
    "PreemptContext",
    "PreemptMode",
    "ProfilerContext",
    "SearcherContext",
    "SearcherMode",
    "SearcherOperation",
    "TensorboardMode",
    "TrainContext",
    "Unit",
    "init",
]


def __getattr__(name: str) -> Absent:
    if not name.startswith(("Dummy", "Experimental", "SearcherContextMissing")):
        raise AttributeError(name)
    return Absent(f"determined.core.{name}", "take the parts of what `core.init()` returns")
