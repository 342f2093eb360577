"""Numbers, tables and users' text, as they are shown to people."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object, keep: str = "\n\t") -> str:
    """Text in which the characters that a terminal would act on are escaped, except `keep`."""
    return _CONTROL.sub(lambda c: c[0] if c[0] in keep else repr(c[0])[1:-1], str(text))


def shortened(text: str, width: int = 60) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def brief(value: Any, width: int = 60) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return shortened(" ".join(printable(value).split()), width)


def pairs(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{brief(name)} {brief(value)}" for name, value in values.items())


def table(rows: Iterable[Sequence[str]]) -> str:
    """Columns padded with spaces. Rich's tables would take a second for a thousand rows."""
    cells = [[printable(cell, keep="") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def count(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith("tch") else "s"
    return f"{number:,} {noun}{ending}"


def trial_name(number: int) -> str:
    """As a search shows a trial, and names its folder."""
    return f"{number:04}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def slug(name: str) -> str:
    """A run's name as part of a folder's."""
    return re.sub(r"[^\w.]+", "-", name)[:50].strip("-.") or "run"


def nearby(location: Path | str) -> str:
    """A path, relative to the working directory if it lies below that. A URL stays as it is."""
    try:
        return str(Path(location).relative_to(Path.cwd()))
    except ValueError:
        return str(location)
