"""Errors at a key, and hints for a misspelt name. The harness's configuration uses them too."""

import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

KeyPath = tuple[Any, ...]
"""The keys and list indices that lead to a value."""

_MAX_CHOICES = 30


class KeyedError(Exception):
    """A mistake in nested settings; `path` is the key at fault."""

    message: str
    path: KeyPath

    def __str__(self) -> str:
        return f"{dotted(self.path)}: {self.message}" if self.path else self.message


class RecipeError(KeyedError):
    """A mistake in an optimizer's description; `path` is the key at fault."""

    def __init__(self, message: str, path: KeyPath = ()) -> None:
        super().__init__(message, path)
        self.message, self.path = message, path


@contextmanager
def under(*keys: str | int) -> Iterator[None]:
    """Locate any RecipeError raised in the block below `keys`."""
    try:
        yield
    except RecipeError as error:
        error.path = (*keys, *error.path)
        error.args = (error.message, error.path)
        raise


def dotted(path: KeyPath) -> str:
    """A path as `--set` takes it. A key that is long or unprintable is quoted and shortened."""
    keys = map(str, path)
    return ".".join(k if k.isprintable() and len(k) <= 60 else reprlib.repr(k) for k in keys)


def nearest(name: Any, known: Iterable[Any], cutoff: float = 0.6) -> str | None:
    """The known name that `name` most likely misspells."""
    by_spelling = {str(each).lower(): str(each) for each in known}
    spelling = str(name).lower().replace("-", "_")[:100]
    matches = get_close_matches(spelling, by_spelling, n=1, cutoff=cutoff)
    return by_spelling[matches[0]] if matches else None


def suggestion(name: Any, known: Iterable[Any], plural: str | None = "choices") -> str:
    """The end of a message about an unknown name: the nearest known one, or else a list of them.

    `plural` is what the list calls them. With None, there is no list.
    """
    names = list(dict.fromkeys(map(str, known)))
    if match := nearest(name, names):
        return f"; did you mean {match!r}?"
    if len(names) > _MAX_CHOICES:
        names[_MAX_CHOICES:] = ["..."]
    return f"; the {plural} are {', '.join(names)}" if names and plural else ""
