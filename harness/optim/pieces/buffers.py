"""Starts every piece from the batch's buffers, and averages what the pieces make of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from harness.collectives.base import as_bytes
from harness.optim.checks.audit import BATCH_NORM_BUFFERS
from harness.optim.pieces.tree import Terms
from harness.optim.replicas import fingerprint
from harness.torch_internals import buffers_of


class _Kept(NamedTuple):
    """A module's buffer at the start: the tensor, which may be replaced, and its values."""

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

    @property
    def origin(self) -> Tensor:
        """What changes are measured from. A running minimum, say, begins at infinity."""
        return _wide(self.values).nan_to_num(0, 0, 0)

    def write(self, values: Tensor) -> None:
        self.tensor.data.copy_(values)
        if getattr(self.module, self.key) is not self.tensor:
            setattr(self.module, self.key, self.tensor)


class BatchBuffers:
    """The models' buffers as they were when this was made."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._kept: dict[str, _Kept] = {}
        self._lazy_statistics: dict[str, tuple[nn.Module, str, Tensor]] = {}
        for module, prefix in _named_modules(models).items():
            for key, tensor in buffers_of(module).items():
                if tensor is None or tensor.layout is not torch.strided:
                    continue
                name = f"{prefix}.{key}"
                if not is_lazy(tensor):
                    self._kept[name] = _Kept(module, key, tensor, tensor.detach().clone())
                elif key in BATCH_NORM_BUFFERS:
                    self._lazy_statistics[name] = module, key, tensor

    @torch.no_grad()
    def take_changes(self, samples: int) -> tuple[Terms, dict[str, bytes]]:
        """Put the buffers back after a piece. Returns its changes, weighted by its samples.

        With them come the fingerprints of those that are not BatchNorm's, by name.
        """
        terms: Terms = {("buffers", 0, "samples"): samples}
        fingerprints = {}
        for name, now in self._changed().items():
            kept = self._kept[name]
            terms["buffers", 0, name] = (_wide(now) - kept.origin) * samples
            if kept.key not in BATCH_NORM_BUFFERS:
                fingerprints[name] = fingerprint(now)
            kept.write(kept.values)
        return terms, fingerprints

    @torch.no_grad()
    def put_back(self) -> None:
        for name in self._changed():
            self._kept[name].write(self._kept[name].values)

    @torch.no_grad()
    def apply(self, total: Terms) -> None:
        """Add the mean of the pieces' changes."""
        samples = total.pop("samples", 0)
        for name, kept in self._kept.items():
            if name in total:
                mean = kept.origin + total[name] / samples
                kept.write(mean.round() if _is_integral(kept.values) else mean)

    def _changed(self) -> dict[str, Tensor]:
        """BatchNorm's statistics are taken to have changed, which spares a wait for the device."""
        self._keep_new_statistics()
        changed, doubtful = {}, {}
        for name, kept in self._kept.items():
            if (now := kept.now) is None:
                continue
            if kept.key in BATCH_NORM_BUFFERS:
                changed[name] = now
            else:
                doubtful[name] = now, (_bits(now) != _bits(kept.values)).any()
        return changed | {name: now for name, (now, differs) in doubtful.items() if differs}

    def _keep_new_statistics(self) -> None:
        """A lazy BatchNorm has begun with a mean of 0 and a variance of 1, inside a piece."""
        for name, (module, key, tensor) in self._lazy_statistics.items():
            if not (name in self._kept or is_lazy(tensor)):
                values = torch.full_like(tensor, int(key == "running_var"))
                self._kept[name] = _Kept(module, key, tensor, values)


def _named_modules(models: Sequence[nn.Module]) -> dict[nn.Module, str]:
    return {
        module: name
        for number, model in enumerate(models)
        for name, module in model.named_modules(prefix=f"model_{number}")
    }


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _bits(tensor: Tensor) -> Tensor:
    return as_bytes(tensor.detach().contiguous())


def _is_integral(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _wide(tensor: Tensor) -> Tensor:
    least = torch.float64 if _is_integral(tensor) else torch.float32
    return tensor.to(torch.promote_types(tensor.dtype, least))
