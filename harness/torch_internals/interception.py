"""The two places where the harness listens to torch: backward calls, and uses of `.grad`.

Hooks on parameters can do neither job: they miss a backward that reaches no parameter on one rank,
fire again inside a re-entrant backward, and cannot see edits through `.data`.
"""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from harness.torch_internals.members import get_grad, set_grad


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

    @property
    def is_plain(self) -> bool:
        """Whether autograd itself adds each gradient to `.grad`, in place."""
        return not (self.create_graph or torch._dynamo.compiled_autograd.compiled_autograd_enabled)

    def losses(self) -> list[Tensor]:
        return [root for root in self.roots if isinstance(root, Tensor) and root.numel() == 1]

    def nodes(self) -> Iterator[Any]:
        """The graph's, nearest first."""
        edges = (get_gradient_edge(r) if isinstance(r, Tensor) else r for r in self.roots)
        seen = set(waiting := deque(edge.node for edge in edges))
        while waiting:
            yield (node := waiting.popleft())
            for following, _ in node.next_functions:
                if following is not None and following not in seen:
                    seen.add(following)
                    waiting.append(following)

    def leaves(self) -> Iterator[Tensor]:
        """Every tensor in whose `.grad` this call is seen to accumulate."""
        return (node.variable for node in self.nodes() if hasattr(node, "variable"))

    def trains_only_copies(self, is_tracked: Callable[[Tensor], bool]) -> bool:
        """Whether it reaches a model, but no tracked tensor. A lone dummy leaf is no model."""
        others: list[Tensor] = []
        for node in self.nodes():
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                return False  # A re-entrant checkpoint hides its parameters.
            if (leaf := getattr(node, "variable", None)) is not None:
                if is_tracked(leaf):
                    return False
                others.append(leaf)
        return len(others) > 1 or any(isinstance(leaf, nn.Parameter) for leaf in others)

    def scale(self, factor: float | Tensor) -> None:
        self.seeds = [None if seed is None else seed * factor for seed in self.seeds]


class GradCall(NamedTuple):
    """One outermost `autograd.grad`."""

    retain_graph: bool
    create_graph: bool
    inputs: Sequence[Any]


@contextmanager
def intercept_backward(
    handle: Callable[[BackwardCall], None], note: Callable[[GradCall], None] = lambda _: None
) -> Iterator[None]:
    """Hand every outermost backward call to `handle`, which must run it."""
    autograd: Any = torch.autograd
    engine = autograd._engine_run_backward

    def run(*args: Any, **options: Any) -> Any:
        if torch._C._current_graph_task_id() == -1:  # Re-entrant checkpointing runs inside a task.
            if options.get("accumulate_grad"):
                return handle(BackwardCall(engine, *args))
            note(GradCall(*args[2:5]))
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
_CARRYING_MODULES = ("torch._", "torch.fx", "torch.nn.modules", "torch.utils", "harness.optim")
_RESCALING_MODULES = ("torch.nn.utils.clip_grad", "torch.amp.grad_scaler")


@contextmanager
def watch_grad(
    is_watched: Callable[[Tensor], bool], note: Callable[[Tensor, GradAccess], None]
) -> Iterator[None]:
    """Call `note` before each read or write of a watched tensor's `.grad`. May be nested."""

    @_never_compiled
    def read(tensor: Tensor) -> Tensor | None:
        if is_watched(tensor):
            note(tensor, _access_by(sys._getframe(1)))
        return get_grad(tensor)

    @_never_compiled
    def write(tensor: Tensor, grad: Tensor | None = None) -> None:
        if is_watched(tensor):
            note(tensor, GradAccess.ZEROES if grad is None else _access_by(sys._getframe(1)))
        set_grad(tensor, grad)

    tensor_class: Any = Tensor
    outer = vars(Tensor).get("grad")
    tensor_class.grad = property(read, write, write)
    try:
        yield
    finally:
        if outer:
            tensor_class.grad = outer
        else:
            del tensor_class.grad


def _never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, but with no wrapper to slow each call and hide its caller."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def _access_by(caller: FrameType) -> GradAccess:
    """Only torch's own code is known. Anybody else's may do anything, whatever it is called."""
    if caller.f_code in _ZERO_GRADS:
        return GradAccess.ZEROES
    module = caller.f_globals.get("__name__", "")
    if module.startswith(_CARRYING_MODULES):
        return GradAccess.CARRIES
    return GradAccess.RESCALES if module.startswith(_RESCALING_MODULES) else GradAccess.UNKNOWN
