"""Runs the engine for a script, which marks no batches and says by itself when to reduce.

One of the engine's batches reaches from one round of steps to the next. The engine is told of no
accumulation, since Horovod's passes add up in `.grad` and are followed by a single `step()`.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from torch import Tensor, nn

from harness.callers import user_line
from harness.collectives import Collectives
from harness.collectives.agreement import Agreement, first_mismatch
from harness.config.models import Optimizations
from harness.errors import HarnessError
from harness.horovod.ranks import Intent, ranks
from harness.horovod.run import enclosing_run
from harness.optim import BatchInfo, Engine, Phase, fingerprint
from harness.torch_internals import BackwardCall, get_grad
from optimizer_registry import Family

# For a rank that has made fewer passes than the others, and must still add its share to theirs.
_NO_PASS = BackwardCall(lambda *_, **__: None, (), (), False, False, ())

_LOCAL_USE = (
    "{line} uses `.grad` while it holds this rank's own passes. Unless that is linear, or only to "
    "log, the result is not the serial loop's. Call `optimizer.synchronize()` first, or set "
    "`backward_passes_per_step=1`, which reduces any number of passes as each is made."
)
_USE_OF_MEAN = (
    "{line} uses `.grad` while it holds the ranks' mean, which `op=Sum` turns into their sum only "
    "in `synchronize()` or `step()`. Call `optimizer.synchronize()` first."
)
_UNEVEN = (
    "{line}: the ranks disagree. Some make a further backward pass, while others have come to "
    "`step()`, `synchronize()` or a collective. All ranks must take the same steps, and may differ "
    "in their passes only up to `backward_passes_per_step`: raise it. For a gradient that one rank "
    "wants for itself, use `torch.autograd.grad`."
)
_ZEROED = (
    "{line}: the ranks disagree. Some have zeroed `.grad` since it was reduced, and would step "
    "without it. To leave out a rank's batch, call `zero_grad()` first and skip `backward()` there."
)
_UNEQUAL = (
    "{name} differs between rank 0 and rank {rank} as training begins, so the next step is not "
    "exact. All ranks go on from rank 0's weights. Call `hvd.broadcast_parameters` before training."
)


@dataclass(eq=False)
class OptimizerEntry:
    """One of the script's optimizers, and what `DistributedOptimizer` was told of it."""

    family: Family
    names: dict[int, str]
    """Its parameters' names, by their `id`."""
    passes_per_step: int
    compresses: bool
    sums: bool
    passes: int = 0
    """Backward passes since its gradients were last synchronized or zeroed."""


@dataclass
class PassRecord:
    """What the backward passes have done since the last `synchronize`."""

    has_reduced: bool = False
    holds_own: bool = False
    """Whether `.grad` has passes of this rank's that were not reduced."""
    kept_graph: bool = False
    """Whether the latest was made with `retain_graph`."""


