"""Checksums of weights and buffers, compared between ranks and across a batch inside a window.

They catch any cause, and so cost a pass over the model: audits grow rarer as a run goes on. On the
CPU, a piece of one parameter is also compared after every step, each parameter in its turn.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from harness.collectives.agreement import Agreement, Claim
from harness.optim.interface import BatchInfo
from harness.optim.readback import Readback
from harness.optim.replicas import ParameterIndex
from harness.torch_internals import get_grad

NamedModules = Callable[[], Iterable[tuple[str, nn.Module]]]

MOVING_WEIGHTS = "moving weights"
"""The cause under which weights that move inside a window are told, whoever finds them."""

_WEIGHTS, _BUFFERS = "weights", "buffers"
_LONGEST_INTERVAL = 64  # batches
_DEVICE_LAG = 2  # batches, by which a device is sure to have caught up
_PIECE = 1 << 14  # elements
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# These are expected to differ between ranks: `harness verify` reports them.
BATCH_NORM_BUFFERS = {"running_mean", "running_var", "num_batches_tracked"}


class _Checksums:
    """Of some tensors, by name, on their way from the device."""

    def __init__(self, tensors: dict[str, Tensor], device: torch.device) -> None:
        readable = {name: tensor for name, tensor in tensors.items() if _is_readable(tensor)}
        self._names = list(readable)
        sums = [_checksum(tensor).to(device, torch.int64) for tensor in readable.values()]
        self._sums = Readback(torch.stack(sums)) if sums else None

    def get(self) -> dict[str, int]:
        return dict(zip(self._names, self._sums.get().tolist() if self._sums else (), strict=True))


class _State(NamedTuple):
    """Everything that is audited, at one moment."""

    weights: _Checksums
    buffers: _Checksums
    others: _Checksums
    """What the trial holds beside its wrapped models."""


class Audit:
    """Runs around each batch. All ranks audit the same batches."""

    def __init__(self, index: ParameterIndex, agreement: Agreement, device: torch.device) -> None:
        self._index, self._agreement, self._device = index, agreement, device
        agreement.on_mismatch(_WEIGHTS, self._refuse_weights)
        agreement.on_mismatch(_BUFFERS, self._tell_of_buffers)
        self.other_modules: NamedModules = tuple
        self.is_auditing = False
        self._first_batch: int | None = None
        self._next_batch = self._turn = 0
        self._before: _State | None = None
        self._waiting: deque[tuple[int, _State | None, _State]] = deque()
        self._first_buffers: dict[str, tuple[int, torch.Size]] = {}
        self._exempt: set[str] = set()
        self._has_moved: set[str] = set()
        self._compares_buffers = True

    def begin_batch(self, batch: BatchInfo, may_step: bool, always_steps: bool) -> None:
        """Under accumulation, an audit waits for a batch in which no weight should move."""
        if self._first_batch is None:
            self._first_batch = batch.index
            self._buffers(batch)
        self.is_auditing = batch.index >= self._next_batch and (always_steps or not may_step)
        if self.is_auditing:
            interval = min((batch.index - self._first_batch) // 4, _LONGEST_INTERVAL)
            self._next_batch = batch.index + interval
            self._before = None if may_step else self._state(batch)

    def end_batch(self, batch: BatchInfo, may_have_stepped: bool, ranks: int) -> None:
        if self.is_auditing and (ranks > 1 or self._before):
            self._waiting.append((batch.index, self._before, self._state(batch)))
        elif may_have_stepped and ranks > 1 and self._device.type == "cpu":
            self._claim_piece(batch.index)
        if self._waiting:
            self.report(until=batch.index - (0 if self._device.type == "cpu" else _DEVICE_LAG))

    def report(self, until: float = float("inf")) -> None:
        while self._waiting and self._waiting[0][0] <= until:
            batch, before, after = self._waiting.popleft()
            self._agreement.claim(Claim(_WEIGHTS, batch, None, after.weights.get()))
            if self._compares_buffers:
                self._agreement.claim(Claim(_BUFFERS, batch, None, after.buffers.get()))
            for earlier, later in zip(before or (), after, strict=False):
                if name := _first_difference([earlier.get(), later.get()]):
                    self._tell_of_movement(name, later is after.buffers, batch)

    def _claim_piece(self, batch: int) -> None:
        if parameters := self._index.parameters:
            self._turn = (self._turn + 1) % len(parameters)
            if _is_readable(piece := parameters[self._turn]) and piece.is_cpu:
                if piece.numel() > _PIECE:
                    piece = piece.detach()[: max(len(piece) * _PIECE // piece.numel(), 1)]
                self._agreement.claim(Claim(_WEIGHTS, batch, self._turn, _checksum(piece).item()))

    def _state(self, batch: BatchInfo) -> _State:
        weights = dict(self._index.of_models())
        known = set(map(id, weights.values()))
        named = zip(self._index.names, self._index.parameters, strict=True)
        weights |= {name: parameter for name, parameter in named if id(parameter) not in known}
        others: dict[str, Tensor] = {
            name: parameter
            for prefix, module in self.other_modules()
            for name, parameter in module.named_parameters(prefix)
            if id(parameter) not in known and get_grad(parameter) is None
        }
        parts = weights, self._buffers(batch), others
        return _State(*(_Checksums(part, self._device) for part in parts))

    def _buffers(self, batch: BatchInfo) -> dict[str, Tensor]:
        """Not caches, which change their shape, nor state that is kept for each sample."""
        found = {}
        for name, buffer in self._index.of_models("named_buffers"):
            if name.rpartition(".")[2] in BATCH_NORM_BUFFERS or is_lazy(buffer):
                continue
            identity, shape = self._first_buffers.setdefault(name, (id(buffer), buffer.shape))
            is_by_sample = id(buffer) != identity and batch.samples in buffer.shape[:-1][:2]
            if is_by_sample or (shape.numel() > 1 and shape != buffer.shape):
                self._exempt.add(name)
            if name not in self._exempt:
                found[name] = buffer
        return found

    def _refuse_weights(self, claims: dict[int, Claim]) -> None:
        self._index.check_equal(next(iter(claims.values())).batch + 1)

    def _tell_of_buffers(self, claims: dict[int, Claim]) -> None:
        if name := _first_difference([claim.value for claim in claims.values()]):
            self._compares_buffers = False
            self._agreement.tell(
                _BUFFERS,
                f"the buffer {self._described(name)} differs between the ranks after batch "
                f"{next(iter(claims.values())).batch}: each updates it from its own samples, so "
                "the result is not the serial loop's. Update it from "
                "`context.distributed.all_gather(tensor)`, or train on one rank.",
            )

    def _tell_of_movement(self, name: str, is_buffer: bool, batch: int) -> None:
        if self._index.rescaler_of(dict(self._index.of_models()).get(name)):
            return  # A row is rescaled once, whichever batch looks it up first.
        if name not in self._has_moved:  # Once may be an initialisation, or a model that grows.
            self._has_moved.add(name)
            self._next_batch = 0
            return
        self._agreement.tell(
            "moving buffer" if is_buffer else MOVING_WEIGHTS,
            f"the {'buffer' if is_buffer else 'parameter'} {self._described(name)} changed in "
            f"batch {batch}, inside an accumulation window, so it moves once a batch where one "
            "large batch would move it once a step. Update it in a callback's "
            "`on_optimizer_step_end`, or set `aggregation_frequency: 1`.",
        )

    def _described(self, name: str) -> str:
        owner = dict(self._modules()).get(name.rpartition(".")[0])
        return name if owner is None else f"{name} ({type(owner).__name__.lstrip('_')})"

    def _modules(self) -> Iterator[tuple[str, nn.Module]]:
        for number, model in enumerate(self._index.models):
            yield from model.named_modules(prefix=f"model_{number}")


def _first_difference(checksums: list[dict[str, int]]) -> str | None:
    """Among the names that all have."""
    first, *others = checksums
    differing = (n for n in first if any(other.get(n, first[n]) != first[n] for other in others))
    return next(differing, None)


def _is_readable(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (tensor.is_quantized or tensor.is_meta)


def _checksum(tensor: Tensor) -> Tensor:
    """A sum of integers, which is the same in any order and so on any machine."""
    tensor = tensor.detach()
    bits = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    kind = _INTEGERS[bits.itemsize]
    return bits.view(kind).sum(dtype=torch.int32 if bits.itemsize == 1 else kind)
