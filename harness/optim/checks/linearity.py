"""Notices non-linear work on a gradient that is one rank's, or one batch's of a window.

`autograd.grad` and a parameter's hooks both see such a gradient. Adding it up, scaling it and
assigning it to `.grad` commute with averaging. Taking its norm or clamping it does not.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from harness.callers import user_line
from harness.collectives.agreement import Agreement
from harness.optim.interface import Phase
from harness.optim.layout import Layout
from harness.optim.ledger import GradSnapshot
from harness.optim.phases import Phases
from harness.optim.replicas import ParameterIndex
from harness.torch_internals import GradCall, hook_tables, is_vmapped, tree_leaves

_LINEAR = {
    *("add", "radd", "iadd", "sub", "rsub", "isub", "neg", "sum", "mean", "lerp", "copy", "clone"),
    *("detach", "get", "getitem", "setitem", "to", "type", "type_as", "cpu", "cuda", "float"),
    *("double", "half", "bfloat16", "contiguous", "to_dense", "view", "view_as", "reshape", "t"),
    *("reshape_as", "flatten", "ravel", "unflatten", "squeeze", "unsqueeze", "permute", "expand"),
    *("transpose", "cat", "concat", "stack", "split", "chunk", "unbind", "narrow", "index_select"),
    *("masked_fill", "index_fill", "where", "tril", "triu", "deepcopy", "iter"),
}
_LINEAR_IN_ONE = {"mul", "rmul", "imul", "matmul", "mm", "mv", "dot", "tensordot", "einsum"}
_DIVISIONS = {"div", "truediv", "itruediv"}
_READS_VALUES = {"item", "tolist", "numpy", "__float__", "__bool__", "__array__"}
_IGNORES_VALUES = ("_like", "new_zeros", "new_ones", "new_empty", "isnan", "isinf", "isfinite")

_BATCHES_TO_WAIT = 1000  # for a line that has called `autograd.grad` to call it again
_FROM_GRAD = (
    "{line} does non-linear work on what `autograd.grad` gave for a parameter, which is {part}. "
    "Unless that is the gradient of one sample alone, the result is not the serial loop's. For a "
    "rule between tasks, set `combine:` on the optimizer and call `context.backward(losses)`. "
    "Otherwise call `backward()` and read `.grad`, which covers all ranks, without accumulation."
)
_FROM_HOOK = (
    "{line}: the hook on {name} changes its gradient non-linearly, and sees {part}, so the result "
    "is not the serial loop's. Do that work in `context.step_optimizer(optimizer, clip_grads=...)`"
    " or with `clip:`, which act on the whole step's gradient."
)


class _Tracer(TorchFunctionMode):
    """Follows gradients through linear operations, and notes the line of the first other one."""

    def __init__(self, phases: Phases, is_source: Callable[[Any], bool] | None = None) -> None:
        """`is_source` says, of the inputs of an `autograd.grad`, whether to follow its results."""
        super().__init__()
        self._phases, self._is_source = phases, is_source
        self.followed = WeakIdKeyDictionary()
        self.line: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (torch.compiler.is_compiling() or self.line or self._phases.current is Phase.STEP):
            self._follow(func, args, kwargs or {}, result)
        return result

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        results = _tensors_in(result)
        if func is torch.autograd.grad:
            if self._is_source and self._is_source(args[1] if args[1:] else kwargs["inputs"]):
                self.followed.update(dict.fromkeys(results))
                if any(map(is_vmapped, results)):  # A Jacobian, which cannot be followed out.
                    self.line = user_line()
            return
        used = [tensor for tensor in _tensors_in((args, kwargs)) if tensor in self.followed]
        full_name = getattr(func, "__name__", "")
        name = full_name.removeprefix("_foreach").strip("_")
        if not used or name.endswith(_IGNORES_VALUES):
            return
        if name == "set":  # Once it is in `.grad`, the engine's own rules apply.
            for tensor in used:
                self.followed.pop(tensor, None)
        elif full_name not in _READS_VALUES and self._is_linear(name, args):
            self.followed.update(dict.fromkeys(results))
        elif results or full_name in _READS_VALUES:
            self.line = user_line()

    def _is_linear(self, name: str, args: Sequence[Any]) -> bool:
        followed = [any(tensor in self.followed for tensor in _tensors_in(arg)) for arg in args]
        if name in _DIVISIONS:
            return not any(followed[1:])
        return name in _LINEAR or (name in _LINEAR_IN_ONE and sum(followed) == 1)


class LinearityCheck:
    """Traces one batch for each line that calls `autograd.grad`, and hooks in the audits."""

    def __init__(self, index: ParameterIndex, agreement: Agreement, phases: Phases) -> None:
        self._index, self._agreement, self._phases = index, agreement, phases
        self._traced_lines: set[str] = set()
        self._batches_left = 0
        self._calls: list[tuple[str, bool]] | None = None
        self._traced_hooks: set[int] = set()

    def on_grad(self, call: GradCall) -> None:
        """Of a parameter. The next batch that does the same is traced from its start."""
        line = user_line()
        if self._calls is not None:
            self._calls.append((line, call.retain_graph and not call.create_graph))
        elif line not in self._traced_lines:
            self._batches_left = _BATCHES_TO_WAIT

    def is_due(self) -> bool:
        return self._batches_left > 0

    @contextmanager
    def tracing(self, samples: int, part: str) -> Iterator[None]:
        """Around a batch. `part` says, for a notice, whose gradient the trial sees."""
        tracing_grad = self._tracing_grad(samples, part) if self.is_due() else nullcontext()
        with self._tracing_hooks(part), tracing_grad:
            yield

    @contextmanager
    def _tracing_grad(self, samples: int, part: str) -> Iterator[None]:
        self._batches_left -= 1
        calls = self._calls = []
        try:
            with _Tracer(self._phases, self._index.has_any) as tracer:
                yield
        finally:
            self._calls = None
        if calls and samples:
            self._batches_left = 0
            self._traced_lines.update(line for line, _ in calls)
            # As in MAML: each sample has calls and a graph of its own, which is exact.
            is_by_sample = len(calls) % samples == 0 and not any(shares for _, shares in calls)
            if tracer.line and not (is_by_sample and len(calls) > 1):
                self._agreement.tell("grad", _FROM_GRAD.format(line=tracer.line, part=part))

    @contextmanager
    def _tracing_hooks(self, part: str) -> Iterator[None]:
        with ExitStack() as stack:
            for name, parameter in zip(self._index.names, self._index.parameters, strict=True):
                for table in hook_tables(parameter):
                    for key, hook in table.items():
                        is_ours = isinstance(
                            getattr(getattr(hook, "func", hook), "__self__", 0), Layout
                        )
                        if not (is_ours or key in self._traced_hooks):
                            table[key] = partial(self._run_hook, key, hook, name, parameter, part)
                            stack.callback(_put_back, table, key, hook)
            yield

    def _run_hook(
        self, key: int, hook: Any, name: str, parameter: Tensor, part: str, given: Tensor
    ) -> Any:
        self._traced_hooks.add(key)
        before, tracer = GradSnapshot.of(parameter), _Tracer(self._phases)
        if (gradient := before.grad if given is parameter else given) is not None:
            tracer.followed[gradient] = None
        with tracer:
            result = hook(given)
        if tracer.line and (result is not None or before.has_changed()):
            self._agreement.tell("hook", _FROM_HOOK.format(line=tracer.line, name=name, part=part))
        return result


def _tensors_in(data: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(data) if isinstance(leaf, Tensor)]


def _put_back(table: dict[int, Any], key: int, hook: Any) -> None:
    if key in table:  # It may have removed itself.
        table[key] = hook
