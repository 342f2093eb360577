"""All of the private torch API that the harness uses, and a test that it still works as assumed.

The harness must learn of every backward call and of every use of `.grad`. Hooks on parameters can
do neither: they miss a backward that reaches no parameter on one rank, fire again inside a
re-entrant backward, and cannot see edits through `.data`.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from types import FrameType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from harness.errors import UsageError

_TESTED_WITH = "2.14.1"


def _unsupported(what: str) -> UsageError:
    return UsageError(
        f"torch {torch.__version__} has changed a private part that the harness relies on: {what}. "
        f"Upgrade trial-harness, or install torch=={_TESTED_WITH}."
    )


try:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._pytree import tree_any_only as tree_any_only
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map as tree_map
    from torch.utils._pytree import tree_map_only as tree_map_only
    from torch.utils.data._utils import signal_handling

    _GRAD: Any = inspect.getattr_static(torch._C.TensorBase, "grad")
except (ImportError, AttributeError) as error:
    raise _unsupported(str(error)) from error

# Straight to the descriptor, so that `watch_grad` sees the trial's uses and not ours.
get_grad: Callable[[Tensor], Tensor | None] = _GRAD.__get__
set_grad: Callable[[Tensor, Tensor | None], None] = _GRAD.__set__


def version(tensor: Tensor | None) -> int:
    """A count of the tensor's changes in place, other than through `.data`."""
    return 0 if tensor is None else tensor._version


def references(tensors: Sequence[Tensor]) -> list[int]:
    """For each tensor, a number that grows with its holders in Python and in C++."""
    return [sys.getrefcount(tensor) + tensor._use_count() for tensor in tensors]  # type: ignore[attr-defined]


def storage_references(storage: torch.UntypedStorage) -> int:
    """A number that grows with the tensors that share this memory."""
    return torch._C._storage_Use_Count(storage._cdata)


def schema(operator: Any) -> Any:
    """The signature of an operator that a `TorchDispatchMode` was given."""
    return operator._schema


def in_every_loader_worker(callback: Callable[[], object]) -> None:
    """Calls it once torch has set the worker's signal handlers.

    A `worker_init_fn` would miss the loaders that a trial iterates by itself.
    """
    set_torchs_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers() -> None:
        set_torchs_handlers()
        callback()

    signal_handling._set_worker_signal_handlers = set_handlers


# What torch asks of an optimizer: a `GradScaler` just before it steps one, and a scheduler to learn
# whether one has been stepped.
SCALER_QUERY, STEPPED_FLAG = "_step_supports_amp_scaling", "_opt_called"


@dataclass(slots=True)
class BackwardCall:
    """One outermost `backward()`, however it was spelled, that has yet to run."""

    engine: Callable[..., Any]
    roots: Sequence[Any]
    seeds: Sequence[Tensor | None]
    retain_graph: bool
    create_graph: bool
    inputs: Sequence[Any]

    def run(self) -> None:
        arguments = self.roots, tuple(self.seeds), self.retain_graph, self.create_graph, self.inputs
        self.engine(*arguments, allow_unreachable=True, accumulate_grad=True)

    def losses(self) -> list[Tensor]:
        return [root for root in self.roots if isinstance(root, Tensor) and root.numel() == 1]

    def leaves(self) -> Iterator[Tensor]:
        """Every tensor in whose `.grad` this call may accumulate."""
        nodes = [get_gradient_edge(r).node if isinstance(r, Tensor) else r.node for r in self.roots]
        seen = set(nodes)
        while nodes:
            node = nodes.pop()
            if hasattr(node, "variable"):
                yield node.variable
            following = {next_node for next_node, _ in node.next_functions if next_node} - seen
            seen |= following
            nodes += following

    def scale(self, factor: float | Tensor) -> None:
        self.seeds = [None if seed is None else seed * factor for seed in self.seeds]


@contextmanager
def intercept_backward(handle: Callable[[BackwardCall], None]) -> Iterator[None]:
    """Hand every outermost backward call to `handle`, which must run it."""
    autograd: Any = torch.autograd
    engine = autograd._engine_run_backward

    def run(*args: Any, **options: Any) -> Any:
        # `autograd.grad` does not accumulate, and re-entrant checkpointing runs inside a task.
        if options.get("accumulate_grad") and torch._C._current_graph_task_id() == -1:
            return handle(BackwardCall(engine, *args))
        return engine(*args, **options)

    autograd._engine_run_backward = run
    try:
        yield
    finally:
        autograd._engine_run_backward = engine


class GradAccess(Enum):
    """What the code that uses `.grad` is known to do with it."""

    ZEROES = auto()
    CARRIES = auto()
    """Copies, moves or traces it along with its tensor."""
    RESCALES = auto()
    """Clips or unscales it, which leaves equal gradients equal."""
    UNKNOWN = auto()


