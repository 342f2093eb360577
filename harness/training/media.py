"""The images and texts that a rank has logged, until rank 0 collects and writes them.

A name keeps one image at each step: the first in the data's order, whichever rank or piece has it.
So what is kept does not depend on how batches are cut.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

from harness.callers import user_line
from harness.collectives import Collectives
from harness.collectives.agreement import Agreement
from harness.formatting import printable, shortened
from harness.optim import Engine, Phase
from harness.runs.media import Media, MediaType
from harness.training.train_state import TrainState

_LONGEST_NAME, _LONGEST_TEXT = 200, 100_000
_MOST_WAITING_BYTES = 256 * 2**20
_REPEATED = (
    "{line} logs the {type} {name!r} more than once after the same number of training batches, "
    "and only the first is kept. To keep several, give each a name of its own."
)
_TOO_MUCH = (
    f"{{line}}: over {_MOST_WAITING_BYTES >> 20} MB of images and text have been logged since "
    "metrics were last reported, and the rest are not kept until the next report. Log fewer or "
    "smaller images, or lower `scheduling_unit`."
)
_NOT_TRAINING = "the trial logs images or text, but only a run that trains keeps them."


class _TrialCall(NamedTuple):
    """A call of the trial's on some of a batch."""

    batch: float
    start: int
    """A piece's place in its batch."""
    number: int
    has_samples: bool = True


_BETWEEN_BATCHES = _TrialCall(math.inf, 0, 0)


class Logged(NamedTuple):
    """An image or a text, ready to be written."""

    media: Media
    epoch: int
    place: tuple[float, int]
    content: bytes


class MediaQueue:
    """Logging sends nothing to other ranks, so any of them may do it alone."""

    def __init__(
        self, collectives: Collectives, agreement: Agreement, engine: Engine, progress: TrainState
    ) -> None:
        self._collectives, self._agreement = collectives, agreement
        self._engine, self._progress = engine, progress
        self.is_training = True
        """False where a checkpoint is only used, which leaves its run as it is."""
        self.is_catching_up = False
        """Whether a resumed script is on its way to its checkpoint, and logs what it did before."""
        self._prefix = "training"
        self._write: Callable[[list[Logged]], object] | None = None
        self._waiting: list[Logged] = []
        self._waiting_bytes = self._calls = 0
        self._call = _BETWEEN_BATCHES
        self._step = 0
        self._taken: dict[Media, _TrialCall] = {}
        """What has been logged at that step."""

    def add_image(self, name: str, image: Any) -> None:
        from harness.training.images import to_png  # Most trials need no Pillow.

        self._add("image", name, lambda: to_png(image))

    def add_text(self, name: str, text: str) -> None:
        self._add("text", name, lambda: _encoded(text))

    @contextmanager
    def on_share(self, samples: int, place: tuple[int, int] | None) -> Iterator[None]:
        """`place` is a piece's. Whole shares need none, since each rank has one of each batch."""
        self._calls += 1
        self._call = _TrialCall(*place or (self._calls, 0), self._calls, samples > 0)
        try:
            yield
        finally:
            self._call = _BETWEEN_BATCHES

    @contextmanager
    def under(self, prefix: str) -> Iterator[None]:
        """Names begin with this meanwhile, as those of metrics do with their kind."""
        outer, self._prefix = self._prefix, prefix
        try:
            yield
        finally:
            self._prefix = outer

    def any_rank_has_some(self) -> bool:
        """All ranks call this."""
        return any(self._collectives.allgather_object(bool(self._waiting)))

    def gather(self) -> list[Logged]:
        """All ranks call this. Rank 0 gets what all have logged, in the data's order."""
        by_rank = self._collectives.gather_object(self._take_own())
        return sorted(chain(*by_rank or ()), key=lambda each: (each.media.batches, each.place))

    def hand_over(self, write: Callable[[list[Logged]], object]) -> None:
        """What this rank has, and whatever it logs later, once ranks no longer meet."""
        self._write = write
        write(self._take_own())

    def _take_own(self) -> list[Logged]:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        return waiting

    def _add(self, type_: MediaType, name: str, encode: Callable[[], bytes]) -> None:
        _check_name(type_, name)
        progress, call = self._progress, self._call
        if self._step != progress.batches:
            self._step, self._taken = progress.batches, {}
        media = Media(type_, f"{self._prefix}/{printable(name, keep='')}", progress.batches)
        if self.is_catching_up or not call.has_samples:
            return
        if not self.is_training:
            return self._agreement.tell(_NOT_TRAINING, _NOT_TRAINING)
        if earlier := self._taken.get(media):
            is_other_piece = earlier.batch == call.batch and earlier != call
            if not (is_other_piece or self._engine.phase in (Phase.CLOSURE, Phase.REPLAY)):
                self._tell(_REPEATED, type_, name)
            return
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            return self._tell(_TOO_MUCH, type_, name)
        try:
            content = encode()
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"`log_{type_}({name!r}, ...)` {error}.") from None
        self._taken[media] = call
        self._waiting.append(Logged(media, progress.position.epoch, call[:2], content))
        self._waiting_bytes += len(content)
        if self._write:
            self._write(self._take_own())

    def _tell(self, notice: str, type_: MediaType, name: str) -> None:
        line = user_line()
        self._agreement.tell((notice, line), notice.format(line=line, type=type_, name=name))


def _check_name(type_: MediaType, name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"`log_{type_}` takes a name first, but got a {type(name).__name__}.")
    if not 0 < len(name) <= _LONGEST_NAME:
        raise ValueError(
            f"`log_{type_}` takes a name of 1 to {_LONGEST_NAME} characters first, but got "
            f"{shortened(name)!r}."
        )


def _encoded(text: Any) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"takes a string, but got a {type(text).__name__}")
    if len(text) > _LONGEST_TEXT:
        raise ValueError(
            f"got {len(text):,} characters, and the limit is {_LONGEST_TEXT:,}. Log a part of it"
        )
    return text.encode(errors="backslashreplace")
