"""`DistributedOptimizer` and `broadcast_optimizer_state`, for an optimizer of any shape."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import horovod.torch as hvd
import torch
from torch import Tensor, nn

from harness.callers import user_line
from harness.errors import UsageError
from harness.horovod.advice import refusal, reworded_errors, unsupported
from harness.horovod.driver import driver
from harness.horovod.passes import OptimizerEntry
from harness.horovod.ranks import ranks
from harness.horovod.run import enclosing_run
from harness.optim import WrappedOptimizer, to_host
from harness.torch_internals import get_grad, is_in_backward
from optimizer_registry import family_of


def DistributedOptimizer(
    optimizer: Any,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = hvd.Compression.none,
    backward_passes_per_step: int = 1,
    op: int = hvd.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: Any = hvd.global_process_set,
) -> Any:
    """Horovod's, but the result holds `optimizer` and does not rebuild it.

    The arguments between `op` and `process_set` only tune messages, which the engine does itself.
    """
    hvd.size()  # It raises Horovod's own error if `init` was not called.
    if op not in (hvd.Average, hvd.Sum):
        name = next((n for n in ("Adasum", "Min", "Max", "Product") if op == getattr(hvd, n)), op)
        raise refusal(f"`op={name}` in an optimizer", "Pass `op=hvd.Average` or `op=hvd.Sum`")
    if process_set is not hvd.global_process_set:
        raise unsupported("ProcessSet")
    if compression not in (hvd.Compression.none, hvd.Compression.fp16):
        raise refusal(
            f"the compression {getattr(compression, '__name__', type(compression).__name__)}",
            "Pass `hvd.Compression.none` or `hvd.Compression.fp16`",
        )
    named = list(named_parameters or ())
    if not all(isinstance(item, tuple) for item in named):
        raise UsageError(
            f"{user_line()}: `named_parameters` takes pairs of a name and a parameter. Pass "
            "`model.named_parameters()`, or leave it out."
        )
    entry = OptimizerEntry(
        family_of(optimizer),
        {id(parameter): name for name, parameter in named},
        _checked_passes(backward_passes_per_step),
        compresses=compression is hvd.Compression.fp16,
        sums=op == hvd.Sum,
    )
    enclosing_run.begin_training()
    driver.add(entry)
    return ScriptOptimizer(_ScriptStepper(entry))


def broadcast_optimizer_state(
    optimizer: Any, root_rank: int, model: nn.Module | None = None
) -> None:
    """Give every rank the root's state and settings. Unlike Horovod's, this takes no step."""
    family = optimizer.family if isinstance(optimizer, ScriptOptimizer) else family_of(optimizer)
    driver.make_way()
    collectives = ranks.collectives_on(torch.device("cpu"))
    if not 0 <= root_rank < collectives.size:
        raise UsageError(
            f"{user_line()}: `root_rank` is {root_rank}, but the ranks are 0 to "
            f"{collectives.size - 1}."
        )
    if collectives.size == 1:
        return
    if collectives.rank == root_rank:
        collectives.broadcast_object(to_host(family.state_dict()), root_rank)
        return
    held = list(family.param_groups)
    family.load_state_dict(collectives.broadcast_object({}, root_rank))
    # torch has made new groups, but a wrapper or a schedule may go on writing to the old ones.
    groups = family.param_groups
    for number, (old, new) in enumerate(zip(held, groups, strict=True)):
        if isinstance(old, dict):
            old.update(new)
            groups[number] = old


class _ScriptStepper:
    """Gives `step()` and `synchronize()` Horovod's meaning."""

    def __init__(self, entry: OptimizerEntry) -> None:
        self.entry, self.family, self.optimizer = entry, entry.family, entry.family.optimizer
        self.skips_synchronize = self._is_summed = False

    @torch.compiler.disable
    def synchronize(self) -> None:
        with reworded_errors():
            if driver.engine().synchronize(self.entry):
                self._is_summed = False
        self._undo_averaging()

    @torch.compiler.disable
    def step(
        self,
        closure: Callable[[], Any] | None,
        clip_grads: None,
        args: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        def evaluate() -> Any:
            assert closure
            loss = closure()
            self._settle()
            return loss * hvd.size() if self.entry.sums and loss is not None else loss

        if is_in_backward():
            raise refusal("a step in a hook", "Step after `backward()` has returned")
        self._settle()
        with reworded_errors():
            result = driver.engine().step(
                self.entry, *args, closure=closure and evaluate, **options
            )
        self._is_summed = False
        return result

    def zero_grad(self, *args: Any, **options: Any) -> None:
        wrapped = driver.running.wrapped if driver.running else {}
        wrapped.get(self.entry, self.optimizer).zero_grad(*args, **options)
        self.entry.passes, self._is_summed = 0, False

    def refresh(self) -> None:
        """The driver looks for new parameters before each pass."""

    def note_foreign_scaler(self) -> None:
        """A `GradScaler` is about to look for an overflow, which all ranks must find alike."""
        self._settle()

    def _settle(self) -> None:
        if not self.skips_synchronize:
            self.synchronize()
        elif self.entry.passes and driver.engine().record.holds_own:
            raise refusal(
                "a step on one rank's own gradient, as in local SGD",
                "Call `optimizer.synchronize()` before a step under `skip_synchronize()`",
            )
        elif self.entry.passes:
            driver.engine().inspect()
        self._undo_averaging()

    def _undo_averaging(self) -> None:
        """For `op=Sum`, once for each gradient however often it is synchronized."""
        if self.entry.sums and not self._is_summed:
            for grad in map(get_grad, self.family.parameters()):
                if grad is not None:
                    grad.mul_(hvd.size())
        self._is_summed = True


class ScriptOptimizer(WrappedOptimizer):
    """What `DistributedOptimizer` returns: the engine's wrapper, with Horovod's methods."""

    _stepper: _ScriptStepper

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, since Horovod returns a subclass of the optimizer's."""
        return type(self._stepper.optimizer)

    @property
    def family(self) -> Any:
        return self._stepper.family

    @property
    def backward_passes_per_step(self) -> int:
        return self._stepper.entry.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._stepper.entry.passes_per_step = _checked_passes(passes)

    def synchronize(self) -> None:
        self._stepper.synchronize()

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        before, self._stepper.skips_synchronize = self._stepper.skips_synchronize, True
        try:
            yield
        finally:
            self._stepper.skips_synchronize = before

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "backward_passes_per_step":
            self.set_backward_passes_per_step(value)
        else:
            super().__setattr__(name, value)


def _checked_passes(passes: int) -> int:
    if passes <= 0:
        raise UsageError(f"{user_line()}: `backward_passes_per_step` is {passes}. Pass 1 or more.")
    return passes
