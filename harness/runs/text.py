"""Values as people read them, in the terminal and in the report."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from harness.formatting import duration, shortened
from harness.runs.files import flatten, to_strict_json
from harness.runs.media import matrices
from harness.runs.summary import RunSummary

NOTHING = "-"
_LONGEST_MATRIX = 40
_WHY = {"interrupted": "--resume continues it", "died": "its process is gone; resume it"}
_NOTABLE_PACKAGES = ("trial-harness", "torch", "horovod", "fastai")


def value_text(value: Any, digits: int = 4) -> str:
    if value is None:
        return NOTHING
    if isinstance(value, float):
        return f"{value:,.0f}" if 10**digits <= abs(value) < 1e9 else f"{value:.{digits}g}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(value_text(item, digits) for item in value)}]"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def distinct_texts(values: Sequence[Any]) -> list[str]:
    """As `value_text`, with as many digits as it takes to tell different values apart."""
    different = len({value_text(value, 17) for value in values})
    for digits in range(4, 18):
        texts = [value_text(value, digits) for value in values]
        if len(set(texts)) == different:
            break
    return texts


def metric_facts(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Each metric under its full name. A matrix that is too long for a line gives only its size."""
    facts = flatten(metrics, "/")
    for name, rows in matrices(to_strict_json(metrics)).items():
        is_short = len(text := value_text(rows)) <= _LONGEST_MATRIX
        facts[name] = text if is_short else f"a matrix, {len(rows)} by {len(rows[0])}"
    return facts


def count_text(count: int | None) -> str:
    return NOTHING if count is None else f"{count:,}"


def time_text(timestamp: float | None) -> str:
    return NOTHING if timestamp is None else f"{datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M}"


def why_it_ended(state: str, record: Mapping[str, Any], metric: str | None) -> str:
    """In one line. It is empty if the run is training, or simply trained to its end."""
    error = str(record.get("error") or "").strip()
    if state in ("failed", "invalid", "unreadable") and error:
        return shortened(_gist(error), 200)
    if state not in ("stopped", "completed"):
        return _WHY.get(state, "")
    last = (record.get("metrics") or {}).get(metric)
    if isinstance(last, float) and not math.isfinite(last):
        return f"its last {metric} was {last}"
    # Older runs recorded no reason, and one that has trained on since still has its old one.
    return str(record.get("stop_reason") or "") if state == "stopped" else ""


def _gist(error: str) -> str:
    """The exception's line, if there is a traceback; otherwise the first that says something."""
    lines = error.splitlines()
    frames = [index for index, line in enumerate(lines) if line.startswith('  File "')]
    if not re.fullmatch(r"(The trial|Rank \d+) failed .*:", lines[0]):
        return lines[0]
    rest = lines[max(frames, default=0) + 1 :]
    return next((line for line in rest if line[:1].strip()), lines[0])


def setting_facts(run: RunSummary, provenance: Mapping[str, Any]) -> dict[str, str]:
    """When, with what code and on what machine `run` ran; only what is known."""
    record, git = run.record, provenance.get("git")
    hardware, packages = provenance.get("hardware", {}), provenance.get("packages", {})
    facts = {
        "started": time_text(record.get("created")),
        "elapsed": duration(run.elapsed),
        "seed": value_text(record.get("seed")),
        "back end": value_text(record.get("backend")),
        "ranks": value_text(record.get("ranks")),
        "project": record.get("project"),
        "provenance": provenance.get("error"),
        "git": git and _git_text(git),
        "machine": hardware and _machine_text(hardware),
        "gpus": "; ".join(hardware.get("gpus", [])),
        "python": provenance.get("python"),
        "packages": ", ".join(f"{n} {packages[n]}" for n in _NOTABLE_PACKAGES if n in packages),
    }
    return {name: text for name, text in facts.items() if text and text != NOTHING}


def _git_text(git: Mapping[str, Any]) -> str:
    changes = ", with uncommitted changes" if git["dirty"] else ""
    return f"{git['commit'][:10]} on {git['branch']}{changes}"


def _machine_text(hardware: Mapping[str, Any]) -> str:
    memory = f"{hardware['memory_bytes'] / 2**30:.0f} GiB"
    return f"{hardware['host']}: {hardware['cpu']}, {hardware['cores']} cores, {memory}"
