"""Models' weights: on their way into and out of checkpoints, and switched for their average."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from harness.collectives import Collectives
from harness.errors import UsageError
from harness.optim import Engine, ManagedOptimizer
from harness.runs.store.encoding import Placeholder, Snapshot, encode
from harness.runs.store.transfer import Delivery, overwrite, placeholders_in
from harness.torch_internals import renamed_like
from harness.torch_internals.loading import has_own_loading

# A file of frozen weights is written again whole if one of them changes. Less than the smallest is
# not worth a file that checkpoints share.
_SMALLEST_FROZEN_FILE, _FULL_FROZEN_FILE = 1 << 20, 64 << 20
_EXTRA_STATE = "_extra_state"  # how the key ends under which torch puts `get_extra_state()`


def model_states(models: Sequence[nn.Module]) -> list[dict[str, Any]]:
    states = [model.state_dict() for model in models]
    for state in states:
        for name in [name for name, value in state.items() if is_lazy(value)]:
            del state[name]  # a lazy module that has never run has no weights yet
    return states


def encode_models(models: Sequence[nn.Module], name: str) -> Snapshot:
    frozen: list[list[Tensor]] = []
    for model in models:
        frozen += _in_files([p for p in model.parameters() if _is_dense(p) and not p.requires_grad])
        # Quantized weights and masks, but not BatchNorm's statistics, which change.
        dense = filter(_is_dense, model.buffers())
        frozen += _in_files([each for each in dense if each.nbytes >= _SMALLEST_FROZEN_FILE])
    return encode(model_states(models), name, frozen)


def receive_models(
    models: Sequence[nn.Module], delivery: Delivery, source: str, advice: str = ""
) -> None:
    """As `load_models`, but each tensor goes straight to its place as it arrives."""
    into, taken, weights = {}, set(), []
    for model, stored in zip(models, delivery.outline, strict=False):
        modules = model.named_modules(remove_duplicate=False)
        # Such a module may convert or ignore what it is given, so it is given the real thing.
        excepted = tuple(name and f"{name}." for name, each in modules if has_own_loading(each))
        own = model.state_dict()
        for name, value in renamed_like(stored, model).items():
            if name.endswith(_EXTRA_STATE):
                continue  # The module's own code takes it, and expects it where it was.
            weights.append(value)
            target = None if name.startswith(excepted) else own.get(name)
            is_awaited = isinstance(value, Placeholder) and value.is_dense and value not in into
            if is_awaited and _is_dense(target) and target.data_ptr() not in taken:
                taken.add(target.data_ptr())
                into[value] = partial(overwrite, target)
    states = delivery.receive(into=into, hosted=placeholders_in(weights))
    load_models(models, states, source, advice)


def load_models(
    models: Sequence[nn.Module], states: Sequence[dict[str, Any]], source: str, advice: str = ""
) -> None:
    if len(models) != len(states):
        raise UsageError(
            f"{source} has {len(states)} models, but the trial wraps {len(models)}.{advice}"
        )
    for number, (model, stored) in enumerate(zip(models, states, strict=True)):
        state = renamed_like(stored, model)
        lazy = {name: value for name, value in model.state_dict().items() if is_lazy(value)}
        for name, value in lazy.items():
            state.setdefault(name, value)
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            raise UsageError(f"{source} does not fit model {number}: {error}{advice}") from None


def load_loose_parameters(engine: Engine, values: dict[str, Tensor]) -> None:
    engine.track_parameters()
    for name, parameter in engine.loose_parameters().items():
        parameter.data.copy_(values.get(name, parameter.data))


@contextmanager
def evaluation_weights(engine: Engine, collectives: Collectives) -> Iterator[bool]:
    """Switch to an EMA's or a schedule-free optimizer's average. Yields whether any did.

    It takes no memory on the device: the weights that are being trained wait on the host.
    """
    switching = [each for each in engine.optimizers if each.family.has_evaluation_weights]
    # Their round trip loses bits, and when it is made must not change the training.
    inexact = [each.family for each in switching if not each.family.switches_exactly]
    before = [(p, p.detach().to("cpu", copy=True)) for each in inexact for p in each.parameters()]
    for optimizer in switching:
        optimizer.family.eval()
    _exchange_shares(switching, collectives)
    try:
        yield bool(switching)
    finally:
        for optimizer in switching:
            optimizer.family.train()
        for parameter, values in before:
            parameter.detach().copy_(values)
    _exchange_shares(switching, collectives)


def _exchange_shares(optimizers: Sequence[ManagedOptimizer], collectives: Collectives) -> None:
    for shares in (each.setup.shares for each in optimizers if each.setup):
        for owner, share in enumerate(shares if len(shares) > 1 else ()):
            for parameter in share:
                collectives.broadcast(parameter.data, owner)


def _is_dense(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not is_lazy(value) and value.layout is torch.strided


def _in_files(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    files: list[list[Tensor]] = []
    sizes: list[int] = []
    for tensor in tensors:
        if not files or sizes[-1] >= _FULL_FROZEN_FILE:
            files.append([])
            sizes.append(0)
        files[-1].append(tensor)
        sizes[-1] += tensor.nbytes
    return files if sum(sizes) >= _SMALLEST_FROZEN_FILE else []
