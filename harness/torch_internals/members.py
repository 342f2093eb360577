"""Private members of torch that are only read or called."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import UsageError

_TESTED_WITH = "2.14.1"
_COMPILED = "_orig_mod"
_ACCUMULATION_HOOKS = attrgetter("_post_accumulate_grad_hooks")


def unsupported(what: str) -> UsageError:
    return UsageError(
        f"torch {torch.__version__} has changed a private part that the harness relies on: {what}. "
        f"Upgrade trial-harness, or install torch=={_TESTED_WITH}."
    )


try:
    from torch.distributed import _functional_collectives
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._pytree import tree_any_only as tree_any_only
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map as tree_map
    from torch.utils._pytree import tree_map_only as tree_map_only
    from torch.utils.data._utils import signal_handling

    _GRAD: Any = inspect.getattr_static(torch._C.TensorBase, "grad")
except (ImportError, AttributeError) as error:
    raise unsupported(str(error)) from error

functional_collectives = _functional_collectives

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


def is_vmapped(tensor: Tensor) -> bool:
    return torch._C._functorch.is_batchedtensor(tensor)


def hook_tables(tensor: Tensor) -> list[dict[int, Any]]:
    """The hooks on a tensor's gradient, by their ids. Changing a table changes what is run."""
    return [
        table for table in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if table
    ]


def count_accumulation_hooks(tensors: Iterable[Tensor]) -> int:
    return sum(map(len, filter(None, map(_ACCUMULATION_HOOKS, tensors))))


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own, also those that are None, which `named_buffers` leaves out."""
    return dict(module._buffers)


def module_hooks(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        for table in (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks):
            yield from table.values()


def uncompiled(value: Any) -> Any:
    """The module inside what `torch.compile` returned. Anything else is returned as it is."""
    while isinstance(value, nn.Module) and _COMPILED in value._modules:
        value = value._modules[_COMPILED]
    return value


def uncompiled_name(name: str) -> str:
    """A dotted name, without the step that `torch.compile` adds at each module that it wraps."""
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def renamed_like(state: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """A state dict under the names that `model` has, whichever of the two was compiled."""
    modules = model.named_modules(remove_duplicate=False)
    prefixes = {uncompiled_name(name): name for name, _ in modules}

    def rename(name: str) -> str:
        prefix, dot, last = uncompiled_name(name).rpartition(".")
        return f"{prefixes[prefix]}.{last}" if prefixes.get(prefix) else prefix + dot + last

    renamed: Any = OrderedDict((rename(name), value) for name, value in state.items())
    if (versions := getattr(state, "_metadata", None)) is not None:
        renamed._metadata = {prefixes.get(uncompiled_name(n), n): v for n, v in versions.items()}
    return renamed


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
