"""Where a run's checkpoints are, though its folder may have been moved or copied since."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.runs.paths import expand, within

Record = dict[str, Any]
CHECKPOINTS = "checkpoints"
CHECKPOINT_NAME = re.compile(r"batch-(\d{9,})")


def batch_of(checkpoint: str | None) -> int | None:
    found = CHECKPOINT_NAME.fullmatch(os.path.basename(checkpoint or ""))
    return int(found[1]) if found else None


def recorded_best(record: Record) -> int | None:
    """The best checkpoint's batch. The first release noted it only when a run ended in order."""
    is_current = "best_checkpoint_metric" in record or record["state"] not in ("running", "failed")
    return batch_of(record.get("best_checkpoint")) if is_current else None


def identity(folder: Path) -> dict[str, Any]:
    """A move within a file system keeps the inode, and a copy keeps neither."""
    return {"path": os.path.realpath(folder), "inode": folder.stat().st_ino}


def is_original(folder: Path, record: Record) -> bool:
    """Whether this is the folder that last trained. What might be a copy is taken for one."""
    with suppress(OSError):
        if "folder" in record:
            return not identity(folder).items().isdisjoint(record["folder"].items())
        # The first release recorded no identity, but a copy's files are younger than its record.
        return (folder / "config.yaml").stat().st_ctime <= record.get("updated", 0)
    return False


def may_share_store(folder: Path, record: Record) -> bool:
    """Whether this is a copy whose checkpoints were not copied with it."""
    url = record["config"]["checkpoint_storage"]["url"]
    return bool(url or os.path.islink(folder / CHECKPOINTS)) and not is_original(folder, record)


def possible_stores(folder: Path, record: Record) -> list[str]:
    """Where the checkpoints may be, the most likely first."""
    url, project = record["config"]["checkpoint_storage"]["url"], Path(record["project"])
    if not record.get("store", url):
        return [str(folder / CHECKPOINTS)]
    found = [record.get("store") or os.path.dirname(record.get("checkpoint") or "")]
    if url:
        # The first release left variables as they were.
        roots = [os.path.expanduser(url)]
        with suppress(UsageError):
            roots.append(expand(url))
        names = [f"{root.rstrip('/')}/{record['id']}" for root in roots]
        stated = [within(project, name) for name in names]
        found = [*found, *stated] if "store" in record else [stated[0], *found]
        if record.get("folder", {}).get("path") != os.path.realpath(folder):
            # The whole project may have moved, with a location that is relative to it.
            relative = (name for name in names if not os.path.isabs(name))
            nearby = (within(parent, name) for name in relative for parent in folder.parents)
            found[:0] = filter(os.path.isdir, nearby)
    return list(dict.fromkeys(filter(None, found)))


def locate_store(folder: Path, record: Record) -> str:
    found = possible_stores(folder, record)
    return next((each for each in found if "://" in each or os.path.isdir(each)), found[0])


def checkpoints_in(store: str, record: Record) -> Record:
    """The record's locations of checkpoints, as they are in `store`."""
    named = (key for key in ("checkpoint", "best_checkpoint") if record.get(key))
    return {key: f"{store}/{os.path.basename(record[key])}" for key in named}
