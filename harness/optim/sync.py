"""What `.grad` holds after a backward call: the global gradient, or for now a rank's own.

Averaging is linear and leaves a global value as it is, so reducing after every backward is right
for any training code. Under accumulation it is also wasteful. The reduction is therefore deferred
to the window's end, but only for a trial that is seen to leave `.grad` alone.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.collectives import Collectives
from harness.config.models import Optimizations
from harness.optim.agreement import Agreement, Vote
from harness.optim.bucket import Bucket
from harness.optim.gradients import Grads, clone, get_grad, get_grads, set_grad, set_grads
from harness.optim.intercept import BackwardCall, GradWatch
from harness.optim.reducer import Reducer, Reduction
from harness.optim.replicas import Roster

_REMEMBERED_CALLS = 32  # a line search may call backward without limit; later calls share a plan

_LATE_USE = (
    "in or shortly before batch {batch} the trial began to use `.grad`, or to carry it from batch "
    "to batch, while it held one rank's gradient. That window is not exact; from here on every "
    "backward is reduced. Set `optimizations.reduce: every_backward` to be exact from the start."
)
_LATE_EDIT = (
    "The trial has begun to change `.grad` through `.data`, which could not be foreseen. "
    "Set `optimizations.reduce: every_backward`."
)


class GradientSync:
    def __init__(
        self, collectives: Collectives, settings: Optimizations, notify: Callable[[str], None]
    ) -> None:
        self.collectives = collectives
        self.roster = Roster(collectives)
        self.agreement = Agreement(collectives)
        self.watch = GradWatch(self.roster.index.__contains__, self._reduce_edits)
        self.reducer = Reducer(
            collectives,
            self.roster,
            self.agreement,
            bucket_bytes=settings.tensor_fusion_threshold * 2**20,
            compress=settings.gradient_compression,
        )
        self._alone = collectives.size == 1
        self._policy = settings.reduce
        self.notify = notify
        self.on_probation = not self._alone
        """Until the first window has ended, nothing is assumed about the trial."""
        self._expects_edits = self._policy == "every_backward"
        self.deferring = False
        self.batch = -1
        self.backward_calls = 0
        self.samples = self.weight = 1.0
        self.total_samples = self.total_weight = 1.0
        self.weights_before_step: set[float] = set()
        self._stepped = self._edited = False
        self._pending: set[int] = set()
        # Parameters with a gradient from this batch, and from an earlier one, not since zeroed.
        self._fresh: set[int] = set()
        self._carried: set[int] = set()

    def begin_batch(self, batch: int, samples: float, total: float, accumulating: bool) -> None:
        self.batch = batch
        self.use_samples(samples, total)
        if self._alone:
            return
        self.hear()
        self._carried |= self._fresh
        self._fresh = set()
        needed = bool(self.agreement.decided & Vote.NEEDS_GLOBAL_GRAD)
        may_defer = self._policy == "once_per_window" or (
            self._policy == "auto" and not self.on_probation and not needed
        )
        if self.deferring and not may_defer:
            self.notify(_LATE_USE.format(batch=batch - 1))
        if self.deferring and not (accumulating and may_defer):
            self._stop_deferring()
        self.deferring = accumulating and may_defer
        if not self._expects_edits and self.agreement.decided & Vote.TOUCHED_GRAD:
            self._expects_edits = True
            self.roster.check_equal(batch, _LATE_EDIT)

    def use_samples(self, samples: float, total: float) -> None:
        """Weigh what follows by this rank's share of a batch."""
        self.samples = self.weight = samples
        self.total_samples = self.total_weight = total
        self.backward_calls = 0
        self._stepped = True

    def end_probation(self) -> None:
        self.hear()
        self.agreement.poll()
        self.on_probation = False
        self._expects_edits |= bool(self.agreement.decided & Vote.TOUCHED_GRAD)

    def weigh(self, weight: float | None) -> None:
        """Start a backward call, whose loss is a mean over `weight` items on this rank."""
        self.agreement.note(self.batch, "backward")
        self.backward_calls += 1
        self.weight = self.samples if weight is None or not self.samples else weight
        if self._stepped:
            self.weights_before_step = set()
            self.total_weight = 0.0
            self._stepped = False
        self.weights_before_step.add(self.weight)

    def backward(self, call: BackwardCall) -> None:
        """Run it, and leave the global gradient in `.grad`."""
        parameters = self.roster.parameters
        # Should no rank have any weight, the call must leave no trace.
        kept = None if self.weight else clone(get_grads(parameters))
        if self._alone:
            call.run()
            total = self.weight
        else:
            total = self._run_and_reduce(call)
        self.total_weight = total or self.total_weight
        if kept is not None and not total:
            set_grads(parameters, kept)

    def backward_locally(self, call: BackwardCall, early: Reduction | None = None) -> None:
        """Run it, sending the buckets of `early`, if given, as they fill."""
        if self._alone:
            self.total_weight = self.weight or self.total_weight
            return call.run()
        self.hear()
        layout, parameters = self.reducer.layout, self.roster.parameters
        layout.observe()
        before = get_grads(parameters)
        versions = [0 if grad is None else grad._version for grad in before]
        produced: set[int] = set()

        def new_among(indices: Iterable[int]) -> list[int]:
            return [
                i
                for i in indices
                if (grad := get_grad(parameters[i])) is not None
                and (grad is not before[i] or grad._version != versions[i])
            ]

        def is_filled(bucket: Bucket) -> bool:
            trainable = [index for index in bucket.indices if parameters[index].requires_grad]
            produced.update(new := new_among(trainable))
            return len(new) == len(trainable)

        layout.on_bucket_filled = (lambda: early.send_while(is_filled)) if early else None
        try:
            call.run()
        finally:
            layout.on_bucket_filled = None
        produced.update(new_among(range(len(parameters))))
        self._pending |= produced
        self._fresh |= produced

    def before_step(self, indices: Sequence[int] = ()) -> None:
        """Make gradients that were assigned by hand global too. `indices` are about to be used."""
        self._stepped = True
        if self._alone:
            return
        self.hear()
        if self._carried and not self._carried.isdisjoint(indices):
            self.agreement.vote(Vote.NEEDS_GLOBAL_GRAD)
        # A use on one rank alone, to log say, must not start a reduction that the others skip.
        expected = self._expects_edits or self.on_probation
        expected |= bool(self.agreement.decided & Vote.TOUCHED_GRAD)
        if not self.deferring and (expected or self._edited):
            self.reduce("assigned")

    def reduce(self, key: str) -> None:
        """Make every `.grad` global."""
        taken: dict[int, Tensor | None] = {}
        if total := self._finish(self._begin(key, taken), taken):
            self.total_weight = self.total_weight or total

    def note_newcomers(self, indices: range) -> None:
        """Parameters that join after a backward come with this rank's gradient."""
        if indices and self.backward_calls and not self._alone:
            self._pending.update(indices)
            self._edited = True

    def keep_only(self, ids: set[int]) -> None:
        """Let go of all other parameters. The rest are numbered anew."""
        self.hear()
        self.forget(range(len(self.roster.parameters)))
        self.roster.keep_only(ids)
        self.reducer.start_over()

    def forget(self, indices: Iterable[int]) -> None:
        """Note that these gradients were zeroed."""
        if not self._alone:
            for known in (self._pending, self._fresh, self._carried):
                known.difference_update(indices)

    def hear(self) -> None:
        """Take in what the watch has seen."""
        watch, index = self.watch, self.roster.index
        if watch.zeroed:
            self.forget([index[key] for key in watch.zeroed])
            watch.zeroed = set()
        if watch.was_read:
            watch.was_read = False
            touched, edited = watch.take_touched()
            self.agreement.vote(Vote.NEEDS_GLOBAL_GRAD | (Vote.TOUCHED_GRAD if touched else 0))
            self._pending.update(index[key] for key in touched)
            self._edited |= edited

    def window_weight(self) -> float:
        """What `.grad` counts for in this rank's sums. A global one is shared out evenly."""
        return self.weight if self.deferring else self.total_weight / self.collectives.size

    def state_dict(self) -> dict[str, Any]:
        self.hear()
        self.agreement.poll()
        habits = self.agreement.decided & (Vote.NEEDS_GLOBAL_GRAD | Vote.TOUCHED_GRAD)
        carried = sorted(self._carried | self._fresh)
        state = {"on_probation": self.on_probation, "habits": habits, "carried": carried}
        return state | self.reducer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.on_probation, self._carried = state["on_probation"], set(state["carried"])
        self.agreement.decided |= state["habits"]
        self.reducer.load_state_dict(state)

    def _reduce_edits(self) -> None:
        self.hear()
        if self._edited and not (self._alone or self.deferring):
            self.reduce("assigned")

    def _stop_deferring(self) -> None:
        """A gradient of zeros that only some ranks have would move only their weights."""
        parameters = self.roster.parameters
        grads = enumerate(get_grads(parameters))
        mine = {index for index, grad in grads if grad is not None and not grad.is_sparse}
        for index in set().union(*self.collectives.allgather_object(mine)) - mine:
            set_grad(parameters[index], torch.zeros_like(parameters[index]))

    def _run_and_reduce(self, call: BackwardCall) -> float:
        key = f"backward {min(self.backward_calls, _REMEMBERED_CALLS)}"
        taken: dict[int, Tensor | None] = {}
        reduction = self._begin(key, taken, keep_graph=call.create_graph)
        overlap = self.reducer.can_overlap(key) and not call.create_graph
        self.backward_locally(call, reduction if overlap else None)
        return self._finish(reduction, taken)

    def _begin(
        self, key: str, taken: dict[int, Tensor | None], keep_graph: bool = False
    ) -> Reduction:
        parameters = self.roster.parameters

        def take(indices: Sequence[int]) -> Grads:
            grads = [get_grad(parameters[index]) for index in indices]
            for index in indices:
                set_grad(parameters[index], None)
            taken.update(zip(indices, grads, strict=True) if keep_graph else dict.fromkeys(indices))
            return grads

        return self.reducer.begin(key, self.weight, take)

    def _finish(self, reduction: Reduction, taken: dict[int, Tensor | None]) -> float:
        parameters = self.roster.parameters
        # Re-entrant checkpointing can add to a shared weight's gradient after it has been sent.
        late = {i: grad for i in taken if (grad := get_grad(parameters[i])) is not None}
        if late:
            self.agreement.vote(Vote.SENT_TOO_EARLY)
        pending = [i for i in self._pending if i in taken or get_grad(parameters[i]) is not None]
        self._pending, self._edited = set(), False
        reduced = reduction.finish(pending)
        for index, grad in reduced.grads.items():
            if grad is not None and (local := taken[index]) is not None and local.requires_grad:
                grad = _WithValue.apply(local, grad)
            set_grad(parameters[index], grad)
        if self.agreement.take(Vote.SENT_TOO_EARLY):
            self.reducer.overlap = False
            for index, grad in late.items():
                sent = reduced.grads[index]
                set_grad(parameters[index], grad if sent is None else sent.add_(grad))
            self._pending.update(late)
            self.reduce("late")
        return reduced.weight


class _WithValue(torch.autograd.Function):
    """The global gradient's value on the local gradient's graph, for `create_graph=True`.

    A penalty on it is then the global one, and the next reduction averages its derivative.
    """

    @staticmethod
    def forward(context: Any, local: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None
