"""Cuts global batches into pieces before they are collated, and shares those out.

With a fixed `micro_batch_size`, the whole batch is cut, and its pieces are *dealt* to the ranks. So
the pieces are the same on any number of ranks. Under `auto`, and for data that is sharded already,
each rank cuts its own share. A *place* is a sample's position in its batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.training.data.batches import Share
from harness.training.data.collation import Collated


class Portion(NamedTuple):
    """Which part of one batch is this rank's, before it is cut."""

    length: int
    """The samples in the batch."""
    own: range
    """The places of this rank's share. Unused if pieces are dealt."""
    dealt_to: int | None = None
    """If pieces are dealt, which of the lists from `deal` this rank takes."""


class Piece(NamedTuple):
    """What one call of the trial gets."""

    number: int
    start: int
    samples: int
    """Those that collating has left, of `size`. Zero for a stand-in."""
    size: int
    data: Any


@dataclass
class Cutting:
    """How one feed's batches are cut. Under `micro_batch_size: auto`, `size` shrinks."""

    size: int | None
    """The most samples in a piece. None leaves a rank's share whole."""
    is_fixed: bool
    is_training: bool
    rank: int
    ranks: int

    def portion(self, length: int, own: range, index: int) -> Portion:
        """This rank's portion of batch `index`.

        In validation the deal moves on from batch to batch, so that a batch of few pieces does not
        always go to the first ranks.
        """
        if not (self.is_fixed and self.size):
            return Portion(length, own)
        dealt_before = 0 if self.is_training else index * math.ceil(length / self.size)
        return Portion(length, own, (self.rank - dealt_before) % self.ranks)

    def spans(self, portion: Portion) -> list[tuple[int, range]]:
        """The number and the places of each of this rank's pieces."""
        own, size = portion.own, self.size or len(portion.own) or 1
        if portion.dealt_to is None:
            return [(self.rank, own[at : at + size]) for at in range(0, len(own), size)]
        places = range(portion.length)
        numbers = deal(math.ceil(portion.length / size), self.ranks)[portion.dealt_to]
        return [(number, places[number * size : (number + 1) * size]) for number in numbers]

    def to_load(self, portion: Portion) -> list[range]:
        """The places of each piece to load. With no piece to train on, those of a stand-in."""
        if (spans := self.spans(portion)) or not self.is_training:
            return [places for _, places in spans]
        share = portion.length if self.is_fixed else math.ceil(portion.length / self.ranks)
        return [range(min(self.size or share, share))]


def deal(pieces: int, ranks: int) -> list[list[int]]:
    """Each rank's pieces, as evenly as can be, and in whole subtrees of the tree that adds them.

    The largest subtrees go first, so each begins at a multiple of its size. A rank then holds one
    partial sum for each binary digit of its count.
    """
    counts = [(pieces + ranks - 1 - rank) // ranks for rank in range(ranks)]
    dealt: list[list[int]] = [[] for _ in counts]
    start = 0
    for size in (1 << digit for digit in reversed(range(counts[0].bit_length()))):
        for own, count in zip(dealt, counts, strict=True):
            if count & size:
                own.extend(range(start, start + size))
                start += size
    return dealt


@dataclass
class Pieces:
    """This rank's part of one batch, which can be cut again."""

    cutting: Cutting
    portion: Portion
    load: Callable[[range], Collated]
    count: Callable[[Collated], int] | None
    """The samples of a piece, if collating may leave some out."""
    loaded: dict[range, Collated] = field(default_factory=dict)
    offset: int = 0
    """Tells apart the places of ranks that have batches of their own."""
    lent: Any = None
    """Another rank's piece, if none of this rank's samples could be collated."""

    def cut(self) -> list[Piece]:
        """At the size that holds now. Training always has a piece, if only a stand-in."""
        pieces, wanted = [], self.cutting.to_load(self.portion)
        self.loaded = {each: self.loaded.get(each) or self.load(each) for each in wanted}
        for number, places in self.cutting.spans(self.portion):
            collated, start = self.loaded[places], self.offset + places.start
            if samples := self.count(collated) if self.count else len(places):
                pieces.append(Piece(number, start, samples, len(places), collated.batch))
        if pieces or not self.cutting.is_training:
            return pieces
        stand_in = self.loaded[wanted[0]].batch if self.lent is None else self.lent
        return [Piece(0, 0, 0, len(wanted[0]), stand_in)]

    def drop_before(self, piece: Piece) -> None:
        """Leave what comes before this piece out of later cuts."""
        own = self.portion.own
        self.portion = self.portion._replace(own=range(piece.start - self.offset, own.stop))


def own_data(share: Share) -> list[Any]:
    """What the trial's calls get of this share, without any stand-in."""
    if isinstance(share.data, Pieces):
        return [piece.data for piece in share.data.cut() if piece.samples]
    return [share.data] if share.samples else []