class ScriptEngine:
    """An `Engine` for a fixed set of optimizers and parameters. All ranks make it together."""

    def __init__(
        self,
        collectives: Collectives,
        entries: Sequence[OptimizerEntry],
        on_backward: Callable[[BackwardCall], None],
    ) -> None:
        self._collectives, self._owners = collectives, owners_among(entries)
        self._agreement = Agreement(collectives, enclosing_run.notify)
        compresses = all(each.compresses for each in self._owners.values())
        settings = Optimizations(reduce="every_backward", gradient_compression=compresses)
        self._engine = engine = Engine(collectives, settings, agreement=self._agreement)
        engine.add_model(model := _Named(entries))
        self.wrapped = {
            each: engine.add_optimizer(f"optimizer_{number}", each.family.optimizer)
            for number, each in enumerate(entries)
        }
        self.record = PassRecord()
        self._stepped: set[OptimizerEntry] = set()
        self._has_read_task = self._reads_tasks = False
        self._tell_if_unequal(model)

        self._batches = _batches(engine, collectives.size, on_backward)
        self._next_batch()
        for _, parameter in model.named_parameters():
            if (grad := get_grad(parameter)) is not None:
                parameter.grad = grad  # The engine sees this, and takes it for the rank's own.
        engine.inspect_gradients()

    def close(self) -> None:
        """Leave torch as it was found. This sends nothing."""
        self._batches.close()

    def is_outdated(self, entries: Iterable[OptimizerEntry]) -> bool:
        """Whether parameters have come or gone, or an error has ended the engine's batch."""
        phase = self._engine.phase
        return (
            owners_among(entries) != self._owners if phase is Phase.BATCH else phase is Phase.IDLE
        )

    def backward(self, call: BackwardCall) -> None:
        """Reduce if this is the last pass that an optimizer expects, or a further one."""
        self.inspect()
        reached = reached_by(call, self._owners)
        for entry in reached:
            entry.passes += 1
        # PCGrad reads each task's gradient between passes that keep the graph. A first step tells.
        may_be_read = call.retain_graph and (self._reads_tasks or not reached <= self._stepped)
        reduces = any(may_be_read or each.passes >= each.passes_per_step for each in reached)
        if reduces:
            self._tally(in_backward=1)
        self._run_pass(call, reduces)
        self.record.kept_graph = call.retain_graph

    def synchronize(self, entry: OptimizerEntry) -> bool:
        """Make `.grad` global where it is not yet. True if any rank has made a pass for it."""
        has_passes = bool(entry.passes) or self.record.holds_own
        while True:
            found = self._tally(
                at_step=1,
                has_passes=has_passes,
                has_gradients=any(get_grad(p) is not None for p in entry.family.parameters()),
                has_own_gradients=self.inspect(),
            )
            if found.in_backward or found.has_own_gradients:
                self._run_pass(_NO_PASS, reduces=True)
            elif self.record.has_reduced and 0 < found.has_gradients < self._collectives.size:
                raise HarnessError(_ZEROED.format(line=user_line()))
            if not found.in_backward:
                break
        entry.passes, self.record = 0, PassRecord()
        return bool(found.has_passes)

    def add_share(self, found: Intent) -> None:
        """Take part in the reduction of a pass that other ranks make and this one does not."""
        self._check_tally(found)
        self.inspect()
        self._run_pass(_NO_PASS, reduces=True)

    def step(self, entry: OptimizerEntry, *args: Any, **options: Any) -> Any:
        """Step on `.grad` as it is. A batch ends once all that step have, or one has twice."""
        result = self.wrapped[entry].step(*args, **options)
        entry.passes = 0
        self._stepped.add(entry)
        if entry in self._unstepped and len(self._unstepped) > 1:
            self._unstepped.remove(entry)
        else:
            self._next_batch()
            enclosing_run.count_step()
        return result

    def inspect(self) -> bool:
        """Note what the script has done with `.grad`. True if some of it may be the rank's own."""
        is_own, line = self._engine.inspect_gradients()
        if line and self.record.holds_own:
            self._agreement.tell("local use", _LOCAL_USE.format(line=line))
        elif line and self.record.has_reduced and any(each.sums for each in self.wrapped):
            self._agreement.tell("use of mean", _USE_OF_MEAN.format(line=line))
        self._has_read_task |= bool(line) and self.record.kept_graph
        return is_own

    def _run_pass(self, call: BackwardCall, reduces: bool) -> None:
        self._engine.run_pass(call, reduces=reduces)
        self.record.has_reduced |= reduces
        self.record.holds_own, _ = self._engine.inspect_gradients()

    def _tally(self, **intent: int) -> Intent:
        self._check_tally(found := ranks.tally(Intent(reads_tasks=self._has_read_task, **intent)))
        return found

    def _check_tally(self, found: Intent) -> None:
        # After one reduction, a rank cannot know if the others have since zeroed what it holds.
        if 0 < found.in_backward < self._collectives.size and self.record.has_reduced:
            raise HarnessError(_UNEVEN.format(line=user_line()))
        self._reads_tasks |= bool(found.reads_tasks)

    def _next_batch(self) -> None:
        next(self._batches)
        self._unstepped = set(self._stepped)

    def _tell_if_unequal(self, model: nn.Module) -> None:
        """The engine is about to give all ranks rank 0's weights, but a forward pass has run."""
        if self._collectives.size > 1:
            named = [(name, p.shape, fingerprint(p)) for name, p in model.named_parameters()]
            by_rank = self._collectives.allgather_object(named)
            are_alike = not first_mismatch([[each[:2] for each in own] for own in by_rank])
            if are_alike and (found := first_mismatch(by_rank)):
                text = _UNEQUAL.format(name=named[found[1]][0], rank=found[0])
                self._agreement.tell("unequal", text)


class _Named(nn.Module):
    """The optimizers' parameters as a model, so that the engine's messages have their names."""

    def __init__(self, entries: Iterable[OptimizerEntry]) -> None:
        super().__init__()
        found = {id(p): (each, p) for each in entries for p in each.family.parameters()}
        self._named: dict[str, Tensor] = {}
        for number, (key, (entry, parameter)) in enumerate(found.items()):
            name = entry.names.get(key, "")
            is_free = name and name not in self._named
            self._named[name if is_free else f"parameter {number} {name}".strip()] = parameter

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, Any]]:
        return iter(self._named.items())


def owners_among(entries: Iterable[OptimizerEntry]) -> dict[int, OptimizerEntry]:
    """By each parameter's `id`, the newest optimizer that has it."""
    return {id(p): each for each in entries for p in each.family.parameters()}


def reached_by(call: BackwardCall, owners: dict[int, OptimizerEntry]) -> set[OptimizerEntry]:
    """The optimizers to whose parameters this backward pass gives a gradient."""
    reached: set[OptimizerEntry] = set()
    everyone = set(owners.values())
    for leaf in call.inputs or call.leaves():
        if owner := owners.get(id(leaf)):
            reached.add(owner)
            if reached == everyone:
                break
    return reached


def _batches(
    engine: Engine, size: int, on_backward: Callable[[BackwardCall], None]
) -> Generator[None, None, None]:
    """Each `next` ends a batch and begins another. As in Horovod, all ranks count alike."""
    with engine.installed(on_backward):
        for index in count():
            with engine.batch(BatchInfo(index, samples=1, total_samples=size)):
                yield
