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


def meaning(text: str) -> Any:
    """The null, boolean or number that `text` spells, or else the text itself."""
    if len(text) <= _LONGEST_NUMBER:
        for pattern, convert in _MEANINGS:
            if pattern.fullmatch(text):
                return convert(text)
    return text
