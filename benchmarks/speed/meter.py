"""What every contender's loop reports to. It also holds the loop until that contender's turn."""

import ctypes
import os
import time
from dataclasses import dataclass
from multiprocessing.connection import Client
from pathlib import Path

import torch

from benchmarks.speed.workloads import WARM_UP, Case


@dataclass(frozen=True)
class Reading:
    """One rank's, after a turn."""

    pid: int
    milliseconds: float
    """Per batch."""
    megabytes: float
    peak_megabytes: float


class Meter:
    """Made before the model. Each contender calls `tick()` as each batch begins."""

    def __init__(self, case: Case, referee: str) -> None:
        self._case, self._referee = case, Client(referee)
        self._batches, self._started = -WARM_UP, 0.0
        if case.weighs_memory:
            # Left to adapt, malloc keeps freed tensors, and the peak would be a matter of luck.
            ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD
        Path("/proc/self/clear_refs").write_text("5")
        self._baseline = _megabytes("RssAnon")

    def tick(self) -> None:
        if self._batches >= 0 and self._batches % self._case.turn == 0:
            self._referee.send(self._read())
            self._referee.recv()
            self._started = time.perf_counter()
        self._batches += 1

    def _read(self) -> Reading:
        if on_gpu := self._case.device == "cuda":
            torch.cuda.synchronize()
        milliseconds = (time.perf_counter() - self._started) * 1000 / self._case.turn
        if on_gpu:
            now, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
            return Reading(os.getpid(), milliseconds, now / 2**20, peak / 2**20)
        now, peak = _megabytes("RssAnon"), _megabytes("VmHWM") - _megabytes("RssFile")
        return Reading(os.getpid(), milliseconds, now - self._baseline, peak - self._baseline)


def _megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024
