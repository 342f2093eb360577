"""Ready-made values for `step_optimizer(clip_grads=)`."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class ClipGradsL2Norm:
    """Scales the gradient down to this norm."""

    clip_value: float

    def __call__(self, parameters: list[Tensor]) -> None:
        nn.utils.clip_grad_norm_(parameters, self.clip_value)


@dataclass(frozen=True)
class ClipGradsL2Value:
    """Clamps each element of the gradient to this magnitude."""

    clip_value: float

    def __call__(self, parameters: list[Tensor]) -> None:
        nn.utils.clip_grad_value_(parameters, self.clip_value)
