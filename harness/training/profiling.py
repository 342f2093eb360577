"""`--profile`: where a step's time goes. Without the flag, nothing is added to the hot path."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch

from harness.optim import EngineObserver, Phase
from harness.runs import RunFolder
from harness.training.data.batches import Share
from harness.training.run_state import RunState

_WARM_UP_BATCHES = 3
_TRACED_BATCHES = 5
_ABOVE_ALL_LOG_LEVELS = "6"
_PARTS = ("data", "forward", "backward", "waiting for ranks", "optimizer")
_PART_OF = {Phase.BACKWARD: "backward", Phase.WAITING: "waiting for ranks", Phase.STEP: "optimizer"}


class Profiler(EngineObserver):
    """Traces a few early batches, and times the later ones, whose times tracing would distort."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._seconds = dict.fromkeys(_PARTS, 0.0)
        self._batches = self._timed_batches = 0
        self._first_traced = _WARM_UP_BATCHES
        self._nested_seconds: list[float] = []
        self._trace: torch.profiler.profile | None = None

    @contextmanager
    def running(self, total_batches: int | None) -> Iterator[None]:
        if self._run.job.profile:
            if total_batches:
                remaining = total_batches - self._run.progress.batches
                self._first_traced = min(_WARM_UP_BATCHES, remaining - 1)
            self._run.engine.add_observer(self)
        try:
            yield
        finally:
            self._write_trace()

    def around(self, phase: Phase) -> AbstractContextManager[None]:
        return self._timing(_PART_OF.get(phase, "forward"))

    def timing_batches(self, shares: Iterator[Share]) -> Iterator[Share]:
        return iter(partial(self._next_batch, shares), None) if self._run.job.profile else shares

    def seconds_per_batch(self) -> dict[str, float] | None:
        if not self._timed_batches:
            return None
        return {part: seconds / self._timed_batches for part, seconds in self._seconds.items()}

    def _next_batch(self, shares: Iterator[Share]) -> Share | None:
        if self._batches == self._first_traced and self._run.collectives.rank == 0:
            self._trace = _start_trace(self._run.collectives.device)
        elif self._batches == self._first_traced + _TRACED_BATCHES:
            self._write_trace()
            self._run.collectives.barrier()
            self._seconds, self._timed_batches = dict.fromkeys(_PARTS, 0.0), 0
        self._batches += 1
        self._timed_batches += 1
        with self._timing("data"):
            return next(shares, None)

    def _write_trace(self) -> None:
        if trace := self._trace:
            self._trace = None
            trace.stop()
            RunFolder(self._run.job.folder, self._run.job.start).check_is_own()
            trace.export_chrome_trace(str(self._run.job.folder / "trace.json"))

    @contextmanager
    def _timing(self, part: str) -> Iterator[None]:
        """Charge `part` with the block's time, less that of timed blocks inside it."""
        start = self._now()
        self._nested_seconds.append(0.0)
        try:
            with torch.profiler.record_function(part):
                yield
        finally:
            elapsed = self._now() - start
            self._seconds[part] += elapsed - self._nested_seconds.pop()
            if self._nested_seconds:
                self._nested_seconds[-1] += elapsed

    def _now(self) -> float:
        if (device := self._run.collectives.device).type != "cpu":
            torch.accelerator.current_stream(device).synchronize()
        return time.perf_counter()


def _start_trace(device: torch.device) -> torch.profiler.profile:
    # Kineto's log would tell of each start and stop, and of looking for a GPU in vain.
    os.environ.setdefault("KINETO_LOG_LEVEL", _ABOVE_ALL_LOG_LEVELS)
    kinds = torch.profiler.ProfilerActivity
    trace = torch.profiler.profile(
        activities=[kinds.CPU, kinds.CUDA] if device.type == "cuda" else [kinds.CPU]
    )
    with warnings.catch_warnings():  # torch 2.11 warns of cycles, of which this trace has one.
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        trace.start()
    return trace
