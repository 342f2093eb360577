"""Makes gradients global: each backward call's at once, or else a window's sums at its end."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from harness.collectives import Collectives
from harness.collectives.agreement import Agreement
from harness.config.models import Optimizations
from harness.optim.bucket import Bucket
from harness.optim.gradients import (
    Grads,
    add_scaled,
    clone,
    get_grads,
    on_graph_of,
    scale,
    set_grads,
    zeros_for,
)
from harness.optim.interface import BatchInfo
from harness.optim.ledger import GradLedger
from harness.optim.phases import Phases
from harness.optim.policy import GradUsage, ReducePolicy
from harness.optim.reducer import GradReducer, Reduction, Take
from harness.optim.replicas import ParameterIndex, equalize
from harness.optim.split import HAS_LATER_CALLS, SPLITS, CallSplit
from harness.optim.window import GradSum
from harness.torch_internals import BackwardCall, get_grad, set_grad, version

_REMEMBERED_CALLS = 32  # a line search may call backward without limit; later calls share a plan

_LATE_USE = (
    "in or shortly before batch {batch} {who} began to use `.grad`, or to carry it from batch to "
    "batch, while it held one rank's gradient. That window is not exact; from here on every "
    "backward is reduced. Set `optimizations.reduce: every_backward` to be exact from the start."
)
_LOCAL_USE = (
    "{who} uses `.grad`, which under `optimizations.reduce: {setting}` is one rank's own. Unless "
    "that use is linear, the result is not the serial loop's. Set `optimizations.reduce: auto`."
)
_LATE_EDIT = (
    "At {who} the trial has begun to change `.grad` through `.data`, which could not be foreseen. "
    "Set `optimizations.reduce: every_backward`."
)


class GradientSync:
    """Carries out the `ReducePolicy`, and knows what the gradient in `.grad` counts for.

    A rank's gradient counts by its *weight*: the number of items that its loss is a mean over.
    """

    def __init__(
        self,
        collectives: Collectives,
        agreement: Agreement,
        phases: Phases,
        settings: Optimizations,
    ) -> None:
        self.collectives, self.agreement = collectives, agreement
        self.alone = collectives.size == 1
        """Whether one call of the trial has the whole batch: on one rank, and without pieces."""
        self.has_pieces = False
        self.index = ParameterIndex(collectives)
        self.reducer = GradReducer(collectives, self.index, agreement, phases, settings)
        self._ledger = GradLedger(self.index, phases)
        self._policy = ReducePolicy(settings.reduce, observes_until=None if self.alone else 0)
        self.accumulating = self.deferring = False
        """Whether, in this batch, any optimizer accumulates; and `.grad` is left as the rank's."""
        self.batch = self.weighed = BatchInfo(index=-1, samples=1, total_samples=1)
        """The current batch, and the one whose loss is computed: a closure may be an earlier's."""
        self.reduces_at_step = True
        """Whether `step()` may reduce gradients that were assigned by hand."""
        self.backward_calls = 0
        self.weight = self.total_weight = self._call_total = 1.0
        """The last backward call's, on this rank and on all."""
        self._stepped = False
        self._weight_between = 1.0
        self._split = CallSplit(self.index.parameters, agreement)
        self._unfinished: Reduction | None = None
        self._overlapped: Callable[[], Reduction | None] = lambda: None

    @property
    def is_averaging(self) -> bool:
        """Whether a step combines the gradients of several ranks or batches."""
        return self.accumulating or not self.alone

    @property
    def may_contribute_early(self) -> bool:
        """Whether the running backward call leaves this rank's own gradient, of one weight."""
        is_own = self.deferring or (self.alone and self.accumulating)
        is_allowed = self._policy.setting != "every_backward" and not self.use_in_backward
        return is_own and is_allowed and not self._split

    @property
    def use_in_backward(self) -> str:
        return self._ledger.use_in_backward

    @property
    def has_leaked(self) -> bool:
        """Whether the ranks have just learnt that the trial used a `.grad` that was deferred."""
        return self.deferring and not self._updated_policy().defers(accumulating=True)

    def watching(self) -> AbstractContextManager[None]:
        return self._ledger.watching(self._reduce_edits)

    def watching_backward(self) -> AbstractContextManager[None]:
        """Several ranks watch `.grad` all the time, which one rank is spared."""
        return self.watching() if self.alone else nullcontext()

    def begin_batch(self, batch: BatchInfo, accumulating: bool) -> None:
        self.stand_at(batch)
        self.accumulating = accumulating
        if self.alone:
            return
        self.drain_accesses()
        self._ledger.begin_batch()
        self._follow_resizing()
        before, self._policy = self._policy, self._updated_policy()
        if self.has_leaked:
            self.agreement.tell(
                "late use", _LATE_USE.format(batch=batch.index - 1, who="the trial")
            )
        if self.deferring and not self._policy.defers(accumulating):
            self._share_zeros()
        self.deferring = self._policy.defers(accumulating)
        if self._policy.expects_edits and not before.expects_edits:
            self.index.check_equal(batch.index)

    def stand_at(self, batch: BatchInfo) -> None:
        self.batch = batch
        self.weigh_as(batch)

    def weigh_as(self, batch: BatchInfo) -> None:
        """Weigh what follows by this batch's samples."""
        self.weighed, self.weight = batch, batch.samples
        self.total_weight = self._call_total = batch.total_samples
        self.backward_calls, self._stepped = 0, True
        self._split.clear()

    def weigh_between_batches(self, weight: float | None) -> None:
        self._weight_between = 1.0 if weight is None else weight

    @contextmanager
    def between_batches(self, indices: Sequence[int]) -> Iterator[None]:
        """Around a callback's step: the mean of the ranks' `.grad` is taken at once."""
        outside = self.batch, self.deferring
        self.stand_at(
            self.batch._replace(samples=1, total_samples=self.collectives.size, replay=None)
        )
        self.weight, self._weight_between, self.deferring = self._weight_between, 1.0, False
        try:
            if not self.alone:
                self._ledger.note_assigned(indices)
                self.reduce("between batches")
            yield
        finally:
            self.batch, self.deferring = outside

    @contextmanager
    def backward_call(self, weight: float | None, may_split: bool) -> Iterator[None]:
        """`weight` is None for a loss that is a mean over the samples."""
        if self._policy.setting != "at_step":
            self.agreement.record(self.batch.index, "backward")
        self.backward_calls += 1
        samples, is_own = self.weighed.samples, weight is not None
        weight = samples if weight is None or not samples else weight
        if may_split and (self.accumulating or self.deferring):
            previous = self.weight if self.deferring else self._call_total / self.collectives.size
            is_global = not (self.deferring or self.alone)
            self._split.begin_call(self.backward_calls, is_own, previous, is_global)
        self.weight = weight
        if self._stepped:
            self.total_weight, self._stepped = 0.0, False
        if self.alone:  # Known already, for a step from inside the call.
            self._note_total(weight)
        else:
            self._follow_resizing()
        yield
        self._split.end_call(self.deferring)

    def backward(self, call: BackwardCall) -> None:
        """Run it, and leave the global gradient in `.grad`."""
        parameters = self.index.parameters
        # Should no rank have any weight, the call must leave no trace.
        kept = None if self.weight else clone(get_grads(parameters))
        if self.alone:
            call.run()
            total = self.weight
        else:
            key = f"backward {min(self.backward_calls, _REMEMBERED_CALLS)}"
            reduction, taken = self._begin(key, keep_graph=call.create_graph)
            overlaps = self.reducer.can_overlap(key) and not call.create_graph
            self.backward_locally(call, reduction if overlaps else None)
            self._note_total(total := self._finish(reduction, taken))
        if kept is not None and not total:
            set_grads(parameters, kept)

    def backward_locally(
        self, call: BackwardCall, reduction: Reduction | None = None, is_seen: bool = True
    ) -> None:
        """Run it, sending the buckets of `reduction`, if given, as they fill.

        Without `is_seen`, the caller removes the gradients before the trial goes on.
        """
        if self.alone:
            return call.run()
        self.drain_accesses()
        if not (is_seen or reduction):
            with self.reducer.layout.listening(None):
                return call.run()
        parameters = self.index.parameters
        before = get_grads(parameters)
        versions = list(map(version, before))
        produced: set[int] = set()

        def new_among(indices: Iterable[int]) -> list[int]:
            return [
                i
                for i in indices
                if (grad := get_grad(parameters[i])) is not None
                and (grad is not before[i] or version(grad) != versions[i])
            ]

        def is_filled(bucket: Bucket) -> bool:
            trainable = [index for index in bucket.indices if parameters[index].requires_grad]
            produced.update(new := new_among(trainable))
            return len(new) == len(trainable)

        if reduction:
            self._overlapped = weakref.ref(reduction)
        send = partial(reduction.send_while, is_filled) if reduction else None
        with self.reducer.layout.listening(send):
            call.run()
        if self.use_in_backward:  # A bucket that leaves takes its gradients along.
            self.reducer.stop_overlapping()
        if is_seen:
            self._ledger.note_produced(produced.union(new_among(range(len(parameters)))))

    def before_step(self, indices: Sequence[int] = ()) -> None:
        """Make gradients that were assigned by hand global too. `indices` are about to be used."""
        self._stepped = True
        self._split.forget_changed()
        if self.alone:
            return self._split.remember()
        self.drain_accesses()
        if self._ledger.carried and not self._ledger.carried.isdisjoint(indices):
            self.agreement.vote(GradUsage.READS)
        # A use on one rank alone, to log say, must not start a reduction that the others skip.
        may_differ = self._updated_policy().expects_edits or self._ledger.was_edited
        if may_differ and self.reduces_at_step and not self.deferring:
            self.reduce("assigned")
        self._split.remember()

    def stop_sending_early(self) -> bool:
        """For a step from inside backward, which needs `.grad`. False if some has left already."""
        self.reducer.stop_overlapping()
        return not (self._unfinished and self._unfinished.has_sent)

    def make_way(self) -> None:
        """For a collective of the trial's own, which may use another NCCL communicator.

        Two communicators deadlock if ranks run their operations in different orders. Only buckets
        that leave during backward are ever left in flight, and each rank sends them at its own
        pace. So every rank sends them all and waits, before that collective starts. A gradient
        that arrives afterwards is mended as any late one is, which also ends the overlap.
        """
        if reduction := self._overlapped():
            reduction.clear_the_way()

    def unscale(self, indices: Sequence[int], factor: float) -> None:
        self.before_step()
        scale([self.index.parameters[index] for index in indices], factor)
        self._split.scale(indices, factor)
        self._split.remember()

    def contribute(self, sums: GradSum, indices: Sequence[int], local: bool = False) -> None:
        """Add `.grad` to a window's sums. A global one is shared out evenly among the ranks."""
        local, size = local or self.deferring, self.collectives.size
        samples = self.weighed.samples if local else self.weighed.total_samples / size
        total = self._call_total if self._split else self.total_weight
        for number, weight, grads in self._split.parts(
            indices, self.weight if local else total / size
        ):
            sums.of_call(number, samples).add(indices, grads, weight, local)
        if self.backward_calls > 1 and not self._split:
            sums.note_merged_calls()

    def mean(
        self,
        sums: GradSum,
        key: str,
        indices: Sequence[int],
        *,
        local: bool = False,
        begun: Callable[[], Grads | None] | None = None,
    ) -> Grads | None:
        """Empty `sums`, and return their mean over all ranks. None if they have no weight.

        `begun` finishes a reduction of them that is under way.
        """
        local = self._are_local(sums, local)
        if local and sums.later:
            self.agreement.vote(HAS_LATER_CALLS)
        mean = begun() if begun else self.mean_of_call(sums, key, indices, local)
        if self.agreement.take(HAS_LATER_CALLS) if local else sums.later:
            for number, later, share in self._split.later_calls(sums, local):
                term = self.mean_of_call(later, f"{key} call {number}", indices, local)
                mean = add_scaled(mean, term, share)
        return mean

    def mean_of_call(
        self, sums: GradSum, key: str, indices: Sequence[int], local: bool = True
    ) -> Grads | None:
        if local:
            return self.begin_mean(sums, key, sums.take).finish(sums.indices()).select(indices)
        parameters = [self.index.parameters[index] for index in indices]
        return sums.take_mean(indices, parameters) if sums.weight else None

    def begin_mean(self, sums: GradSum, key: str, take: Take) -> Reduction:
        return self.reducer.begin(key, sums.weight, sums.unit, take)

    def reduce(self, key: str) -> None:
        """Make every `.grad` global."""
        if total := self._finish(*self._begin(key)):
            self.total_weight = self.total_weight or total

    def end_observation(self) -> None:
        """After a batch, once each optimizer has had a whole window."""
        if self._policy.may_stop_observing(self.batch.index):
            self._policy = replace(self._agreed_policy(), observes_until=None)

    def observe_until(self, batch: int) -> None:
        if not self.alone:
            self._policy = replace(self._policy, observes_until=batch)

    def track(self, owner: str, parameters: Sequence[Tensor]) -> list[int]:
        """Number an optimizer's parameters. New ones may come with this rank's gradient."""
        newcomers = self.index.add(self.index.name(owner, parameters), owner)
        if newcomers and self.backward_calls and not self.alone:
            self._ledger.note_assigned(newcomers)
        return self.index.numbers_of(parameters)

    def keep_only(self, parameters: Iterable[Tensor]) -> None:
        """Let go of all other parameters that no model has. The rest are numbered anew."""
        self._forget_all()
        self.index.keep_only(parameters)
        self.reducer.start_over()

    def note_zeroed(self, indices: Iterable[int]) -> None:
        if not self.alone:
            self._ledger.forget(indices)

    @property
    def grad_was_read(self) -> bool:
        """By the trial, since the last backward call."""
        return self._ledger.was_read

    def inspect_gradients(self) -> tuple[bool, str]:
        line = self._ledger.line if self._ledger.was_read else ""
        self.drain_accesses()
        grads = get_grads(self.index.parameters[index] for index in self._ledger.unreduced)
        return any(grad is not None for grad in grads), line

    def drain_accesses(self) -> None:
        if not (usage := self._ledger.drain()):
            return
        self.agreement.vote(usage)
        known = {
            "who": self._ledger.line,
            "batch": self.batch.index,
            "setting": self._policy.setting,
        }
        if self.deferring:
            text = _LATE_USE if self._policy.setting == "auto" else _LOCAL_USE
            self.agreement.tell("late use", text.format(**known))
        elif usage is GradUsage.EDITS and not self._policy.expects_edits:
            self.index.suspect(_LATE_EDIT.format(**known))

    def state_dict(self) -> dict[str, Any]:
        policy = self._agreed_policy()
        return self.reducer.state_dict() | {
            "on_probation": policy.observes_until is not None,
            "habits": int(policy.usage),
            "carried": self._ledger.unzeroed(),
            "splits": bool(self.agreement.decided(SPLITS)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        observes_until = 0 if state["on_probation"] else None
        self._policy = ReducePolicy(
            self._policy.setting, GradUsage(state["habits"]), observes_until
        )
        self._ledger.carry(state["carried"])
        self.reducer.load_state_dict(state)
        if state.get("splits"):
            self.agreement.vote(SPLITS)
        self.agreement.poll()

    def _are_local(self, sums: GradSum, local: bool) -> bool:
        return local or sums.is_local or self.deferring

    def _note_total(self, total: float) -> None:
        self._call_total, self.total_weight = total, total or self.total_weight

    def _follow_resizing(self) -> None:
        if resized := self.reducer.layout.outgrown():
            self.reducer.start_over()
            equalize(self.collectives, self.index.name("", resized))

    def _updated_policy(self) -> ReducePolicy:
        return self._policy.having_seen(self.agreement.decided(GradUsage.EDITS))

    def _agreed_policy(self) -> ReducePolicy:
        """With all that any rank has seen so far, at the price of a message."""
        self.drain_accesses()
        self.agreement.poll()
        return self._updated_policy()

    def _forget_all(self) -> None:
        self.drain_accesses()
        self._ledger.forget(range(len(self.index.parameters)))
        self._ledger.note_reduced()

    def _reduce_edits(self) -> None:
        self.drain_accesses()
        if self._ledger.was_edited and not (self.alone or self.deferring):
            self.reduce("assigned")

    def _share_zeros(self) -> None:
        """A gradient of zeros that only some ranks have would move only their weights."""
        parameters = self.index.parameters
        grads = enumerate(get_grads(parameters))
        mine = {index for index, grad in grads if grad is not None and not grad.is_sparse}
        for index in set().union(*self.collectives.allgather_object(mine)) - mine:
            set_grad(parameters[index], zeros_for(parameters[index]))

    def _begin(
        self, key: str, keep_graph: bool = False
    ) -> tuple[Reduction, dict[int, Tensor | None]]:
        """A reduction of `.grad`, and what it has taken from there, by parameter."""
        parameters = self.index.parameters
        taken: dict[int, Tensor | None] = {}

        def take(indices: Sequence[int]) -> Grads:
            grads = [get_grad(parameters[index]) for index in indices]
            for index in indices:
                set_grad(parameters[index], None)
            taken.update(zip(indices, grads, strict=True) if keep_graph else dict.fromkeys(indices))
            return grads

        self._unfinished = self.reducer.begin(key, self.weight, self.weight, take)
        return self._unfinished, taken

    def _finish(self, reduction: Reduction, taken: dict[int, Tensor | None]) -> float:
        """Put the reduction's result into `.grad`, and return the weight of all ranks."""
        parameters, ledger, self._unfinished = self.index.parameters, self._ledger, None
        # Re-entrant checkpointing can add to a shared weight's gradient after it has been sent.
        late = {i: grad for i in taken if (grad := get_grad(parameters[i])) is not None}
        pending = [i for i in ledger.unreduced if i in taken or get_grad(parameters[i]) is not None]
        ledger.note_reduced()
        reduced = reduction.finish(pending, sent_too_early=bool(late))
        for index, grad in reduced.grads.items():
            set_grad(parameters[index], on_graph_of(taken[index], grad))
        if reduced.sent_too_early:
            for index, grad in late.items():
                sent = reduced.grads[index]
                set_grad(parameters[index], grad if sent is None else sent.add_(grad))
            ledger.note_assigned(late)
            self.reduce("late")
        return reduced.weight
