"""Tells the weights that a run has trained from those that it only started with.

`requires_grad` cannot: a layer may have been frozen midway, and buffers change without gradients.
So a run keeps a digest of each tensor that it started with, and these are compared.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from harness.collectives.base import as_bytes
from harness.errors import UsageError
from harness.runs.best import Notify
from harness.runs.store.checkpoint import Checkpoint
from harness.runs.store.encoding import outline
from harness.runs.store.tensor_file import on_host
from harness.torch_internals import uncompiled_name

StateDict = dict[str, Any]
Digests = dict[str, str]
"""Of one model's tensors, by the names that they have when it is not compiled."""

INITIAL_DIGESTS = "initial_digests"
"""Their key in a checkpoint's `loop` part."""

_UNRECORDED = (
    "{location} is of a run that an earlier release began, which did not record the weights that "
    "it started with. So all buffers are written, and only the parameters that were being trained "
    "at the checkpoint. If a layer was trained and then frozen, export without --trainable."
)


def digests_of(state: Mapping[str, Any]) -> Digests:
    """Extra state and sparse tensors have none, and so always count as trained."""
    return {uncompiled_name(name): _digest(each) for name, each in state.items() if _is_plain(each)}


def trained_parts(
    checkpoint: Checkpoint, models: list[StateDict], notify: Notify
) -> list[StateDict]:
    """Of each of the checkpoint's `models`, what has changed or what an optimizer is training.

    The second kind need not have changed yet: at first, one of LoRA's two factors gets no gradient.
    """
    training, frozen = _parameters(checkpoint)
    initial = checkpoint.load("loop").get(INITIAL_DIGESTS)
    if initial is None:
        notify(_UNRECORDED.format(location=checkpoint.location))
    # By identity, since a tied weight is one tensor under several names.
    ids = {
        f"model_{number}.{name}": id(value)
        for number, state in enumerate(models)
        for name, value in state.items()
    }
    training_ids, frozen_ids = ({ids.get(name) for name in each} for each in (training, frozen))

    parts = []
    for number, state in enumerate(models):
        now = digests_of({n: each for n, each in state.items() if id(each) not in training_ids})
        if initial is None:
            then = {uncompiled_name(n) for n, each in state.items() if id(each) in frozen_ids}
            unchanged = {name: digest for name, digest in now.items() if name in then}
        else:  # A script may wrap a model after its run has begun.
            before = initial[number] if number < len(initial) else {}
            unchanged = {name: digest for name, digest in now.items() if before.get(name) == digest}
        parts.append(leaving_out(state, unchanged))
    return parts


def leaving_out(state: Mapping[str, Any], left_out: Digests) -> StateDict:
    """A state dict that lacks these tensors on purpose, and says so in an attribute.

    `torch.save` keeps the attributes of an `OrderedDict`, as it does for its layers' versions.
    """
    part = OrderedDict((n, each) for n, each in state.items() if uncompiled_name(n) not in left_out)
    vars(part).update(getattr(state, "__dict__", {}), left_out=left_out)
    return part


def left_out_of(state: Mapping[str, Any]) -> Digests:
    return getattr(state, "left_out", {})


def require_any(parts: list[StateDict], checkpoint: Checkpoint) -> None:
    if not any(parts):
        raise UsageError(
            f"None of these weights of {checkpoint.location} was trained. Leave out --trainable."
        )


def _parameters(checkpoint: Checkpoint) -> tuple[set[str], set[str]]:
    """The names of those that an optimizer was training at the checkpoint, and of the others."""
    engine, _ = outline(checkpoint.open_part("optimizers").tree)
    groups = (each.get("whole_groups") or each["groups"] for each in engine["optimizers"].values())
    names, numbers = engine["names"], chain.from_iterable(chain.from_iterable(groups))
    training = {names[number] for number in numbers if engine["trainable"][number]}
    return training, set(names) - training


def _is_plain(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return False
    return not (value.is_meta or value.is_quantized or value.is_nested)


def _digest(tensor: Tensor) -> str:
    values = tensor.detach().as_subclass(Tensor).resolve_conj().resolve_neg()
    return hashlib.sha256(as_bytes(on_host(values)).numpy().data).hexdigest()[:16]
