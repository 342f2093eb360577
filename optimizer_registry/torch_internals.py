"""All of torch's private API that the registry uses, other than the documented `_foreach_*`."""

from operator import attrgetter
from typing import Any

import torch
from torch import nn

SCHEDULER_FLAG = "_opt_called"
"""The attribute that torch's schedulers set on an optimizer when it steps."""


def _private(owner: Any, name: str) -> Any:
    try:
        return attrgetter(name)(owner)
    except AttributeError:
        raise ImportError(
            f"torch {torch.__version__} has no {name}, which optimizer_registry needs. "
            "Upgrade trial-harness, or install an earlier torch."
        ) from None


NormBase = _private(torch, "nn.modules.batchnorm._NormBase")
"""The base of every BatchNorm and InstanceNorm, other libraries' included."""

fused_adamw = _private(torch, "_fused_adamw_")


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, this lists a shared child under each of its names."""
    return _private(module, "_modules")


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper, which would add a prefix to every name."""
    return children(module).get("_orig_mod") or module


def loads_as_torch_does(optimizer: Any) -> bool:
    """Whether loading replaces its state whole, and no code but torch's sees what is loaded."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        return False
    methods = optimizer.load_state_dict, optimizer.__setstate__
    hooks = (f"_optimizer_load_state_dict_{when}_hooks" for when in ("pre", "post"))
    is_torchs = all(getattr(method, "__module__", "").startswith("torch.") for method in methods)
    return is_torchs and not any(getattr(optimizer, name, True) for name in hooks)


def leave_unscaling_to_the_scaler(fused: Any) -> None:
    """Make a GradScaler treat a fused optimizer like any other."""
    if isinstance(fused, torch.optim.SGD | torch.optim.Adam):  # These are known to have the flag.
        _private(fused, "_step_supports_amp_scaling")
    fused._step_supports_amp_scaling = False