_ZERO_GRADS = {inspect.unwrap(of.zero_grad).__code__ for of in (nn.Module, torch.optim.Optimizer)}
_CARRYING_MODULES = ("torch._", "torch.fx", "torch.nn.modules", "torch.utils")
_RESCALING_MODULES = ("torch.nn.utils.clip_grad", "torch.amp.grad_scaler")


@contextmanager
def watch_grad(
    is_watched: Callable[[Tensor], bool], note: Callable[[Tensor, GradAccess], None]
) -> Iterator[None]:
    """Call `note` before each read or write of a watched tensor's `.grad`."""

    def read(tensor: Tensor) -> Tensor | None:
        if is_watched(tensor):
            note(tensor, _access_by(sys._getframe(1)))
        return get_grad(tensor)

    def write(tensor: Tensor, grad: Tensor | None = None) -> None:
        if is_watched(tensor):
            note(tensor, GradAccess.ZEROES if grad is None else _access_by(sys._getframe(1)))
        set_grad(tensor, grad)

    tensor_class: Any = Tensor
    tensor_class.grad = property(read, write, write)
    try:
        yield
    finally:
        del tensor_class.grad


def _access_by(caller: FrameType) -> GradAccess:
    """Only torch's own code is known. Anybody else's may do anything, whatever it is called."""
    if caller.f_code in _ZERO_GRADS:
        return GradAccess.ZEROES
    module = caller.f_globals.get("__name__", "")
    if module.startswith(_CARRYING_MODULES):
        return GradAccess.CARRIES
    return GradAccess.RESCALES if module.startswith(_RESCALING_MODULES) else GradAccess.UNKNOWN


@cache
def self_test() -> None:
    """Fail, naming the part, if this torch would let a trial mistrain."""
    checks: dict[str, Callable[[Tensor], bool]] = {
        "torch.autograd._engine_run_backward": _backward_is_intercepted,
        "the callers of Tensor.grad": _accesses_are_recognised,
        "Tensor._version": _changes_are_counted,
        "Tensor._use_count and torch._C._storage_Use_Count": _holders_are_counted,
        f"GradScaler's use of {SCALER_QUERY}": _scaler_asks,
    }
    for part, check in checks.items():
        try:
            # Without the trial's modes, among which is a default device.
            with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.enable_grad():
                parameter = nn.Parameter(torch.ones(2, dtype=torch.float32))
                parameter.grad = torch.ones_like(parameter)
                holds = check(parameter)
        except Exception as error:
            raise _unsupported(f"{part} ({error})") from error
        if not holds:
            raise _unsupported(part)


def _backward_is_intercepted(parameter: Tensor) -> bool:
    calls: list[BackwardCall] = []
    with intercept_backward(calls.append):
        torch.autograd.grad(parameter.sum(), parameter)
        parameter.sum().backward()
    for call in calls:
        call.run()
    return len(calls) == 1 and torch.equal(get_grad(parameter), 2 * parameter)  # type: ignore[arg-type]


def _accesses_are_recognised(parameter: Tensor) -> bool:
    module = nn.ParameterList([parameter])
    uses: dict[GradAccess, Callable[[], object]] = {
        GradAccess.ZEROES: lambda: module.zero_grad(set_to_none=False),
        GradAccess.CARRIES: lambda: copy.deepcopy(module.float()),
        GradAccess.RESCALES: lambda: nn.utils.clip_grad_norm_(parameter, 1.0),
        GradAccess.UNKNOWN: lambda: parameter.grad,
    }
    seen: set[GradAccess] = set()
    with watch_grad(lambda _: True, lambda _, access: seen.add(access)):
        for expected, use in uses.items():
            seen.clear()
            use()
            if seen != {expected}:
                return False
    return True


def _changes_are_counted(parameter: Tensor) -> bool:
    before = version(get_grad(parameter))
    parameter.sum().backward()
    return version(get_grad(parameter)) > before


def _holders_are_counted(parameter: Tensor) -> bool:
    tensors = [torch.zeros_like(parameter)]
    storage = tensors[0].untyped_storage()
    alone, unshared = references(tensors), storage_references(storage)
    set_grad(parameter, tensors[0])
    as_grad = references(tensors)
    set_grad(parameter, None)
    _holders = tensors[0], tensors[0].data
    return as_grad > alone < references(tensors) and storage_references(storage) > unshared


def _scaler_asks(parameter: Tensor) -> bool:
    asked = []

    class Optimizer:
        """Notes which attributes it is asked for."""

        param_groups: ClassVar = [{"params": [parameter]}]

        def __getattr__(self, name: str) -> Any:
            asked.append(name)
            return False if name == SCALER_QUERY else lambda: None

    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(parameter)
    scaler.step(Optimizer())  # type: ignore[arg-type]
    return SCALER_QUERY in asked
