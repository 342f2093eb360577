"""The global random generators of Python, numpy and torch, treated as one."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

T = TypeVar("T")
CPU = torch.device("cpu")
GENERATORS = random.Random, np.random.RandomState, np.random.Generator, torch.Generator


def derive(*parts: object) -> int:
    """A 32-bit seed that is unrelated to that of any other parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "big")


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_all(seed: int) -> None:
    seed_host(seed)
    torch.manual_seed(seed)


def seed_for_device(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed)
    seed_torch(seed, device)


def seed_torch(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` is slow: it notes its caller's stack for each idle kind of device."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed_all(seed)


def get_state(device: torch.device = CPU) -> dict[str, Any]:
    return {"python": random.getstate(), "numpy": np.random.get_state()} | get_torch_state(device)


def set_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    set_torch_state(state, device)


def get_torch_state(device: torch.device) -> dict[str, torch.Tensor]:
    """Of torch's generator for the CPU, and of a GPU's under its type's name."""
    state = {"torch": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_torch_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def moved_since(state: dict[str, Any]) -> set[str]:
    """The generators of the host that have been drawn from since `state` was taken."""
    now = get_state()
    (_, keys, *rest), (_, earlier_keys, *earlier_rest) = now["numpy"], state["numpy"]
    has_moved = {
        "python": now["python"] != state["python"],
        "numpy": rest != earlier_rest or keys.tobytes() != earlier_keys.tobytes(),
        "torch": not torch.equal(now["torch"], state["torch"]),
    }
    return {name for name in has_moved if has_moved[name]}


@contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    state = get_state(device)
    try:
        yield
    finally:
        set_state(state, device)


class PrivateStream:
    """A state of its own for the global generators, for code that knows no other kind."""

    def __init__(self, state: dict[str, Any], device: torch.device = CPU) -> None:
        self._inner, self._device = state, device
        self._outer = state

    @classmethod
    def seeded(cls, seed: int) -> "PrivateStream":
        with preserved():
            seed_host(seed)
            return cls(get_state())

    def __enter__(self) -> None:
        self._outer = get_state(self._device)
        set_state(self._inner, self._device)

    def __exit__(self, *_: object) -> None:
        self._inner = get_state(self._device)
        set_state(self._outer, self._device)

    def iterate(self, iterable: Iterable[T]) -> Iterator[T]:
        with self:
            iterator = iter(iterable)
        while True:
            with self:
                try:
                    item = next(iterator)
                except StopIteration:
                    return
            yield item


def initialise_lazily_from(stream: PrivateStream, model: nn.Module) -> None:
    """Have lazy modules draw their weights from a stream that all ranks share."""
    for module in model.modules():
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            _draw_from(stream, module)


def _draw_from(stream: PrivateStream, module: nn.Module) -> None:
    def leave(*_: object) -> None:
        stream.__exit__()
        for handle in handles:
            handle.remove()

    # The module's own hook, which makes the weights, runs between these two.
    handles = [
        module.register_forward_pre_hook(lambda *_: stream.__enter__(), prepend=True),
        module.register_forward_pre_hook(leave),
    ]
