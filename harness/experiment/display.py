"""What an experiment shows while it runs: bars in a terminal, and a line now and then in a pipe."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from harness.formatting import brief, count, duration, pairs, printable, trial_name
from harness.job import Event, Notice, Progress, Started, Validated

_BACKENDS = {"horovod": "over Horovod", "torch": "over torch.distributed"}
_SECONDS_BETWEEN_LINES = (10, 300)


@dataclass
class _Meter:
    """How far some work has got, and how long the rest will take at its pace so far."""

    done: int
    total: int | None

    def __post_init__(self) -> None:
        self.began, self._done_before = monotonic(), self.done

    def time_left(self) -> str:
        if self.total is None or self.done <= self._done_before:
            return ""
        pace = (monotonic() - self.began) / (self.done - self._done_before)
        return f"{duration(pace * max(self.total - self.done, 0))} left"

    def fraction(self) -> str:
        return f"{self.done:,}" if self.total is None else f"{self.done:,}/{self.total:,}"

    def bar(self, width: int) -> ProgressBar:
        return ProgressBar(total=self.total, completed=self.done, width=width)


@dataclass
class _RunningTrial:
    """The latest figures of a trial that is training."""

    batches: _Meter
    progress: Progress | None = None
    validation: dict[str, Any] = field(default_factory=dict)

    def figures(self, *, all_of_them: bool) -> str:
        parts = []
        if self.progress and self.progress.samples_per_second and all_of_them:
            parts += [f"epoch {self.progress.epoch}"]
            speed = self.progress.samples_per_second
            parts += [f"{speed:{',.0f' if speed >= 10 else '.2g'}} samples/s"]
        if self.progress:
            parts += [pairs(self.progress.metrics)]
        if self.validation:
            parts += [f"val {pairs(self.validation)}"]
        return "  ".join(filter(None, parts))


class Display:
    """Shows one trial, or a search's trials. Its methods may be called from any thread."""

    def __init__(self, metric: str, *, quiet: bool = False, bars: bool = True) -> None:
        self.console = Console(quiet=quiet, highlight=False, markup=False, emoji=False)
        self._draws_bars = bars and not quiet and self.console.is_interactive
        self._metric = metric
        self._lock = threading.RLock()
        self._running: dict[int, _RunningTrial] = {}
        self._search: _Meter | None = None
        self._said: set[str] = set()
        self._began = self._last_line = monotonic()

    @contextmanager
    def live(self) -> Iterator[None]:
        """Keep the bars below all other output for the length of the block."""
        if not self._draws_bars:
            yield
            return
        with Live(console=self.console, get_renderable=self._bars, transient=True):
            yield

    def say(self, text: str, style: str = "") -> None:
        self.console.print(Text(printable(text), style), soft_wrap=True)

    def table(self, table: Table) -> None:
        if not self.console.is_terminal:
            # A log may be as wide as the table needs.
            self.console.width = max(self.console.width, 240)
        self.console.print(table)

    def warn(self, text: str) -> None:
        """Say something once, however many trials bring it up."""
        if self._is_first_time(text):
            self.say(text, "yellow")

    def announce_stop(self) -> None:
        """Safe in a signal handler, which may have interrupted this very thread's printing."""
        text = "Stopping at a checkpoint. A further Ctrl-C stops at once."
        threading.Thread(target=self.warn, args=[text]).start()

    def count_trials(self, done: int, total: int) -> None:
        """Say how far a search has got; from the first call on, trials are shown side by side."""
        with self._lock:
            self._search = self._search or _Meter(done, total)
            self._search.done, self._search.total = done, total

    def observe(self, number: int, event: Event) -> None:
        if isinstance(event, Notice):
            self.warn(event.text)
            return
        if isinstance(event, Started) and not event.is_again:
            self._announce(event)
        with self._lock:
            self._update(number, event)
            lines = self._lines_due()
        for line in lines:
            self.say(line)

    def trial_ended(self, number: int) -> None:
        with self._lock:
            self._running.pop(number, None)

    def _is_first_time(self, text: str) -> bool:
        with self._lock:
            is_new = text not in self._said
            self._said.add(text)
        return is_new

    def _announce(self, event: Started) -> None:
        where = "one process" if event.ranks == 1 else count(event.ranks, "rank")
        where = " ".join(filter(None, [where, _BACKENDS.get(event.backend)]))
        where += ", on the CPU" if event.device == "cpu" else ", on CUDA"
        if event.shared_memory:
            summed = "gradients" if event.device == "cpu" else "CPU tensors"
            where += f", summing {summed} in shared memory"
        if self._search:
            if self._is_first_time(where):
                self.say(f"Each trial trains in {where}")
            return
        length = "" if event.total_batches is None else f" {count(event.total_batches, 'batch')}"
        start = f", from the checkpoint at batch {event.batches:,}" if event.batches else ""
        self.say(f"Training{length} in {where}{start}")

    def _update(self, number: int, event: Started | Progress | Validated) -> None:
        if isinstance(event, Started):
            self._running[number] = _RunningTrial(_Meter(event.batches, event.total_batches))
        elif trial := self._running.get(number):
            trial.batches.done = event.batches
            if isinstance(event, Progress):
                trial.progress = event
            elif self._metric in event.metrics:
                trial.validation = {self._metric: event.metrics[self._metric]}

    def _lines_due(self) -> list[str]:
        """Progress for a log: ever rarer as the run gets longer."""
        now, (shortest, longest) = monotonic(), _SECONDS_BETWEEN_LINES
        interval = min(max((now - self._began) / 10, shortest), longest)
        if self._draws_bars or now - self._last_line < interval:
            return []
        lines = []
        for number, trial in self._running.items():
            if trial.progress and now - trial.batches.began >= shortest:
                self._last_line = now
                parts = [f"trial {trial_name(number)}" if self._search else ""]
                parts += [f"batch {trial.batches.fraction()}", trial.figures(all_of_them=True)]
                lines.append("  ".join(filter(None, [*parts, trial.batches.time_left()])))
        return lines

    def _bars(self) -> RenderableType:
        with self._lock:
            if self._search:
                return self._search_bars(self._search)
            if not self._running:
                return Text("Starting...", "dim")
            (trial,) = self._running.values()
            meter, row = trial.batches, Table.grid(padding=(0, 2))
            row.add_row(meter.bar(40), f"batch {meter.fraction()}", meter.time_left())
            return Group(row, Text(trial.figures(all_of_them=True)))

    def _search_bars(self, search: _Meter) -> Table:
        rows = Table.grid(*(Column(no_wrap=True) for _ in range(3)), Column(), padding=(0, 2))
        for number, trial in sorted(self._running.items()):
            figures = Text(trial.figures(all_of_them=False), no_wrap=True, overflow="ellipsis")
            name, meter = f"trial {trial_name(number)}", trial.batches
            rows.add_row(name, meter.bar(12), meter.fraction(), figures)
        rows.add_row("search", search.bar(12), search.fraction(), brief(search.time_left()))
        return rows
