"""Measures a job on the stand-in device, batch by batch."""

import gc
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from harness.optim import EngineObserver, Phase
from tests.stand_in import DEVICE_TYPE


@dataclass
class Usage:
    """Memory is in bytes. A batch lasts until the next begins; the last, until its step ends."""

    host_waits: list[int]
    """In each batch."""
    peaks: list[int]
    """The most memory that was allocated, in each batch."""
    peak_before: int
    """While the trial was built, and resumed."""
    peak_after: int
    """In the last validation and checkpoint."""
    weights: int
    """The memory of the models' parameters."""


class Meter(EngineObserver):
    """Counts from when it is made."""

    def __init__(self):
        gc.collect()
        self._device = torch.get_device_module(DEVICE_TYPE)
        self._held = self._device.memory_allocated()
        self._device.reset_peak_memory_stats()
        self._starts, self._peaks, self._last_end = [], [], (0, 0)
        self._is_in_batch = False

    def around(self, phase):
        return self._batch() if phase is Phase.BATCH and not self._is_in_batch else nullcontext()

    def usage(self, models):
        waits, last_peak = self._last_end
        ends = [*self._starts[1:], waits]
        before, *peaks = [*self._peaks, last_peak]
        return Usage(
            [end - start for start, end in zip(self._starts, ends, strict=False)],
            peaks,
            before,
            self._take_peak(),
            sum(p.nbytes for p in {p for model in models for p in model.parameters()}),
        )

    @contextmanager
    def _batch(self):
        self._peaks.append(max(self._take_peak(), self._last_end[1]))
        self._starts.append(self._device.host_waits())
        self._is_in_batch = True
        try:
            yield
        finally:
            self._is_in_batch = False
            self._last_end = self._device.host_waits(), self._take_peak()

    def _take_peak(self):
        peak = self._device.max_memory_allocated() - self._held
        self._device.reset_peak_memory_stats()
        return peak
