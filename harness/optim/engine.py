"""Runs batches under the gradient rules, for all of a trial's optimizers together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from harness import torch_internals
from harness.collectives import Collectives
from harness.collectives.agreement import Agreement
from harness.config.models import Optimizations
from harness.errors import HarnessError
from harness.optim import gather, gradients, state
from harness.optim.call_order import Follows
from harness.optim.checks.audit import NamedModules
from harness.optim.checks.suite import Checks
from harness.optim.closures import Closure
from harness.optim.gradients import Grads, get_grads, set_grads
from harness.optim.interface import BatchInfo, EngineObserver, ManagedOptimizer, Phase
from harness.optim.phases import Phases
from harness.optim.precision import LossScaler, Precision
from harness.optim.replicas import equalize
from harness.optim.stepper import Stepper
from harness.optim.sync import GradientSync
from harness.optim.update import ClipGrads
from harness.optim.window import AccumulationSchedule
from harness.optim.wrapper import WrappedOptimizer
from harness.torch_internals import STEPPED_FLAG, BackwardCall
from optimizer_registry import OptimizerSpec, Setup

_NOTHING = nullcontext()


class _BackwardRequest(NamedTuple):
    """What `Engine.backward` asks of the call that it is about to intercept."""

    weight: float | None = None
    keep_local: bool = False


class Engine:
    """Makes N ranks and k accumulated batches step as one serial loop. Every rank has one.

        engine = Engine(collectives, Optimizations(aggregation_frequency=4))
        engine.add_model(model)
        optimizer = engine.add_optimizer("main", torch.optim.Adam(model.parameters()))
        engine.prepare()
        with engine.installed():
            for index, (x, y) in enumerate(shares):
                with engine.batch(batch := BatchInfo(index, len(x), global_batch_size)):
                    loss_fn(model(x), y).backward()
                    optimizer.step()
                    optimizer.zero_grad()
            engine.flush(batch)

    All ranks make the same calls. The votes of `agreement` travel with the gradients.
    `forced_frequency` replaces every optimizer's own aggregation frequency.
    """

    sync_type, stepper_type = GradientSync, Stepper

    def __init__(
        self,
        collectives: Collectives,
        settings: Optimizations,
        *,
        agreement: Agreement | None = None,
        forced_frequency: int | None = None,
    ) -> None:
        self._collectives, self._settings = collectives, settings
        self._forced_frequency = forced_frequency
        self._phases = Phases()
        agreement = agreement or Agreement(collectives)
        self._sync = self.sync_type(collectives, agreement, self._phases, settings)
        self._precision = Precision(settings, collectives.device, collectives.rank, self._unscale)
        self._steppers: list[Stepper] = []
        self._request = _BackwardRequest()
        self._is_prepared = False
        self._checks = Checks(self._steppers, self._sync, self._phases)
        self.weight = 1.0
        """What this rank's batch counts for: its samples, or the last `weight` that was given."""
        self.loss_weight: float | None = None
        """The denominator that was found in the batch's loss, if it had one loss with one."""
        self.models = self._sync.index.models
        self.optimizers: Sequence[ManagedOptimizer] = self._steppers
        self.wrapped_optimizers: list[WrappedOptimizer] = []

    # Setting up

    def add_observer(self, observer: EngineObserver) -> None:
        self._phases.add_observer(observer)

    def add_model(self, model: nn.Module) -> None:
        self.models.append(model)
        for observer in self._phases.observers:
            observer.on_model(model)

    def add_optimizer(
        self,
        name: str,
        optimizer: Any,
        *,
        spec: OptimizerSpec | None = None,
        setup: Setup | None = None,
        frequency: int | None = None,
        averages: bool | None = None,
    ) -> WrappedOptimizer:
        """`spec` and `setup` come with a recipe. The last two override the settings."""
        settings = self._settings
        own_frequency = self._forced_frequency or frequency or (spec and spec.aggregation_frequency)
        schedule = AccumulationSchedule(own_frequency or settings.aggregation_frequency)
        averages = settings.average_aggregated_gradients if averages is None else averages
        shared = self._sync, self._precision, self._phases, self._checks.optimizers
        stepper = self.stepper_type(name, optimizer, spec, setup, schedule, averages, *shared)
        if self._is_prepared:
            self._join_midway(stepper)
        self._steppers.append(stepper)
        self.wrapped_optimizers.append(WrappedOptimizer(stepper))
        return self.wrapped_optimizers[-1]

    def add_scaler(self, original: torch.amp.GradScaler) -> LossScaler:
        return self._precision.add_scaler(original)

    def prepare(self) -> None:
        """Give every rank the weights, buffers and optimizer state that rank 0 starts with."""
        self.track_parameters()
        self.equalize_buffers()
        for stepper in self._steppers:
            state.equalize_optimizer(stepper, self._collectives)
            stepper.family.train()
        self._is_prepared = True

    def audit_too(self, modules: NamedModules) -> None:
        """Watch these, which no optimizer trains, for weights that move inside a window."""
        self._checks.audit.other_modules = modules

    @contextmanager
    def installed(
        self, on_backward: Callable[[BackwardCall], None] | None = None
    ) -> Iterator[None]:
        """Listen to torch. Batches run inside this block.

        `on_backward` is for a loop that chooses by itself when to reduce. It gets each backward
        call, to hand to `run_pass`; and `step()` then takes `.grad` as it finds it.
        """
        torch_internals.self_test()
        self._sync.reduces_at_step = on_backward is None
        handle = on_backward or self._on_backward
        with ExitStack() as stack:
            stack.enter_context(torch_internals.intercept_backward(handle, self._checks.on_grad))
            stack.enter_context(self._checks.optimizers.watching())
            stack.callback(lambda: self._sync.reducer.layout.close())
            if not self._sync.alone or any(stepper.tasks for stepper in self._steppers):
                stack.enter_context(self._sync.watching())
            yield

    # Training

    @contextmanager
    def batch(self, batch: BatchInfo) -> Iterator[None]:
        """Around one batch's forward, backward and step calls."""
        steppers = self._steppers
        if len(steppers) > 1:  # A replay would end at another optimizer's step.
            batch = batch._replace(replay=None)
        for stepper in steppers:
            stepper.begin_batch(batch)
        self._recover_from_leak()
        self._sync.begin_batch(batch, any(stepper.accumulates for stepper in steppers))
        self.weight, self.loss_weight = batch.samples, None
        with self._phases.enter(Phase.BATCH):
            checking = self._checks.around(batch) if self._sync.is_averaging else _NOTHING
            with checking, self._precision.autocast():
                yield
            self._end_steppers()
        self._after_steps()

    @property
    def has_worked(self) -> bool:
        """Whether the latest batch has had a backward call or a step."""
        return bool(self._sync.backward_calls) or any(each.has_stepped for each in self._steppers)

    def end_batch(self) -> None:
        """End a batch whose `batch` block was left early, as by `break` in a script's loop."""
        with self._phases.enter(Phase.BATCH):
            self._end_steppers()
        self._after_steps()

    def flush(self, last: BatchInfo) -> None:
        """Step every open window, now that the batch `last` has turned out to be the last."""
        self._sync.stand_at(last)
        for stepper in self._steppers:
            stepper.flush()
        self._after_steps()

    def backward(
        self, loss: Tensor, weight: float | None, *, keep_local: bool = False, **options: Any
    ) -> None:
        """As `loss.backward()`, for a loss that is a mean over `weight` items on this rank."""
        self._request = _BackwardRequest(weight, keep_local)
        if self._phases.current is Phase.IDLE:
            self._sync.weigh_between_batches(weight)
        try:
            loss.backward(**options)
        finally:
            self._request = _BackwardRequest()

    @torch.compiler.disable
    def backward_tasks(
        self, losses: Sequence[Tensor], weight: float | None, retain_graph: bool
    ) -> None:
        """Keep each loss's gradient apart for optimizers that combine. Others get the sum."""
        sync = self._sync
        combining = [(stepper, stepper.tasks) for stepper in self._steppers if stepper.tasks]
        if not combining:
            return self.backward(sum(losses[1:], losses[0]), weight, retain_graph=retain_graph)
        sync.drain_accesses()
        held = [parameter for stepper, _ in combining for parameter in stepper.parameters]
        earlier = get_grads(held)
        by_optimizer: list[list[tuple[Grads, float]]] = [[] for _ in combining]
        try:
            for number, loss in enumerate(losses, 1):
                set_grads(held, [None] * len(held))
                retains = retain_graph or number < len(losses)
                self.backward(loss, weight, keep_local=True, retain_graph=retains)
                for (stepper, _), found in zip(combining, by_optimizer, strict=True):
                    found.append((get_grads(stepper.parameters), sync.weight))
        finally:
            set_grads(held, earlier)
        if self._collectives.size > 1 and not sync.deferring:
            sync.reduce("beside tasks")
        for stepper, tasks in combining:
            tasks.offer(by_optimizer.pop(0))
            if not stepper.accumulates or self._phases.in_closure:
                tasks.contribute(stepper.indices)
                grads = tasks.add_combined(stepper.indices, get_grads(stepper.parameters))
                set_grads(stepper.parameters, grads)

    def step(self, optimizer: Any, closure: Closure | None, clip_grads: ClipGrads | None) -> Any:
        """As a wrapped optimizer's `step`. `clip_grads` is called once for each real step."""
        stepper = self._stepper_of(optimizer, "`step_optimizer`")
        setattr(optimizer, STEPPED_FLAG, True)  # or schedulers warn that they were stepped first
        return stepper.step(closure, clip_grads, (), {})

    def run_pass(self, call: BackwardCall, *, reduces: bool) -> None:
        """Run a backward call, and perhaps reduce `.grad`, with the ranks weighed by samples.

        Ranks need agree only on the passes that reduce.
        """
        sync = self._sync
        with self._phases.enter(Phase.BACKWARD):
            if not reduces:
                return sync.backward_locally(call)
            with sync.backward_call(None, may_split=False):
                sync.backward(call)

    def inspect_gradients(self) -> tuple[bool, str]:
        """Whether any `.grad` may be this rank's own, and the line that has just used one."""
        return self._sync.inspect_gradients()

    def all_gather(self, tensor: Tensor, of_samples: bool = True) -> Tensor:
        """Every rank's rows. Gradients flow back to their owners."""
        rows = gather.all_gather(tensor, self._sync)
        if of_samples:
            self._checks.means.note_gathered(len(rows))
        return rows

    def make_way(self) -> float:
        """Leave nothing in flight. Returns the weight of the latest backward call on this rank."""
        self._sync.make_way()
        return self._sync.weight

    def stop_overlapping(self) -> None:
        """From now on, send buckets only after backward. All ranks call this together."""
        self._sync.reducer.stop_overlapping()

    # Between batches

    @property
    def phase(self) -> Phase:
        return self._phases.current

    @property
    def scaler(self) -> LossScaler | None:
        return self._precision.scaler

    def track_parameters(self) -> None:
        """Take in the parameters that models and optimizers have gained, with rank 0's values."""
        for stepper in self._steppers:
            stepper.refresh()
        self._sync.index.add(self._sync.index.of_models(), owner="")

    def named_parameters(self) -> dict[str, Tensor]:
        """All that are tracked, by the names that checkpoints know them by."""
        return dict(zip(self._sync.index.names, self._sync.index.parameters, strict=True))

    def loose_parameters(self) -> dict[str, Tensor]:
        """Those that an optimizer has but no model does, such as a learnable temperature."""
        in_models = {id(parameter) for _, parameter in self._sync.index.of_models()}
        return {name: p for name, p in self.named_parameters().items() if id(p) not in in_models}

    def check(self, batches: int) -> None:
        """Fail if a loss was not finite, or if the ranks' weights differ after `batches`."""
        self._precision.losses.drain()
        self._recover_from_leak()
        self._checks.audit.report()
        self._sync.agreement.poll()  # A claim may know the cause of what the check would find.
        self.track_parameters()
        self._sync.index.check_equal(batches)

    def equalize_buffers(self) -> None:
        """But for those whose shape differs by rank, as a state for each sample's does."""
        named = self._sync.index.of_models("named_buffers")
        shapes = {(name, None if is_lazy(each) else each.shape) for name, each in named}
        alike = {
            name for name, _ in shapes.intersection(*self._collectives.allgather_object(shapes))
        }
        equalize(self._collectives, [item for item in named if item[0] in alike])

    def autocast(self) -> AbstractContextManager[Any]:
        return self._precision.autocast()

    def state_dict(self) -> tuple[state.State, state.State]:
        """What all ranks share, which is whole on rank 0 only, and what this rank has alone."""
        return state.capture(self._steppers, self._sync, self.scaler, self._settings.reduce)

    def load_state_dict(
        self, shared: state.State, own: Sequence[state.State], same_ranks: bool
    ) -> None:
        """`own` has this rank's state; on other ranks than before, all on rank 0 and else none."""
        state.restore(self._steppers, self._sync, self.scaler, shared, own, same_ranks)

    def seek(self, batches: int, epoch: int) -> None:
        """Go on after `batches`, for a checkpoint that has no state of the engine's."""
        for stepper in self._steppers:
            stepper.window.seek(batches, epoch)

    @torch.compiler.disable
    def _on_backward(self, call: BackwardCall) -> None:
        sync, precision, caller = self._sync, self._precision, self._phases.current
        if caller is Phase.IDLE or (call.inputs and not self._concerns_parameters(call)):
            return call.run()
        if caller is Phase.REPLAY:
            self._steppers[0].closures.note_replayed(call.losses())
        with self._phases.enter(Phase.BACKWARD), precision.autocast(enabled=False):
            if self._is_private(call):
                precision.check_losses(call, sync.batch.index, counts=bool(sync.weighed.samples))
                with self._scaled(call):
                    return call.run()
            request = self._request
            with sync.backward_call(self._weigh(call), may_split=not request.keep_local):
                precision.check_losses(call, sync.batch.index, counts=bool(sync.weight))
                with self._scaled(call):
                    self._run_backward(call, caller)
        for stepper in self._steppers:
            stepper.after_backward()

    def _is_private(self, call: BackwardCall) -> bool:
        """An inner loop on a copy of the model concerns no other rank, and no window."""
        tracked = self._sync.index.numbers
        may_be = self._sync.is_averaging and self._request.weight is None
        return may_be and call.trains_only_copies(lambda leaf: id(leaf) in tracked)

    def _weigh(self, call: BackwardCall) -> float | None:
        sync, weight = self._sync, self._request.weight
        self.weight = sync.weighed.samples and (sync.weighed.samples if weight is None else weight)
        self.loss_weight = None
        if weight is None and sync.is_averaging:
            # Tasks' losses may reach other optimizers too, which get them all at one weight.
            may_count = not self._request.keep_local or all(s.tasks for s in self._steppers)
            weight = self._checks.means.weigh(
                call, sync.weighed, sync.backward_calls + 1, may_count
            )
            self.loss_weight = None if sync.backward_calls else weight
        return weight

    def _join_midway(self, stepper: Stepper) -> None:
        stepper.refresh()
        state.equalize_optimizer(stepper, self._collectives)
        stepper.family.train()
        frequency = stepper.accumulation.frequency
        if alike := [each for each in self._steppers if each.accumulation.frequency == frequency]:
            stepper.window.align_with(alike[0].position)
        if self._phases.current is not Phase.IDLE:
            stepper.begin_batch(self._sync.batch)

    def _recover_from_leak(self) -> None:
        """After a window that was announced as not exact, go on from rank 0's state."""
        if not self._sync.has_leaked:
            return
        self._checks.optimizers.forget_settings()
        equalize(self._collectives, list(self.named_parameters().items()))
        for stepper in self._steppers:
            state.equalize_optimizer(stepper, self._collectives, always=True)

    def _run_backward(self, call: BackwardCall, caller: Phase) -> None:
        sync, steppers = self._sync, self._steppers
        is_local = sync.deferring or self._request.keep_local
        run = partial(sync.backward_locally if is_local else sync.backward, call)
        if len(steppers) != 1 or not (sync.accumulating or sync.deferring):
            return run()
        steppers[0].calls.note(Follows.ANYTHING)
        is_special = self.scaler or steppers[0].tasks or not call.is_plain
        return run() if is_special or caller is not Phase.BATCH else steppers[0].backward(call, run)

    def _scaled(self, call: BackwardCall) -> AbstractContextManager[None]:
        """Under fp16, scale for this call alone, so that the trial only sees true gradients."""
        scaler = self._precision.own_scaler
        return self._scaled_by(scaler.get_scale(), call) if scaler else _NOTHING

    @contextmanager
    def _scaled_by(self, scale: float, call: BackwardCall) -> Iterator[None]:
        index = self._sync.index
        others = (leaf for leaf in call.leaves() if id(leaf) not in index.numbers)
        parameters = [*index.parameters, *others]
        gradients.scale(parameters, scale)
        call.scale(scale)
        yield
        gradients.scale(parameters, 1 / scale)

    def _concerns_parameters(self, call: BackwardCall) -> bool:
        tracked = self._sync.index.numbers
        return any(not isinstance(leaf, Tensor) or id(leaf) in tracked for leaf in call.inputs)

    def _end_steppers(self) -> None:
        self._phases.raise_swallowed()
        for stepper in self._steppers:
            stepper.end_batch(self._steppers)

    def _after_steps(self) -> None:
        steppers = self._steppers
        self._recover_from_leak()
        if scaler := self._precision.own_scaler:
            scaler.update()
        if all(stepper.position.closed for stepper in steppers):
            self._sync.end_observation()
        has_dropped = any(stepper.has_dropped_parameters for stepper in steppers)
        # Sums are kept by number, so replaced parameters are let go only while no window is open.
        if has_dropped and all(stepper.closes_now for stepper in steppers):
            self._sync.keep_only(p for stepper in steppers for p in stepper.parameters)
            for stepper in steppers:
                stepper.renumber()

    def _unscale(self, optimizer: Any, scale: float) -> None:
        self._stepper_of(optimizer, "a wrapped scaler").unscale(scale)

    def _stepper_of(self, optimizer: Any, user: str) -> Stepper:
        for wrapped, stepper in zip(self.wrapped_optimizers, self._steppers, strict=True):
            if optimizer is wrapped:
                return stepper
        raise HarnessError(
            f"{user} needs what `wrap_optimizer` or `build_optimizer` returned, but was given a "
            f"bare {type(optimizer).__name__}."
        )
