"""The two places where the harness listens to torch: backward calls, and uses of `.grad`.

Hooks on parameters cannot do either job. They miss a backward that reaches no parameter on one
rank, fire again inside a re-entrant backward, and know nothing of edits through `.data`.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from harness.optim.gradients import get_grad, set_grad


@dataclass(slots=True)
class BackwardCall:
    """One outermost `backward()`, however it was spelled, not yet run."""

    engine: Callable[..., Any]
    roots: Sequence[Any]
    seeds: Sequence[Tensor | None]
    retain_graph: bool
    create_graph: bool
    inputs: Sequence[Any]

    def run(self) -> None:
        self.engine(
            self.roots,
            tuple(self.seeds),
            self.retain_graph,
            self.create_graph,
            self.inputs,
            allow_unreachable=True,
            accumulate_grad=True,
        )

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


# These need the global gradient, and leave it equal on all ranks.
_SAME_ON_ALL_RANKS = ("torch.nn.utils.clip_grad", "torch.amp.grad_scaler")
# These look at `.grad` only to copy, move or trace its tensor.
_INCIDENTAL = ("torch._", "torch.fx", "torch.nn.modules", "torch.utils")


class GradWatch:
    """Notes what the trial's own code does with `.grad`. Parameters are known by their `id`."""

    def __init__(self, is_tracked: Callable[[int], bool], settle: Callable[[], None]) -> None:
        """`settle` is called when torch needs gradients that the trial has touched to be global."""
        self._is_tracked, self._settle = is_tracked, settle
        self.listening = False
        self.zeroed: set[int] = set()
        self.was_read = False
        self._touched: dict[int, tuple[Tensor, Tensor | None, int]] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        def read(tensor: Tensor) -> Tensor | None:
            if self.listening:
                self._note(tensor)
            return get_grad(tensor)

        def write(tensor: Tensor, grad: Tensor | None = None) -> None:
            if self.listening:
                self._note(tensor, clears=grad is None)
            set_grad(tensor, grad)

        tensor_class: Any = Tensor
        tensor_class.grad = property(read, write, write)
        try:
            yield
        finally:
            del tensor_class.grad

    def take_touched(self) -> tuple[list[int], bool]:
        """The parameters touched since the last call, and whether any visibly changed."""
        touched, self._touched = self._touched, {}
        edited = False
        for parameter, earlier, version in touched.values():
            grad = get_grad(parameter)
            edited |= grad is not None and (grad is not earlier or grad._version != version)
        return list(touched), edited

    def _note(self, parameter: Tensor, clears: bool = False) -> None:
        key = id(parameter)
        if not self._is_tracked(key):
            return
        caller = sys._getframe(2)
        module = caller.f_globals.get("__name__", "")
        if clears or caller.f_code.co_name == "zero_grad":
            self.zeroed.add(key)
        elif not module.startswith(_INCIDENTAL):
            self.was_read = True
            if module.startswith(_SAME_ON_ALL_RANKS):
                if self._touched:
                    self._settle()
            elif key not in self._touched:
                grad = get_grad(parameter)
                self._touched[key] = parameter, grad, 0 if grad is None else grad._version
