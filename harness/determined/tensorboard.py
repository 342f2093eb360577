"""`determined.tensorboard.metric_writers.pytorch`."""

from typing import Any

from harness.determined.cluster import running_context


class TorchWriter:
    """The older way to `context.get_tensorboard_writer()`."""

    @property
    def writer(self) -> Any:
        return running_context("TorchWriter").get_tensorboard_writer()

    def add_scalar(self, name: str, value: Any, step: int) -> None:
        self.writer.add_scalar(name, value, step)

    def reset(self) -> None:
        self.writer.flush()
