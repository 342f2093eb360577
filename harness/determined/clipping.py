"""Ready-made values for `step_optimizer(clip_grads=)`."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class ClipGradsL2Norm:
    clip_value: float

    def __call__(self, parameters: list[Tensor]) -> None:
        nn.utils.clip_grad_norm_(parameters, self.clip_value)


@dataclass(frozen=True)
class ClipGradsL2Value:
    clip_value: float

    def __call__(self, parameters: list[Tensor]) -> None:
        nn.utils.clip_grad_value_(parameters, self.clip_value)
