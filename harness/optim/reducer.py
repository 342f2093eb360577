"""The weighted mean of gradients over ranks, in one round of messages when nothing has changed.

Ranks cannot know which parameters the others used, and asking first would cost a round trip on
every step. So each reduction sends the buckets that the same reduction needed last time, and a
header says what it needed this time. Whatever was missed follows in a second round.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.collectives import Collectives
from harness.collectives.agreement import Agreement
from harness.config.models import Optimizations
from harness.optim import header
from harness.optim.bucket import Bucket
from harness.optim.gradients import Grads, grad_dtype, zeros_for
from harness.optim.interface import Phase
from harness.optim.layout import Layout
from harness.optim.phases import Phases
from harness.optim.replicas import ParameterIndex

_SENT_TOO_EARLY = 4  # a vote, between those of `GradUsage` and those of `Request`

Take = Callable[[Sequence[int]], Grads]
"""Hands over this rank's gradients for some parameter numbers. It is asked once for each."""


@dataclass
class ReductionPlan:
    """What one reduction of a batch expects, from its previous time. Equal on all ranks."""

    buckets: list[int] = field(default_factory=list)
    unit: float = 0.0
    """A rank's mean weight. Dividing by it keeps sums in range, and mostly makes factors 1."""


class GradReducer:
    """Starts reductions, and remembers the buckets and plans that they share."""

    def __init__(
        self,
        collectives: Collectives,
        index: ParameterIndex,
        agreement: Agreement,
        phases: Phases,
        settings: Optimizations,
    ) -> None:
        self.collectives, self.index, self.agreement = collectives, index, agreement
        self.phases, self.compress = phases, settings.gradient_compression
        bucket_bytes = settings.tensor_fusion_threshold * 2**20
        self._new_layout = partial(Layout, collectives, index, bucket_bytes)
        self.layout = self._new_layout()
        self._overlaps = True
        self._plans: dict[str, ReductionPlan] = {}

    def begin(self, key: str, weight: float, factor: float, take: Take) -> "Reduction":
        """Start a reduction. What `take` gives, times `factor`, is this rank's weighted sum."""
        plan = self._plans.setdefault(key, ReductionPlan())
        return Reduction(self, plan, weight, factor if weight else 0.0, take)

    def slots_for_sums(self, indices: Collection[int]) -> dict[int, Tensor]:
        """Zeros in which these parameters' gradients can be added up, and sent without a copy."""
        slots: dict[int, Tensor] = {}
        wanted = set(indices)
        for bucket in self.layout.buckets:
            if not bucket.is_narrow and wanted.issuperset(bucket.indices):
                slots |= bucket.cleared()
        return slots

    def can_overlap(self, key: str) -> bool:
        """Whether that reduction has buckets to send while backward still runs."""
        return self._overlaps and key in self._plans and len(self._plans[key].buckets) > 1

    def stop_overlapping(self) -> None:
        self._overlaps = False

    def start_over(self) -> None:
        self.layout.close()
        self.layout, self._plans = self._new_layout(), {}

    def release(self, only_narrow: bool) -> None:
        for bucket in self.layout.buckets:
            if bucket.is_narrow or not only_narrow:
                bucket.release()

    def state_dict(self) -> dict[str, Any]:
        """The layout decides the order of additions, so resuming to the bit needs it."""
        plans = {key: [plan.buckets, plan.unit] for key, plan in self._plans.items()}
        return self.layout.state_dict() | {"overlap": self._overlaps, "plans": plans}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.layout.load_state_dict(state)
        self._overlaps = state["overlap"]
        self._plans = {key: ReductionPlan(*plan) for key, plan in state["plans"].items()}


@dataclass
class Reduced:
    """The outcome of a reduction, which is the same on all ranks."""

    grads: dict[int, Tensor | None]
    """By parameter number, for everything that was taken. None where no rank had a gradient."""
    weight: float
    sent_too_early: bool
    """On some rank, a gradient changed after its bucket had left."""

    def select(self, indices: Sequence[int]) -> Grads | None:
        return [self.grads.get(index) for index in indices] if self.weight else None


