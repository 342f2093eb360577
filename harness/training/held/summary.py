"""Whether a value has changed, at a cost that does not grow with its size."""

import enum
import hashlib
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.errors import HarnessError
from harness.optim import fingerprint
from harness.runs.store.encoding import encode
from harness.torch_internals import version

SCALARS = type(None), bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device
_CONTAINERS = (
    dict,
    OrderedDict,
    Counter,
    defaultdict,
    list,
    tuple,
    torch.Size,
    deque,
    set,
    frozenset,
)
_SAMPLE = 4096  # elements or items
_DEPTH = 8


class Summary:
    """Of tensors, arrays and plain values in any nesting. Large ones are sampled evenly."""

    def __init__(self, value: Any) -> None:
        self.is_plain = True
        """Whether it is all data: no parameter, and no object that may have state of its own."""
        self.items = self.bytes = 0.0
        self.writes = 0
        """As torch has counted them, which finds a change that the sample misses."""
        self._hash = hashlib.blake2b(digest_size=8)
        self._add(value, _SAMPLE, 1.0, 0)
        self.digest = self._hash.hexdigest()
        """The same in any process."""

    @property
    def may_be_sampled(self) -> bool:
        return max(self.items, self.bytes) > _SAMPLE

    def differs_from(self, other: "Summary") -> bool:
        return (self.digest, self.writes) != (other.digest, other.writes)

    def _add(self, value: Any, sample: int, stands_for: float, depth: int) -> None:
        self.items += stands_for
        if type(value) in (str, bytes):
            self._note(value[:: _stride(len(value), sample)])
        elif isinstance(value, SCALARS) and not isinstance(value, enum.Enum):
            self._note(value)
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            self.bytes += value.nbytes * stands_for
            self._note(value.shape, value.flat[:: _stride(value.size, sample)].tobytes())
        elif isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            self.is_plain &= not (value.is_leaf and value.requires_grad)
            self.is_plain &= not isinstance(value, nn.Parameter)
            self._add_tensor(value, sample, stands_for)
        elif type(value) in _CONTAINERS and depth < _DEPTH:
            self._note(type(value).__name__, len(value))
            items = value.items() if isinstance(value, dict) else value
            if isinstance(value, set | frozenset) and len(value) <= sample:
                items = sorted(value, key=repr)
            stride = _stride(len(value), sample)
            is_list = isinstance(value, list)
            chosen = value[::stride] if is_list else list(islice(items, 0, None, stride))
            for item in chosen:
                self._add(item, max(sample // len(chosen), 8), stands_for * stride, depth + 1)
        else:
            self.is_plain = False
            self._note(identity(value))

    def _add_tensor(self, tensor: Tensor, sample: int, stands_for: float) -> None:
        self.writes += 0 if tensor.is_inference() else version(tensor)
        is_odd = tensor.is_meta or tensor.is_quantized or tensor.is_nested
        if tensor.is_sparse:
            self._add([tensor._indices(), tensor._values()], sample, stands_for, 0)
        elif not is_odd and tensor.layout is torch.strided:
            self.bytes += tensor.nbytes * stands_for
            values = tensor.detach().as_subclass(Tensor).resolve_conj().resolve_neg()
            while values.numel() > sample and not values.is_contiguous():  # Reshaping would copy.
                values = values.movedim(values.shape.index(max(values.shape)), 0)[::2]
            values = values.reshape(-1)[:: _stride(values.numel(), sample)]
            copy = values.clone(memory_format=torch.contiguous_format)
            self._note(tensor.shape, fingerprint(copy) if copy.numel() else b"")

    def _note(self, *facts: Any) -> None:
        self._hash.update(repr(facts).encode())


def can_store(value: Any) -> bool:
    try:
        encode(value, "")
    except HarnessError:
        return False
    return True


def identity(value: Any) -> str:
    """What can be said of an object without looking inside it."""
    if isinstance(value, enum.Enum | PurePath | range | slice):
        return repr(value)
    if isinstance(value, type | FunctionType | partial) or hasattr(type(value), "__self__"):
        function = value.func if isinstance(value, partial) else value
        return f"{getattr(function, '__qualname__', '')}{scalars_in(bound_values(value)) or ''}"
    length = len(value) if isinstance(value, list | tuple | deque | set) else ""
    kind = getattr(type(value), "cls_to_become", None) or type(value)  # as a lazy module will
    return f"{kind.__name__}{length}"


def bound_values(function: Any) -> dict[Any, Any]:
    """A partial's arguments, a closure's variables, or a method's object."""
    if isinstance(function, partial):
        return dict(enumerate(function.args)) | function.keywords
    if isinstance(function, MethodType):
        return {"self": function.__self__}
    found = {}
    if isinstance(function, FunctionType):
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # It has no value yet.
                found[name] = cell.cell_contents
    return found


def scalars_in(values: Any) -> dict[Any, Any]:
    items = values.items() if isinstance(values, dict) else ()
    return {key: value for key, value in items if type(value) in (bool, int, float, str)}


def _stride(length: int, sample: int) -> int:
    """Odd, so that it does not keep to one column of a matrix."""
    return length // sample | 1
