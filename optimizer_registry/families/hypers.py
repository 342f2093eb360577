"""Finding a hyperparameter in a group, under whichever name its library gives it."""

from collections.abc import Container, Mapping, MutableMapping
from typing import Any

from torch import Tensor

_SYNONYMS = (
    ("lr", "learning_rate"),
    ("wd", "weight_decay"),
    ("mom", "momentum", "betas[0]", "beta1"),
    ("sqr_mom", "betas[1]", "beta2"),
)
_SPELLINGS = {name: (name, *names) for names in _SYNONYMS for name in names}
_SPELLINGS["sqr_mom"] += ("alpha",)  # RMSprop's; elsewhere `alpha` means other things.


def spellings(name: str) -> tuple[str, ...]:
    """`name`, then what other libraries call the same thing."""
    return _SPELLINGS.get(name, (name,))


def locate(keys: Container[str], name: str) -> tuple[str, int | None] | None:
    """The key that holds `name`, and its place in that key's tuple if it is part of one."""
    for spelling in spellings(name):
        if spelling in keys:
            return spelling, None
        key, _, index = spelling.removesuffix("]").partition("[")
        if index.isdecimal() and key in keys:
            return key, int(index)
    return None


def read(group: Mapping[str, Any], name: str) -> Any:
    """A hyperparameter's value, or None if the group has none."""
    if (place := locate(group, name)) is None:
        return None
    key, index = place
    value = group[key]
    if index is not None:
        value = value[index] if isinstance(value, list | tuple) and index < len(value) else None
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def write(group: MutableMapping[str, Any], name: str, value: Any) -> None:
    """Set a hyperparameter; a group that has none of that name stays as it is."""
    if (place := locate(group, name)) is None:
        return
    key, index = place
    if index is not None:
        group[key] = (*group[key][:index], value, *group[key][index + 1 :])
    elif isinstance(group[key], Tensor):
        group[key].fill_(value)  # A compiled or captured step holds on to this tensor.
    else:
        group[key] = value


def spread(values: slice, groups: int) -> list[float]:
    """fastai's discriminative rates: slice(a, b) is geometric, slice(b) is b/10, ..., b/10, b."""
    if not values.start or groups == 1:
        return [values.stop / 10] * (groups - 1) + [values.stop]
    ratio = (values.stop / values.start) ** (1 / (groups - 1))
    return [values.start * ratio**index for index in range(groups)]
