"""Starts every piece from the batch's buffers, and averages what the pieces make of them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from harness.collectives.base import as_bytes
from harness.optim.checks.audit import STATISTICS
from harness.optim.pieces.tree import Terms
from harness.optim.replicas import fingerprint
from harness.torch_internals import buffers_of


class _Kept(NamedTuple):
    """A module's buffer at the start: the tensor, which may be replaced, and its values."""

    name: str
    module: nn.Module
    key: str
    tensor: Tensor
    values: Tensor

    @property
    def now(self) -> Tensor | None:
        """None for a cache that has grown, which is left to its module."""
        now = getattr(self.module, self.key, None)
        is_alike = now is not None and _form(now) == _form(self.values)
        return now if is_alike else None

    def write(self, values: Tensor) -> None:
        self.tensor.data.copy_(values)
        if getattr(self.module, self.key) is not self.tensor:
            setattr(self.module, self.key, self.tensor)


class BatchBuffers:
    """The models' buffers as they were when this was made."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        modules = {m: name for n, model in enumerate(models) for name, m in _modules(model, n)}
        self._kept = [
            _Kept(f"{name}.{key}", module, key, tensor, tensor.detach().clone())
            for module, name in modules.items()
            for key, tensor in buffers_of(module).items()
            if tensor is not None and not is_lazy(tensor) and tensor.layout is torch.strided
        ]

    @torch.no_grad()
    def take_changes(self, samples: int) -> tuple[Terms, dict[str, bytes]]:
        """Put the buffers back after a piece. Returns its changes, weighted by its samples.

        With them come the fingerprints of those that are not BatchNorm's, by name.
        """
        terms: Terms = {("buffers", 0, "samples"): samples}
        prints = {}
        for place, now in self._changed().items():
            kept = self._kept[place]
            terms["buffers", 0, place] = (_wide(now) - _wide(kept.values)) * samples
            if kept.key not in STATISTICS:
                prints[kept.name] = fingerprint(now)
            kept.write(kept.values)
        return terms, prints

    @torch.no_grad()
    def put_back(self) -> None:
        for place in self._changed():
            self._kept[place].write(self._kept[place].values)

    @torch.no_grad()
    def apply(self, total: Terms) -> None:
        """Add the mean of the pieces' changes."""
        samples = total.pop("samples", 0)
        for place, kept in enumerate(self._kept):
            if place in total:
                mean = _wide(kept.values) + total[place] / samples
                is_whole = not (kept.values.is_floating_point() or kept.values.is_complex())
                kept.write(mean.round() if is_whole else mean)

    def _changed(self) -> dict[int, Tensor]:
        """BatchNorm's statistics are taken to have changed, which spares a wait for the device."""
        changed, doubtful = {}, {}
        for place, kept in enumerate(self._kept):
            if (now := kept.now) is None:
                continue
            if kept.key not in STATISTICS:
                doubtful[place] = now, (_bits(now) != _bits(kept.values)).any()
            elif kept.module.training:
                changed[place] = now
        return changed | {place: now for place, (now, differs) in doubtful.items() if differs}


def _modules(model: nn.Module, number: int) -> Iterator[tuple[str, nn.Module]]:
    return model.named_modules(prefix=f"model_{number}")


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _bits(tensor: Tensor) -> Tensor:
    return as_bytes(tensor.detach().contiguous())


def _wide(tensor: Tensor) -> Tensor:
    is_whole = not (tensor.is_floating_point() or tensor.is_complex())
    return tensor.to(
        torch.promote_types(tensor.dtype, torch.float64 if is_whole else torch.float32)
    )
