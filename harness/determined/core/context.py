"""`core.init`, and the context that it gives."""

from __future__ import annotations

import enum
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING, Any

from harness.determined import cluster, workers
from harness.determined.core.checkpoint import CheckpointContext
from harness.determined.core.distributed import DistributedContext, DummyDistributedContext
from harness.determined.core.preempt import PreemptContext, PreemptMode
from harness.determined.core.searcher import SearcherContext
from harness.determined.core.train import TrainContext
from harness.determined.errors import Absent
from harness.errors import InvalidHP, UsageError

if TYPE_CHECKING:
    from harness.determined.master import Master


class TensorboardMode(enum.Enum):
    """Whether reported metrics also go to TensorBoard."""

    AUTO = "AUTO"
    MANUAL = "MANUAL"


class ProfilerContext:
    """Does nothing. Determined's profiler samples the machine for its web pages."""

    def __init__(self, master: Master) -> None:
        self._master = master

    def on(self, sampling_interval: int = 1, samples_per_report: int = 10) -> None:
        self._master.notify("`profiler.on()` has no effect: use torch.profiler.")

    def off(self) -> None:
        pass


class Context:
    """The parts of the Core API. Use it in a `with`, or call `start` and `close`."""

    def __init__(
        self, master: Master, distributed: DistributedContext, mode: PreemptMode, stack: ExitStack
    ) -> None:
        self._master, self._stack = master, stack
        self.info = cluster.get_cluster_info()
        self.distributed = distributed
        self.train = TrainContext(master, distributed)
        self.checkpoint = CheckpointContext(master, distributed, stack)
        self.preempt = PreemptContext(master, distributed, mode)
        self.searcher = SearcherContext(master, distributed)
        self.profiler = ProfilerContext(master)
        self.experimental = Absent("core_context.experimental", "it needs a Determined master")

    def alert(
        self, title: str | None = None, description: str | None = None, level: str | None = "info"
    ) -> None:
        """It is shown with the run's other notices."""
        self._master.notify(": ".join(filter(None, [title, description])))

    def start(self) -> None:
        """`init` has done all that there is to do."""

    def close(
        self,
        exc_type: type[BaseException] | None = None,
        exc_val: BaseException | None = None,
        exc_tb: TracebackType | None = None,
    ) -> None:
        self._stack.__exit__(exc_type, exc_val, exc_tb)

    def __enter__(self) -> Context:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.close(kind, error, traceback)
        if isinstance(error, InvalidHP) and workers.remote_master():
            self._master.exit_early(str(error) or "it gave no reason")
            raise SystemExit(0)


def init(
    *,
    distributed: DistributedContext | None = None,
    checkpoint_storage: str | dict[str, Any] | None = None,
    preempt_mode: PreemptMode = PreemptMode.WorkersAskChief,
    tensorboard_mode: TensorboardMode = TensorboardMode.AUTO,
) -> Context:
    """Join the trial that `harness run` has started, or else start a run under `runs/`."""
    with ExitStack() as stack:
        if not cluster.host and (master := workers.remote_master()):
            distributed = distributed or DummyDistributedContext()
        else:
            from harness.determined.standalone import standalone_core  # It imports torch.

            host = cluster.host or stack.enter_context(standalone_core())
            master, ranks = host.master, DistributedContext.of(host.collectives)
            if distributed and (distributed.rank, distributed.size) != (ranks.rank, ranks.size):
                raise UsageError(
                    f"core.init(distributed=) says that this is rank {distributed.rank} of "
                    f"{distributed.size}, but it was started as rank {ranks.rank} of {ranks.size}. "
                    "Use `DistributedContext.from_torch_distributed()`."
                )
            distributed = distributed or ranks
        is_auto = TensorboardMode(tensorboard_mode) is TensorboardMode.AUTO
        master.connect(_url_of(checkpoint_storage), logs_to_tensorboard=is_auto)
        return Context(master, distributed, PreemptMode(preempt_mode), stack.pop_all())


def _url_of(storage: Any) -> str | None:
    match storage:
        case None:
            return None
        case {"type": "directory", "container_path": path}:
            return str(path)
        case {"type": "s3" | "gcs" as scheme, "bucket": bucket}:
            return f"{scheme}://{bucket}/{storage.get('prefix') or ''}"
        case dict():
            raise UsageError("core.init(checkpoint_storage=): give a folder or a URL, as text.")
    return str(storage)
