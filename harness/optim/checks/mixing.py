"""Losses that mix the samples of a batch, so that no mean over its parts gives the serial one."""

import math
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from harness import torch_internals
from harness.callers import user_line
from harness.collectives import Collectives
from harness.collectives.agreement import Agreement, Claim
from harness.optim.interface import BatchInfo

Evidence = dict[tuple[str, tuple[int, ...]], tuple[float, ...]]
"""Checksums by what they would show, and where in the graph."""

_TOPIC = "mixing"
_STATISTIC = "is not linear in a sum or a mean over the batch (a root, a maximum, a Dice loss)"
_PAIRS = "pairs each sample with every other"
_OWN_ROWS = "joins all the ranks' tensors, but sends a gradient back to this rank's own only"
_ON_RANKS = (
    "Each rank sees its own samples, so the result is not the serial loop's. Compute the loss from "
    "`context.distributed.all_gather(tensor)`, through which gradients flow."
)
_IN_WINDOW = (
    "Accumulation then does not give the result of one large batch. Raise `global_batch_size` in "
    "place of `aggregation_frequency`."
)
_IN_PIECES = (
    "Each piece sees its own samples, so the result is not that of the whole batch. Remove "
    "`optimizations.micro_batch_size`, and compute the loss from `context.distributed.all_gather`."
)


class MixingCheck:
    """Tells once the same place has differed, between ranks or in a window, in two batches."""

    def __init__(self, collectives: Collectives, agreement: Agreement, has_pieces: bool) -> None:
        self._only_remedy = _IN_PIECES if has_pieces else None
        self._rank, self._ranks, self._agreement = collectives.rank, collectives.size, agreement
        agreement.on_mismatch(_TOPIC, self._compare_ranks)
        self._found: dict[int, Evidence] = {}
        self._earlier: dict[int, Evidence] = {}
        self._differences: Counter[object] = Counter()

    def begin_batch(self, continues_window: bool) -> None:
        self._earlier, self._found = self._found if continues_window else {}, {}

    def check(self, loss: Tensor, batch: BatchInfo, number: int, is_scaled: bool) -> None:
        """Of the batch's backward call `number`. `is_scaled`: by the number of ranks."""
        samples, candidates = batch.samples, {}
        if samples > 1:
            sides = {size * views for size in (samples, batch.total_samples) for views in (1, 2)}
            candidates[_STATISTIC] = torch_internals.batch_statistics(loss, samples)
            candidates[_PAIRS] = torch_internals.sample_pairs(loss, samples, sides)
        # Scaling makes up for the lost gradients.
        if self._ranks > 1 and not is_scaled:
            candidates[_OWN_ROWS] = torch_internals.gathers_without_gradient(
                loss, self._rank, self._ranks
            )
        found = self._found[number] = {
            (cause, each.route): each.checksums
            for cause, of_cause in candidates.items()
            for each in of_cause
        }
        line = user_line()
        self._compare([found, self._earlier.get(number, {})], line, _IN_WINDOW)
        self._agreement.claim(Claim(_TOPIC, batch.index, number, found, line))

    def _compare_ranks(self, claims: dict[int, Claim]) -> None:
        first = next(iter(claims.values()))
        self._compare([claim.value for claim in claims.values()], first.detail, _ON_RANKS)

    def _compare(self, parts: Sequence[Evidence], line: str, remedy: str) -> None:
        first, *others = parts
        remedy = self._only_remedy or remedy
        for place, checksums in first.items():
            if any(_all_differ(checksums, other.get(place)) for other in others):
                self._differences[place, remedy] += 1
                if self._differences[place, remedy] == 2:
                    self._agreement.tell(
                        _TOPIC,
                        f"{line}: the loss {place[0]}. {remedy} To accept the difference, pass "
                        "`context.backward` the number of samples as `weight=`.",
                    )


def _all_differ(ours: tuple[float, ...], theirs: tuple[float, ...] | None) -> bool:
    pairs = list(zip(ours, theirs or (), strict=False))
    return bool(pairs) and all(
        math.isfinite(a + b) and not math.isclose(a, b, rel_tol=1e-5) for a, b in pairs
    )
