"""Where a trial starts: nowhere, or at a checkpoint that Determined or the harness wrote."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.errors import UsageError
from harness.runs.paths import existing_or_expanded

Use = Literal["weights", "warm start", "resume", "own"]
"""The models alone; all state, from batch 0; all state and the batch; or the run's own latest."""


@dataclass(frozen=True)
class Origin:
    """A checkpoint to start from, how much of it is used, and the batch to go on at."""

    location: str | None = None
    use: Use = "own"
    batches: int = 0
    storage_id: str | None = None
    """What a Core API script knows it by, if not by its location."""
    trial_id: int | None = None
    """In place of the job's. By it a script tells its own checkpoints from another trial's."""
    rows: int = 0
    """How many rows of metrics a Core API script had reported by then."""


def locate(name: str, folders: Sequence[Path]) -> str:
    """The checkpoint that a path or a UUID names: in `folders`, or where local training stores."""
    if "://" in (name := existing_or_expanded(name)):
        return name
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    places = [folder / name for folder in (*folders, data / "determined")]
    if found := next(filter(os.path.exists, places), None):
        return os.path.abspath(found)
    raise UsageError(
        f"there is no checkpoint at {' or '.join(dict.fromkeys(map(str, places)))}. Give the path "
        "of its folder; `det checkpoint download` fetches one from a cluster."
    )
