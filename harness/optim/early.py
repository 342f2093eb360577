"""A batch's contribution to its window, made during backward since `step()` is sure to follow."""

from collections.abc import Sequence

from torch import Tensor

from harness.errors import HarnessError
from harness.optim.gradients import Grads, add, add_scaled, get_grads, set_grads
from harness.optim.sync import GradientSync
from harness.optim.window import GradSum
from harness.torch_internals import BackwardCall, set_grad, version

_REPLACED = (
    "in batch {} something began to replace `.grad` during backward, while it held the sum of "
    "several batches. Set `optimizations.reduce: every_backward`."
)
_USED = (
    "{} began to use `.grad` during backward in batch {}, when it did not hold that batch's "
    "gradient alone. If that code affects the weights, that window is not exact; later ones are. "
    "Set `optimizations.reduce: every_backward` to be exact from the start."
)


class EarlyContribution:
    """Lets autograd add straight into the sums, and the window's buckets leave as they fill.

    `in_place` asks for the first, and leaves `.grad` None. `key` asks for the second, and names
    the window's reduction.
    """

    def __init__(
        self,
        sync: GradientSync,
        sums: GradSum,
        parameters: dict[int, Tensor],
        in_place: bool,
        key: str | None,
    ) -> None:
        self._sync, self._sums, self._parameters = sync, sums, parameters
        self._in_place, self._key, self._weight = in_place, key, sync.weight
        sync.contribute(sums, ())
        self._lent = sums.lend(parameters, self._weight) if in_place else {}
        self._unwritten = {i: version(self._lent[i]) for i in self._lent.keys() - sums.indices()}
        self._waiting = set(parameters)
        self._taken: list[int] = []
        self._batch_grads: dict[int, Tensor] = {}
        self._late = GradSum()
        self.reduction = sync.begin_mean(sums, key, self._take) if key else None

    def backward(self, call: BackwardCall) -> None:
        sync = self._sync
        # Parameters outside the optimizer keep their gradients, and may join it with them.
        is_seen = not self._in_place or len(self._parameters) < len(sync.index.parameters)
        with sync.watching_backward():
            sync.backward_locally(call, self.reduction, is_seen)
        if line := sync.use_in_backward:
            sync.agreement.tell("use in backward", _USED.format(line, sync.batch.index))
        if self.reduction:  # so that all ranks have sent alike, should a collective come next
            self.reduction.send_while(lambda _: True)
        # Re-entrant checkpointing can add to a shared weight's gradient after it has been sent.
        if len(self._waiting) < len(self._parameters):
            self._collect(sorted(self._parameters.keys() - self._waiting), self._late)
        self._collect(sorted(self._waiting), self._sums)
        while self._batch_grads:
            index, grad = self._batch_grads.popitem()
            set_grad(self._parameters[index], grad)

    def mean(self) -> Grads | None:
        """Finish the window's reduction."""
        reduction, self.reduction = self.reduction, None  # It points back here.
        assert reduction
        indices, self._late.weight = list(self._parameters), self._sums.weight
        pending = self._taken + self._sums.indices()
        reduced = reduction.finish(pending, sent_too_early=bool(self._late.indices()))
        if not reduced.sent_too_early:
            return reduced.select(indices)
        rest = self._sync.mean_of_call(self._late, f"{self._key} late", indices)
        return add_scaled(reduced.select(indices), rest, 1)

    def _take(self, indices: Sequence[int]) -> Grads:
        self._collect([index for index in indices if index in self._waiting], self._sums)
        sums = self._sums.take(indices)
        self._taken += [i for i, total in zip(indices, sums, strict=True) if total is not None]
        return sums

    def _collect(self, indices: list[int], sums: GradSum) -> None:
        """Move these parameters' gradients from `.grad` into `sums`."""
        parameters = [self._parameters[index] for index in indices]
        grads, terms = get_grads(parameters), {}
        set_grads(parameters, [None] * len(parameters))
        self._waiting.difference_update(indices)
        for index, grad in zip(indices, grads, strict=True):
            if (lent := self._lent.pop(index, None)) is None:
                if grad is not None:
                    terms[index] = grad
            elif grad is not lent:
                raise HarnessError(_REPLACED.format(self._sync.batch.index))
            elif index in self._unwritten and version(grad) != self._unwritten[index]:
                sums.note_written(index)
        sums.add_terms(list(terms), list(terms.values()), self._weight, may_keep=self._in_place)
        for index, term in () if self._in_place else terms.items():
            self._batch_grads[index] = add(self._batch_grads.get(index), term)
