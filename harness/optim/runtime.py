"""What all optimizers of a trial share while a batch runs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.config.models import Optimizations
from harness.errors import HarnessError
from harness.optim.scaler import LossScaler
from harness.optim.sync import GradientSync

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NOTHING = nullcontext()


@dataclass
class Runtime:
    sync: GradientSync
    settings: Optimizations
    seed: int
    scaler: LossScaler | None = None
    has_foreign_scaler: bool = False
    optimizers: int = 0
    train_batch: Callable[[], Any] | None = None
    """Runs the trial's code on the current batch. None between batches."""
    loss: Tensor | None = None
    """The sum of the losses that have gone backward in a batch that is being replayed."""
    replaying: bool = False
    in_closure: bool = False
    failure: HarnessError | None = None
    """Kept so that a trial's `except Exception` cannot turn it into silently wrong weights."""

    @property
    def drops_non_finite(self) -> bool:
        return self.scaler is not None or self.settings.non_finite_loss == "skip"

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        if self.settings.precision == "fp32":
            return _NOTHING
        # A cached cast would outlive the step between two forward passes of one batch.
        return torch.autocast(
            self.sync.collectives.device.type,
            _HALF_TYPES[self.settings.precision],
            enabled=enabled,
            cache_enabled=False,
        )

    @contextmanager
    def closure_scope(self) -> Iterator[None]:
        """Hand control back to the trial's code from inside an optimizer's step."""
        watch = self.sync.watch
        outside, watch.listening, self.in_closure = watch.listening, True, True
        try:
            with torch.enable_grad(), self.autocast():
                yield
        finally:
            watch.listening, self.in_closure = outside, False
