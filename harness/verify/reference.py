"""The reference run's tensors. They go to disk, since a large model's would not fit in memory."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from harness.errors import HarnessError
from harness.verify.trace import Gap

_SAMPLED_PER_TENSOR = 512


class ReferenceStore:
    """A folder with one file of tensors for each observation."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        try:
            torch.save({name: dense(t) for name, t in tensors.items()}, self._folder / key)
        except (OSError, RuntimeError) as error:
            raise HarnessError(
                f"cannot write to {self._folder}: {error}. Verifying stores the weights and "
                "gradients of each step. Set TMPDIR to a larger disk, or lower --steps."
            ) from None

    def read(self, key: str) -> dict[str, Tensor] | None:
        if not (path := self._folder / key).exists():
            return None
        return torch.load(path, map_location="cpu", mmap=True, weights_only=True)


def dense(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense()


def sample(tensor: Tensor) -> Tensor:
    """A few of its values, from the same places in any tensor of its shape."""
    flat = dense(tensor).reshape(-1)
    return flat[:: len(flat) // _SAMPLED_PER_TENSOR | 1].to("cpu", torch.float64, copy=True)


def gap(name: str, ours: Tensor | None, theirs: Tensor | None) -> Gap:
    """A missing tensor counts as zeros. One of them must be there."""
    given = [dense(tensor) for tensor in (ours, theirs) if tensor is not None]
    first, last = given[0], given[-1].to(given[0].device)
    if first.shape != last.shape:
        return Gap(name, math.inf, math.inf, _norm(last), last.numel())
    difference = first
    if len(given) == 2:
        # Equal infinities, as in an attention mask, are no difference.
        difference = first.sub(last).masked_fill_(first == last, 0)
    norm = 0.0 if theirs is None else _norm(last)
    largest, distance = _norm(difference, math.inf), _norm(difference)
    return Gap(name, largest, distance, norm if math.isfinite(norm) else 0.0, last.numel())


def overwrite(ours: Tensor, theirs: Tensor) -> None:
    if ours.is_sparse:
        ours.copy_(theirs.to(ours.device).sparse_mask(ours.coalesce()))
    elif ours.shape == theirs.shape and 0 not in ours.stride():
        ours.data.copy_(theirs)


def _norm(tensor: Tensor, order: float = 2) -> float:
    if not tensor.numel():
        return 0.0
    wide = torch.promote_types(tensor.dtype, torch.float32)
    norm = torch.linalg.vector_norm(tensor, order, dtype=wide).item()
    return math.inf if math.isnan(norm) else norm
