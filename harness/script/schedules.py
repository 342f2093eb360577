"""Starts the schedules of a script's optimizers, once its data and its length are known."""

from typing import NamedTuple

from harness.training.data.lengths import Extent
from harness.training.session import Session

_RUN_OUT = (
    "the schedule of optimizers.{} spans only the loop that it first trained in, and a later loop "
    "has begun. To span them all, give the experiment a searcher.max_length."
)


class ScheduleSpan(NamedTuple):
    """What an optimizer's schedules were started from, to start them alike on resuming."""

    loop: int
    start: int
    """The optimizer's first batch."""
    origin: int
    """The loop's first batch."""
    batch_size: int | None
    batches_per_epoch: int | None


class ScriptSchedules:
    """Each spans the experiment's length, or else the loop that its optimizer first trains in."""

    def __init__(self, session: Session, spans: dict[str, ScheduleSpan], lengths: list[int | None]):
        """`lengths` are the epochs of each loop that has begun. New spans are added to `spans`."""
        self._session, self._run = session, session.run
        self._spans, self._lengths = spans, lengths
        self._started: set[str] = set()

    def start(self, here: ScheduleSpan | None) -> None:
        """Without `here`, only those that a checkpoint knows."""
        for optimizer in self._run.engine.optimizers:
            name = optimizer.name
            if name not in self._started and (span := self._spans.get(name, here)):
                self._started.add(name)
                self._spans[name] = span
                self._session.start_schedules(
                    optimizer, _extent(span), span.start, self.end_of(span)
                )

    def span_from(self, epoch: int) -> ScheduleSpan:
        """From the next batch on, which is in that epoch of the latest loop."""
        progress, extent = self._run.progress, self._session.extent
        done = progress.batches_in_epoch + epoch * (extent.batches_per_epoch or 0)
        sizes = extent.batch_size, extent.batches_per_epoch
        return ScheduleSpan(
            len(self._lengths) - 1, progress.batches, progress.batches - done, *sizes
        )

    def end_of(self, span: ScheduleSpan) -> int | None:
        length, epochs = self._run.config.searcher.max_length, self._lengths[span.loop]
        if not length.is_open:
            return self._session.batches_in(length.unit, length.value, _extent(span))
        batches = epochs and self._session.batches_in("epochs", epochs, _extent(span))
        return span.origin + batches if batches else None

    def tell_if_run_out(self, name: str) -> None:
        """For an optimizer that has just been stepped."""
        config, span = self._run.config, self._spans.get(name)
        is_later = span and span.loop < len(self._lengths) - 1
        spec = config.optimizers.get(name)
        if is_later and spec and spec.schedule and config.searcher.max_length.is_open:
            self._run.agreement.tell(("run out", name), _RUN_OUT.format(name))


def _extent(span: ScheduleSpan) -> Extent:
    return Extent(span.batch_size, span.batches_per_epoch)
