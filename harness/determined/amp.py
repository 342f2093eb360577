"""Mixed precision for one module's forward pass."""

from typing import Any

import torch
from torch import Tensor, nn

from harness.torch_internals import tree_map_only
from harness.training.context import Model


def autocasting(module: Model, device: torch.device) -> Model:
    """The module, which from now on computes in float16 and returns float32."""
    # Hooks, because a replaced `forward` would stay bound to this module in a deep copy of it.
    entered: list[torch.autocast] = []

    def enter(module: nn.Module, inputs: Any) -> None:
        entered.append(torch.autocast(device.type, torch.float16).__enter__())

    def leave(module: nn.Module, inputs: Any, output: Any) -> Any:
        entered.pop().__exit__(None, None, None)
        return tree_map_only(Tensor, _widened, output)

    module.register_forward_pre_hook(enter, prepend=True)
    module.register_forward_hook(leave, always_call=True)
    return module


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype is torch.float16 else tensor
