"""Watches and bends the torch operations of `train_batch`, from below autograd and autocast."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from harness.callers import user_line
from harness.torch_internals import TorchDispatchMode, schema, tree_leaves, tree_map
from harness.training.batch_norm import BatchNormCall, intercept_batch_norm
from harness.verify.trace import ForwardOperation, RunSpec

_NARROW = (torch.float32, torch.bfloat16, torch.float16)
_SUMS = {"mm", "addmm", "bmm", "baddbmm", "mv", "convolution", "convolution_backward", "sum"}
_DROPOUT_RATES = ("dropout_p", "dropout")

# What stands in for each kind of draw. Any value will do that it could have given every sample.
_CONSTANTS: dict[str, Callable[[Tensor, dict[str, Any]], Any]] = {
    "bernoulli": lambda out, _: out.fill_(1),
    "exponential": lambda out, _: out.fill_(1),
    "normal": lambda out, given: out.zero_().add_(given.get("mean", 0)),
    "rand": lambda out, _: out.fill_(0.5),
    "randint": lambda out, given: out.fill_((given.get("low", 0) + given["high"] - 1) // 2),
    "randn": lambda out, _: out.fill_(0.5),
    "randperm": lambda out, _: out.copy_(torch.arange(len(out))),
    "uniform": lambda out, given: out.fill_((given.get("from", 0) + given.get("to", 1)) / 2),
}


def widen(value: Any) -> Any:
    """A floating tensor, or the name of its type, as float64. Anything else stays as it is."""
    if isinstance(value, Tensor):
        return value.double() if value.dtype in _NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value


class Operations(TorchDispatchMode):
    """Under `run.float64`, even `x.float()` gives float64, and autocast has nothing to cast."""

    supports_higher_order_operators = True

    def __init__(self, run: RunSpec, is_paused: Callable[[], bool], on_draw: Callable[[], None]):
        """`on_draw` is told of each random operation of training."""
        super().__init__()
        self._run, self._is_paused, self._on_draw = run, is_paused, on_draw
        self._jitter = torch.Generator().manual_seed(0)
        self.recorded: list[ForwardOperation] | None = None
        """While this is a list, the operations are added to it."""
        self._makers = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten" or self._is_paused():
            return func(*args, **kwargs)
        result = self._run_bent(func, args, kwargs)
        if self.recorded is not None:
            self._record(self.recorded, func, args, result)
        return result

    def _record(self, recorded: list[ForwardOperation], func: Any, args: Any, result: Any) -> None:
        given = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if not (made := [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]):
            return
        name = func.overloadpacket.__name__.removesuffix("_")
        inputs = [self._makers[tensor] for tensor in given if tensor in self._makers]
        is_learned = any(tensor.requires_grad for tensor in given)
        is_on_first = name in ("flip", "roll") and args[-1] == [0]
        self._makers.update(dict.fromkeys(made, len(recorded)))
        shape = () if made[0].is_nested else tuple(made[0].shape)
        recorded.append(ForwardOperation(name, user_line(), inputs, shape, is_learned, is_on_first))

    def _run_bent(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # A copy in place of what is viewed or written would break the tie to it.
        if self._run.float64 and not (func.is_view or schema(func).is_mutable):
            args, kwargs = tree_map(widen, (args, kwargs))
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._draw(func, args, kwargs)
        result = func(*args, **kwargs)
        if self._run.jittered and func.overloadpacket.__name__ in _SUMS:
            for tensor in tree_leaves(result):
                self._round_otherwise(tensor)
        return result

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        names = [argument.name for argument in schema(func).arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        name = func.overloadpacket.__name__.rstrip("_").removesuffix("_like")
        rates = ["p"] if name == "native_dropout" else [n for n in names if n in _DROPOUT_RATES]
        # Fused attention and RNNs are tagged as random whatever their dropout is.
        is_idle = given.get("train") is False or (rates and not given.get(rates[0]))
        initialises = schema(func).is_mutable and isinstance(args[0], nn.Parameter)
        if is_idle or initialises:
            return func(*args, **kwargs)
        self._on_draw()
        if not self._run.deterministic:
            return func(*args, **kwargs)
        if rates:
            given[rates[0]] = 0.0
            args = [given[name] for name in names[: len(args)]]
            return func(*args, **{name: given[name] for name in kwargs})
        result = func(*args, **kwargs)
        if name in _CONSTANTS:
            _CONSTANTS[name](result, given)
        return result

    def _round_otherwise(self, tensor: Any) -> None:
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and not tensor.is_sparse:
            ulps = torch.randint(-1, 2, tensor.shape, generator=self._jitter, dtype=torch.int8)
            tensor.addcmul_(tensor.clone(), ulps.to(tensor), value=torch.finfo(tensor.dtype).eps)


def watching_batch_norm(on_use: Callable[[], Any], *, frozen: bool) -> AbstractContextManager[None]:
    """Tell of each use of a batch's statistics. If `frozen`, use the running ones instead."""

    def normalise(call: BatchNormCall, original: Callable[..., Tensor]) -> Tensor:
        on_use()
        if frozen and call.running_mean is None:
            zeros = call.input.new_zeros(call.input.shape[1])
            call = call._replace(running_mean=zeros, running_var=zeros + 1)
        return original(*call._replace(training=not frozen))

    return intercept_batch_norm(normalise)