class Reduction:
    """One weighted mean over the ranks, from its first bucket to its result."""

    def __init__(
        self, reducer: GradReducer, plan: ReductionPlan, weight: float, factor: float, take: Take
    ) -> None:
        self._reducer, self._layout = reducer, reducer.layout
        self._collectives = reducer.collectives
        if not plan.unit:
            weights = reducer.agreement.poll(weight)
            plan.unit = sum(weights) / len(weights) or 1.0
        self._plan, self._weight, self._factor, self._take = plan, weight, factor / plan.unit, take
        self._queue = deque(self._layout.buckets[number] for number in plan.buckets)
        self._in_flight: list[Callable[[], object]] = []
        self._sending = threading.Lock()
        self._loaded: list[Bucket] = []
        self._present: list[int] = []

    @property
    def _parameters(self) -> int:
        return len(self._reducer.index.parameters)

    @property
    def _header_length(self) -> int:
        return header.length(self._parameters, self._collectives.size)

    @property
    def has_sent(self) -> bool:
        return bool(self._loaded)

    def send_while(self, is_ready: Callable[[Bucket], bool]) -> None:
        """Send buckets ahead, in the plan's order. The last one waits to carry the header."""
        with self._sending, torch.no_grad():  # autograd has a thread per device
            while len(self._queue) > 1 and is_ready(self._queue[0]):
                self._send(self._load(self._queue.popleft()))

    def clear_the_way(self) -> None:
        """Send all that another rank may have sent ahead by now, and wait for it."""
        self.send_while(lambda _: True)
        self._wait()

    @torch.no_grad()
    def finish(self, pending: Collection[int], sent_too_early: bool = False) -> Reduced:
        """`pending` are the parameters whose gradient here is not yet the global one."""
        layout, plan, agreement = self._layout, self._plan, self._reducer.agreement
        if sent_too_early:
            agreement.vote(_SENT_TOO_EARLY)
        tally = self._exchange(pending)
        needed = np.flatnonzero(tally.pending).tolist()
        unplaced = [index for index in needed if index not in layout.bucket_of]
        loose = dict(zip(unplaced, self._take(unplaced), strict=True))
        if new := [index for index in unplaced if index not in layout.sparse]:
            layout.place(new, [i for i in new if (grad := loose[i]) is not None and grad.is_sparse])

        numbers = sorted({layout.bucket_of[i] for i in needed if i in layout.bucket_of})
        if missed := [number for number in numbers if number not in plan.buckets]:
            self._queue.extend(layout.buckets[number] for number in missed)
            if new:  # buckets that were just made hold exactly what was just taken
                self._take = partial(_take_first_from, loose, self._take)
            tally = self._exchange(())

        grads: dict[int, Tensor | None] = {}
        scale = plan.unit / tally.weight if tally.weight else 0.0
        present = tally.present.tolist()
        for bucket in self._loaded:
            bucket.payload.mul_(scale)
            for index, slot in zip(bucket.indices, bucket.slots, strict=True):
                grads[index] = slot if present[index] else None
        for index, grad in loose.items():
            grads[index] = self._sum_sparse(index, grad, scale)
        plan.buckets = numbers
        plan.unit = tally.weight / self._collectives.size or plan.unit
        if sent_too_early := bool(agreement.take(_SENT_TOO_EARLY)):
            self._reducer.stop_overlapping()
        return Reduced(grads, tally.weight, sent_too_early)

    def _exchange(self, pending: Collection[int]) -> header.Tally:
        """Send what is queued, then the header, and wait for all of it."""
        self.send_while(lambda _: True)
        last = self._load(self._queue.popleft()) if self._queue else None
        if last and self._can_carry_header(last):
            message, tail = last.whole, last.tail
        else:
            # On a GPU it goes by the CPU's back end, so reading it never waits for the device.
            if last:
                self._send(last)
            message = tail = torch.empty(self._header_length, dtype=torch.float32, device="cpu")
        agreement = self._reducer.agreement
        header.write(
            tail,
            self._parameters,
            self._collectives.rank,
            present=self._present,
            pending=pending,
            record=(self._weight, *agreement.ballot()),
        )
        self._in_flight.append(self._collectives.allreduce_async(message).wait)
        with self._reducer.phases.enter(Phase.WAITING):
            self._wait()
        tally = header.read(tail, self._parameters)
        agreement.conclude(tally.ballots)
        return tally

    @torch.no_grad()
    def _wait(self) -> None:
        for wait in self._in_flight:
            wait()
        self._in_flight.clear()

    def _load(self, bucket: Bucket) -> Bucket:
        grads = self._take(bucket.indices)
        tail_length = self._header_length if self._can_carry_header(bucket) else 0
        bucket.load(grads, self._factor, tail_length)
        if self._weight:
            self._present += compress(bucket.indices, [grad is not None for grad in grads])
        self._loaded.append(bucket)
        return bucket

    def _send(self, bucket: Bucket) -> None:
        payload = torch.view_as_real(bucket.payload) if bucket.dtype.is_complex else bucket.payload
        if not self._reducer.compress or payload.itemsize <= 2:
            self._in_flight.append(self._collectives.allreduce_async(payload).wait)
            return
        size = self._collectives.size
        wire = payload.div_(size).half()  # so that the sum fits wherever the mean does
        self._in_flight.append(self._collectives.allreduce_async(wire).wait)
        self._in_flight.append(lambda: payload.copy_(wire).mul_(size))

    def _can_carry_header(self, bucket: Bucket) -> bool:
        exact = bucket.dtype in (torch.float32, torch.float64) and not self._reducer.compress
        return exact and bucket.device.type == "cpu"

    def _sum_sparse(self, index: int, grad: Tensor | None, scale: float) -> Tensor | None:
        """Gather rows rather than add dense copies: SparseAdam must see which rows were used."""
        collectives, parameter = self._collectives, self._reducer.index.parameters[index]
        if grad is not None:
            grad = (grad * self._factor).to(grad_dtype(parameter)) if self._weight else None
        found = collectives.allgather_object(None if grad is None else grad.sparse_dim())
        forms = {form for form in found if form is not None}
        if not forms:
            return None
        if forms != {dimensions := max(forms)} or not dimensions:  # dense on some rank
            dense = zeros_for(parameter).contiguous()
            collectives.allreduce(dense if grad is None else dense.add_(grad))
            return dense.mul_(scale)
        if grad is None:
            rows = parameter.new_empty((0, dimensions), dtype=torch.int64)
            values = parameter.new_empty((0, *parameter.shape[dimensions:])).to(
                grad_dtype(parameter)
            )
        else:
            grad = grad.coalesce()
            rows, values = grad.indices().T.contiguous(), grad.values()
        rows, values = (torch.cat(collectives.allgather(part)) for part in (rows, values))
        total = torch.sparse_coo_tensor(
            rows.T, values * scale, parameter.shape, check_invariants=False
        )
        return total.coalesce()


def _take_first_from(taken: dict[int, Tensor | None], take: Take, indices: Sequence[int]) -> Grads:
    return [taken.pop(index) for index in indices] if indices[0] in taken else take(indices)
