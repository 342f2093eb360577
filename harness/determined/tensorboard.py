"""`determined.tensorboard.metric_writers.pytorch`."""

from pathlib import Path
from typing import Any

from harness.determined.cluster import running_context


def summary_writer(folder: Path) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:  # It needs TensorBoard itself, which is not among our dependencies.
        from tensorboardX import SummaryWriter  # type: ignore[no-redef]
    return SummaryWriter(str(folder))


class TorchWriter:
    """The older way to `context.get_tensorboard_writer()`."""

    @property
    def writer(self) -> Any:
        return running_context("TorchWriter").get_tensorboard_writer()

    def add_scalar(self, name: str, value: Any, step: int) -> None:
        self.writer.add_scalar(name, value, step)

    def reset(self) -> None:
        self.writer.flush()
