"""Values as people read them, in the terminal and in the report."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from harness.formatting import duration
from harness.runs.summary import RunSummary

NOTHING = "-"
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


def count_text(count: int | None) -> str:
    return NOTHING if count is None else f"{count:,}"


def time_text(timestamp: float | None) -> str:
    return NOTHING if timestamp is None else f"{datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M}"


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
