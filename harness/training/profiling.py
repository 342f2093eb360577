"""`--profile`: where a step's time goes. Without the flag, nothing is added to the hot path."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from harness.training.session import Session

T = TypeVar("T")

_WARM_UP_BATCHES = 3
_TRACED_BATCHES = 5
_ABOVE_ALL_LOG_LEVELS = "6"
_PARTS = ("data", "forward", "backward", "waiting for ranks", "optimizer")


class Profiler:
    """Traces a few early batches, and times the later ones, whose times tracing would distort."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._seconds = dict.fromkeys(_PARTS, 0.0)
        self._batches = self._timed_batches = 0
        self._first_traced = _WARM_UP_BATCHES
        self._nested_seconds: list[float] = []
        self._trace: torch.profiler.profile | None = None

    @contextmanager
    def running(self, total_batches: int | None) -> Iterator[None]:
        if self._session.job.profile:
            if total_batches:
                remaining = total_batches - self._session.milestones.batches
                self._first_traced = min(_WARM_UP_BATCHES, remaining - 1)
            self._instrument()
        try:
            yield
        finally:
            self._write_trace()

    def timing_data(self, shares: Iterator[T]) -> Iterator[T]:
        if not self._session.job.profile:
            return shares
        return iter(self._timed("data", lambda: self._next_batch(shares)), None)

    def seconds_per_batch(self) -> dict[str, float] | None:
        if not self._timed_batches:
            return None
        return {part: seconds / self._timed_batches for part, seconds in self._seconds.items()}

    def _next_batch(self, shares: Iterator[T]) -> Any:
        self._timed_batches += 1
        return next(shares, None)

    def _instrument(self) -> None:
        engine: Any = self._session.engine
        run_batch = self._timed("forward", engine.run_batch)

        def counted_batch(*args: Any, **options: Any) -> Any:
            self._advance()
            return run_batch(*args, **options)

        engine.run_batch = counted_batch
        engine.sync.backward_locally = self._timed("backward", engine.sync.backward_locally)
        engine.sync.backward = self._timed("backward", engine.sync.backward)
        engine.sync.reducer.wait_for = self._timed(
            "waiting for ranks", engine.sync.reducer.wait_for
        )
        for stepper in engine.steppers:
            stepper.step = self._timed("optimizer", stepper.step)
            stepper.zero_grad = self._timed("optimizer", stepper.zero_grad)

    def _advance(self) -> None:
        if self._batches == self._first_traced and self._session.collectives.rank == 0:
            self._trace = _start_trace(self._session.context.device)
        elif self._batches == self._first_traced + _TRACED_BATCHES:
            self._write_trace()
            self._session.collectives.barrier()
            self._seconds, self._timed_batches = dict.fromkeys(_PARTS, 0.0), 1
        self._batches += 1

    def _write_trace(self) -> None:
        if trace := self._trace:
            self._trace = None
            trace.stop()
            trace.export_chrome_trace(str(self._session.job.folder / "trace.json"))

    def _timed(self, part: str, function: Callable[..., T]) -> Callable[..., T]:
        """Charge `part` with the function's time, less that of timed calls inside it."""

        def timed(*args: Any, **options: Any) -> T:
            start = self._now()
            self._nested_seconds.append(0.0)
            try:
                with torch.profiler.record_function(part):
                    return function(*args, **options)
            finally:
                elapsed = self._now() - start
                self._seconds[part] += elapsed - self._nested_seconds.pop()
                if self._nested_seconds:
                    self._nested_seconds[-1] += elapsed

        return timed

    def _now(self) -> float:
        if self._session.context.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()


def _start_trace(device: torch.device) -> torch.profiler.profile:
    # Kineto's log would tell of each start and stop, and of looking for a GPU in vain.
    os.environ.setdefault("KINETO_LOG_LEVEL", _ABOVE_ALL_LOG_LEVELS)
    kinds = torch.profiler.ProfilerActivity
    trace = torch.profiler.profile(
        activities=[kinds.CPU, kinds.CUDA] if device.type == "cuda" else [kinds.CPU]
    )
    trace.start()
    return trace
