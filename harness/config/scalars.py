"""What an unquoted value means in YAML 1.2. PyYAML knows only 1.1, where 1e-4 is text."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

_DIGITS = r"[0-9]+(?:_[0-9]+)*"  # Underscores are beyond 1.2, but Determined and Python take them.
_MEANINGS: list[tuple[re.Pattern[str], Callable[[str], Any]]] = [
    (re.compile(r"~|null|Null|NULL|"), lambda text: None),
    (re.compile(r"true|True|TRUE"), lambda text: True),
    (re.compile(r"false|False|FALSE"), lambda text: False),
    (re.compile(rf"[-+]?{_DIGITS}"), int),
    (re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+"), lambda text: int(text, 0)),
    (
        re.compile(rf"[-+]?(?:\.{_DIGITS}|{_DIGITS}(?:\.(?:{_DIGITS})?)?)(?:[eE][-+]?[0-9]+)?"),
        float,
    ),
    (
        re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)"),
        lambda text: float(text.replace(".", "")),
    ),
]
_LONGEST_NUMBER = 1000
_INVISIBLE = re.compile("[\xa0\xad\u2000-\u200b\u202f\u2060\u3000\ufeff]")
_DASHES = re.compile("[\u2010-\u2014\u2212]")
_CURLY_QUOTED = re.compile("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]")


def meaning(text: str) -> Any:
    """The null, boolean or number that `text` spells, or else the text itself."""
    if len(text) <= _LONGEST_NUMBER:
        for pattern, convert in _MEANINGS:
            if pattern.fullmatch(text):
                return convert(text)
    return text


def mistyping(text: str, *, is_key: bool = False) -> str | None:
    """The fault of unquoted text that does not mean what it shows, such as a pasted minus."""
    visible = _INVISIBLE.sub("", text)
    retyped = _DASHES.sub("-", visible)
    if _CURLY_QUOTED.fullmatch(text):
        return "it has typographic quotes; use straight ones"
    if (is_key and visible != text) or (retyped != text and not isinstance(meaning(retyped), str)):
        return f"it is really {text[:60]!a}; type it again as {retyped[:60] or 'null'}"
    glued = is_key and re.fullmatch(r"\w+:([-+.\w]+)", text)
    if glued and isinstance(meaning(glued[1]), int | float):
        return "put a space after the colon"
    return None
