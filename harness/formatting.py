"""Numbers and users' text, as they are shown in a terminal."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """Text with nothing in it that a terminal would act on."""
    return _CONTROL.sub("?", str(text))


def brief(value: Any, width: int = 60) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    text = " ".join(printable(value).split())
    return text if len(text) <= width else text[: width - 3] + "..."


def pairs(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{brief(name)} {brief(value)}" for name, value in values.items())


def count(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith("tch") else "s"
    return f"{number:,} {noun}{ending}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def nearby(location: Path | str) -> str:
    """A path, relative to the working directory if it lies below that. A URL stays as it is."""
    try:
        return str(Path(location).relative_to(Path.cwd()))
    except ValueError:
        return str(location)
