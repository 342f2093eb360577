"""What each loss is a mean over, and so what its gradient counts for beside the others'.

A loss adds up terms, each a sum of elements times a coefficient. Weighted means of such losses
equal the serial one if an element counts alike everywhere: its coefficient, times the weight of
its rank's batch, must be the same on every rank and in every batch of a window.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from harness.callers import user_line
from harness.collectives import Collectives
from harness.collectives.agreement import Agreement, Claim
from harness.optim.checks.mixing import MixingCheck
from harness.optim.interface import BatchInfo
from harness.optim.readback import Readback
from harness.torch_internals import BackwardCall, LossTerm, loss_terms

_TOPIC = "means"
_CLOSELY_WATCHED = 8  # batches, after which a device is waited for only at powers of two
_FEW_TASKS = 8  # A sum this short may be over tasks that are as many as the samples by chance.
_UNEVEN = (
    "{line}: the loss has a term that is a mean over, or is scaled by, something other than the "
    "samples, and that differs between {parts} (first in batch {batch}). The result is then not "
    "the serial loop's. Send each such term backward by itself, with what it is a mean over: "
    "`context.backward(term, weight=count, retain_graph=True)`. To accept the difference, pass "
    "`weight=` the number of samples."
)
_SUMMED = (
    "{line}: the loss is a sum over the samples. Ranks and accumulated batches are averaged, so "
    "its gradient is smaller than the serial loop's by their number. Divide it by the number of "
    "samples that `train_batch` was given, and scale the result by a constant if need be."
)
_UNFORESEEN = (
    "{line}: from batch {batch} on the cross entropy has ignored labels or class weights. On a GPU "
    "that is seen late, so the batches until now were not exact; later ones are. To be exact from "
    "the start, call `context.backward(loss, weight=count)` with the number of labels."
)


class _Measures(NamedTuple):
    """Three measures of one term. It is exact if any is the same in all the parts of a step."""

    per_element: float
    """What one element counts for in the weighted sum."""
    coefficient: float
    """The same everywhere in a term that has nothing to do with the samples, such as a penalty."""
    unscaled: float
    """`per_element` without the multipliers, which a schedule may change from batch to batch."""


class MeanCheck:
    """Gives a mean cross entropy its denominator for a weight, and checks all other losses."""

    def __init__(self, collectives: Collectives, agreement: Agreement, has_pieces: bool) -> None:
        """A piece's weight must not depend on what its rank has seen, or on the other ranks."""
        self._agreement, self._ranks, self._has_pieces = agreement, collectives.size, has_pieces
        self._mixing = MixingCheck(collectives, agreement, has_pieces)
        agreement.on_mismatch(_TOPIC, self._compare_ranks)
        self._batches_seen = 0
        self._waits = has_pieces
        self._distrusts_factors = self._has_told = False
        self.has_counted = False
        """Whether a multiple of a cross entropy has been weighed by its labels."""
        self._assumed: deque[tuple[Readback, str, int]] = deque()
        self._penalties: set[tuple[object, int]] = set()
        self._measured: dict[int, list[_Measures]] = {}
        self._earlier: dict[int, list[_Measures]] = {}
        self._gathered_rows: set[int] = set()
        self._keeps_graph = False
        self._steady: dict[tuple[int, int], tuple[float, float, int] | None] = {}
        """By call and term: the first coefficient, rows a sample and samples. None if they vary."""

    def begin_batch(self, continues_window: bool) -> None:
        self._batches_seen += 1
        self._earlier, self._measured = self._measured if continues_window else {}, {}
        self._gathered_rows, self._keeps_graph = set(), False
        self._mixing.begin_batch(continues_window)
        while self._assumed and self._assumed[0][0].is_ready():
            was_wrong, line, batch = self._assumed.popleft()
            if was_wrong.get():
                self._waits = True
                self._agreement.tell("unforeseen", _UNFORESEEN.format(line=line, batch=batch))

    def note_gathered(self, rows: int) -> None:
        self._gathered_rows.add(rows)

    def weigh(
        self, call: BackwardCall, batch: BatchInfo, number: int, may_count: bool = True
    ) -> float | None:
        """The weight of the batch's backward call `number`. None stands for the samples."""
        if not batch.samples or not (losses := call.losses()):
            return None
        seen = self._batches_seen
        is_audit = seen <= _CLOSELY_WATCHED or not seen & (seen - 1)
        reads = losses[0].is_cpu or is_audit
        terms = [term for loss in losses for term in loss_terms(loss, reads)]
        counts = [self._count(term, batch, reads) for term in terms]
        weight = self._own_weight(terms, counts, batch) if may_count else None
        if reads and weight != 0 and not self._has_told:
            self._check(terms, counts, weight, batch, number)
            is_scaled = self._ranks > 1 and self._ranks in terms[0].factors
            if not is_scaled and self._has_sum(terms, counts, batch.samples, number):
                self._agreement.tell("sum", _SUMMED.format(line=user_line()))
            if is_audit and not self._keeps_graph:  # or it would read the graph of a `.grad`
                self._mixing.check(losses[0], batch, number, is_scaled)
        self._keeps_graph |= call.create_graph
        return weight

    def _count(self, term: LossTerm, batch: BatchInfo, reads: bool) -> float:
        """The term's denominator. A device is waited for only once that has proved necessary."""
        if (total := term.total_weight) is None:
            return term.elements
        if not (reads or self._waits):
            self._assumed.append((Readback(total != term.elements), user_line(), batch.index))
            return term.elements
        if (count := total.item()) == term.elements or _rounds_to(term.elements, total):
            return term.elements
        self._waits = True
        return count

    def _own_weight(
        self, terms: list[LossTerm], counts: list[float], batch: BatchInfo
    ) -> float | None:
        if not all(term.is_cross_entropy for term in terms) or len(set(counts)) != 1:
            return None
        count, factor = counts[0], sum(term.multiplier / term.divisor for term in terms)
        if terms[0].rows in self._gathered_rows and terms[0].rows != batch.samples:
            return count * batch.samples / batch.total_samples  # Every rank has the whole loss.
        if len(terms) == 1 and factor != 1:
            # The trial may have turned it into a mean over samples itself, as it would for chunks.
            is_by_samples = math.isclose(factor * batch.samples, count) and not self.has_counted
            if is_by_samples or self._distrusts_factors:
                return None
            self.has_counted = True
        return count

    def _check(
        self,
        terms: list[LossTerm],
        counts: list[float],
        own_weight: float | None,
        batch: BatchInfo,
        number: int,
    ) -> None:
        weight = batch.samples if own_weight is None else own_weight
        # A cross entropy that gives the weight is no penalty, whatever its coefficient.
        may_be_penalty = own_weight is None or bool(self._gathered_rows)
        measured = self._measured[number] = []
        for term, count in zip(terms, counts, strict=True):
            unscaled = 1 / (count * term.divisor) if count * term.divisor else math.inf
            coefficient = unscaled * term.multiplier
            as_penalty = coefficient if may_be_penalty else math.nan  # which equals nothing
            measured.append(_Measures(coefficient * weight, as_penalty, unscaled * weight))
        earlier = [] if self._gathered_rows else self._earlier.get(number, [])
        if _are_uneven([measured, earlier], measures=3):
            self._tell(user_line(), "the batches of a window", batch.index)
        compared = [
            f"{term[(number, at) in self._penalties]:.4g}" for at, term in enumerate(measured)
        ]
        factors = tuple(term.multiplier / term.divisor for term in terms if term.divisor)
        detail = measured, factors, user_line()
        self._agreement.claim(Claim(_TOPIC, batch.index, number, compared, detail))

    def _has_sum(self, terms: list[LossTerm], counts: list[float], samples: int, call: int) -> bool:
        """A scaled sum shows once a batch has another size: an element counts as it did before."""
        for place, (term, count) in enumerate(zip(terms, counts, strict=True)):
            if term.total_weight is not None or not (term.rows and count * term.divisor):
                continue
            is_plain_sum = term.summed > _FEW_TASKS and term.multiplier == term.divisor == 1
            if is_plain_sum and term.rows == samples > 1:
                return True
            now = term.multiplier / (count * term.divisor), term.rows / samples, samples
            first = self._steady.setdefault((call, place), now)
            if not (first and now[0] and all(map(math.isclose, first[:2], now[:2]))):
                self._steady[call, place] = None
            elif first[2] != samples:
                return True
        return False

    def _compare_ranks(self, claims: dict[int, Claim]) -> None:
        by_rank, factors, lines = zip(*(claim.detail for claim in claims.values()), strict=True)
        first = next(iter(claims.values()))
        if _are_uneven(by_rank, measures=2):
            # Factors that differ by rank are the trial's own weighting. Equal ones are constants.
            if not self._has_pieces:
                self._distrusts_factors, self.has_counted = len(set(factors)) > 1, True
            self._has_told = True
            self._tell(lines[0], "the ranks", first.batch)
            return
        # Compare by the measure that agrees, or unequal shares would cost a message every batch.
        for place, column in enumerate(zip(*by_rank, strict=False)):
            if _differs(column, 0):
                self._penalties.add((first.subject, place))
            else:
                self._penalties.discard((first.subject, place))

    def _tell(self, line: str, parts: str, batch: int) -> None:
        parts = "the pieces of a batch" if self._has_pieces else parts
        self._agreement.tell(_TOPIC, _UNEVEN.format(line=line, parts=parts, batch=batch))


def _are_uneven(parts: Sequence[list[_Measures]], measures: int) -> bool:
    """Losses that are built otherwise in some part cannot be compared term by term."""
    if len(set(map(len, parts))) > 1:
        return False
    columns = zip(*parts, strict=True)
    return any(all(_differs(column, measure) for measure in range(measures)) for column in columns)


def _differs(column: tuple[_Measures, ...], measure: int) -> bool:
    first, *others = (term[measure] for term in column)
    return not all(math.isclose(first, other, rel_tol=1e-5) for other in others)


def _rounds_to(number: int, total: Tensor) -> bool:
    """Sixteen bits cannot count far."""
    return total.itemsize < 4 and bool(total == number)
